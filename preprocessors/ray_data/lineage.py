"""What still holds of a packed dataset's columns after the operations that a Dataset has been through."""

import json
from dataclasses import replace
from typing import Any

from ray.data import Dataset

from preprocessors.ray_data import batches, internals
from preprocessors.storage.format.columns import DECLARATIONS
from preprocessors.targets import Boxes, Declaration, KeyPoints

TARGETS_KEY = b"tvprep.targets"  # in a schema's metadata
PACKED_SCHEMA = "tvprep.schema"  # in the context, which outlives both the metadata and the plan


def packed_targets(dataset: Dataset) -> dict[str, Declaration]:
    """The targets that it was packed with and still has, by their present names. They are upright."""
    columns, targets = internals.trace(dataset).columns, {}
    for name, (read, old) in columns.items():
        if declared := _declared_in(read.schema).get(old):
            names = {before: now for now, (other, before) in columns.items() if other is read}
            targets[name] = _renamed(declared, names)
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


def _declared_in(schema: Any) -> dict[str, Declaration]:
    stored = json.loads((getattr(schema, "metadata", None) or {}).get(TARGETS_KEY, "{}"))
    return {name: DECLARATIONS[role](**fields) for name, (role, fields) in stored.items()}


def _may_hold_targets(schema: Any, packed: Any) -> bool:
    if not (stored := _declared_in(packed)):
        return False
    others, kinds = {*packed.names} - stored.keys(), dict(zip(schema.names, schema.types, strict=True))
    return any(batches.holds_arrays(kinds[name]) for name in kinds.keys() - others)


def _renamed(declared: Declaration, names: dict[str, str]) -> Declaration:
    """With its links to the columns that are left."""
    if isinstance(declared, KeyPoints):
        declared = replace(declared, visibility=names.get(declared.visibility or ""))
    if isinstance(declared, Boxes | KeyPoints) and declared.labels is not None:
        return replace(declared, labels=[names[name] for name in declared.labels if name in names])
    if isinstance(declared, Boxes) and names.get("labels", "labels") != "labels":
        return replace(declared, labels=[names["labels"]])
    return declared
