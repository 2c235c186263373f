"""List the files below a folder, and tell an image's name."""

import os
from collections import Counter, defaultdict
from pathlib import Path

from pyarrow import fs

from preprocessors import files
from preprocessors.codecs import formats

PHOTOS = {"avif", "heic", "heif", "hif", "jxl", "tga"}  # which may have no decoder here
_JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
_MOST_WAYS = 1000  # to one folder. With two links at each level, the ways double at each.

Tree = dict[str, list[str]]  # a folder, relative to the root ("" for the root), and the files directly in it


def walk(path: str | os.PathLike[str]) -> Tree:
    """Every file below the folder `path`, but for those in hidden and junk folders."""
    system, inner = files.locate(path)
    return _walk_local(inner) if isinstance(system, fs.LocalFileSystem) else _walk_remote(system, inner)


def is_image_name(name: str) -> bool:
    return suffix_of(name) in formats.suffixes() or suffix_of(name) in PHOTOS


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1][1:].lower()


def _walk_local(root: str) -> Tree:
    tree: Tree = {}
    ways: Counter[tuple[int, int]] = Counter()
    # A link to any folder above itself would go round for ever, or lead out into the rest of the disk.
    pending = [("", frozenset(_identity(parent) for parent in Path(root).resolve().parents))]
    while pending:
        folder, above = pending.pop()
        path = os.path.join(root, folder)
        identity = _identity(path)
        if folder and identity in above:
            continue
        ways[identity] += 1
        if ways[identity] > _MOST_WAYS:
            raise ValueError(
                f"Links in {root} lead to {os.path.realpath(path)} in more than {_MOST_WAYS:,} ways. Remove some."
            )
        found = tree[folder] = []
        with os.scandir(path) as entries:
            for entry in entries:
                try:
                    is_folder = entry.is_dir()
                except OSError:  # a link to itself
                    continue
                if is_folder:
                    if not is_junk_folder(entry.name):
                        pending.append((os.path.join(folder, entry.name), above | {identity}))
                elif entry.is_file() or entry.is_symlink():  # A broken link stays, and is reported when read.
                    found.append(entry.name)
    return tree


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _walk_remote(system: fs.FileSystem, root: str) -> Tree:
    tree: Tree = defaultdict(list, {"": []})
    for info in files.retrying(system.get_file_info)(fs.FileSelector(root, recursive=True)):
        relative = info.path.removeprefix(root).lstrip("/")
        folder, _, name = relative.rpartition("/") if info.is_file else (relative, "", "")
        tree[folder] += [name] if name else []
    return {folder: found for folder, found in tree.items() if not any(map(is_junk_folder, folder.split("/")))}


def is_junk_folder(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS
