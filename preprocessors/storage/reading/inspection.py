"""Say what a packed dataset holds, and whether it is whole."""

import os
from typing import Any

from preprocessors.files import FileSystem
from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import VERSION, DatasetError, ManifestChanged, open_dataset, read_manifest
from preprocessors.storage.format.shards import ShardReader, damage
from preprocessors.storage.progress import progress_bar


def describe(path: str | os.PathLike[str], *, filesystem: FileSystem = None) -> dict[str, Any]:
    """The rows, size, columns and classes of the pack at `path`, on `filesystem`."""
    directory = Directory(path, filesystem)
    manifest = open_dataset(directory)
    return {
        "path": str(directory),
        "version": VERSION,
        "rows": manifest.rows,
        "shards": len(manifest.shards),
        "bytes": manifest.nbytes,
        "fingerprint": manifest.fingerprint,
        "classes": manifest.classes,
        "columns": {c.name: {"role": c.role, "type": str(c.kind), "nullable": c.nullable} for c in manifest.columns},
        "targets": {name: repr(declared) for name, declared in manifest.targets.items()},
        "packing": manifest.packing,
    }


def verify(path: str | os.PathLike[str], progress: bool = True, *, filesystem: FileSystem = None) -> list[str]:
    """A message for each damaged part of the pack at `path`, on `filesystem`. `progress` shows a bar."""
    directory = Directory(path, filesystem)
    try:
        manifest = read_manifest(directory)
    except ManifestChanged as error:
        return [str(error)]
    layout, problems = BufferLayout(manifest.columns), []
    with progress_bar("Verifying", manifest.rows, progress) as advance:
        for info, start in zip(manifest.shards, manifest.starts, strict=False):
            try:
                damaged = ShardReader.open(directory, info, layout).damaged(0, info.rows)
                problems += [f"Row {start + row}: {damage(info)}" for row in damaged]
            except DatasetError as error:
                problems.append(str(error))
            advance(info.rows)
    return problems
