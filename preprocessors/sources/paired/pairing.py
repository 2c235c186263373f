"""Find each image's files in the other folders: those with the same relative path, but for the suffix."""

import os
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from preprocessors import files
from preprocessors.errors import SKIP_HINT
from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.paths import join
from preprocessors.sources.shared.walking import is_image_name, suffix_of, walk

PICTURE, TEXT, ARRAY = "pictures", "text", "arrays"
CLASS_LIST = "classes.txt"  # which labelling tools leave among YOLO's files
_KINDS = {"txt": TEXT, "caption": TEXT, "npy": ARRAY}


@dataclass(frozen=True)
class Folder:
    """Says more about a `path` in a dict of folders.

    Args:
        suffix: What its file names have beyond the images', such as "_mask".
        optional: An image may lack its file, and then has no boxes, an empty caption or a mask of zeros.

    Notes:
        Files without the suffix are not this column's, so several columns can share a folder.
    """

    __module__ = "preprocessors"

    path: str | os.PathLike[str]
    _: KW_ONLY
    suffix: str = ""
    optional: bool = False


class Column(NamedTuple):
    folder: Folder
    kind: str
    names: list[str | None]  # within the folder, for each row
    has_class_list: bool

    def path(self, row: int) -> str | None:
        name = self.names[row]
        return None if name is None else join(os.fspath(self.folder.path), name)


def pair(folders: Mapping[str, Folder], images: Sequence[str], on_error: str) -> dict[str, Column]:
    """A row for each picture of the first of `images`, in sorted order."""
    found, first = _claims(folders, images), images[0]
    if not (stems := sorted(found[first])):
        raise FileNotFoundError(f"{_shown(first, folders[first])} holds no images. Check the path.")
    columns = {}
    for name, folder in folders.items():
        own, where = found[name], _shown(name, folder)
        kind = _kind_among(own, found[first], where, folder.optional)
        own = {stem: kept for stem, names in own.items() if (kept := [n for n in names if _kind_of(n) == kind])}
        if twice := next((sorted(names) for names in own.values() if len(names) > 1), None):
            raise ValueError(
                f"{where} has both {twice[0]!r} and {twice[1]!r}, which differ only in their suffix, so either could "
                f"be the row's. Remove one, or choose with Folder(path, suffix='.{twice[0].rpartition('.')[2]}')."
            )
        strays = [names[0] for stem, names in own.items() if stem not in found[first]]
        if has_class_list := kind == TEXT and CLASS_LIST in strays:
            strays.remove(CLASS_LIST)
        lacking = [] if folder.optional else [found[first][stem][0] for stem in stems if stem not in own]
        if lacking and (on_error != "skip" or len(lacking) == len(stems)):
            raise FileNotFoundError(_no_partner(lacking, len(stems), strays, where))
        if strays:
            problem = f"{len(strays):,} files in {where} have no image: {some(strays)}."
            if on_error != "skip":
                raise FileNotFoundError(f"{problem} Restore the images, or remove these files. {SKIP_HINT}")
            warnings.warn(f"{problem} They are left out.", stacklevel=2)
        columns[name] = Column(folder, kind, [own[s][0] if s in own else None for s in stems], has_class_list)
    return columns


def _claims(folders: Mapping[str, Folder], images: Sequence[str]) -> dict[str, dict[str, list[str]]]:
    """Each column's files, by stem. Where folders overlap, the inner one comes first, and then the longer suffix."""
    listed, taken, found = dict[str, list[str]](), set[str](), {}
    order = {name: (len(str(each.path)), len(each.suffix), name in images) for name, each in folders.items()}
    for name in sorted(folders, key=order.__getitem__, reverse=True):
        root, own = os.fspath(folders[name].path), defaultdict(list)
        if root not in listed:
            listed[root] = _listing(root, _shown(name, folders[name]))
        for file in listed[root]:
            stem, path = _stem(file, folders[name].suffix), f"{files.shown(root).rstrip('/')}/{file}"
            if stem is not None and path not in taken and (name not in images or is_image_name(file)):
                own[stem].append(file)
                taken.add(path)
        found[name] = dict(own)
    return found


def _listing(root: str, where: str) -> list[str]:
    try:
        tree = walk(root)
    except (FileNotFoundError, NotADirectoryError):
        remedy = "Check the path. A COCO file or a CSV manifest is a source by itself, with image_folder=."
        raise FileNotFoundError(f"{where} does not exist, or is no folder. {remedy}") from None
    return [f"{inner}/{name}" if inner else name for inner, names in tree.items() for name in names if name[0] != "."]


def _stem(file: str, suffix: str) -> str | None:
    """Copying to or from macOS changes how a name's accents are encoded."""
    stem = os.path.splitext(file)[0]
    if not stem.endswith(suffix):
        if not file.lower().endswith(suffix.lower()):
            return None
        stem = file
    stem = stem[: len(stem) - len(suffix)]
    return stem if stem.isascii() else unicodedata.normalize("NFC", stem)


def _kind_of(file: str) -> str | None:
    return PICTURE if is_image_name(file) else _KINDS.get(suffix_of(file))


def _kind_among(own: Mapping[str, list[str]], images: Mapping[str, list[str]], where: str, optional: bool) -> str:
    """That of the files which are named after images. Others, such as a README, are then no part of the column."""
    paired = [file for stem, names in own.items() if stem in images for file in names]
    examples = {_kind_of(file): file for file in paired or [file for names in own.values() for file in names]}
    unknown = examples.pop(None, None)
    if paired and len(examples) > 1:
        raise ValueError(
            f"{where} holds both {' and '.join(f'{kind} ({file!r})' for kind, file in examples.items())}. "
            "Say which with a suffix, as in Folder(path, suffix='.png')."
        )
    if not examples and (paired or not optional):
        found = f"files such as {unknown!r}" if unknown else "no files of its own"
        raise ValueError(f"{where} holds {found}. Give a folder of pictures, or of .txt or .npy files.")
    return next((kind for kind in (PICTURE, ARRAY) if kind in examples), TEXT)


def _no_partner(lacking: list[str], count: int, strays: list[str], where: str) -> str:
    message = f"{len(lacking):,} of the {count:,} images have no file in {where}: {some(lacking)}."
    if len(lacking) == count:
        return (
            f"{message} It holds {some(strays)}. Each must have its image's relative path, but for the extension. "
            "If the names end differently, say how, as in Folder(path, suffix='_mask')."
        )
    return (
        f"{message} Restore those files. If they are missing because the images show no objects, "
        f"pass Folder(path, optional=True). {SKIP_HINT}"
    )


def _shown(name: str, folder: Folder) -> str:
    return f"{files.shown(folder.path)} ({name!r})"
