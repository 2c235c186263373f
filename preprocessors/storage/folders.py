"""List the images in a folder, and number its classes as torchvision's ImageFolder does."""

import os
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import fs

from preprocessors import files
from preprocessors.storage.format.manifest import MANIFEST, SHARD_NAME

_IMAGES = frozenset(
    "apng avif bmp dib gif j2k jfif jp2 jpe jpeg jpg mpo pbm pgm pjpeg png pnm ppm qoi tga tif tiff webp".split()  # noqa: SIM905
)
# What usually lies beside images. Any other file that is left out gets a warning.
_COMPANIONS = frozenset(
    "arrow cache csv db ini ipynb json jsonl log md py sh toml tsv txt xml xmp yaml yml".split()  # noqa: SIM905
)
_JUNK_FOLDERS = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}
# Not TIFF's: cameras' raw files share it, and lie beside the JPEG of the same picture.
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|BM....\0\0\0\0", re.DOTALL)
_MOST_WAYS = 1000  # to one folder. With two links at each level, the ways double at each.

Tree = dict[str, list[str]]  # a folder, relative to the root ("" for the root), and the files directly in it


@dataclass(frozen=True)
class Listing:
    """The images of a folder, in ImageFolder's order, or those of a manifest."""

    paths: pa.LargeStringArray  # absolute paths or URIs
    labels: np.ndarray | None  # int64, or a manifest's float64; None for a flat folder
    classes: list[str] | None
    root: str  # the folder itself, as an absolute path or URI
    names: pa.LargeStringArray | None = None  # the paths as a manifest lists them
    others: dict[str, pa.Array] = field(default_factory=dict)  # a manifest's other columns

    def __len__(self) -> int:
        return len(self.paths)

    def relative_paths(self) -> list[str]:
        """Each image's path within the folder, which stays the same when the folder moves."""
        if self.names is not None:
            return self.names.to_pylist()
        skip = len(files.locate(self.root)[1].rstrip("/")) + 1
        paths = (files.locate(path)[1] if files.is_uri(path) else path for path in self.paths.to_pylist())
        return [_printable(path[skip:]) for path in paths]


def list_folder(path: str | os.PathLike[str], classes: Sequence[str] | None = None) -> Listing:
    """The images below `path`. Each subfolder is a class; `classes` fixes their numbers."""
    system, inner = files.locate(path)
    local = isinstance(system, fs.LocalFileSystem)
    root = inner if local else os.fspath(path)
    name = files.shown(root)
    is_folder = os.path.isdir(inner) if local else system.get_file_info(inner).type == fs.FileType.Directory
    if not is_folder:
        if os.path.exists(inner) if local else system.get_file_info(inner).is_file:
            raise NotADirectoryError(f"{name} is a file. Pass the folder that holds the images or their class folders.")
        raise FileNotFoundError(f"The folder {name} does not exist. Check the path.")

    def is_image(relative: str) -> bool:
        try:
            with open(f"{inner}/{relative}", "rb") if local else system.open_input_file(f"{inner}/{relative}") as file:
                return _SIGNATURE.match(file.read(16)) is not None
        except OSError:
            return False

    found = _walk_local(inner) if local else _walk_remote(system, inner)
    # A dataset that was packed into its own source must not take a class number, even while it is unfinished.
    tree = _keep_images({f: names for f, names in found.items() if not (f and _is_packed(names))}, is_image, name)
    if not any(tree.values()):
        if MANIFEST in found[""]:
            raise FileNotFoundError(f"{name} is a packed dataset, not a folder of images. Open it with read_packed.")
        raise FileNotFoundError(f"The folder {name} holds no images. Check the path, and unpack any archives in it.")
    loose = tree.pop("")
    if not any(tree.values()):
        return Listing(_paths(root, {"": loose}), None, None, root)
    _warn(loose, f"lie beside the class folders of {name}, so they have no class and are left out. Move them into one")

    names, numbers = _number_classes(tree, classes, name)
    tree = {folder: tree[folder] for folder in sorted(tree, key=lambda f: (_top(f), f)) if tree[folder]}
    labels = np.repeat(np.array([numbers[_top(f)] for f in tree], np.int64), [len(inside) for inside in tree.values()])
    return Listing(_paths(root, tree), labels, names, root)


def image_column(columns: Sequence[str]) -> str:
    """The name that `columns` gives to a folder's images."""
    if len(columns) != 1 or columns[0] in ("label", "path", "row_id"):
        raise ValueError(f"A folder has one image column, besides 'label' and 'path', but columns={list(columns)}.")
    return columns[0]


def is_image_name(name: str) -> bool:
    return os.path.splitext(name)[1][1:].lower() in _IMAGES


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
                    if not _is_junk_folder(entry.name):
                        pending.append((os.path.join(folder, entry.name), above | {identity}))
                elif entry.is_file() or entry.is_symlink():  # A broken link stays, and is reported when read.
                    found.append(entry.name)
    return tree


def _identity(path: str | Path) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _walk_remote(system: fs.FileSystem, root: str) -> Tree:
    tree: Tree = defaultdict(list, {"": []})
    for info in system.get_file_info(fs.FileSelector(root, recursive=True)):
        relative = info.path[len(root) + 1 :]
        folder, _, name = relative.rpartition("/") if info.is_file else (relative, "", "")
        tree[folder] += [name] if name else []
    return {folder: found for folder, found in tree.items() if not any(map(_is_junk_folder, folder.split("/")))}


def _is_packed(names: list[str]) -> bool:
    shown = [name for name in names if not name.startswith(".")]
    return bool(shown) and all(name == MANIFEST or SHARD_NAME.fullmatch(name) for name in shown)


def _is_junk_folder(name: str) -> bool:
    return name.startswith(".") or name in _JUNK_FOLDERS


def _keep_images(tree: Tree, is_image: Callable[[str], bool], root: str) -> Tree:
    """Files with an image's extension, and those with an unknown one that begin as an image does."""
    images: Tree = {}
    hidden, unknown = [], []
    for folder, names in tree.items():
        kept = images[folder] = []
        for name in sorted(names):
            extension = name.rpartition(".")[2].lower()
            if name[0] == ".":
                if extension in _IMAGES and not name.startswith("._"):
                    hidden.append(os.path.join(folder, name))
            elif extension in _IMAGES:
                kept.append(name)
            elif extension not in _COMPANIONS:
                if is_image(relative := os.path.join(folder, name)):
                    kept.append(name)
                else:
                    unknown.append(relative)
    _warn(hidden, f"in {root} are hidden, and are left out. Rename them without the leading dot to use them")
    _warn(unknown, f"in {root} are in no known image format, and are left out. Convert any that are pictures")
    return images


def _number_classes(tree: Tree, classes: Sequence[str] | None, root: str) -> tuple[list[str], dict[str, int]]:
    """The class names, and the number of each class folder."""
    folders = sorted({_top(folder) for folder in tree})
    filled = {_top(folder) for folder, found in tree.items() if found}
    if classes is None:
        empty = [folder for folder in folders if folder not in filled]
        _warn(empty, f"in {root} hold no images, but count as classes. Remove any that are not classes", "folders")
        return [_printable(folder) for folder in folders], {folder: i for i, folder in enumerate(folders)}
    numbers = match_classes(sorted(filled), classes, root)
    return list(classes), dict(zip(sorted(filled), numbers, strict=True))


def match_classes(names: Sequence[str], classes: Sequence[str], where: str) -> list[int]:
    """The place in `classes` of each name. Accents match however they are encoded, as macOS encodes them otherwise."""
    if isinstance(classes, str) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes= takes a list of class names, not {classes!r}.")
    numbers = {unicodedata.normalize("NFC", name): i for i, name in enumerate(classes)}
    if len(numbers) != len(classes):
        raise ValueError("classes= names a class twice. Give each name once.")
    keys = [unicodedata.normalize("NFC", _printable(name)) for name in names]
    if missing := [key for key in keys if key not in numbers]:
        raise ValueError(
            f"{where} has classes that are not in classes=: {some(missing)}. Add them to classes=, or remove them."
        )
    return [numbers[key] for key in keys]


def _paths(root: str, tree: Tree) -> pa.LargeStringArray:
    if files.is_uri(root):
        paths = [files.join_uri(root, os.path.join(folder, name)) for folder, found in tree.items() for name in found]
        return pa.array(paths, pa.large_string())
    prefixes = {folder: os.path.join(root, folder, "") for folder in tree}
    return to_path_array([prefixes[folder] + name for folder, found in tree.items() for name in found])


def to_path_array(paths: list[str]) -> pa.LargeStringArray:
    try:
        return pa.array(paths, pa.large_string())
    except UnicodeEncodeError:  # Arrow's strings are UTF-8. A URI can spell any other name.
        return pa.array(
            [path if _printable(path) == path else Path(path).as_uri() for path in paths], pa.large_string()
        )


def _top(folder: str) -> str:
    return folder.partition("/")[0]


def _printable(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def some(names: list[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, sorted(names)[:5])) + more


def _warn(names: list[str], problem: str, kind: str = "files") -> None:
    if names:
        warnings.warn(f"These {kind} {problem}: {some(names)}.", stacklevel=2)
