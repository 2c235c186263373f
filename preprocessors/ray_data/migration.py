"""Open the preprocessors that release 0.2.0 pickled, which hold its inner objects instead of their arguments."""

import sys
from collections.abc import Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

# Those pickles name a class of a module that has gone. Only its attributes are read, so a namespace stands in.
_views = sys.modules["preprocessors.ray_data.views"] = ModuleType("views")
vars(_views)["Views"] = SimpleNamespace


def migrated(state: dict[str, Any]) -> dict[str, Any]:
    """The state that today's `TorchVisionPreprocessor` would have stored."""
    state = dict(state)
    stages, batched = vars(state.pop("stages")), state.pop("_batched")
    views, pipeline = stages["views"], stages["make_pipeline"]
    arguments = pipeline.keywords | vars(stages["resources"]) | {"transform": pipeline.args[0], "batched": batched}
    if batched:
        arguments |= {"transform": arguments["batch_transform"], "batch_transform": None}
    arguments |= {name: getattr(views, name) for name in ("columns", "id_column", "label_column", "epoch")}
    arguments |= {name: getattr(views.annotations, name) for name in ("params_column", "replay_column")}
    arguments["output_columns"] = None if isinstance(arguments["transform"], Mapping) else views.outputs
    return state | {"_arguments": arguments, "_token": views.token}
