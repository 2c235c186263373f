"""What `TorchTrainer` adds to a checkpoint: a folder with the preprocessors, and how far the data has come."""

import json
from collections.abc import Mapping
from typing import Any

from pyarrow import fs
from ray import cloudpickle
from ray.data import Preprocessor
from ray.train import Checkpoint, Result

from preprocessors.ray_data.randomness import random_step

_FOLDER = ".tvprep"
_PREPROCESSORS = "preprocessors.pkl"
_POSITIONS = "positions-"  # a file for each rank, since Ray copies all ranks' checkpoints into one folder


def add_to(checkpoint: Checkpoint, pickled_preprocessors: bytes, positions: Mapping[str, Any], rank: int) -> None:
    system: Any = checkpoint.filesystem
    system.create_dir(f"{checkpoint.path}/{_FOLDER}")
    files = {_PREPROCESSORS: pickled_preprocessors, f"{_POSITIONS}{rank:06}.json": json.dumps(positions).encode()}
    for name, data in files.items():
        with system.open_output_stream(f"{checkpoint.path}/{_FOLDER}/{name}") as file:
            file.write(data)


def positions_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """By dataset name. Any rank's serve every rank."""
    data = _read_first(checkpoint, _POSITIONS)
    return {} if data is None else json.loads(data)


def preprocessors_in(source: Checkpoint | Result) -> dict[str, Preprocessor]:
    """By dataset name."""
    checkpoint = source.checkpoint if isinstance(source, Result) else source
    if checkpoint is None:
        raise ValueError("The run has no checkpoint. Pass one to ray.train.report in the training loop.")
    data = _read_first(checkpoint, _PREPROCESSORS)
    if data is None:
        raise ValueError(
            f"There is no preprocessor in {checkpoint.path}. Check the path, and that the checkpoint is from "
            "tvprep's TorchTrainer with preprocessor=."
        )
    return cloudpickle.loads(data)


def preprocessor_for_inference(source: Checkpoint | Result) -> Preprocessor:
    """The one without random steps. That of "train" counts only if no other dataset has one."""
    found = preprocessors_in(source)
    steps = {name: random_step(preprocessor) for name, preprocessor in found.items()}
    plain = [name for name in found if not steps[name]]
    names = [name for name in plain if name != "train"] or plain
    if not names:
        listed = ", ".join(f"{step} for {name!r}" for name, step in steps.items())
        raise ValueError(
            f"Every preprocessor in the checkpoint has a random step: {listed}. Pass predict one without, "
            "or train with preprocessor={'train': ..., 'valid': ...}."
        )
    if len({repr(found[name]) for name in names}) > 1:
        raise ValueError(
            f"The checkpoint has different preprocessors for {names}. Choose one: "
            f"preprocessor=TorchTrainer.preprocessors_in(checkpoint)[{names[0]!r}]."
        )
    return found[names[0]]


def _read_first(checkpoint: Checkpoint, prefix: str) -> bytes | None:
    system: Any = checkpoint.filesystem
    files = system.get_file_info(fs.FileSelector(f"{checkpoint.path}/{_FOLDER}", allow_not_found=True))
    path = min((file.path for file in files if file.base_name.startswith(prefix)), default=None)
    if path is None:
        return None
    with system.open_input_stream(path) as file:
        return file.read()
