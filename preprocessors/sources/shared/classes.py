"""Class names and their numbers."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors.sources.shared.checking import NotARow
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.writing.rows import Row

LARGEST_LABEL = 100_000  # Class names are a list with a place for every number.
_PLACEHOLDER = re.compile(r"__unused_[0-9]+__")


def match_classes(names: Sequence[str], classes: Sequence[str], where: str) -> list[int]:
    """The place in `classes` of each name. Accents match however they are encoded, as macOS encodes them otherwise."""
    if isinstance(classes, str) or not all(isinstance(name, str) for name in classes):
        raise TypeError(f"classes= takes a list of class names, not {classes!r}.")
    if list(names) == list(classes):  # even if a name is there twice
        return list(range(len(names)))
    places = defaultdict(list)
    for number, name in enumerate(classes):
        places[unicodedata.normalize("NFC", name)].append(number)
    keys = [unicodedata.normalize("NFC", printable(name)) for name in names]
    if missing := [key for key in keys if key not in places]:
        raise ValueError(
            f"{where} has classes that are not in classes=: {some(missing)}. Add them to classes=, or remove them."
        )
    if twice := [key for key in keys if len(places[key]) > 1]:
        raise ValueError(f"classes= names {twice[0]!r} twice, and {where} could mean either. Give each name once.")
    return [places[key][0] for key in keys]


def renumbering(names: Mapping[Any, str], classes: Sequence[str], where: str) -> dict[Any, int]:
    """The new number of each name that `classes` does not have at its old one. So a name may be there twice."""
    match_classes([], classes, where)
    in_place = dict(enumerate(classes))
    moved = {
        number: name
        for number, name in names.items()
        if in_place.get(number) != name and not _PLACEHOLDER.fullmatch(name)
    }
    return dict(zip(moved, match_classes(list(moved.values()), classes, where), strict=True))


class Relabeller:
    """Gives a row the label that follows `classes` in place of `own`. One that has no name is taken to follow it."""

    def __init__(self, own: Sequence[str] | None, classes: Sequence[str] | None) -> None:
        self._classes = classes
        self._moved = {} if classes is None else renumbering(dict(enumerate(own or [])), classes, "The dataset")
        self._by_name = {name: number for number, name in enumerate(classes or [])}  # Matching takes far longer.

    def __call__(self, row: Row) -> Row:
        if self._classes is None:
            return row
        label = row.get(LABEL)
        label = label.as_py() if isinstance(label, pa.Scalar) else label
        if isinstance(label, str):
            label = (
                self._by_name[label] if label in self._by_name else match_classes([label], self._classes, "The row")[0]
            )
        elif not self._moved or (LABEL in row and label is None):
            return row
        elif label is None or np.size(label := np.asarray(label)) != 1 or label.item() % 1:
            raise NotARow("classes= can renumber only a 'label' of one whole number; give the dataset's own order")
        else:
            label = self._moved.get(int(label.item()), int(label.item()))
        return row | {LABEL: label}


def shared_classes(lists: Sequence[list[str] | None], whose: str) -> list[str] | None:
    """None unless each part of a dataset has them."""
    named = [names for names in lists if names]
    if any(names != named[0] for names in named):
        raise ValueError(
            f"{whose} have different classes, so one label would mean two things. "
            "List all their names in classes=, to number them alike."
        )
    return named[0] if len(named) == len(lists) else None


def by_number(names: Mapping[int, str]) -> list[str]:
    """A name for every number up to the largest, with placeholders in the gaps."""
    return [names.get(number, f"__unused_{number}__") for number in range(max(names, default=-1) + 1)]


def printable(name: str) -> str:
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, sorted(names)[:5])) + more
