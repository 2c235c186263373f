"""A CSV column of labels: numbers, lists of numbers or class names. Nothing that is in doubt becomes a class."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessors.sources.csv_manifest.table import CsvTable
from preprocessors.sources.csv_manifest.values import (
    LOCAL_NUMBER,
    NUMBER,
    PADDED,
    PLAINLY,
    is_missing,
    matches,
    may_be_thousands,
    to_values,
)
from preprocessors.sources.shared.classes import match_classes
from preprocessors.sources.shared.paths import absent, join, tidy
from preprocessors.sources.shared.walking import is_image_name

_OR_CLASSES = "or list the class names in classes=."
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")  # from output that was meant for a terminal
_SEVERAL = re.compile(r"^[\[{]|^\(.*,.*\)$|[;|]")


def unlabelled(table: CsvTable, column: str, classes: Sequence[str] | None) -> np.ndarray:
    """Which rows have no label. `classes` can make a class of a word such as NA."""
    cells = table.columns[column]
    named = pc.is_in(cells, pa.array([name for name in classes or () if isinstance(name, str)], cells.type))
    return is_missing(cells) & ~named.to_numpy(zero_copy_only=False)


def to_labels(
    table: CsvTable, column: str, classes: Sequence[str] | None, root: str
) -> tuple[np.ndarray | pa.Array, list[str] | None]:
    """Each row's label as a number, or else as an Arrow list of numbers, and the class names if there are any."""
    cells = table.columns[column]
    if classes is not None:
        match_classes([], classes, table.name)
    if (lacking := unlabelled(table, column, classes)).any():
        row = int(lacking.argmax())
        or_class = " If that is a class, list the class names in classes=." * bool(cells[row].as_py())
        raise ValueError(
            f"{table.cite(column, row)}, which is a missing value. Give the row a label, or remove it.{or_class}"
        )
    spelled = cells.dictionary_encode()  # In pyarrow 21, utf8_normalize leaves accents apart from their letters.
    composed = [unicodedata.normalize("NFC", name) for name in spelled.dictionary.to_pylist()]
    encoded = pa.array(composed, cells.type).dictionary_encode()
    distinct, places = encoded.dictionary, encoded.indices.to_numpy()[spelled.indices.to_numpy()]
    names = distinct.to_pylist()
    if {unicodedata.normalize("NFC", name) for name in classes or ()}.isdisjoint(names):
        if matches(distinct, NUMBER).all():
            return _numbers(table, column, classes), None if classes is None else list(classes)
        if (vectors := _vectors(names)) is not None:
            return vectors.take(places), None if classes is None else list(classes)
    if classes is None:
        # One slip would otherwise become a class, and renumber the rest.
        for name, doubt in _doubts(distinct, root):
            raise ValueError(f"{table.cite(column, int((places == name).argmax()))}, {doubt}, {_OR_CLASSES}")
        classes = sorted(names)
    return np.array(match_classes(names, classes, table.name), np.int64)[places], list(classes)


def _numbers(table: CsvTable, column: str, classes: Sequence[str] | None) -> np.ndarray:
    if (row := may_be_thousands(table, column)) is not None:
        raise ValueError(
            f"{table.cite(column, row)}, whose point may mark decimals or thousands. "
            "Save the file with decimal points and with commas between its cells."
        )
    labels = to_values(table, column).to_numpy()
    if classes is None:
        return labels
    if (unnamed := (labels >= len(classes)) | (labels % 1 != 0)).any():
        raise ValueError(
            f"{table.cite(column, int(unnamed.argmax()))}, but classes= names only the numbers 0 to "
            f"{len(classes) - 1}. Correct the label, or classes=."
        )
    return labels.astype(np.int64)


def _vectors(cells: list[str]) -> pa.Array | None:
    """None unless each is a JSON list of numbers."""
    try:
        lists = [json.loads(cell) for cell in cells]
        if not all(type(each) is list and all(type(number) in (int, float) for number in each) for each in lists):
            return None
        vectors = pa.array(lists)
    except (ValueError, OverflowError, RecursionError):
        return None
    if len(lengths := set(map(len, lists))) == 1 and lists[0]:
        return vectors.cast(pa.list_(vectors.type.value_type, lengths.pop()))
    return vectors


def _doubts(distinct: pa.Array, root: str) -> Iterator[tuple[int, str]]:
    """Names that may be no class, each with the cause and a remedy."""
    names = distinct.to_pylist()
    numeric = matches(distinct, NUMBER) | matches(distinct, LOCAL_NUMBER)
    if numeric.any() and not matches(distinct, PADDED).all():
        odd = ~numeric if not numeric.all() else ~matches(distinct, NUMBER)
        yield int(odd.argmax()), f"where labels look like numbers, as {names[int(numeric.argmax())]!r} does. {PLAINLY}"

    dotted = [i for i, name in enumerate(names) if re.search(r"\.\w+$", name) and "://" not in name]
    on_disk = set(dotted) - {dotted[k] for k in absent([join(root, tidy(names[i])) for i in dotted])}
    for i, name in enumerate(names):
        if is_image_name(name) or i in on_disk:
            yield i, "which names a file. For masks, pass targets={'label': Mask()}; otherwise set label_header="

    alone = set(names)
    listed = Counter(part.strip() for name in names for part in set(name.split(",")))
    for i, name in enumerate(names):
        # "tench, Tinca tinca" and "hot dog" are one name each, since no other cell is made of their parts.
        shares_part = "," in name and any(listed[part.strip()] > 1 for part in name.split(","))
        if _SEVERAL.search(name) or shares_part or (" " in name and alone.issuperset(name.split())):
            yield i, "which looks like several labels. Write them in every row as a list of numbers, such as [0, 1, 1]"

    spellings: dict[str, str] = {}
    for i, name in enumerate(names):
        plain = " ".join(unicodedata.normalize("NFKC", _COLOUR_CODE.sub("", name)).casefold().split()).rstrip(".")
        plain = "".join(filter(str.isprintable, plain))  # such as a NUL from a fixed-width export
        if (first := spellings.setdefault(plain.lstrip("0") if plain.isdigit() else plain, name)) != name:
            yield i, f"and an earlier line has {first!r}. Spell them alike"
