"""List the images in a folder, and number its classes as torchvision's ImageFolder does.

Images lie at any depth, and links are followed. A file with an unknown extension or none is a row if its first bytes
are an image's. Hidden folders, packs and companions such as .txt files are ignored, and any other file gets a warning.
A class folder without images keeps its number. A folder without class folders has no labels.
"""

import functools
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import fs

from preprocessors import codecs, files
from preprocessors.codecs import formats
from preprocessors.errors import BadImage
from preprocessors.sources.base import SourceOptions
from preprocessors.sources.folder.layout import refuse_doubtful_classes, top
from preprocessors.sources.shards.listing import PARQUET, TAR
from preprocessors.sources.shared.classes import match_classes, printable, some
from preprocessors.sources.shared.listed_files import ListedFiles, image_column, to_path_array
from preprocessors.sources.shared.walking import PHOTOS, Tree, is_image_name, suffix_of, walk
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.manifest import MANIFEST, SHARD_NAME, refuse_unfinished

_ONCE_ROWS = {"avif", "tga"}  # Release 0.2.0 numbered these even so. Leaving one out would renumber the later rows.
# What usually lies beside images. Any other file that is left out gets a warning.
_COMPANIONS = frozenset(
    "arrow cache csv db ini ipynb json jsonl log md py sh toml tsv txt xml xmp yaml yml".split()  # noqa: SIM905
)
# A file that begins so is a row even if the rest is damaged.
_SIGNATURE = re.compile(rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|....ftypavi[fs]|BM....\0\0\0\0", re.DOTALL)
_SHORT_SIGNATURES = {"BMP", "DIB", "PPM", "TIFF"}  # which other files begin with too
_MOST_PREVIEWS = 64
_HEADER_BYTES = 1 << 26  # A TIFF may have its header at the end.


class FolderSource(ListedFiles):
    """In ImageFolder's order. Each subfolder is a class, and `classes` fixes their numbers."""

    description = "a folder of images"

    def __init__(self, location: str | os.PathLike[str], options: SourceOptions) -> None:
        root, tree = _find_images(location)
        name, loose, values = files.shown(root), tree.pop(""), {}
        if any(tree.values()):
            if options.classes is None:
                refuse_doubtful_classes(tree, loose, name)
            _warn(loose, f"lie beside the class folders of {name}, so they have no class and are left out. Move them")
            self.classes, numbers = _number_classes(tree, options.classes, name)
            tree = {folder: tree[folder] for folder in sorted(tree, key=lambda f: (top(f), f)) if tree[folder]}
            values[LABEL] = pa.array(np.repeat([numbers[top(f)] for f in tree], list(map(len, tree.values()))))
        else:
            self.classes, tree = None, {"": loose}
        super().__init__(root, options, root, _paths(root, tree), values)
        image_column(self.image_columns)

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, str | os.PathLike)

    @functools.cached_property
    def names(self) -> pa.LargeStringArray:
        root = files.locate(self.root)[1]
        paths = (files.locate(path)[1] if files.is_uri(path) else path for path in self.paths.to_pylist())
        return pa.array([printable(path.removeprefix(root).lstrip("/")) for path in paths], pa.large_string())


def list_images(path: str | os.PathLike[str]) -> list[str]:
    """Every image below `path`, whatever its subfolders stand for."""
    root, tree = _find_images(path)
    return _paths(root, dict(sorted(tree.items()))).to_pylist()


def _find_images(path: str | os.PathLike[str]) -> tuple[str, Tree]:
    """The folder as an absolute path or a URI, and its images."""
    system, inner = files.locate(path)
    local = isinstance(system, fs.LocalFileSystem)
    root = files.absolute(path)
    name = files.shown(root)
    if files.is_web(root):
        raise ValueError(f"{name} cannot be listed over HTTP. Put the images' addresses in a column or a CSV manifest.")
    is_folder = (
        os.path.isdir(inner) if local else files.retrying(system.get_file_info)(inner).type == fs.FileType.Directory
    )
    if not is_folder:
        if os.path.exists(inner) if local else files.retrying(system.get_file_info)(inner).is_file:
            raise NotADirectoryError(
                f"{name} is a file. Pass the folder that holds the images or their class folders. A Loader and pack "
                "also read .csv, .tsv, COCO .json, .tar, .parquet and .beton files."
            )
        remedy = "Only tar and Parquet files take a pattern: pass the folder." if "*" in name else "Check the path."
        raise FileNotFoundError(f"The folder {name} does not exist. {remedy}")

    def is_image(relative: str) -> bool:
        try:
            with open(f"{inner}/{relative}", "rb") if local else system.open_input_file(f"{inner}/{relative}") as file:
                return _holds_image(file, relative)
        except (FileNotFoundError, PermissionError):
            return False

    found = walk(path)
    _refuse_previews(found, system, inner, name)
    # A dataset that was packed into its own source must not take a class number, even while it is unfinished.
    tree = _keep_images({f: names for f, names in found.items() if not (f and _is_packed(names))}, is_image, name)
    if not any(tree.values()):
        if MANIFEST in found[""]:
            raise FileNotFoundError(f"{name} is a packed dataset, not a folder of images. Open it with read_packed.")
        refuse_unfinished(Directory(root))
        raise FileNotFoundError(f"The folder {name} holds no images. Check the path, and unpack any archives in it.")
    return root, tree


def _refuse_previews(tree: Tree, system: fs.FileSystem, inner: str, root: str) -> None:
    """A few pictures beside far larger shards may only show what is in those. Else the shards may be their archives."""

    def paths(fits: Callable[[str], bool]) -> Iterator[str]:
        return (os.path.join(folder, n) for folder, names in tree.items() for n in names if n[0] != "." and fits(n))

    def size(some: list[str]) -> int:
        return sum(info.size or 0 for info in files.retrying(system.get_file_info)([f"{inner}/{n}" for n in some]))

    pictures = list(itertools.islice(paths(is_image_name), _MOST_PREVIEWS + 1))
    if not 0 < len(pictures) <= _MOST_PREVIEWS:
        return
    shards = sorted(itertools.islice(paths(lambda name: name.lower().endswith((TAR, PARQUET))), _MOST_PREVIEWS))
    if shards and size(shards) > 4 * (size(pictures) + 4096 * len(pictures)):  # Tar pads each file.
        pattern = os.path.join(root, os.path.dirname(shards[0]), f"*.{suffix_of(shards[0])}")
        raise ValueError(
            f"{root} holds both shards, such as {shards[0]!r}, and the pictures {some(pictures)}. "
            f"For the shards, pass a pattern, such as {pattern!r}. For the pictures, move the shards out of it."
        )


def _holds_image(file: Any, name: str) -> bool:
    start = file.read(16)
    if _SIGNATURE.match(start):
        return True
    found = formats.format_of(start)
    if found not in _SHORT_SIGNATURES:
        return found is not None
    if found == "TIFF" and suffix_of(name):  # Cameras' raw files are TIFFs, of which Pillow reads only a thumbnail.
        return False
    try:
        codecs.read_header(start + file.read(_HEADER_BYTES), codecs.Decoding())
    except BadImage:
        return False
    return True


def _is_packed(names: list[str]) -> bool:
    shown = [name for name in names if not name.startswith(".")]
    return bool(shown) and all(name == MANIFEST or SHARD_NAME.fullmatch(name) for name in shown)


def _keep_images(tree: Tree, is_image: Callable[[str], bool], root: str) -> Tree:
    """Files with an image's extension, and those with an unknown one that begin as an image does."""
    images: Tree = {}
    hidden: list[str] = []
    unknown: list[str] = []
    unreadable: list[str] = []
    suffixes = formats.suffixes()
    for folder, names in tree.items():
        kept = images[folder] = []
        others: list[str] = []
        for name in sorted(names):
            extension = name.rpartition(".")[2].lower()
            if name[0] == ".":
                if extension in suffixes and not name.startswith("._"):  # macOS keeps a file's metadata in "._name"
                    hidden.append(os.path.join(folder, name))
            elif extension in suffixes:
                kept.append(name)
            elif extension not in _COMPANIONS:
                (kept if is_image(os.path.join(folder, name)) else others).append(name)
        converted = {os.path.splitext(name)[0] for name in kept} if others else set()
        for name in others:
            is_converted = os.path.splitext(name)[0] in converted and suffix_of(name) not in _ONCE_ROWS
            is_lost = suffix_of(name) in PHOTOS and not is_converted
            (unreadable if is_lost else unknown).append(os.path.join(folder, name))
    if unreadable:
        raise ValueError(
            f"{root} has pictures that cannot be decoded here: {some(unreadable)}. Convert them, and move them away. "
            "For HEIC, `pip install pillow-heif` is enough."
        )
    _warn(hidden, f"in {root} are hidden, and are left out. Rename them without the leading dot to use them")
    _warn(unknown, f"in {root} are in no known image format, and are left out. Convert any that are pictures")
    return images


def _number_classes(tree: Tree, classes: Sequence[str] | None, root: str) -> tuple[list[str], dict[str, int]]:
    """The class names, and the number of each class folder."""
    folders = sorted({top(folder) for folder in tree})
    filled = {top(folder) for folder, found in tree.items() if found}
    if classes is None:
        empty = [folder for folder in folders if folder not in filled]
        _warn(empty, f"in {root} hold no images, but count as classes. Remove any that are not classes", "folders")
        return [printable(folder) for folder in folders], {folder: i for i, folder in enumerate(folders)}
    numbers = match_classes(sorted(filled), classes, root)
    return list(classes), dict(zip(sorted(filled), numbers, strict=True))


def _paths(root: str, tree: Tree) -> pa.LargeStringArray:
    if files.is_uri(root):
        paths = [files.join_uri(root, os.path.join(folder, name)) for folder, found in tree.items() for name in found]
        return pa.array(paths, pa.large_string())
    prefixes = {folder: os.path.join(root, folder, "") for folder in tree}
    return to_path_array([prefixes[folder] + name for folder, found in tree.items() for name in found])


def _warn(names: list[str], problem: str, kind: str = "files") -> None:
    if names:
        warnings.warn(f"These {kind} {problem}: {some(names)}.", stacklevel=2)
