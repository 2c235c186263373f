"""Images, and beside each its masks, depth maps, captions or YOLO labels."""

import contextlib
import functools
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from preprocessors import codecs, files
from preprocessors.codecs import pillow
from preprocessors.errors import BadImage
from preprocessors.sources.base import Source, SourceOptions, register
from preprocessors.sources.paired import yolo
from preprocessors.sources.paired.pairing import ARRAY, CLASS_LIST, PICTURE, TEXT, Column, Folder, pair
from preprocessors.sources.shared.checking import is_mask
from preprocessors.sources.shared.classes import match_classes, printable
from preprocessors.sources.shared.image_sizes import sizes_of_files
from preprocessors.sources.shared.paths import join
from preprocessors.storage.writing.rows import NumberedRows, Row
from preprocessors.targets import Boxes, Mask
from preprocessors.targets.base import Size

BOXES, LABELS = "boxes", "labels"  # the columns of YOLO's files
_TEXTS_SEEN = 8  # that are not empty, to tell labels from captions
_REQUESTS = 32  # at once, to an object store


@register
class PairedFolders(Source):
    description = "a dict of folders"
    numbers_labels = True
    location: dict[str, Folder]

    def __init__(self, location: Mapping[str, Any], options: SourceOptions) -> None:
        super().__init__(mounted(location, None), options)
        if missing := [name for name in self.image_columns if name not in self.location]:
            raise ValueError(
                f"The dict of folders has no {missing[0]!r}, only {list(self.location)}. "
                "Name the key of the images in columns=."
            )
        self._columns = pair(self.location, self.image_columns, options.on_error)
        self._images = self._columns[self.image_columns[0]]
        roots = [os.fspath(folder.path) for folder in self.location.values()]
        self.root, self.remote = os.fspath(self._images.folder.path), any(map(files.is_uri, roots))
        for root in roots:
            files.expect_folder(root)

        self._yolo: tuple[str, str] | None = None  # the key of its folder, and the column of its boxes
        self._numbers: np.ndarray | None = None  # for each class of the files, its label
        given = dict(options.targets) if isinstance(options.targets, Mapping) else {}
        self.targets = {} if options.targets == {} else self._declarations(given)
        if isinstance(options.targets, Mapping | None):
            self.options = replace(options, targets=given | self.targets if self.targets else options.targets)
        names = [name for name in self._columns if not self._yolo or name != self._yolo[0]]
        names += ["path", *((self._yolo[1], LABELS) if self._yolo else ())]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"The source makes a column {twice[0]!r} itself. Give that folder another key.")
        self.mode = "RGB"

    @classmethod
    def accepts(cls, location: Any) -> bool:
        return isinstance(location, Mapping) and bool(location)

    def __len__(self) -> int:
        return len(self._images.names)

    @functools.cached_property
    def fingerprint(self) -> str:
        names = (name or "" for column in self._columns.values() for name in column.names)
        return xxhash.xxh3_64_hexdigest("\0".join(names).encode(errors="backslashreplace"))

    def name(self, row: int) -> str:
        paths = (column.path(row) for column in self._columns.values())
        return f"Row {row} ({', '.join(files.shown(path) for path in paths if path)})"

    def row(self, number: int) -> Row:
        row: Row = {}
        for name, column in self._columns.items():
            path = column.path(number)
            if path is None and not column.folder.optional:
                image, folder = files.shown(self._images.path(number) or ""), files.shown(column.folder.path)
                raise BadImage(f"The image {image} has no file in {folder}. Restore that file.")
            if column.kind == TEXT:
                row[name] = "" if path is None else _text(path)
            elif path is None or name not in (*self.image_columns, *self.targets):
                row[name] = path and files.public(path)
            else:  # A store's files are fetched here, where many rows are under way.
                row[name] = _array(path) if column.kind == ARRAY else files.read_file(path) if self.remote else path
        for name, column in self._columns.items():
            if self._yolo and name == self._yolo[0]:
                row |= self._boxes(row.pop(name), files.shown(column.path(number) or ""), row)
            elif column.kind == TEXT:
                row[name] = row[name].strip()
            elif row[name] is None and isinstance(self.targets.get(name), Mask):
                row[name] = np.zeros(self._size(row), np.uint8)
        return row | {"path": printable(self._images.names[number] or "")}

    def _numbered(self, shards: Sequence[Iterable[int]]) -> NumberedRows:
        read = super()._numbered
        if not self.remote:
            yield from read(shards)
            return
        numbers = itertools.chain(*shards)
        with ThreadPoolExecutor(_REQUESTS) as pool:
            while some := list(itertools.islice(numbers, 2 * _REQUESTS)):
                yield from pool.map(lambda number: next(read([[number]])), some)

    def _sizes_in(self, rows: range) -> np.ndarray:
        return sizes_of_files([self._images.path(row) or "" for row in rows], self.read, rows, self.options)

    def _declarations(self, given: dict[str, Any]) -> dict[str, Any]:
        """`targets=`, and what the files of the other folders plainly are."""
        targets: dict[str, Any] = {}
        for name, column in self._columns.items():
            if name in self.image_columns or (name in given and given[name] is None):
                continue
            if column.kind != TEXT:
                targets[name] = given.get(name) or self._plainly_a_mask(name, column)
            elif isinstance(given.get(name), Boxes) or self._has_labels(column):
                targets |= self._declare_boxes(name, column, given)
        return {name: each for name, each in given.items() if each is not None} | targets

    def _plainly_a_mask(self, name: str, column: Column) -> Mask:
        """One band of whole numbers, of the image's size. A bad file is reported when its row is due."""
        for row, path in _present(column):
            with contextlib.suppress(BadImage):
                if column.kind == PICTURE:
                    with pillow.opened(files.read_file(path), self.options.decoding) as (image, header):
                        is_plain, size = is_mask(image) and image.mode != "F", header[:2]
                else:
                    array = _array(path)
                    is_plain, size = array.ndim == 2 and array.dtype.kind != "f", array.shape
                own = self._size({self.image_columns[0]: self._images.path(row)})
                if is_plain and sorted(size) == sorted(own):
                    break
                what = f"is {size[0]}×{size[1]}, and its image is {own[0]}×{own[1]}" if is_plain else "is no plain mask"
                raise ValueError(
                    f"{files.shown(path)} {what}. Say what {name!r} is with targets={{{name!r}: ...}}: Mask() for "
                    "class numbers, ExtraImage() for depth, ExtraImage(colour=True) for a second picture, or None."
                )
        return Mask()

    def _has_labels(self, column: Column) -> bool:
        """Where there is no text at all, only a declaration can say."""

        def texts() -> Iterator[str]:
            for _, path in _present(column):
                with contextlib.suppress(BadImage):
                    yield files.read_file(path).decode("utf-8-sig", "ignore").replace("\0", "").strip()

        seen = list(itertools.islice(filter(None, texts()), _TEXTS_SEEN))
        return any(map(yolo.is_labels, seen)) if seen else isinstance(self.options.declared.get(BOXES), Boxes)

    def _declare_boxes(self, name: str, column: Column, given: dict[str, Any]) -> dict[str, Boxes]:
        if self._yolo:
            raise ValueError(f"Both {self._yolo[0]!r} and {name!r} hold YOLO's labels. Pass only one of them.")
        self._yolo = name, name if name in given and name != LABELS else BOXES
        declared = given.pop(name, None) or given.get(BOXES) or Boxes("XYXY")
        if not isinstance(declared, Boxes) or declared.format not in ("XYXY", "XYWH", "CXCYWH"):
            raise ValueError(f"{name!r} holds YOLO's labels. Declare them as Boxes in XYXY, XYWH or CXCYWH.")
        if column.has_class_list:
            listed = join(os.fspath(column.folder.path), CLASS_LIST)
            self.own_classes = [line.strip() for line in _text(listed).rstrip().split("\n")]
            self._numbers = np.array(match_classes(self.own_classes, self.classes or [], files.shown(listed)))
        elif self.classes:
            self._numbers = np.arange(len(self.classes))
        return {self._yolo[1]: replace(declared, labels=[LABELS], normalized=bool(declared.normalized))}

    def _boxes(self, text: str, file: str, row: Row) -> Row:
        assert self._yolo is not None
        labels, boxes = yolo.parse(text, file, None if self._numbers is None else len(self._numbers))
        declared: Any = self.targets[self._yolo[1]]
        boxes = yolo.as_declared(boxes, declared, (1, 1) if declared.normalized else self._size(row))
        return {self._yolo[1]: boxes, LABELS: labels if self._numbers is None else self._numbers[labels]}

    def _size(self, row: Row) -> Size:
        """That of its image, as it is decoded."""
        image, decoding = row[self.image_columns[0]], self.options.decoding
        try:
            header = codecs.read_header(image if isinstance(image, bytes) else files.read_file(image), decoding)
        except BadImage as error:
            raise BadImage(f"{files.shown(image)}: {error}" if isinstance(image, str) else str(error)) from None
        height, width = codecs.upright_sizes(np.array([header]), decoding)[0].tolist()
        return height, width


def mounted(folders: Mapping[str, Any], filesystem: files.FileSystem) -> dict[str, Any]:
    """Each as a Folder, with an absolute path or a URI that holds no secret."""
    for name, value in folders.items():
        if not isinstance(name, str) or not isinstance(value, str | os.PathLike | Folder):
            raise TypeError(
                f"A dict as a source has a folder for each column, and its {name!r} is a {type(value).__name__}. "
                f"If it holds the splits {list(folders)[:5]}, as a DatasetDict does, pass one: source[{name!r}]."
            )
    named = {name: value if isinstance(value, Folder) else Folder(value) for name, value in folders.items()}
    return {
        name: replace(each, path=files.absolute(files.mount(each.path, filesystem))) for name, each in named.items()
    }


def _present(column: Column) -> Iterator[tuple[int, str]]:
    return ((row, path) for row in range(len(column.names)) if (path := column.path(row)))


def _text(path: str) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(files.read_file(path)), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise BadImage(f"{files.shown(path)} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _array(path: str) -> np.ndarray:
    data = io.BytesIO(files.read_file(path))
    try:
        return np.lib.format.read_array(data, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        raise BadImage(f"{files.shown(path)} is no array of numbers ({error}). Save it with numpy.save.") from None
