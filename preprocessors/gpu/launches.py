"""Give each op to its kernel. The branches of a policy mostly differ in their numbers alone, and share a launch."""

import importlib
from collections import defaultdict
from types import ModuleType
from typing import Any

from preprocessors.gpu import colours, smooth_warp, warp
from preprocessors.gpu.queue import Queue
from preprocessors.ops.pixels import Work

# These modules have `launch_together(works, queue)`, for works of one `variant(work)`.
_SHARED = {"blend": colours, "tone": colours, "warp": warp, "smooth_warp": smooth_warp}


def launch_ops(works: list[Work], queue: Queue) -> None:
    """No work may read what another writes."""
    groups: dict[tuple[ModuleType, Any], list[Work]] = defaultdict(list)
    for work in works:
        if module := _SHARED.get(name := work.op.kernel):
            groups[module, module.variant(work)].append(work)
        else:
            importlib.import_module(f"preprocessors.gpu.{name}").launch(work, queue)
    for (module, _), alike in groups.items():
        module.launch_together(alike, queue)
