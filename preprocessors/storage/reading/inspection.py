"""Say what a packed dataset holds, and whether it is whole."""

import os
from typing import Any

from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import Layout
from preprocessors.storage.format.manifest import VERSION, DatasetError, open_dataset, read_manifest
from preprocessors.storage.format.shards import Shard, damage
from preprocessors.storage.progress import progress_bar


def describe(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Facts from the manifest, as plain JSON values. No row is read."""
    directory = Directory(path)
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


def verify(path: str | os.PathLike[str], progress: bool = True) -> list[str]:
    """Check every row. Returns a message for each damaged shard or row, so nothing if all is well."""
    directory = Directory(path)
    manifest = read_manifest(directory)
    layout, problems = Layout(manifest.columns), []
    with progress_bar("Verifying", manifest.rows, progress) as advance:
        for info, start in zip(manifest.shards, manifest.starts, strict=False):
            try:
                damaged = Shard.open(directory, info, layout).damaged(0, info.rows)
                problems += [f"Row {start + row}: {damage(info)}" for row in damaged]
            except DatasetError as error:
                problems.append(str(error))
            advance(info.rows)
    return problems
