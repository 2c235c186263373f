"""Claim a folder for a new dataset, and make its shards a dataset in one step."""

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace

from filelock import FileLock, Timeout

from preprocessors.errors import BadRowError
from preprocessors.storage.columns import IMAGE, LABEL, NULL, Column
from preprocessors.storage.directory import TEMPORARY, Directory
from preprocessors.storage.manifest import MANIFEST, SHARD_NAME, Manifest, check_size
from preprocessors.storage.options import PackOptions
from preprocessors.storage.pictures import image_kind
from preprocessors.storage.writer import RECEIPT, Part

_LOCK = ".lock"
_log = logging.getLogger("tvprep")


@contextlib.contextmanager
def claim(path: str | os.PathLike[str], overwrite: bool) -> Iterator[Directory]:
    """A folder that shards may be written to. Object stores have no locks, so only a local one is locked."""
    directory = Directory(path)
    _check_free(directory, overwrite)
    if directory.remote:
        yield directory
        return
    is_new = not os.path.exists(directory.path)
    os.makedirs(directory.path, exist_ok=True)
    lock = FileLock(f"{directory.path}/{_LOCK}")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise FileExistsError(f"Another process is packing to {directory}. Wait for it, or use another path.") from None
    try:
        _check_free(directory, overwrite)  # The lock's last holder may have just finished.
        for name in directory.sizes():
            if name.startswith(TEMPORARY):
                directory.delete(name)
        yield directory
    finally:
        directory.delete(_LOCK)
        lock.release()
        if is_new and not directory.sizes():
            os.rmdir(directory.path)


def _check_free(directory: Directory, overwrite: bool) -> None:
    if directory.is_file:
        raise FileExistsError(f"{directory} is a file, but a packed dataset is a folder. Use another path.")
    names = directory.sizes()
    if MANIFEST in names:
        if not overwrite:
            raise FileExistsError(f"{directory} already holds a dataset. Pass overwrite=True to replace it.")
    elif others := [name for name in names if not name.startswith(".") and not SHARD_NAME.fullmatch(name)]:
        raise FileExistsError(f"{directory} holds other files, such as {min(others)!r}. Pack to a new or empty folder.")


def commit(directory: Directory, parts: Sequence[Part], options: PackOptions) -> None:
    """Write the manifest for `parts`, and only then remove an older dataset's shards."""
    shards = [shard for part in parts for shard in part.shards]
    skipped = sum(part.skipped for part in parts)
    if skipped and not shards:
        raise BadRowError(f"All {skipped} rows are bad, so nothing was packed. The log gives each one's cause.")
    sizes = directory.sizes()
    for shard in shards:  # A writer on another machine may have used a folder of its own by the same name.
        check_size(directory, shard, sizes.get(shard.file))
    columns = _merge_columns([part for part in parts if part.shards], options)
    classes = _merge_classes(parts) if any(column.name == LABEL for column in columns) else None
    packing = {name: getattr(options, name) for name in ("max_side", "quality", "raw", "mode", "exif")}
    manifest = Manifest(columns, shards, classes, packing | {"skipped": skipped})
    directory.write(MANIFEST, lambda file: file.write(manifest.to_json()))

    for name in sizes.keys() - {shard.file for shard in shards}:
        if SHARD_NAME.fullmatch(name) or name.startswith((RECEIPT, TEMPORARY)):
            directory.delete(name)
    if skipped:
        _log.warning("Packed %d rows to %s, and skipped %d bad ones.", manifest.rows, directory, skipped)


def _merge_columns(parts: Sequence[Part], options: PackOptions) -> list[Column]:
    columns = list(parts[0].columns) if parts else [Column(name, IMAGE, NULL) for name in options.columns]
    start = 0
    for part in parts:
        where = f"From row {start} on"
        names, expected = [column.name for column in part.columns], [column.name for column in columns]
        if names != expected:
            raise ValueError(f"{where} the fields are {names}, but before they are {expected}. Make them the same.")
        columns = [a.including(b.kind, where, b.nullable) for a, b in zip(columns, part.columns, strict=True)]
        start += sum(shard.rows for shard in part.shards)
    return [
        replace(c, role=IMAGE, kind=image_kind(options) if c.kind == NULL else c.kind)
        if c.name in options.columns
        else c
        for c in columns
    ]


def _merge_classes(parts: Sequence[Part]) -> list[str] | None:
    named = [part.classes for part in parts if part.classes is not None]
    if any(classes != named[0] for classes in named):
        raise ValueError("Parts of the dataset number their classes differently. Pass classes= to renumber them.")
    return named[0] if named else None
