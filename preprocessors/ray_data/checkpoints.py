"""What `TorchTrainer` adds to a checkpoint: a folder with the preprocessors, and how far the data has come."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any

from pyarrow import fs
from ray import cloudpickle
from ray.data import Preprocessor
from ray.train import Checkpoint, Result

from preprocessors.ray_data.chains import members_of
from preprocessors.ray_data.preprocessor import TorchVisionPreprocessor
from preprocessors.ray_data.randomness import suspect_in

_FOLDER = ".tvprep"
_PREPROCESSORS = "preprocessors.pkl"
# A file for each rank, since Ray copies all ranks' checkpoints into one folder. 0.2.0 did not number the reports.
_POSITIONS = re.compile(r"positions-(?:(\d+)-)?\d+\.json")


def add_to(checkpoint: Checkpoint, preprocessors: bytes, positions: Mapping[str, Any], report: int, rank: int) -> None:
    """`report` counts the run's reports. The folder may be a restored one, which holds those of an earlier report."""
    system: Any = checkpoint.filesystem
    system.create_dir(f"{checkpoint.path}/{_FOLDER}")
    files = {_PREPROCESSORS: preprocessors, f"positions-{report}-{rank:06}.json": json.dumps(positions).encode()}
    for name, data in files.items():
        with system.open_output_stream(f"{checkpoint.path}/{_FOLDER}/{name}") as file:
            file.write(data)
    for number, name in _position_files(checkpoint):
        if number != report:
            with contextlib.suppress(FileNotFoundError):  # another rank was quicker
                system.delete_file(f"{checkpoint.path}/{_FOLDER}/{name}")


def positions_in(checkpoint: Checkpoint) -> dict[str, Any]:
    """By dataset name. Any rank's serve every rank."""
    files = _position_files(checkpoint)
    newest = min((name for number, name in files if number == max(files)[0]), default=None)
    return {} if newest is None else json.loads(_read(checkpoint, newest))


def reports_before(checkpoint: Checkpoint) -> int:
    return max(_position_files(checkpoint), default=(0,))[0]


def preprocessors_in(source: Checkpoint | Result) -> dict[str, Preprocessor]:
    """By dataset name."""
    checkpoint = source.checkpoint if isinstance(source, Result) else source
    if checkpoint is None:
        raise ValueError("The run has no checkpoint. Pass one to ray.train.report in the training loop.")
    if _PREPROCESSORS not in _names(checkpoint):
        raise ValueError(
            f"There is no preprocessor in {checkpoint.path}. Check the path, and that the checkpoint is from "
            "tvprep's TorchTrainer with preprocessor=."
        )
    return cloudpickle.loads(_read(checkpoint, _PREPROCESSORS))


def preprocessor_for_inference(source: Checkpoint | Result) -> Preprocessor:
    """The one without random steps. That of "train" counts only if no other dataset has one.

    Code that we cannot see into counts as random, unless it was given to a dataset that is not trained on.
    """
    found = preprocessors_in(source)
    suspects = {name: suspect_in(preprocessor) for name, preprocessor in found.items()}
    plain = [
        name
        for name, suspect in suspects.items()
        if not suspect or not (suspect.draws or found[name] is found.get("train"))
    ]
    names = [name for name in plain if name != "train"] or plain
    if not names:
        listed = "; ".join(f"for {name!r}, {suspect}" for name, suspect in suspects.items())
        raise ValueError(
            f"Every preprocessor in the checkpoint may augment: {listed}. Choose one yourself, as in "
            f"preprocessor=TorchTrainer.preprocessors_in(checkpoint)[{next(iter(found))!r}], or pass another."
        )
    if any(_steps(found[name]) != _steps(found[names[0]]) for name in names):
        raise ValueError(
            f"The checkpoint has different preprocessors for {names}. Choose one: "
            f"preprocessor=TorchTrainer.preprocessors_in(checkpoint)[{names[0]!r}]."
        )
    return found[names[0]]


def _steps(preprocessor: Preprocessor) -> tuple[Any, ...]:
    """Equal only for preprocessors that do the same. A repr leaves out options, and what user code holds."""
    return tuple(
        member.signature() if isinstance(member, TorchVisionPreprocessor) else id(member)
        for member in members_of(preprocessor)
    )


def _position_files(checkpoint: Checkpoint) -> list[tuple[int, str]]:
    return [(int(match[1] or 0), match[0]) for match in map(_POSITIONS.fullmatch, _names(checkpoint)) if match]


def _names(checkpoint: Checkpoint) -> list[str]:
    system: Any = checkpoint.filesystem
    files = system.get_file_info(fs.FileSelector(f"{checkpoint.path}/{_FOLDER}", allow_not_found=True))
    return [file.base_name for file in files]


def _read(checkpoint: Checkpoint, name: str) -> bytes:
    system: Any = checkpoint.filesystem
    with system.open_input_stream(f"{checkpoint.path}/{_FOLDER}/{name}") as file:
        return file.read()
