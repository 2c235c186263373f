"""Read FFCV's .beton files, version 2. Every count, offset and type in one is checked before it is used.

A file is a header, a description of each field, a fixed-size record for each row, pages of data that the records
point into, and a table of those allocations. Only that table gives a JPEG's length.

Each field becomes the column of its name, and custom fields are refused. The format has no checksums or class names.
"""

import contextlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from preprocessors import files
from preprocessors.errors import BadImage, Unreachable
from preprocessors.sources.base import Source, SourceOptions, register
from preprocessors.sources.shared.json_cells import must_stay_text
from preprocessors.storage.writing.rows import Row

_VERSION = 2
_HEADER = np.dtype([("version", "<u2"), ("fields", "<u2"), ("page", "<u4"), ("rows", "<u8"), ("table", "<u8")])
_FIELD = np.dtype([("type", "u1"), ("name", "S16"), ("arguments", "V1024")])
_ARRAY_ARGUMENTS = np.dtype([("shape", "<u8", 32), ("length", "<u8"), ("dtype", "S760")])
_ALLOCATION = np.dtype([("row", "<u8"), ("start", "<u8"), ("size", "<u8")])

_FLOAT, _INT, _IMAGE, _BYTES, _ARRAY, _JSON, _TENSOR = range(7)
_SPAN = np.dtype([("start", "<u8"), ("size", "<u8")])
_RECORDS: dict[int, np.dtype] = {
    _FLOAT: np.dtype("<f8"),
    _INT: np.dtype("<i8"),
    _IMAGE: np.dtype([("mode", "u1"), ("width", "<u2"), ("height", "<u2"), ("start", "<u8")]),
    _BYTES: _SPAN,
    _ARRAY: np.dtype("<u8"),
    _JSON: _SPAN,
    _TENSOR: np.dtype("<u8"),
}
_JPEG, _RAW = 0, 1
_NUMERIC = re.compile(r"[<>|](b1|[iu][1248]|f[248])")
_AGAIN = "Copy the file again, or write it again with FFCV."

_Getter = Callable[[int], Any]


@register
class BetonSource(Source):
    """Images are JPEG bytes or, where FFCV stored pixels, PIL images."""

    description = "an FFCV file"
    suffixes = (".beton",)

    def __init__(self, path: str | os.PathLike[str], options: SourceOptions) -> None:
        super().__init__(path, options)
        system, inner = files.locate(path)
        self._name, self.place = files.shown(path), f" of {files.shown(path)}"
        self._file = files.RangeReader(self.location)  # not mapped, so that a file which shrinks is only an error
        self.nbytes = self._size = files.retrying(system.get_file_info)(inner).size
        header = self._items(_HEADER, 0, 1)[0]
        if header["version"] != _VERSION or not header["fields"]:
            raise ValueError(
                f"{self._name} is not a .beton file of version {_VERSION}, which FFCV 1.0 writes. "
                "Check the path, and decompress the file if it is compressed."
            )
        fields = self._items(_FIELD, _HEADER.itemsize, int(header["fields"]))
        names = [name.partition(b"\0")[0].decode("ascii", "replace") for name in fields["name"].tolist()]
        self._expect(len(set(names)) == len(names), "two fields have the same first 16 letters")
        for name, kind in zip(names, fields["type"].tolist(), strict=True):
            if kind not in _RECORDS:
                raise ValueError(
                    f"The field {name!r} of {self._name} has a custom type, whose size the file does not give. "
                    "Pack the dataset that it was written from."
                )
        record = np.dtype([("", _RECORDS[kind]) for kind in fields["type"].tolist()], align=True)
        self._records = self._items(record, _HEADER.itemsize + fields.nbytes, int(header["rows"]))
        self._data = range(_HEADER.itemsize + fields.nbytes + self._records.nbytes, int(header["table"]))
        self._expect(self._data.stop >= self._data.start, "FFCV did not finish writing it")
        entries, rest = divmod(self._size - self._data.stop, _ALLOCATION.itemsize)
        self._expect(entries >= 0 and not rest, "it is cut off")
        self._room = float(len(self._data))
        self._getters = {
            name: self._getter(name, field, self._records[f"f{i}"])
            for i, (name, field) in enumerate(zip(names, fields, strict=True))
        }
        self.fingerprint = xxhash.xxh3_64_hexdigest(fields.tobytes() + self._records.tobytes())
        # The file says which fields are images. `columns` can add those that hold image files as plain bytes.
        images = [name for name, kind in zip(names, fields["type"].tolist(), strict=True) if kind == _IMAGE]
        unasked = images and options.columns in ((), SourceOptions.columns)
        self.image_columns = images if unasked else list(dict.fromkeys([*images, *self.image_columns]))

    def __reduce__(self) -> tuple[Any, ...]:
        return BetonSource, (self.location, self.options)

    def __len__(self) -> int:
        return len(self._records)

    def row(self, number: int) -> Row:
        row = {}
        for name, get in self._getters.items():
            try:
                row[name] = get(number)
            except (ValueError, RecursionError) as error:
                raise BadImage(f"Its field {name!r} is damaged: {error}. {_AGAIN}") from error
            except OSError as error:
                raise Unreachable(f"{self._name} cannot be read now ({error}). Check its store.") from error
        return row

    def _getter(self, name: str, field: np.void, records: np.ndarray) -> _Getter:
        kind = field["type"]
        if kind in (_FLOAT, _INT):
            return records.item
        if kind == _IMAGE:
            return self._images(records)
        if kind in (_BYTES, _JSON):
            data = self._spans(records["start"], records["size"])
            return data if kind == _BYTES else self._json(name, data)
        dtype, shape = self._array_type(name, field["arguments"].tobytes())
        size = min(math.prod(shape) * dtype.itemsize, self._size)
        data = self._spans(records, np.full(len(records), size, np.uint64))
        return lambda i: np.frombuffer(data(i), dtype).reshape(shape)

    def _images(self, records: np.ndarray) -> _Getter:
        table = self._items(_ALLOCATION, self._data.stop, (self._size - self._data.stop) // _ALLOCATION.itemsize)
        # An empty value starts where the next one does, so the last entry at a start is the one wanted.
        table = np.sort(np.append(table, np.zeros(1, _ALLOCATION)), order=["start", "size"])
        found = table[np.searchsorted(table["start"], records["start"], "right") - 1]
        listed = (found["start"] == records["start"]) & (found["row"] == np.arange(len(records), dtype=np.uint64))
        pixels = records["height"].astype(np.uint64) * records["width"] * 3
        data = self._spans(records["start"], np.where(records["mode"] == _RAW, pixels, found["size"] * listed))

        def image(i: int) -> bytes | Image.Image:
            mode, width, height, _ = records.item(i)
            if not listed[i]:
                raise ValueError("the file's table does not list it")
            if mode == _JPEG:
                return data(i)
            if mode != _RAW or pixels[i] != found["size"][i]:
                raise ValueError(f"{found['size'][i]} bytes in mode {mode} are not {height} × {width} pixels")
            return Image.frombytes("RGB", (width, height), data(i))

        return image

    def _json(self, name: str, data: _Getter) -> _Getter:
        """The values if all rows have one type, as a column must; or else their text."""

        def text(i: int) -> str:
            return data(i).removesuffix(b"\0").decode()

        def values() -> Iterator[tuple[int, Any]]:
            for i in range(len(self)):
                with contextlib.suppress(ValueError, RecursionError):  # a bad row, when its turn comes
                    yield i, json.loads(text(i))

        if must_stay_text(values(), f"The JSON field {name!r} of {self._name}"):
            return text
        return lambda i: json.loads(text(i))

    def _array_type(self, name: str, arguments: bytes) -> tuple[np.dtype, tuple[int, ...]]:
        stated = np.frombuffer(arguments, _ARRAY_ARGUMENTS)[0]
        description = bytes(stated["dtype"])[: int(stated["length"])]
        found = re.fullmatch(r'\[\["", "(.*)"\]\]', description.decode("ascii", "replace"))
        if found is None or not _NUMERIC.fullmatch(found[1]):
            raise ValueError(
                f"The field {name!r} of {self._name} has the type {description[:80]!r}, and only arrays of "
                "real numbers can be packed. Write the file again without it."
            )
        return np.dtype(found[1]), tuple(np.trim_zeros(stated["shape"], "b").tolist())

    def _spans(self, starts: np.ndarray, sizes: np.ndarray) -> _Getter:
        data = self._data
        inside = (starts >= data.start) & (starts <= data.stop) & (sizes <= data.stop - np.minimum(starts, data.stop))
        # Otherwise a small file could name the same bytes in each of many rows, and fill a disk.
        self._room -= sizes[inside].sum(dtype=np.float64)
        self._expect(self._room >= 0, "its rows claim more bytes than it has")

        def read(i: int) -> bytes:
            if not sizes[i]:
                return b""
            if not inside[i] or len(found := self._file.read(int(starts[i]), int(starts[i] + sizes[i]))) != sizes[i]:
                raise ValueError("it lies outside the file's data")
            return found

        return read

    def _items(self, dtype: np.dtype, start: int, count: int) -> np.ndarray:
        self._expect(start + count * dtype.itemsize <= self._size, "it is cut off")
        return np.frombuffer(self._file.read(start, start + count * dtype.itemsize), dtype, count)

    def _expect(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise ValueError(f"{self._name} cannot be read: {otherwise}. {_AGAIN}")
