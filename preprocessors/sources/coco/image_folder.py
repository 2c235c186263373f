"""Find the folder that holds a COCO file's images.

The usual places are a folder named after the split, the file's own folder, "images" and "data", there or one level up.
"""

import contextlib
import os
import posixpath
from collections.abc import Sequence

from pyarrow import fs

from preprocessors import files
from preprocessors.sources.shared.paths import absent, join, parent_of

_FILES_TRIED = 16  # in each folder that may hold the images


def find_folder(path: str | os.PathLike[str], names: Sequence[str]) -> str:
    """The one usual place that has files of these names. Label maps and other splits may share the names."""
    here, file = parent_of(path), posixpath.basename(files.locate(path)[1])
    stem = posixpath.splitext(file)[0]
    splits = list(dict.fromkeys([stem, stem.rpartition("_")[2]]))
    usual = [*splits, *(f"images/{split}" for split in splits), "images", "data", ""]
    places = [join(folder, name) if name else folder for folder in (here, parent_of(here)) for name in usual]

    tried = names[:: max(1, len(names) // _FILES_TRIED)]
    for spelled in (tried, [posixpath.basename(name) for name in tried]):
        holding = _holding(places, spelled)
        if inner := [split for split in splits if join(here, split) in holding]:
            # annotations/train may hold the label maps of the photos in photos/train.
            gone = set(absent([join(join(here, inner[0]), name) for name in spelled]))
            beside = (join(other, inner[0]) for other in _neighbours(here, file))
            rivals = [place for place in beside if gone.issuperset(absent([join(place, name) for name in spelled]))]
            holding = _holding([*holding, *rivals], spelled)
        if len(holding) > 1:
            raise ValueError(
                f"The images of {files.shown(path)} could be those in {' or '.join(map(files.shown, holding))}, "
                "which all have files of their names. Set image_folder= to the one that is meant."
            )
        if holding:
            return holding[0]
    raise FileNotFoundError(
        f"The images of {files.shown(path)}, such as {files.shown(names[0])!r}, are in none of "
        f"{', '.join(map(files.shown, places))}. Set image_folder= to the folder that holds them."
    )


def _holding(places: list[str], names: Sequence[str]) -> list[str]:
    """Places that lead to the same files, by links or absolute names, count once."""
    found: dict[frozenset[str], str] = {}
    for place in places:
        paths = [join(place, name) for name in names]
        if present := set(paths) - {paths[i] for i in absent(paths)}:
            found.setdefault(frozenset(p if files.is_uri(p) else os.path.realpath(p) for p in present), place)
    return list(found.values())


def _neighbours(here: str, file: str) -> list[str]:
    """The folders beside `here`, but for other datasets, which have a file of this name themselves."""
    parent, folders = parent_of(here), []
    system, inner = files.locate(parent)
    with contextlib.suppress(PermissionError):
        listed = system.get_file_info(fs.FileSelector(inner))
        folders = sorted(join(parent, info.base_name) for info in listed if info.type == fs.FileType.Directory)
    return [folders[i] for i in absent([join(folder, file) for folder in folders])]
