"""The JSON file that makes a folder of shards a dataset. docs/format.md specifies it."""

import base64
import json
import math
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from preprocessors import files
from preprocessors.storage.format.columns import (
    ARRAY,
    DECLARATIONS,
    ENCODED,
    ENCODINGS,
    IMAGE,
    IMAGE_FILE,
    ROLES,
    CellType,
    Column,
)
from preprocessors.storage.format.directory import Directory
from preprocessors.targets import Declaration, Schema

MANIFEST = "tvprep.json"
VERSION = 1
SHARD_NAME = re.compile(r"[0-9-]+-[0-9a-f]{32}\.arrow")
RESTORE = "Copy the dataset again, or pack it again with overwrite=True."


class DatasetError(ValueError):
    """A packed dataset, or a whole shard of it, cannot be used. The message names it, the cause and the remedy."""


class ManifestChanged(DatasetError):
    """It can be parsed, but is not what was written."""


@dataclass(frozen=True)
class ShardInfo:
    file: str
    rows: int
    bytes: int
    digest: str

    def __post_init__(self) -> None:
        if not SHARD_NAME.fullmatch(self.file):
            raise ValueError(f"{self.file!r} is not the name of a shard")
        # A row takes at least its 8-byte checksum, so a manifest cannot make us allocate more than the files hold.
        if not (type(self.rows) is type(self.bytes) is int and 0 < self.rows * 8 < self.bytes < 1 << 48):
            raise ValueError(f"{self.file} cannot have {self.rows!r} rows in {self.bytes!r} bytes")


@dataclass(frozen=True)
class Manifest:
    columns: Sequence[Column]
    shards: Sequence[ShardInfo]
    classes: list[str] | None
    packing: dict[str, Any]  # how it was made, for people

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def nbytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    @property
    def starts(self) -> np.ndarray:
        """Each shard's first row, and then the number of rows."""
        return np.cumsum([0, *(shard.rows for shard in self.shards)], dtype=np.int64)

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest("".join(shard.digest for shard in self.shards).encode())

    @property
    def targets(self) -> dict[str, Declaration]:
        return {column.name: column.declaration for column in self.columns if column.declaration is not None}

    def to_json(self) -> bytes:
        schema = pa.schema([(column.name, column.kind.stored_type) for column in self.columns])
        fields = {
            "format": "tvprep",
            "version": VERSION,
            "rows": self.rows,
            "columns": [_column_fields(column) for column in self.columns],
            "schema": base64.b64encode(schema.serialize()).decode(),
            "classes": self.classes,
            "packing": self.packing,
            "shards": [asdict(shard) for shard in self.shards],
        }
        fields = json.loads(json.dumps(fields))  # as a reader will have them
        return json.dumps(fields | {"checksum": _checksum(fields)}, indent=1).encode() + b"\n"

    @classmethod
    def from_json(cls, text: bytes, where: str) -> "Manifest":
        try:
            return _parse(json.loads(text), where)
        except DatasetError:
            raise
        except (ValueError, TypeError, LookupError, OSError, RecursionError, pa.ArrowException) as error:
            raise DatasetError(f"The manifest {where} is damaged ({error!r}). {RESTORE}") from error


def read_manifest(directory: Directory) -> Manifest:
    """The manifest alone. `open_dataset` also looks for the shards."""
    if not directory.has(MANIFEST):
        refuse_unfinished(directory)
        raise FileNotFoundError(f"{directory} is not a packed dataset: it has no {MANIFEST}. Check the path.")
    return Manifest.from_json(directory.read(MANIFEST), f"{directory}/{MANIFEST}")


def open_dataset(directory: Directory) -> Manifest:
    """The manifest of a dataset whose shards are all there, in full."""
    manifest = read_manifest(directory)
    if files.is_web(directory.path):  # Nothing can be listed there. A shard's size is checked as it is fetched.
        return manifest
    sizes = directory.sizes()
    for shard in manifest.shards:
        check_size(directory, shard, sizes.get(shard.file))
    return manifest


def check_size(directory: Directory, shard: ShardInfo, size: int | None) -> None:
    if size != shard.bytes:
        cause = "is missing" if size is None else f"is cut off or changed: it has {size:,} bytes, not {shard.bytes:,}"
        raise DatasetError(f"The shard {directory}/{shard.file} {cause}. {RESTORE}")


def refuse_unfinished(directory: Directory) -> None:
    """For a folder without a manifest."""
    if files.is_web(directory.path) or directory.is_file:
        return
    if any(SHARD_NAME.fullmatch(name) for name in directory.sizes()):
        raise DatasetError(
            f"{directory} has shards but no {MANIFEST}: packing or copying it did not finish. "
            "Run that again; packing resumes where it stopped."
        )


def refuse_extension_types(serialized_schema: bytes) -> None:
    """pyarrow hands an extension type's metadata to whichever library registered it, and some unpickle it."""
    if b"ARROW:extension" in serialized_schema:
        raise ValueError("it declares an Arrow extension type, which the format does not allow")


def _column_fields(column: Column) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "name": column.name,
        "role": column.role,
        "encoding": column.kind.encoding,
        "nullable": column.nullable,
    }
    if column.declaration is not None:
        fields["declaration"] = asdict(column.declaration)
        if fields["declaration"].get("normalized", False) is None:  # which earlier versions can then read
            del fields["declaration"]["normalized"]
    return fields | {"shape": column.kind.shape} if column.kind.encoding == ARRAY else fields


def _parse(fields: dict[str, Any], where: str) -> Manifest:
    _expect(fields["format"] == "tvprep", "format")
    _refuse_newer("version", fields["version"], (VERSION,), where)
    serialized = base64.b64decode(fields["schema"], validate=True)
    refuse_extension_types(serialized)
    schema = pa.ipc.read_schema(pa.py_buffer(serialized))
    columns = [_parse_column(entry, field, where) for entry, field in zip(fields["columns"], schema, strict=True)]
    _expect(len(set(schema.names)) == len(columns), "column names")
    shards = [ShardInfo(entry["file"], entry["rows"], entry["bytes"], entry["digest"]) for entry in fields["shards"]]
    _expect(all(shard.file.endswith(f"-{shard.digest}.arrow") for shard in shards), "digests")
    classes = fields["classes"]
    _expect(classes is None or (type(classes) is list and all(type(name) is str for name in classes)), "classes")
    manifest = Manifest(columns, shards, classes, dict(fields["packing"]))
    _expect(manifest.rows == fields["rows"], "number of rows")
    Schema(manifest.targets, schema.names)  # The columns that they name are there.
    if "checksum" in fields and fields["checksum"] != _checksum(fields):
        raise ManifestChanged(f"The manifest {where} is damaged or was edited: its checksum is wrong. {RESTORE}")
    return manifest


def _checksum(fields: dict[str, Any]) -> str:
    """Of what the shards themselves cannot confirm."""
    covered = [fields[key] for key in ("columns", "schema", "classes", "packing")]
    covered.append([shard["digest"] for shard in fields["shards"]])
    return xxhash.xxh3_64_hexdigest(json.dumps(covered, sort_keys=True, separators=(",", ":")).encode())


def _parse_column(entry: dict[str, Any], field: pa.Field, where: str) -> Column:
    role, encoding = entry["role"], entry["encoding"]
    _refuse_newer("column role", role, ROLES, where)
    _refuse_newer("column encoding", encoding, ENCODINGS, where)
    if encoding == ARRAY:
        _expect(pa.types.is_struct(field.type) and pa.types.is_large_list(field.type["data"].type), field.name)
        kind = CellType(ARRAY, field.type["data"].type.value_type, tuple(entry["shape"]))
        _expect(kind.is_numeric and all(n is None or (type(n) is int and n >= 0) for n in kind.shape), field.name)
        _expect(len(kind.shape) < 64 and math.prod(n or 1 for n in kind.shape) < 1 << 48, field.name)
    else:
        kind = IMAGE_FILE if encoding == ENCODED else CellType(encoding, field.type)
    _expect(entry["name"] == field.name and kind.stored_type == field.type, field.name)
    if role == IMAGE and encoding != ENCODED:
        _expect(encoding == ARRAY and len(kind.shape) in (3, 4), field.name)
    declaration = DECLARATIONS[role](**entry["declaration"]) if role in DECLARATIONS else None
    return Column(field.name, role, kind, bool(entry["nullable"]), declaration)


def _refuse_newer(what: str, value: object, known: Sequence[object], where: str) -> None:
    if value not in known:
        raise DatasetError(f"The manifest {where} has {what} {value!r}, which this tvprep cannot read. Upgrade tvprep.")


def _expect(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"invalid {what}")
