"""Find the samples in a tar file, and where their members lie."""

import posixpath
import re
import tarfile
from typing import Any, BinaryIO

import numpy as np

from preprocessors import files
from preprocessors.sources.shards.contents import Contents
from preprocessors.storage.format.manifest import DatasetError

BLOCK = tarfile.BLOCKSIZE
# A member is its first block and its size. No data lies in block 0, so there the size says why there is none.
ABSENT, BROKEN_LINK, SPARSE, TOO_LARGE, TWICE = range(5)
_SAMPLE = re.compile(r"((?:.*/|)[^./][^./]*)\.([^/]*)", re.DOTALL)  # WebDataset's key, and all suffixes
_NO_SAMPLE = re.compile(r"(?:^|/)\.[^/]*$|^__[^/]*__(?:$|/)|(?:^|/)__MACOSX/")
_MOST_SUFFIXES = 256
_MOST_HEADER_BYTES = 1 << 24
_MOST_LINKS = 8  # in a chain
_CHUNK = 1 << 20


class _Bounded:
    """tarfile reads as much as a damaged header asks for."""

    def __init__(self, file: BinaryIO) -> None:
        self._read, self.seek, self.tell = file.read, file.seek, file.tell

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _MOST_HEADER_BYTES:
            raise tarfile.ReadError("a header is too long")
        return self._read(count)


def index_tar(file: BinaryIO, size: int, name: str) -> Contents:
    """The body has uint32 (rows, suffixes, 2) for the members, the uint32 end of each key, and the keys."""
    members = _members(file, size, name)
    rows: dict[str, int] = {}
    keys: list[bytes] = []
    suffixes: dict[str, int] = {}
    cells: dict[tuple[int, int], tuple[int, int]] = {}
    odd = []
    for path, span in members:
        if _NO_SAMPLE.search(path):
            continue
        if (match := _SAMPLE.fullmatch(path)) is None:
            odd.append(path)
            continue
        key, column = match[1], suffixes.setdefault(match[2].lower(), len(suffixes))
        row = rows.get(key)
        if row is None or ((row, column) in cells and row < len(keys) - 1):  # A key may be used again later on.
            row = rows[key] = len(keys)
            keys.append(key.encode(errors="backslashreplace"))
        cells[row, column] = (0, TWICE) if (row, column) in cells else span
    if len(suffixes) > _MOST_SUFFIXES:
        raise DatasetError(
            f"The members of {name} have {len(suffixes):,} suffixes, such as {list(suffixes)[-1]!r}. A sample's key "
            "ends at the first dot in its name, so write the shards without other dots."
        )
    table = np.zeros((len(keys), len(suffixes), 2), "<u4")
    if cells:
        table[tuple(np.array(list(cells)).T)] = list(cells.values())
    ends = np.cumsum(list(map(len, keys)), dtype="<u4")
    gaps = [suffix for suffix, column in suffixes.items() if not table[:, column].any(axis=1).all()]
    summary = {"pieces": [len(keys)], "suffixes": list(suffixes), "gaps": gaps, "odd": odd[:3]}
    return Contents(summary, b"".join([table.tobytes(), ends.tobytes(), *keys]))


def _members(file: BinaryIO, size: int, name: str) -> list[tuple[str, tuple[int, int]]]:
    if size > BLOCK << 32:
        raise DatasetError(f"{name} has {size:,} bytes, over the limit of 2 TiB. Split it into smaller shards.")
    found: list[tuple[str, Any]] = []  # with a span, or the path that a link leads to
    end = 0
    try:
        tar: Any = tarfile.TarFile(fileobj=_Bounded(file), encoding="utf-8")  # type: ignore[arg-type]
        while (member := tar.next()) is not None:
            tar.members.clear()
            path = member.name[2:] if member.name.startswith("./") else member.name
            if member.size < 0:
                raise tarfile.ReadError("a size is negative")
            if member.issparse():
                found.append((path, (0, SPARSE)))
            elif member.isreg():
                fits = member.size < files.MAX_FILE_BYTES
                found.append((path, (member.offset_data // BLOCK, member.size) if fits else (0, TOO_LARGE)))
            elif member.issym() or member.islnk():
                folder = posixpath.dirname(path) if member.issym() else ""
                found.append((path, posixpath.normpath(posixpath.join(folder, member.linkname))))
            end = tar.offset
    except (tarfile.TarError, ValueError, OverflowError, RecursionError) as error:
        if end + BLOCK <= size:
            raise _damaged(name, found, str(error)) from error
    # tarfile takes a cut, or a damaged header, for the end.
    if end + BLOCK > size:
        where = f"at or after {found[-1][0]!r}" if found else "before its first member"
        raise DatasetError(f"The shard {name} is cut off {where}, at {size:,} bytes. Download or write it again.")
    file.seek(end)
    while rest := file.read(_CHUNK):
        if rest.count(0) < len(rest):
            raise _damaged(name, found, "what follows is neither a header nor the end, as when tars are joined by cat")
    if any(isinstance(span, str) for _, span in found):
        by_path = {posixpath.normpath(path): span for path, span in found}
        for _ in range(_MOST_LINKS):
            found = [(path, by_path.get(span, span) if isinstance(span, str) else span) for path, span in found]
    return [(path, (0, BROKEN_LINK) if isinstance(span, str) else span) for path, span in found]


def _damaged(name: str, found: list[tuple[str, Any]], cause: str) -> DatasetError:
    if not found:
        return DatasetError(f"{name} is no plain tar file ({cause}). If it is compressed, decompress it.")
    return DatasetError(f"The shard {name} is damaged after {found[-1][0]!r}: {cause}. Download or write it again.")
