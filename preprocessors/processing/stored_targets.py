"""Reconcile `targets=` with the declarations that a dataset was packed with."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from preprocessors.pipeline.tracking.annotations import notes_of
from preprocessors.storage import Source
from preprocessors.storage.reading.folder_source import FolderSource
from preprocessors.storage.writing.inputs import from_json
from preprocessors.targets import Boxes, Declaration, ExtraImage, KeyPoints, Mask, Schema

Targets = Mapping[str, Declaration]


def chosen(given: Targets | Collection[str] | None, stored: Targets) -> dict[str, Declaration]:
    """By default all that are stored. A list of names picks some of those."""
    if given is None:
        return dict(stored)
    if isinstance(given, list | tuple | set) and all(isinstance(name, str) for name in given):
        return _picked(given, stored)
    given = Schema(cast(Targets, given), None).targets
    for name, declared in given.items():
        packed = stored.get(name)
        if packed is None or isinstance(declared, type):
            continue
        both_rasters = isinstance(declared, Mask | ExtraImage) and isinstance(packed, Mask | ExtraImage)
        same_format = getattr(declared, "format", None) == getattr(packed, "format", None)
        if not (both_rasters or (type(declared) is type(packed) and same_format)):
            raise ValueError(
                f"{name!r} was packed as {packed}, and targets= declares {declared}. Declare it as it was packed; "
                "ConvertBoundingBoxFormat gives boxes another format."
            )
    return given


def check_frame(upright: bool, exif: bool | None) -> None:
    if upright and exif is False:
        raise ValueError("The targets were packed for the upright images. Leave out exif=False.")


def rasters_among(given: Targets | Collection[str] | None) -> list[str]:
    """The columns whose text, in a manifest, names files."""
    declared = given if isinstance(given, Mapping) else {}
    return [name for name, each in declared.items() if isinstance(each, Mask | ExtraImage)]


def cells_of(source: Source, followed: Schema | None, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """A manifest has its coordinates and their labels as JSON."""
    if followed is None or not isinstance(source, FolderSource):
        return columns
    files = rasters_among(followed.targets)
    return {name: cells if name in files else _Parsed(name, cells) for name, cells in columns.items()}


@dataclass
class _Parsed:
    """Each cell is parsed as its row is read, so that a fault makes only that row bad."""

    name: str
    cells: Any

    def __getitem__(self, row: int) -> Any:
        return from_json(self.name, self.cells[row])


def left_out(followed: Schema | None, stored: Targets, columns: Collection[str]) -> set[str]:
    """The stored columns that would no longer fit their image, or the boxes that are left."""
    if not stored:
        return set()
    stale = {column for name in stored for column in (name, *notes_of(name))}
    stale |= {each.visibility for each in stored.values() if isinstance(each, KeyPoints) and each.visibility}
    if followed and followed.links:
        stale.update(Schema(stored, columns).labels)
    return stale.difference(followed.columns if followed else ())


def _picked(names: Collection[str], stored: Targets) -> dict[str, Declaration]:
    if missing := [name for name in names if name not in stored]:
        raise ValueError(
            f"The dataset was packed with no target {missing[0]!r}, only {list(stored)}. "
            "Declare it in a dict, such as targets={'mask': Mask()}."
        )
    picked = {name: declared for name, declared in stored.items() if name in names}
    for name, declared in picked.items():
        if isinstance(declared, Boxes | KeyPoints) and declared.labels:
            labels = [each for each in declared.labels if each in picked or each not in stored]
            picked[name] = replace(declared, labels=labels)
    return picked
