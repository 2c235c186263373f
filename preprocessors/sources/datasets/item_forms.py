"""How a dataset arranges the values of its items, so that a `collate_fn` can have them that way again."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from preprocessors.sources.base import Format
from preprocessors.sources.datasets.source import DatasetSource, to_row

OWN_KEYS = {"row_id": "source_row_id"}  # A dict keeps its keys, and gets no "row_id" of ours.
_TRIES = 16


def item_form(source: Format) -> Any:
    """An item, with a column's name in place of each value. None for files, whose rows are a batch's columns."""
    if not isinstance(source, DatasetSource):
        return source.item_form

    def first_form() -> Any:
        for number in range(min(len(source), _TRIES)):
            with contextlib.suppress(Exception):  # which is reported when the row is due
                if (item := source.location[number]) is not None:
                    return form_of(item, source.image_columns)
        return OWN_KEYS

    return source.without_trace(first_form)


def form_of(item: Any, columns: Sequence[str]) -> Any:
    if isinstance(item, Mapping):
        return OWN_KEYS
    if not isinstance(item, tuple | list):
        return columns[0]
    if hasattr(item, "_fields"):
        return type(item)(*item._fields)
    names, members = list(to_row(item, columns)), []
    for value in item:
        is_spread = isinstance(value, Mapping) and list(value) == names[: len(value)]
        members.append({name: names.pop(0) for name in value} if is_spread else names.pop(0))
    return tuple(members) if isinstance(item, tuple) else members
