"""Decide whether a CSV column holds numbers or text. Nothing that is in doubt becomes a number."""

import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from preprocessors.sources.csv_manifest.table import CsvTable

# Leading zeros, or more digits than int64 is sure to hold, mark an id.
_DIGITS = "(0|[1-9][0-9]{0,17})"
_WHOLE = f"^-?{_DIGITS}$"
NUMBER = rf"^-?({_DIGITS}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{{1,3}})?$"
PADDED = "^[0-9]+$"
LOCAL_NUMBER = r"^[-+]?\p{Nd}[\p{Nd}.,'\p{Zs}]*$"
PLAINLY = "Write numbers plainly, as in 1234.5"
_TOO_LONG_FOR_FLOAT = "^-?[0-9]{16,}$"
_NOT_FINITE = "^(?i)(nan|-?inf(inity)?)$"
_THOUSANDS = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
_DECIMAL_COMMA = r"^[-+]?[0-9][0-9.]*,[0-9]+$"
_SPREADSHEET_ERROR = r"^#(N/A|[A-Z/0]+[!?])$"
_MISSING = [*pyarrow.csv.ConvertOptions().null_values, "None", "<NA>", r"\N"]  # as R, pandas and databases write it


def to_values(table: CsvTable, column: str) -> pa.Array:
    """int64 or float64 if every cell is a plain number or missing, or else the text. Empty cells are null."""
    cells = table.columns[column]
    text = pc.if_else(pc.equal(cells, ""), None, cells)
    numbers, not_finite = matches(cells, NUMBER), matches(cells, _NOT_FINITE)
    missing = is_missing(cells) & ~not_finite
    odd = ~(numbers | missing | not_finite)
    present = pc.if_else(missing, None, cells)
    if numbers.any() and (matches(cells, _WHOLE) | missing).all():
        return present.cast(pa.int64())
    odd |= matches(cells, _TOO_LONG_FOR_FLOAT)
    if numbers.any() and not odd.any():
        if (row := may_be_thousands(table, column)) is None:
            return present.cast(pa.float64())
        _warn(f"{table.cite(column, row)}, whose point may mark decimals or thousands")
    odd &= ~matches(cells, PADDED)
    if odd.any() and (numbers | matches(cells, LOCAL_NUMBER)).sum() * 2 > (~missing).sum():
        _warn(table.cite(column, int(odd.argmax())))
    return text


def may_be_thousands(table: CsvTable, column: str) -> int | None:
    """The first row like 1.200, if the file may have decimal commas and nothing shows that points mark decimals."""
    cells = table.columns[column]
    doubtful = matches(cells, _THOUSANDS)
    if not doubtful.any() or _has_decimal_point(cells):
        return None
    every = table.columns.values()
    has_commas = any(matches(other, _DECIMAL_COMMA).any() for other in every)
    # Spreadsheets separate cells by semicolons where the comma marks decimals.
    if has_commas or (table.delimiter == ";" and not any(map(_has_decimal_point, every))):
        return int(doubtful.argmax())
    return None


def is_missing(cells: pa.Array) -> np.ndarray:
    marked = pc.is_in(cells, pa.array(_MISSING, cells.type)).to_numpy(zero_copy_only=False)
    return marked | matches(cells, _SPREADSHEET_ERROR)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def _has_decimal_point(cells: pa.Array) -> bool:
    return bool((matches(cells, NUMBER) & matches(cells, r"\.") & ~matches(cells, _THOUSANDS)).any())


def _warn(cause: str) -> None:
    warnings.warn(f"{cause}, so that column stays text. {PLAINLY}, with commas between the cells.", stacklevel=3)
