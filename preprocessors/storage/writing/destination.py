"""Claim a folder for a new dataset, and make its shards a dataset in one step."""

import contextlib
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
from filelock import FileLock, Timeout

from preprocessors import files
from preprocessors.errors import BadRowError
from preprocessors.storage.format.columns import ARRAY, IMAGE, KEYPOINTS, LABEL, LINKED, NULL, ROLE_OF, CellType, Column
from preprocessors.storage.format.directory import TEMPORARY, Directory
from preprocessors.storage.format.manifest import MANIFEST, SHARD_NAME, Manifest, ShardInfo, check_size
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import image_kind
from preprocessors.storage.writing.writer import RECEIPT, WrittenPart
from preprocessors.targets import Schema

_LOCK = ".lock"
_REMOVALS_AT_ONCE = 64  # Each shard has a receipt, whose removal takes four requests.
_TICKET = re.compile(r"\.writer-([0-9]{9})-[0-9a-f]{32}")
# After a ticket: the manifest that its holder is about to publish, and the shards that it is about to remove.
_CLOSING, _REMOVING = ".closing", ".removing"
_NEVER_FILLED = {KEYPOINTS: CellType(ARRAY, pa.float32(), (None, 2)), LINKED: CellType(ARRAY, pa.int64(), (None,))}
_log = logging.getLogger("tvprep")


class Destination(Directory):
    """A folder that one writer has claimed. In an object store, it holds the claim while its ticket is there."""

    def __init__(self, path: str | os.PathLike[str], overwrite: bool) -> None:
        super().__init__(path)
        self.overwrite = overwrite
        self.ticket: str | None = None

    def check_claim(self) -> None:
        if self.ticket and not self.has(self.ticket):
            raise _taken_over(self)

    def write(self, name: str, fill: Callable[[pa.NativeFile], object]) -> int:
        self.check_claim()
        return super().write(name, fill)


@contextlib.contextmanager
def claim(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Destination]:
    """A folder that this writer alone may write shards to."""
    directory = Destination(path, overwrite)
    _check_free(directory, overwrite)
    with _ticket(directory) if directory.remote else _lock(directory):
        _check_free(directory, overwrite)  # Another writer may have just finished.
        for name in directory.sizes():
            if name.startswith(TEMPORARY):
                directory.delete(name)
        yield directory


@contextlib.contextmanager
def _lock(directory: Directory) -> Iterator[None]:
    is_new = not os.path.exists(directory.path)
    os.makedirs(directory.path, exist_ok=True)
    lock = FileLock(f"{directory.path}/{_LOCK}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another process is packing to {directory}. Wait for it, or use another path.") from None
    try:
        yield
    finally:
        directory.delete(_LOCK)
        lock.release()
        if is_new and not directory.sizes():
            with contextlib.suppress(OSError):  # The next writer may be there already.
                os.rmdir(directory.path)


@contextlib.contextmanager
def _ticket(directory: Destination) -> Iterator[None]:
    """An object store has no lock that ends with its process, and cannot tell a dead writer from a slow one.

    So the latest writer takes over: it draws the highest ticket and removes the others, whose holders then stop.
    A request of theirs may still be on its way, for any length of time. `_publish` and `_out_of_reach` see to those.
    """
    if not files.is_object_store(system := directory.system) and not directory.sizes():
        system.create_dir(directory.inner)
    last = max((int(match[1]) for name in directory.sizes() if (match := _TICKET.fullmatch(name))), default=0)
    ticket = f".writer-{last + 1:09}-{uuid.uuid4().hex}"
    try:
        directory.write(ticket, lambda file: file.write(b"\n"))
        directory.ticket = ticket
        tickets = [name for name in directory.sizes() if _TICKET.fullmatch(name)]
        if max(tickets, default=None) != ticket:
            raise _taken_over(directory)
        for name in set(tickets) - {ticket}:
            directory.delete(name)
        for name in _earlier(directory.sizes(), _CLOSING, ticket):  # Listed only now that no more can be published.
            directory.delete(name)
        yield
    finally:
        with contextlib.suppress(OSError):  # A ticket that stays stops nobody.
            directory.delete(ticket + _CLOSING)
            directory.delete(ticket)


def _earlier(names: Iterable[str], suffix: str, ticket: str) -> list[str]:
    """The notices of writers before the one with this ticket."""
    return [name for name in names if name.endswith(suffix) and _TICKET.match(name) and name < ticket]


def _taken_over(directory: Directory) -> FileExistsError:
    return FileExistsError(
        f"Another process has begun packing to {directory}. Leave it to that one, or use another path."
    )


def _check_free(directory: Directory, overwrite: bool) -> None:
    if directory.is_file:
        raise FileExistsError(f"{directory} is a file, but a packed dataset is a folder. Use another path.")
    names = directory.sizes()
    if MANIFEST in names:
        if not overwrite:
            raise FileExistsError(f"{directory} already holds a dataset. Pass overwrite=True to replace it.")
    elif others := [name for name in names if not name.startswith(".") and not SHARD_NAME.fullmatch(name)]:
        raise FileExistsError(f"{directory} holds other files, such as {min(others)!r}. Pack to a new or empty folder.")


def commit(directory: Destination, parts: Sequence[WrittenPart], options: PackOptions) -> None:
    """Write the manifest for `parts`, and only then remove an older dataset's shards."""
    shards = [shard for part in parts for shard in part.shards]
    skipped = sum(part.skipped for part in parts)
    if skipped and not shards:
        raise BadRowError(f"All {skipped} rows are bad, so nothing was packed. The log gives each one's cause.")
    named = [part.classes for part in parts if part.classes is not None]
    if any(classes != named[0] for classes in named):
        raise ValueError("Parts of the dataset number their classes differently. Pass classes= to renumber them.")
    sizes = directory.sizes()
    directory.check_claim()
    if MANIFEST in sizes:  # The writer that this one took over from may have been finishing just then.
        _check_free(directory, directory.overwrite)
    for shard in shards:  # A writer on another machine may have used a folder of its own by the same name.
        check_size(directory, shard, sizes.get(shard.file))
    listed = _out_of_reach(directory, shards, _earlier(sizes, _REMOVING, directory.ticket or ""))
    columns = _merge_columns([part for part in parts if part.shards], options)
    classes = named[0] if named and (options.targets or any(c.name in (LABEL, "labels") for c in columns)) else None
    packing = {name: getattr(options, name) for name in ("max_side", "quality", "raw")}
    packing |= {"mode": options.decoding.mode} | ({"read_as": options.read_as} if options.read_as else {})
    manifest = Manifest(columns, listed, classes, packing | {"exif": options.decoding.exif, "skipped": skipped})
    text = manifest.to_json()
    directory.check_manifest_size(MANIFEST, len(text))
    _publish(directory, text)
    _tidy(directory, sizes.keys() - {shard.file for shard in listed})
    if skipped:
        _log.warning("Packed %d rows to %s, and skipped %d bad ones.", manifest.rows, directory, skipped)


def _publish(directory: Destination, manifest: bytes) -> None:
    """pyarrow has no conditional write. But a late copy fails once a later writer has removed what it copies."""
    name = directory.ticket + _CLOSING if directory.ticket else MANIFEST
    directory.write(name, lambda file: file.write(manifest))
    if directory.ticket:
        directory.check_claim()
        try:
            directory.copy(name, MANIFEST, keep=False)
        finally:
            directory.check_claim()


def _out_of_reach(directory: Destination, shards: list[ShardInfo], notices: list[str]) -> list[ShardInfo]:
    """These shards, under other names where an earlier writer's request to remove one may still arrive."""
    doomed: set[str] = set()
    for notice in notices:
        try:
            doomed.update(directory.read(notice).decode().split())
        except FileNotFoundError:  # Its writer has just finished, so it is no longer known what it removed.
            doomed.update(shard.file for shard in shards)
    prefix = f"{uuid.uuid4().int % 10**12}-"
    for shard in shards:
        if shard.file in doomed:
            directory.copy(shard.file, prefix + shard.file)
    return [replace(shard, file=prefix + shard.file) if shard.file in doomed else shard for shard in shards]


def _tidy(directory: Destination, unlisted: set[str]) -> None:
    """Remove what writers have left among these files. Their notices stay, since nobody knows that they are dead."""
    shards = sorted(filter(SHARD_NAME.fullmatch, unlisted))
    notices = [directory.ticket + _REMOVING] if shards and directory.ticket else []
    for notice in notices:
        directory.write(notice, lambda file: file.write("\n".join(shards).encode()))

    def remove(name: str) -> None:
        if not directory.ticket or directory.has(directory.ticket):  # Otherwise a later writer may need this file.
            directory.delete(name)

    with ThreadPoolExecutor(_REMOVALS_AT_ONCE if directory.remote else 1, "tvprep-tidy") as pool:
        list(pool.map(remove, [*shards, *(name for name in unlisted if name.startswith((RECEIPT, TEMPORARY)))]))
    for notice in notices:  # Every request has been answered.
        directory.delete(notice)
    directory.check_claim()


def _merge_columns(parts: Sequence[WrittenPart], options: PackOptions) -> list[Column]:
    columns = list(parts[0].columns) if parts else [Column(name, IMAGE, NULL) for name in options.columns]
    start = 0
    for part in parts:
        where = f"From row {start} on"
        names, expected = [column.name for column in part.columns], [column.name for column in columns]
        if names != expected:
            raise ValueError(f"{where} the fields are {names}, but before they are {expected}. Make them the same.")
        columns = [a.including(b.kind, where, b.nullable) for a, b in zip(columns, part.columns, strict=True)]
        start += sum(shard.rows for shard in part.shards)
    return _with_roles(columns, options)


def _with_roles(columns: Sequence[Column], options: PackOptions) -> list[Column]:
    """The columns that the writer found, as the manifest lists them."""
    targets = options.declared if len(columns) > len(options.columns) else {}  # Without rows there are only images.
    linked = Schema(targets, [column.name for column in columns]).labels

    def finished(column: Column) -> Column:
        if column.name in options.columns:
            return replace(column, role=IMAGE, kind=image_kind(options) if column.kind == NULL else column.kind)
        if column.name not in targets and column.name not in linked:
            return column
        declared = targets.get(column.name)
        role = LINKED if declared is None else ROLE_OF[type(declared)]
        kind = _NEVER_FILLED[role] if column.kind == NULL else column.kind
        return replace(column, role=role, kind=kind, declaration=declared)

    return list(map(finished, columns))
