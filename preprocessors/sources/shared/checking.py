"""Check a source's rows, and keep them safe from whatever it does next."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.tv_tensors import BoundingBoxes, KeyPoints, Mask

from preprocessors import targets
from preprocessors.codecs.unread_images import file_of
from preprocessors.errors import BadImage, Unreachable
from preprocessors.images import ChannelsLast
from preprocessors.pipeline.rows.samples import FILES
from preprocessors.sources.shared.own_files import Opened, own_file, with_opened_files
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.format.manifest import DatasetError
from preprocessors.storage.format.shards import CHECKSUM
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.writing.pictures import own_mode, unwrap
from preprocessors.storage.writing.rows import NumberedRows, Row
from preprocessors.storage.writing.target_cells import STATED_SIZE
from preprocessors.targets.declarations import implied
from preprocessors.targets.nesting import PICTURES, image_size
from preprocessors.targets.rules import is_custom

_TARGETS = BoundingBoxes, KeyPoints, Mask
_RESERVED = ("row_id", CHECKSUM)  # Readers supply these, so a source's own become "source_row_id" and so on.


class NotARow(TypeError):
    """The source gives something that cannot be used, so skipping rows would not help."""


def unusable(number: int, place: str, cause: object) -> TypeError:
    return TypeError(f"Row {number}{place} cannot be used: {str(cause).rstrip('.')}.")


def attempt(get_row: Callable[[], Row], number: int, place: str) -> Row | BadImage:
    """The row, or why it is bad."""
    try:
        return get_row()
    except NotARow as error:
        raise unusable(number, place, error) from error
    except (Unreachable, DatasetError):
        raise
    except Exception as error:
        return _blamed(error)


class RowChecker:
    """Holds each row to `options`, and to what a `look` at the first ones has shown."""

    def __init__(self, options: SourceOptions, place: str) -> None:
        self.options, self._place = options, place
        self.names: list[str] = []  # of the columns
        self.implied: dict[str, Any] = {}  # the targets that the first row declared, as opposed to the caller
        self._must_be_grey = False
        self._passed: set[tuple[Any, ...]] = set()

    def look(self, rows: NumberedRows) -> dict[int, Row | BadImage]:
        """Give `options` the first row's targets, and the mode that all have, unless those are given.

        Returns snapshots of the rows that it took, so that the source need not be asked twice.
        """
        seen, modes = {}, set()
        for (number, row), opened in with_opened_files(rows):
            if not (isinstance(row, BadImage) or self.names or isinstance(self.options.targets, Mapping)):
                row = attempt(functools.partial(self._declaring, row), number, self._place)
            if not isinstance(row, BadImage):
                row = self._check(number, row)
                modes |= self._modes(row, object)
            seen[number] = self._snapshot(row, opened)
            if "RGB" in modes:
                break
        if modes in ({"L"}, {"RGBA"}) and self.options.read_as is None:
            self.options = replace(self.options, read_as=modes.pop())
            self._must_be_grey = self.options.read_as == "L" and self.options.mode is None
        return seen

    def checked(self, rows: NumberedRows, decoded: Any = FILES) -> NumberedRows:
        """`decoded` are the types of image that will be read in the source's mode. Others keep their own."""
        for number, row in rows:
            if not isinstance(row, BadImage):
                row = self._check(number, row)
                if self._must_be_grey and self._modes(row, decoded) - {"L"}:
                    cause = "it is in colour, and the rows looked at first are grey; pass mode='RGB' or mode='L'"
                    raise unusable(number, self._place, cause)
            yield number, row

    def snapshots(self, rows: NumberedRows) -> NumberedRows:
        """Checked rows to store, which other threads can use later."""
        for (number, row), opened in with_opened_files(self.checked(rows, decoded=object)):
            yield number, self._snapshot(row, opened)

    def _declaring(self, row: Row) -> Row:
        """Its tv_tensors declare themselves."""
        try:
            self.implied = _implied_targets(row, self.options.columns)
        except TypeError as error:
            raise NotARow(str(error)) from None
        self.options = replace(self.options, targets=self.implied or self.options.targets)
        return row

    def _check(self, number: int, row: Row) -> Row:
        """Only names and types count, so few rows need the whole check, which takes longer than a tiny image."""
        if (form := (*row, *map(type, row.values()))) in self._passed:
            return dict(row)
        checked = self._check_in_full(number, row)
        if list(checked) == list(row) and not any(isinstance(row[name], Mapping) for name in self.options.columns):
            self._passed.add(form)
        return checked

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_passed": set()}  # Local classes have no name to go by.

    def _check_in_full(self, number: int, row: Row) -> Row:
        options = self.options
        declared = targets.Schema(options.declared, None).columns if options.declared else ()
        if missing := [name for name in (*options.columns, *options.shapes, *declared) if name not in row]:
            raise ValueError(
                f"Row {number}{self._place} has no field {missing[0]!r}; it has {list(row)}. "
                "Check the names in columns=, targets= and shapes=."
            )
        for name, value in row.items():
            if name in options.columns and isinstance(value, list | tuple) and any(map(_is_image, value)):
                cause = f"its {name!r} is several images. If they are views of one, give their transform to the Loader"
                raise unusable(number, self._place, f"{cause}; otherwise stack them, or give each a key in columns=")
            if isinstance(value, _TARGETS) and name not in declared and not self._may_stay(name):
                cause = f"its {name!r} is a {type(value).__name__} that would not follow the image"
                raise unusable(number, self._place, f"{cause}; declare it in targets=")
        row = {_free_name(name, row): unwrap(v) if name in options.columns else v for name, v in row.items()}
        self.names = self.names or [name for name in row if name != STATED_SIZE]
        if row.keys() - {STATED_SIZE} != set(self.names):
            raise ValueError(
                f"Row {number}{self._place} has the fields {list(row)}, but others have {self.names}. "
                "Give every row the same fields, with None for a missing value."
            )
        return row

    def _may_stay(self, name: str) -> bool:
        """A pack stores it as a plain array, which its readers can still declare."""
        given = self.options.targets
        if self.implied or given is None:
            return False
        return not (given and isinstance(given, Mapping)) or name in given or isinstance(self.options, PackOptions)

    def _modes(self, row: Row, types: Any) -> set[str]:
        """Those of its images of these types."""
        in_colour = [name for name, each in self.options.declared.items() if getattr(each, "colour", False)]
        images = [row[name] for name in (*self.options.columns, *in_colour) if row[name] is not None]
        return {own_mode(_pixels(image), self.options.layout) for image in images if isinstance(image, types)}

    def _snapshot(self, row: Row | BadImage, opened: list[Opened]) -> Row | BadImage:
        if isinstance(row, BadImage):
            return row
        options, copy = self.options, {}
        try:
            for name, value in row.items():
                if name in options.columns and (file := file_of(value, options.decoding)):
                    value = file
                elif name in options.columns and isinstance(options, PackOptions):
                    value = own_file(_pixels(value), opened, options) or _with_layout(value, options.layout)
                if isinstance(value, _TARGETS) and name in options.declared:  # Its class says what its numbers mean.
                    copy[name] = value.detach().to("cpu", copy=True)
                else:
                    copy[name] = value if name == STATED_SIZE else _detach(value)
        except Unreachable:
            raise
        except Exception as error:  # Pillow, for one, reads its file only now
            return _blamed(error)
        return copy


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


def _implied_targets(row: Mapping[str, Any], columns: Sequence[str]) -> dict[str, Any]:
    """What torchvision would move with the image. A picture of another size, such as a thumbnail, stays as it is."""
    size = image_size(row.get(columns[0]))
    cells = {name: value for name, value in row.items() if name not in columns and not is_custom(type(value))}
    cells = {name: cell for name, cell in cells.items() if not isinstance(cell, PICTURES) or image_size(cell) == size}
    # As a second picture, a mask's ids would be blended and made into colours.
    found = implied(cells) | {name: targets.Mask() for name, value in cells.items() if is_mask(value)}
    if isinstance(label := cells.get(LABEL), Mask) and label.shape[:-2] == (1,):  # as torchvision wraps a class mask
        found[LABEL] = targets.Mask(instances=False)
    return found


def is_mask(value: Any) -> bool:
    """A PIL image of one band, whose values are class numbers even if it has a palette."""
    return isinstance(value, Image.Image) and len(value.getbands()) == 1


def _is_image(value: Any) -> bool:
    return isinstance(value, Image.Image) or (isinstance(value, torch.Tensor) and value.ndim > 2)


def _pixels(image: Any) -> Any:
    return _detach(image) if isinstance(image, torch.Tensor) else image


def _with_layout(image: Any, layout: str | None) -> Any:
    """A tensor is CHW, which its array would not show where both or neither of its ends could be the channels."""
    if layout or not isinstance(image, torch.Tensor) or image.ndim < 3 or image.dtype == torch.bfloat16:
        return image
    is_clear = (image.shape[-3] <= 4) != (image.shape[-1] <= 4)
    return image if is_clear else image.movedim(-3, -1).numpy(force=True).view(ChannelsLast)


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
