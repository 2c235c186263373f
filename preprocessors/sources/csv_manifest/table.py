"""Read a CSV file, as people and spreadsheets save them, into columns of text.

That is with commas, semicolons, tabs or bars, with notes above the header, or with no header at all.
"""

import contextlib
import csv
import io
import itertools
import os
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessors import files
from preprocessors.sources.shared.walking import is_image_name

_LINES_SEARCHED = 100  # for the header
_LINES_SNIFFED = 20
_SNIFFED_LENGTH = 2000  # The sniffer's time grows faster than its sample.
_ROWS_PER_CHUNK = 4096  # as Python objects, before they become Arrow's
_MOST_COLUMNS = 16_384  # as in Excel
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class CsvTable:
    name: str  # of the file, for messages
    columns: dict[str, pa.LargeStringArray]  # by `header_key`; cells have no space around them, and may be empty
    lines: np.ndarray  # the line of the file on which each row starts
    delimiter: str

    def cite(self, column: str, row: int) -> str:
        """The opening of a message about one cell."""
        return f"Line {self.lines[row]} of {self.name} has {self.columns[column][row].as_py()!r} under {column!r}"


def header_key(header: str) -> str:
    """A header without its letter case and stray spaces."""
    return " ".join(unicodedata.normalize("NFC", header).lower().split())


def read_table(
    path: str | os.PathLike[str], path_key: str, label_key: str, names_file: Callable[[str], bool]
) -> CsvTable:
    """The rows below the first line that has `path_key` in a cell, or else all rows, if the first names a file."""
    name, data = files.shown(path), files.read_file(path)
    text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", newline="")
    limit = csv.field_size_limit(max(len(data), csv.field_size_limit()))  # The module has one for the whole process.
    try:
        top = list(itertools.islice(text, _LINES_SEARCHED))
        if (found := _find_header(top, path_key)) is None:
            return _without_header([*top, *text], path_key, label_key, names_file, name)
        above, delimiter = found
        rows = _rows(itertools.chain(top[above:], text), delimiter, above, name)
        headers = next(rows)[1]
        _refuse_rows_above(top[:above], delimiter, list(map(header_key, headers)), path_key, names_file, name)
        return _collect(headers, rows, delimiter, name)
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise ValueError(f"{name} is not UTF-8 text, near {near!r}. Save it as 'CSV UTF-8'.") from error
    finally:
        csv.field_size_limit(limit)


def _find_header(top: list[str], key: str) -> tuple[int, str] | None:
    """The number of lines above the header, and the delimiter."""
    for above, line in enumerate(top):
        for delimiter in _likely_delimiters(top[above:]) if key in header_key(line) else ():
            if key in map(header_key, _cells(line, delimiter)):
                return above, delimiter
    return None


def _without_header(
    lines: list[str], path_key: str, label_key: str, names_file: Callable[[str], bool], name: str
) -> CsvTable:
    """Each line is a file, and then perhaps its label."""
    first = next((line.strip() for line in lines if line.strip()), None)
    if first is None:
        raise ValueError(f"{name} is empty. Export it again.")
    for delimiter in (*_DELIMITERS, " "):
        cells = _split_at_space(first) if delimiter == " " else _cells(first, delimiter)
        # In "a.jpg 1,b.png" the comma is part of the label.
        is_whole = delimiter == " " or (len(cells) > 1 and len(_split_after_image(cells[0].strip())) == 1)
        if is_whole and names_file(cells[0].strip()):
            break
    else:
        raise ValueError(
            f"{name} has no header {path_key!r} in its first {_LINES_SEARCHED} lines; it begins {first[:200]!r}. "
            "Add a line of headers, or name the column of image files with path_header=."
        )
    others = [label_key] if len(cells) == 2 else [f"column {number}" for number in range(2, len(cells) + 1)]
    if others and label_key not in others:
        raise ValueError(
            f"{name} has no header to say which of its {len(cells)} columns holds the labels. "
            "Add a line of headers, or set label_header= to one, such as 'column 2'."
        )
    spaced = ((number, _split_at_space(line.strip())) for number, line in enumerate(lines, 1) if line.strip())
    rows = spaced if delimiter == " " else _rows(iter(lines), delimiter, 0, name)
    return _collect([path_key, *others], rows, delimiter, name)


def _split_at_space(line: str) -> list[str]:
    """A file and its label. Either may hold spaces, if the file has its suffix."""
    cells = _split_after_image(line)
    return cells if is_image_name(cells[0]) else line.split(None, 1)


def _split_after_image(line: str) -> list[str]:
    for suffix in re.finditer(r"\.\w+(?=\s)", line):
        if is_image_name(f"a{suffix[0]}"):
            return [line[: suffix.end()], line[suffix.end() :]]
    return [line]


def _likely_delimiters(lines: list[str]) -> Iterator[str]:
    # Rows settle a header that holds two kinds of separator; the header alone settles rows that are untidy.
    for sample in (lines[:_LINES_SNIFFED], lines[:1]):
        with contextlib.suppress(csv.Error):
            yield csv.Sniffer().sniff("\n".join(map(str.rstrip, sample))[:_SNIFFED_LENGTH], _DELIMITERS).delimiter
    yield ","  # for a single column


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def _refuse_rows_above(
    lines: list[str], delimiter: str, keys: list[str], path_key: str, names_file: Callable[[str], bool], name: str
) -> None:
    """A title may be passed over, but sorting a sheet can leave its header among the rows."""
    for number, line in enumerate(lines, 1):
        cells = [cell.strip() for cell in _cells(line, delimiter)]
        is_row = len(cells) == len(keys) and sum(map(bool, cells)) >= min(2, len(keys)) and path_key in keys
        if any(map(is_image_name, cells)) or (is_row and names_file(cells[keys.index(path_key)])):
            raise ValueError(
                f"Line {number} of {name} names an image, but the header is below it, on line {len(lines) + 1}. "
                "Move the header above the rows."
            )


def _rows(lines: Iterator[str], delimiter: str, above: int, name: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with its line's number."""
    # Without strict, a quote that is never closed would swallow the rows after it.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if above + reader.line_num > line and _holds_rows(cells, delimiter):
                raise csv.Error(f"a quote that opens on it takes in the rows up to line {above + reader.line_num}")
            if "".join(cells).strip():
                yield line, cells
            line = above + reader.line_num + 1
    except csv.Error as error:
        cause = re.sub(r"\s+", " ", str(error))
        raise ValueError(
            f"Line {line} of {name} cannot be read ({cause}). "
            "End each quoted cell with a quote, and write a quote within one twice."
        ) from error


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    """Whether each of a row's lines would be a row itself, as when one stray quote is closed by another."""
    rows = [line.split(delimiter) for line in delimiter.join(cells).splitlines() if line.strip()]
    return len(rows) > 1 and all(len(row) == len(cells) and any(map(is_image_name, row)) for row in rows)


def _collect(headers: list[str], rows: Iterator[tuple[int, list[str]]], delimiter: str, name: str) -> CsvTable:
    keys = list(map(header_key, headers))
    while not keys[-1]:
        keys.pop()
    width = len(keys)
    if width > _MOST_COLUMNS:
        raise ValueError(f"{name} has {width:,} columns, and at most {_MOST_COLUMNS:,} are read. Remove some.")
    named = [key or f"column {number}" for number, key in enumerate(keys, 1)]
    if twice := [key for key, count in Counter(named).items() if count > 1]:
        raise ValueError(f"{name} has the header {twice[0]!r} twice, letter case aside. Rename or remove one.")

    lines, chunks = array("q"), []
    while chunk := list(itertools.islice(rows, _ROWS_PER_CHUNK)):
        cells: list[str] = []
        for line, row in chunk:
            if len(row) < width or "".join(row[width:]).strip():
                raise ValueError(
                    f"Line {line} of {name} has {len(row)} cells for {width} headers: {str(row)[:200]}. "
                    "Give it one cell for each header, and put quotes around a cell that holds the separator."
                )
            lines.append(line)
            cells += row[:width]
        chunks.append(pc.utf8_trim_whitespace(pa.array(cells, pa.large_string())))
    if not lines:
        raise ValueError(f"{name} has a header but no rows. Export it again.")
    every = pa.concat_arrays(chunks)
    chunks.clear()
    columns = {key: every.take(np.arange(i, len(every), width)) for i, key in enumerate(named)}
    used = {key: cells for (key, cells), own in zip(columns.items(), keys, strict=True) if own or not _is_blank(cells)}
    return CsvTable(name, used, np.array(lines), delimiter)


def _is_blank(cells: pa.LargeStringArray) -> bool:
    return pc.all(pc.equal(cells, "")).as_py()
