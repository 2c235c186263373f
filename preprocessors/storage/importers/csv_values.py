"""Decide whether a CSV column holds numbers, text or class names. Nothing that is in doubt becomes a number."""

import unicodedata
import warnings
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessors.storage.classes import match_classes
from preprocessors.storage.importers.csv_table import Table

# Leading zeros, or more digits than int64 is sure to hold, mark an id.
_DIGITS = "(0|[1-9][0-9]{0,17})"
_WHOLE = f"^-?{_DIGITS}$"
_NUMBER = rf"^-?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?$"
_TOO_LONG_FOR_FLOAT = "^-?[0-9]{16,}$"
_NOT_FINITE = "^(?i)(nan|-?inf(inity)?)$"
_PADDED = "^[0-9]+$"
_LOCAL_NUMBER = r"^[-+]?\p{Nd}[\p{Nd}.,'\p{Zs}]*$"
_SPREADSHEET_ERROR = r"^#(N/A|[A-Z/0]+[!?])$"
_PLAINLY = "Write numbers plainly, as in 1234.5"


def to_values(table: Table, column: str) -> pa.Array:
    """int64 or float64 if every cell is a plain number, or else the text. Empty cells are null."""
    cells = table.columns[column]
    empty = _matches(cells, "^$")
    cells = pc.if_else(empty, None, cells)
    if empty.all():
        return cells
    if (_matches(cells, _WHOLE) | empty).all():
        return cells.cast(pa.int64())
    numbers = _matches(cells, _NUMBER)
    odd = ~(numbers | empty | _matches(cells, _NOT_FINITE))
    odd |= _matches(cells, _TOO_LONG_FOR_FLOAT)
    if numbers.any() and not odd.any():
        return cells.cast(pa.float64())
    odd &= ~_matches(cells, _PADDED)
    if odd.any() and (numbers | _matches(cells, _LOCAL_NUMBER)).sum() * 2 > (~empty).sum():
        warnings.warn(
            f"{table.cite(column, int(odd.argmax()))}, so that column stays text. "
            f"{_PLAINLY}, and leave a missing one empty.",
            stacklevel=2,
        )
    return cells


def to_labels(table: Table, column: str, classes: Sequence[str] | None) -> tuple[np.ndarray, list[str] | None]:
    """Each row's label as a number, and the class names if there are any."""
    cells = table.columns[column]
    if (absent := _matches(cells, f"^$|{_SPREADSHEET_ERROR}")).any():
        raise ValueError(f"{table.cite(column, int(absent.argmax()))}. Give the row a label, or remove it.")
    encoded = pc.utf8_normalize(cells, "NFC").dictionary_encode()
    distinct, places = encoded.dictionary, encoded.indices.to_numpy()
    numbers = _matches(distinct, _NUMBER)
    if classes is not None:
        match_classes([], classes, table.name)
        given = {unicodedata.normalize("NFC", name) for name in classes}
        if numbers.all() and given.isdisjoint(distinct.to_pylist()):
            return _class_numbers(table, column, len(classes)), list(classes)
    elif numbers.all():
        return to_values(table, column).to_numpy(), None
    else:
        _refuse_doubtful_names(table, column, distinct, places)
        classes = sorted(distinct.to_pylist())
    return np.array(match_classes(distinct.to_pylist(), classes, table.name), np.int64)[places], list(classes)


def _class_numbers(table: Table, column: str, count: int) -> np.ndarray:
    labels = to_values(table, column).to_numpy()
    if (unnamed := (labels >= count) | (labels % 1 != 0)).any():
        raise ValueError(
            f"{table.cite(column, int(unnamed.argmax()))}, but classes= names only the numbers 0 to {count - 1}. "
            "Correct the label, or classes=."
        )
    return labels.astype(np.int64)


def _refuse_doubtful_names(table: Table, column: str, names: pa.Array, places: np.ndarray) -> None:
    """One slip would otherwise become a class, and renumber the rest."""

    def cite(name: int) -> str:
        return table.cite(column, int((places == name).argmax()))

    remedy = "or list the class names in classes=."
    numeric = _matches(names, _NUMBER) | _matches(names, _LOCAL_NUMBER)
    if numeric.any() and not _matches(names, _PADDED).all():
        odd = ~numeric if not numeric.all() else ~_matches(names, _NUMBER)
        raise ValueError(
            f"{cite(int(odd.argmax()))}, where labels look like numbers, as {names[int(numeric.argmax())].as_py()!r} "
            f"does. {_PLAINLY}, {remedy}"
        )
    spellings: dict[str, str] = {}
    for i, name in enumerate(names.to_pylist()):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().split()).rstrip(".")
        if (first := spellings.setdefault(plain.lstrip("0") if plain.isdigit() else plain, name)) != name:
            raise ValueError(f"{cite(i)}, and an earlier line has {first!r}. Spell them alike, {remedy}")


def _matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)
