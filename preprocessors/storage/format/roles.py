"""Give each packed column its role, and each target its declaration."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from preprocessors.storage.format.columns import (
    ARRAY,
    DECLARATIONS,
    IMAGE,
    KEYPOINTS,
    LINKED,
    NULL,
    Column,
    Kind,
)
from preprocessors.storage.options import PackOptions
from preprocessors.storage.writing.pictures import image_kind
from preprocessors.targets import Schema

_ROLES = {kind: role for role, kind in DECLARATIONS.items()}
_NEVER_FILLED = {KEYPOINTS: Kind(ARRAY, pa.float32(), (None, 2)), LINKED: Kind(ARRAY, pa.int64(), (None,))}


def with_roles(columns: Sequence[Column], options: PackOptions) -> list[Column]:
    """The columns that the writer found, as the manifest lists them."""
    targets = options.declared if len(columns) > len(options.columns) else {}  # Without rows there are only images.
    linked = Schema(targets, [column.name for column in columns]).labels

    def finished(column: Column) -> Column:
        if column.name in options.columns:
            return replace(column, role=IMAGE, kind=image_kind(options) if column.kind == NULL else column.kind)
        if column.name not in targets and column.name not in linked:
            return column
        declared = targets.get(column.name)
        role = LINKED if declared is None else _ROLES[type(declared)]
        kind = _NEVER_FILLED[role] if column.kind == NULL else column.kind
        return replace(column, role=role, kind=kind, declaration=declared)

    return list(map(finished, columns))
