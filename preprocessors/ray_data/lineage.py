"""What still holds of a packed dataset's columns after the operations that a Dataset has been through."""

import json
from typing import Any

from ray.data import Dataset

from preprocessors.ray_data import batches, internals
from preprocessors.storage.format.columns import DECLARATIONS
from preprocessors.targets import Declaration
from preprocessors.targets.specs import TargetSpec

TARGETS_KEY = b"tvprep.targets"  # in a schema's metadata
PACKED_SCHEMA = "tvprep.schema"  # in the context, which outlives both the metadata and the plan


def packed_targets(dataset: Dataset) -> dict[str, Declaration]:
    """The targets that it was packed with and still has, by their present names. They are upright."""
    columns = internals.trace(dataset).columns
    targets: dict[str, Declaration] = {}
    for name, (read, old) in columns.items():
        if declared := _declared_in(read.schema).get(old):
            names = {before: now for now, (other, before) in columns.items() if other is read}
            targets[name] = declared.renamed(names.get)
    return targets


def check_none_is_lost(dataset: Dataset) -> None:
    """For a caller who has declared nothing. User code may have renamed targets, or given them another format."""
    traced, packed = internals.trace(dataset), dataset.context.get_config(PACKED_SCHEMA)
    lost: dict[str, Declaration] = {}
    for read in {id(read): read for read in traced.obscured}.values():
        lost |= _declared_in(read.schema) or _declared_in(packed)
    for read in {id(read): read for read, _ in traced.columns.values() if read.datasource is None}.values():
        stored = _declared_in(read.schema)  # it may have been materialised after any operation
        if not (stored and stored.keys() <= {*read.schema.names}) and _may_hold_targets(read.schema, packed):
            lost |= _declared_in(packed)
    if lost:
        raise ValueError(
            f"The data was packed with the targets {lost}, and has been through code that may have changed them. "
            "Declare them as they are now in targets=, or pass targets={} if none is to follow the image."
        )


def _declared_in(schema: Any) -> dict[str, TargetSpec]:
    stored = json.loads((getattr(schema, "metadata", None) or {}).get(TARGETS_KEY, "{}"))
    return {name: DECLARATIONS[role](**fields) for name, (role, fields) in stored.items()}


def _may_hold_targets(schema: Any, packed: Any) -> bool:
    if not (stored := _declared_in(packed)):
        return False
    others, kinds = {*packed.names} - stored.keys(), dict(zip(schema.names, schema.types, strict=True))
    return any(batches.holds_arrays(kinds[name]) for name in kinds.keys() - others)
