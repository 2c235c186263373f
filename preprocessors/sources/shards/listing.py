"""Find the tar or Parquet files that a folder, a pattern or a list names."""

import contextlib
import fnmatch
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import quote

from pyarrow import fs

from preprocessors import files
from preprocessors.files.uris import parse
from preprocessors.sources.shared.classes import some
from preprocessors.sources.shared.walking import is_image_name, is_junk_folder, walk

TAR, PARQUET = ".tar", ".parquet"
_COMPRESSED = ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"
_SUFFIXES = TAR, PARQUET, *_COMPRESSED
_BRACES, _RANGE, _WILD = re.compile(r"\{([^{}]*)\}"), re.compile(r"([0-9]+)\.\.([0-9]+)"), re.compile(r"[*?[]")
_MOST_NAMES = 10_000_000  # from one pattern
_WORTH_LISTING = 16  # names in one remote folder
_LEVELS_PEEKED = 4
REQUESTS = 32  # at once, to an object store
# The words by which Hugging Face tells a repository's splits apart.
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val(?:id(?:ation)?)?|dev)|(test(?:ing)?|eval(?:uation)?))(?![a-z])")


class ShardFile(NamedTuple):
    path: str  # absolute, or a URI
    size: int
    mtime: int | None  # in nanoseconds

    def __str__(self) -> str:
        return files.shown(self.path)


class Listing(NamedTuple):
    location: str | list[str]  # from which another process can list them again
    suffix: str
    shards: list[ShardFile]


def list_shards(source: Any, filesystem: files.FileSystem = None) -> Listing | None:
    """None if `source` is something else. A path has been mounted already."""
    if is_list_of_shards(source):
        paths = [files.absolute(files.mount(path, filesystem)) for path in source]
        return _listing(paths, _named(paths))
    if not isinstance(source, str):
        return None
    path = files.absolute(source)
    system, inner = files.locate(path)
    if _names_shards(path) and (files.is_web(path) or _info(system, inner).type != fs.FileType.Directory):
        return _listing(path, _named([path]))
    found = [] if files.is_web(path) else _in_folder(system, inner)
    return _listing(path, [_shard(path, info) for info in _one_dataset(found, inner, path)]) if found else None


def is_list_of_shards(source: Any) -> bool:
    return isinstance(source, list | tuple) and bool(source) and all(map(_names_shards, source))


def _names_shards(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and files.shown(path).lower().endswith(_SUFFIXES)


def _listing(location: str | list[str], shards: list[ShardFile]) -> Listing:
    names = list(map(str, shards))
    if packed := [name for name in names if name.lower().endswith(_COMPRESSED)]:
        raise ValueError(
            f"{packed[0]} is compressed as a whole, so its rows cannot be read in a shuffled order. Decompress the "
            "shards to .tar files, as gunzip does. Their images are compressed already, so they grow little."
        )
    if len(kinds := {posixpath.splitext(name)[1].lower() for name in names}) > 1:
        raise ValueError(
            f"There are both tar and Parquet files among {some(names)}. Choose with a pattern, such as '*.tar'."
        )
    return Listing(location, kinds.pop(), shards)


def _shard(origin: str, info: fs.FileInfo) -> ShardFile:
    """A file in the same store as `origin`."""
    if (uri := parse(origin)) is None:
        return ShardFile(info.path, info.size, info.mtime_ns)
    outside = len(files.locate(origin)[1]) - len(uri.inner.rstrip("/"))  # the bucket, which the host stands for
    path = quote(f"/{info.path}"[outside + 1 :], errors="surrogateescape")
    return ShardFile(str(uri._replace(path=path)), info.size, info.mtime_ns)


def _info(system: fs.FileSystem, inner: str) -> fs.FileInfo:
    return files.retrying(system.get_file_info)(inner)


def _entries(system: fs.FileSystem, folder: str, recursive: bool = False) -> list[fs.FileInfo]:
    found = _info(system, fs.FileSelector(folder, allow_not_found=True, recursive=recursive))
    return sorted(found, key=lambda info: info.path)


def _named(patterns: list[str]) -> list[ShardFile]:
    """In the order given. A file that is named twice is read twice."""
    names: list[tuple[str, fs.FileSystem, str]] = []
    known: dict[tuple[int, str], fs.FileInfo] = {}
    for pattern in patterns:
        system, inner = files.locate(pattern)
        is_literal = isinstance(system, fs.LocalFileSystem) and os.path.isfile(inner)
        for name in [inner] if is_literal else _expanded(inner):
            if is_literal or not _WILD.search(name) or files.is_web(pattern):
                names.append((pattern, system, name))
                continue
            if not (matches := list(_matching(system, name))):
                raise FileNotFoundError(f"No file matches {files.shown(pattern)}. Check the pattern.")
            known |= {(id(system), info.path): info for info in matches}
            names += [(pattern, system, info.path) for info in matches]

    by_folder = defaultdict(list)
    for _, system, name in names:
        if (id(system), name) not in known and files.is_object_store(system):
            by_folder[id(system), posixpath.dirname(name)].append(system)
    for (store, folder), systems in by_folder.items():
        if len(systems) >= _WORTH_LISTING:  # One request lists a thousand files.
            with contextlib.suppress(OSError):  # A bucket may be open to reading alone.
                known |= {(store, info.path): info for info in _entries(systems[0], folder)}

    def shard(pattern: str, system: fs.FileSystem, name: str) -> ShardFile:
        info = known.get((id(system), name)) or _info(system, name)
        if not info.is_file:
            raise FileNotFoundError(f"The file {_shard(pattern, info)} does not exist. Check the path.")
        return _shard(pattern, info)

    if not any(map(files.is_uri, patterns)):
        return [shard(*name) for name in names]
    with ThreadPoolExecutor(REQUESTS) as pool:
        return list(pool.map(shard, *zip(*names, strict=True)))


def _expanded(pattern: str) -> list[str]:
    """The names that braces stand for in a shell and in WebDataset: {000..099} and {a,b}."""
    match = next((m for m in _BRACES.finditer(pattern) if "," in m[1] or _RANGE.fullmatch(m[1])), None)
    if match is None:
        return [pattern]
    choices: Any = match[1].split(",")
    width, ends = 0, _expanded(pattern[match.end() :])
    if numbers := _RANGE.fullmatch(match[1]):
        first, last = map(int, numbers.groups())
        width = max(len(end) if end.startswith("0") else 0 for end in numbers.groups())
        choices = range(first, last + 1) if first <= last else range(first, last - 1, -1)
    if len(choices) * len(ends) > _MOST_NAMES:
        raise ValueError(f"{match[0]} stands for more than {_MOST_NAMES:,} files. Check the pattern.")
    return [f"{pattern[: match.start()]}{str(choice).zfill(width)}{end}" for choice in choices for end in ends]


def _matching(system: fs.FileSystem, pattern: str) -> Iterator[fs.FileInfo]:
    """As `glob`, where ** stands for any number of folders."""

    def fits(names: list[str], parts: list[str]) -> bool:
        if not names or not parts:
            return not names and not parts
        is_shown = not names[0].startswith(".") or parts[0].startswith(".")
        if parts[0] == "**":
            return fits(names, parts[1:]) or (is_shown and fits(names[1:], parts))
        return (
            is_shown
            and (names[0] == parts[0] or fnmatch.fnmatchcase(names[0], parts[0]))
            and fits(names[1:], parts[1:])
        )

    parts = pattern.split("/")
    first = next(i for i, part in enumerate(parts) if _WILD.search(part))
    for info in _entries(system, "/".join(parts[:first]), recursive=first < len(parts) - 1):
        if info.type != fs.FileType.Directory and fits(info.path.split("/"), parts):
            yield info


def _in_folder(system: fs.FileSystem, root: str) -> list[fs.FileInfo]:
    """Nothing where there are loose images, which are then the rows."""
    found: dict[str, Any] = {}
    folder, local = root, isinstance(system, fs.LocalFileSystem)
    for _ in range(_LEVELS_PEEKED):  # A look down the first subfolders spares a folder of images a second listing.
        found, below = {}, []
        for path, is_folder, info in _children(system, folder):
            if is_folder:
                below.append(path)
            elif is_image_name(path):
                return []
            else:
                found[path] = info
        if not below:
            break
        folder = min(below)
    if folder != root and local:
        found = dict.fromkeys(os.path.join(root, inner, name) for inner, names in walk(root).items() for name in names)
    elif folder != root:
        found = {info.path: info for info in _entries(system, root, recursive=True) if info.is_file}
    paths = sorted(path for path in found if not any(map(is_junk_folder, path[len(root) :].split("/"))))
    if any(map(is_image_name, paths)):
        return []
    infos = [found[path] or _info(system, path) for path in paths if path.lower().endswith(_SUFFIXES)]
    if gone := [info.path for info in infos if not info.is_file]:
        raise FileNotFoundError(f"{gone[0]} is a link to a file that does not exist. Restore that, or remove the link.")
    return infos


def _children(system: fs.FileSystem, folder: str) -> Iterator[tuple[str, bool, fs.FileInfo | None]]:
    """The path of each that is not hidden, and whether it is a folder. Local ones come without a look at each."""
    if not isinstance(system, fs.LocalFileSystem):
        with contextlib.suppress(NotADirectoryError):
            yield from ((i.path, not i.is_file, i) for i in _entries(system, folder) if not is_junk_folder(i.base_name))
    elif os.path.isdir(folder):
        with os.scandir(folder) as entries:
            yield from ((each.path, os.path.isdir(each), None) for each in entries if not is_junk_folder(each.name))


def _one_dataset(found: list[fs.FileInfo], root: str, folder: str) -> list[fs.FileInfo]:
    tars = {info.path.removesuffix(TAR) for info in found if info.path.endswith(TAR)}
    # img2dataset writes a table of what it tried to download beside each shard.
    found = [info for info in found if info.path.removesuffix(PARQUET) not in tars]
    splits = {}
    for name in (info.path[len(root) :].lstrip("/") for info in reversed(found)):
        if words := list(_SPLIT.finditer(name.lower())):
            splits[words[-1].lastindex] = name
    if len(splits) > 1:
        first = splits[min(splits, key=lambda split: split or 0)]
        example = re.sub(r"(?<![a-z])[0-9][^/]*(?=\.[a-z]+$)", "*", first)
        raise ValueError(
            f"{files.shown(folder)} holds several splits, such as {some(list(splits.values()))}. Choose one with a "
            f"pattern, such as '{files.shown(folder)}/{example}', or take them all with '**/*' for the name."
        )
    return found
