"""Get rows from a source, check them, and keep them safe from whatever it does next."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

from preprocessors import targets
from preprocessors.errors import BadImage, Unreachable
from preprocessors.sources.shared.own_files import noting_opened_files, own_file
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.format.shards import CHECKSUM
from preprocessors.storage.options import PackOptions, RowOptions
from preprocessors.storage.writing.pictures import own_mode, unwrap
from preprocessors.storage.writing.rows import Row
from preprocessors.storage.writing.target_cells import STATED_SIZE
from preprocessors.targets.declarations import implied
from preprocessors.targets.nesting import PICTURES, image_size
from preprocessors.targets.rules import is_custom

_TARGETS = BoundingBoxes, KeyPoints, Mask
ROWS_PEEKED = 16
_RESERVED = ("row_id", CHECKSUM)  # Readers supply these, so a source's own become "source_row_id" and so on.


class NotARow(TypeError):
    """The source gives something that cannot be used, so skipping rows would not help."""


class StreamError(RuntimeError):
    """A stream cannot go on, which is no row's fault."""


class _EndOfStream(StreamError):
    pass


class ImpliedTargets(dict[str, Any]):
    """Targets that the first row declared, as opposed to the caller."""


def fetch(get_row: Callable[[int], Row], number: int, options: RowOptions, place: str) -> Row | BadImage:
    """The row, or why it is bad."""
    try:
        row = get_row(number)
    except NotARow as error:
        raise TypeError(f"Row {number}{place} cannot be used: {str(error).rstrip('.')}.") from error
    except (Unreachable, StreamError, DatasetError):
        raise
    except Exception as error:
        return _blamed(error)
    declared = targets.Schema(options.declared, None).columns if options.declared else ()
    if missing := [name for name in (*options.columns, *options.shapes, *declared) if name not in row]:
        raise ValueError(
            f"Row {number}{place} has no field {missing[0]!r}; it has {list(row)}. "
            "Check the names in columns=, targets= and shapes=."
        )
    for name, value in row.items():
        if isinstance(value, _TARGETS) and name not in declared and not _may_stay(name, options):
            cause = f"its {name!r} is a {type(value).__name__} that would not follow the image"
            raise TypeError(f"Row {number}{place} cannot be used: {cause}; declare it in targets=.")
    return {_free_name(name, row): unwrap(v) if name in options.columns else v for name, v in row.items()}


def _may_stay(name: str, options: RowOptions) -> bool:
    """A pack stores it as a plain array, which its readers can still declare."""
    given = options.targets
    if not isinstance(given, Mapping) or isinstance(given, ImpliedTargets):
        return isinstance(given, list | tuple | set)
    return not given or name in given or isinstance(options, PackOptions)


def _blamed(error: Exception) -> BadImage:
    if isinstance(error, BadImage):
        return error
    bad = BadImage(f"The dataset raised {error!r}. Repair the row, or remove it.")
    bad.__cause__ = error
    return bad


def _free_name(name: str, row: Row) -> str:
    free = name
    while free in _RESERVED or (free != name and free in row):
        free = f"source_{free}"
    return free


class Cursor:
    """Numbers the rows of a stream. Going back starts it again."""

    def __init__(self, start: Callable[[], Iterator[Row]]) -> None:
        self._start, self._rows, self._next = start, start(), 0

    def row(self, number: int) -> Row:
        if number < self._next:
            self._rows, self._next = self._start(), 0
        try:
            row = next(itertools.islice(self._rows, number - self._next, None))
        except StopIteration:
            raise _EndOfStream from None
        except (NotARow, Unreachable):
            raise
        except Exception as error:
            raise StreamError(f"The source raised {error!r} before row {number}, and cannot go on.") from error
        self._next = number + 1
        return row


class _Snapshot(NamedTuple):
    row: Row | BadImage
    modes: set[str]  # of its images


class Snapshots:
    """Rows that other threads can use later. Only one thread calls `get_row`, so it need not be thread-safe.

    A first look at `peek` rows gives `options` the first one's targets, and the mode that they all have, unless those
    are given. `count` is None for a stream.
    """

    def __init__(
        self, get_row: Callable[[int], Row], count: int | None, options: RowOptions, place: str, peek: int
    ) -> None:
        self._get_row, self.count, self.place = get_row, count, place
        self.options: Any = options  # of the class that was given
        self.names: list[str] = []  # of the columns
        self._peeked: dict[int, _Snapshot] = {}
        spread = range(peek) if count is None else np.linspace(0, count - 1, min(count, peek)).astype(int).tolist()
        modes: set[str] = set()
        for number in spread:
            try:
                self._peeked[number] = self._take(number)
            except _EndOfStream:
                break
            modes |= self._peeked[number].modes
            if "RGB" in modes:
                break
        if modes in ({"L"}, {"RGBA"}) and options.read_as is None:
            self.options = replace(self.options, read_as=modes.pop())
        self._must_be_grey = self.options.read_as == "L" and options.read_as is None and options.mode is None

    def starting_at(self, start: int) -> Iterator[tuple[int, Row | BadImage]]:
        for number in itertools.islice(itertools.count(), start, self.count):
            try:  # A row that was peeked at serves once, so that the source is not asked twice.
                row, modes = self._peeked.pop(number) if number in self._peeked else self._take(number)
            except _EndOfStream:
                return
            if self._must_be_grey and modes - {"L"}:
                raise TypeError(
                    f"Row {number}{self.place} cannot be used: it is in colour, and the rows looked at first are "
                    "grey; pass mode='RGB' or mode='L'."
                )
            yield number, row

    def _take(self, number: int) -> _Snapshot:
        with noting_opened_files() as opened:
            if self.names or isinstance(self.options.targets, Mapping):
                found = fetch(self._get_row, number, self.options, self.place)
            else:
                found = fetch(self._get_first, number, replace(self.options, targets={}), self.place)
        if isinstance(found, BadImage):
            return _Snapshot(found, set())
        options, row, modes = self.options, {}, set()
        self.names = self.names or [name for name in found if name != STATED_SIZE]
        images = [*options.columns, *(n for n, each in options.declared.items() if getattr(each, "colour", False))]
        try:
            for name, value in found.items():
                if name in images and value is not None:
                    pixels = _detach(value) if isinstance(value, torch.Tensor) else value
                    modes.add(own_mode(pixels, options.layout))
                    if name in options.columns and isinstance(options, PackOptions):
                        value = own_file(pixels, opened, options) or value
                if isinstance(value, _TARGETS) and name in options.declared:  # Its class says what its numbers mean.
                    row[name] = value.detach().to("cpu", copy=True)
                else:
                    row[name] = value if name == STATED_SIZE else _detach(value)
        except Unreachable:
            raise
        except Exception as error:  # Pillow, for one, reads its file only now
            return _Snapshot(_blamed(error), set())
        return _Snapshot(row, modes)

    def _get_first(self, number: int) -> Row:
        """Its tv_tensors declare themselves."""
        row = self._get_row(number)
        try:
            if declared := _implied_targets(row, self.options.columns):
                self.options = replace(self.options, targets=ImpliedTargets(declared))
        except TypeError as error:
            raise NotARow(str(error)) from None
        return row


def _implied_targets(row: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """What torchvision would move with the image. A picture of another size, such as a thumbnail, stays as it is."""
    size = image_size(row.get(columns[0]))
    cells = {name: value for name, value in row.items() if name not in columns and not is_custom(type(value))}
    cells = {name: cell for name, cell in cells.items() if not isinstance(cell, PICTURES) or image_size(cell) == size}
    # As a second picture, a mask's ids would be blended and made into colours.
    return implied(cells) | {name: targets.Mask() for name, value in cells.items() if is_mask(value)}


def is_mask(value: Any) -> bool:
    """A PIL image of one band, whose values are class numbers even if it has a palette."""
    return isinstance(value, Image.Image) and len(value.getbands()) == 1


def _detach(value: Any) -> Any:
    """A value that other threads can use later, even if the dataset reuses its buffer or its open file."""
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:  # which NumPy lacks, and the writer refuses
            return value.clone()
        value = value.numpy(force=True)
    if isinstance(value, list | tuple):
        return [_member(member) for member in value]
    if isinstance(value, dict):
        return {key: _member(member) for key, member in value.items()}
    return value.copy() if isinstance(value, np.ndarray | Image.Image | bytearray) else value


def _member(value: Any) -> Any:
    """Within a list or a dict, Arrow takes only arrays of one axis."""
    value = _detach(value)
    if isinstance(value, np.ndarray) and value.ndim != 1:
        return [_member(row) for row in value] if value.ndim else value[()]
    return value
