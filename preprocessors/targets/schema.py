"""Rows whose targets are declared by column."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import codecs
from preprocessors.errors import BadImage
from preprocessors.ops.cleanup import Sanitize, box_format
from preprocessors.targets.base import Plain, Size, Target, as_array, as_coordinates
from preprocessors.targets.boxes import BoxSet
from preprocessors.targets.declarations import Boxes, Declaration, ExtraImage, KeyPoints, Mask
from preprocessors.targets.nesting import PICTURES, is_nested, is_palette, leaves
from preprocessors.targets.points import PointSet
from preprocessors.targets.rasters import PairedImage, Planes
from preprocessors.targets.rules import CustomTarget, FullImage, is_custom
from preprocessors.targets.sample import Sample, in_column

FORMAT, CANVAS = "{}_format", "{}_canvas_size"  # the columns that say what a plain array of coordinates cannot
_FLAGS = "{}_visibility"  # where a third coordinate is kept apart on the way
_DEFAULT_GETTER = v2.SanitizeBoundingBoxes()._labels_getter
_KINDS = {
    Boxes: tv_tensors.BoundingBoxes,
    Mask: tv_tensors.Mask,
    KeyPoints: tv_tensors.KeyPoints,
    ExtraImage: tv_tensors.Image,
}


class Schema:
    """`targets=`, checked against the columns that there are. With None for those, only the declarations are.

    Boxes and points that name no labels get those that the transform's `sanitizers` would find.
    """

    def __init__(
        self, targets: Mapping[str, Declaration], columns: Collection[str] | None, sanitizers: Sequence[Sanitize] = ()
    ) -> None:
        if not isinstance(targets, Mapping):
            raise TypeError(f"targets must be a dict by column, such as {{'boxes': Boxes('XYXY')}}, not {targets!r}.")
        self.targets = dict(targets)
        self.kinds = {name: _kind(name, declared) for name, declared in targets.items()}
        self.boxes = [name for name, declared in targets.items() if isinstance(declared, Boxes)]
        self.links: dict[str, Sequence[str]] = {}  # the columns with an entry for each box or group of points
        flags = []
        for name, declared in targets.items():
            if isinstance(declared, Boxes | KeyPoints):
                self.links[name] = declared.labels or ()
                is_first = self.kinds[name] not in [self.kinds[other] for other in self.links if other != name]
                if declared.labels is None and is_first and columns:
                    self.links[name] = _default_labels(name, self.kinds[name], columns, sanitizers)
            if isinstance(declared, KeyPoints) and declared.visibility:
                flags.append(declared.visibility)
        self.labels = list(
            dict.fromkeys(name for own in (*self.links.values(), flags) for name in own if name not in targets)
        )
        if columns is not None and (missing := [name for name in (*targets, *self.labels) if name not in columns]):
            raise ValueError(f"targets= names the column {missing[0]!r}, and there are only {list(columns)}.")
        notes = [note.format(name) for name in self.links for note in (FORMAT, CANVAS)]
        self.notes = [name for name in notes if name in (columns or ())]
        self.noted = self.notes  # those that results have

    @property
    def columns(self) -> list[str]:
        """All that a row's targets are read from, and that change with them."""
        return [*self.targets, *self.labels, *self.notes]

    def read(
        self, cells: Mapping[str, Any], image: str | None, size: Size, decoding: codecs.Decoding
    ) -> "DeclaredSample":
        """`cells` has `columns`, and may have others. `size` is the image's, upright or as stored."""
        targets: dict[str, Target] = {name: Plain(cell) for name, cell in cells.items()}
        if image:
            targets[image] = Plain(None)
        for name in self.labels:
            targets[name] = Plain(_labels(cells[name]))
        for name, declared in self.targets.items():
            with in_column(name):
                targets[name] = _target(name, declared, cells, targets, size, decoding)
        row = DeclaredSample(self, image, targets, [name for name in targets if name != image and name not in cells])
        row.check()
        return row


class DeclaredSample(Sample):
    """A sample that is a dict by column."""

    def __init__(self, schema: Schema, image: str | None, targets: dict[str, Target], split_flags: list[str]) -> None:
        super().__init__(None, image, targets)
        self.links, self.notes, self.split_flags = dict(schema.links), schema.noted, split_flags
        if schema.boxes:
            leader = schema.boxes[0]
            linked = {name for names in self.links.values() for name in names}
            masks = [name for name in schema.targets if name not in linked and _has_instances(targets[name])]
            self.links[leader] = [*self.links[leader], *masks]
            self._unsure = [name for name in masks if targets[name].role.instances is None]  # type: ignore[attr-defined]
        else:
            self._unsure = []

    def check(self) -> None:
        for leader, names in self.links.items():
            count = self.targets[leader].count()
            # As in torchvision, one plane beside another number of boxes is a semantic mask.
            semantic = {name for name in self._unsure if self.targets[name].count() == 1 != count}
            self.links[leader] = names = [name for name in names if name not in semantic]
            try:
                self.check_counts(leader, names)
            except BadImage as error:
                misfit = next(name for name in names if self.targets[name].count() != count)
                remedy = "declare Mask(instances=False)" if misfit in self._unsure else f"set labels= for {leader!r}"
                raise BadImage(f"{error} If it is not meant to have that, {remedy}.") from None

    def _take(self, values: Mapping[str, Any]) -> None:
        super()._take(values)
        self.check()

    def returned(self, structure: Any, decoding: codecs.Decoding) -> tuple[Any, Sample]:
        if not isinstance(structure, Mapping) or structure.keys() != self.targets.keys():
            raise TypeError(f"It must return a dict of {[*self.targets]}, as it received one.")
        self._take({name: value for name, value in structure.items() if name != self.image})
        return structure[self.image], self

    def results(self) -> dict[str, Any]:
        values = super().results()
        for name in self.links:
            if (flags := _FLAGS.format(name)) in self.split_flags:
                points = values[name].as_subclass(torch.Tensor)
                values[name] = torch.cat([points, values.pop(flags).to(points).view(*points.shape[:-1], 1)], dim=-1)
            if self.notes:
                notes = _notes(name, self.targets[name].result(self.size))
                values |= {note: value for note, value in notes.items() if note in self.notes}
        return values

    def built(self, image: Any, values: dict[str, Any]) -> Any:
        return values | {self.image: image} if self.image else values

    def instances(self, kind: type, find_labels: Callable[[Any], Any]) -> dict[str, Sequence[str]]:
        leaders = [name for name in self.links if self.targets[name].kind is kind]
        led = {name for leader in leaders for name in self.links[leader]}
        return {leader: self._linked_to(leader) for leader in leaders if leader not in led}

    def _linked_to(self, leader: str) -> list[str]:
        """Everything that is linked to `leader`, directly or not and in either direction, with the points' flags."""
        names = {leader}
        for _ in self.links:
            for owner, linked in self.links.items():
                if owner in names or names.intersection(linked):
                    names.update((owner, *linked))
        flags = [getattr(self.targets[name], "flags", None) for name in names]
        return [name for name, target in self.targets.items() if name != leader and (name in names or target in flags)]


def implied(cells: Mapping[str, Any]) -> dict[str, Declaration]:
    """The declarations that the classes of these values stand for."""
    found: dict[str, Declaration] = {}
    for name, cell in cells.items():
        if is_custom(type(cell)):
            found[name] = type(cell)
        elif isinstance(cell, tv_tensors.BoundingBoxes):
            found[name] = Boxes(cell.format.name)
        elif isinstance(cell, tv_tensors.KeyPoints | tv_tensors.Mask):
            found[name] = Mask() if isinstance(cell, tv_tensors.Mask) else KeyPoints()
        elif isinstance(cell, PICTURES):
            found[name] = Mask() if is_palette(cell) else ExtraImage(colour=True)
        elif isinstance(cell, dict | list | tuple) and is_nested(cell) and (inner := implied(leaves(cell))):
            raise TypeError(
                f"{name!r} has the target {next(iter(inner))!r} inside it. Give each target a key of its own."
            )
    return found


def _default_labels(name: str, kind: type, columns: Collection[str], sanitizers: Sequence[Sanitize]) -> list[str]:
    """The column "labels" of boxes, and whichever a labels_getter picks from a dict, or from (image, dict)."""
    found = ["labels"] if kind is tv_tensors.BoundingBoxes and "labels" in columns else []
    for op in sanitizers:
        if op.needs is not kind:
            continue
        stand_ins = {column: torch.empty(0) for column in columns}
        for sample in stand_ins, (None, stand_ins):
            with contextlib.suppress(Exception):  # it may be written for the other
                picked = tree_leaves(op.find_labels(sample))
                found += [column for column, each in stand_ins.items() if any(each is one for one in picked)]
                break
        else:
            if op.find_labels is not _DEFAULT_GETTER:
                raise TypeError(
                    f"The labels_getter finds nothing among the columns {list(columns)}. Declare those that go with "
                    f"{name!r}, such as Boxes('XYXY', labels=['labels']), or labels=[] for none."
                )
    return [column for column in dict.fromkeys(found) if column != name]


def _kind(name: str, declared: Any) -> type:
    if type(declared) in _KINDS:
        return FullImage if getattr(declared, "colour", False) else _KINDS[type(declared)]
    if isinstance(declared, type) and is_custom(declared):
        return declared
    raise TypeError(
        f"The target {name!r} is declared as {declared!r}. Use Boxes(...), Mask(), KeyPoints() or ExtraImage(), "
        "or a class of your own that has a rule."
    )


def _target(
    name: str,
    declared: Any,
    cells: Mapping[str, Any],
    targets: dict[str, Target],
    size: Size,
    decoding: codecs.Decoding,
) -> Target:
    cell = cells[name]
    if isinstance(declared, type):
        return CustomTarget(cell if isinstance(cell, declared) else declared(cell))
    if isinstance(declared, Mask | ExtraImage):
        return PairedImage(cell) if getattr(declared, "colour", False) else Planes(cell, declared, decoding, size)
    target: BoxSet | PointSet
    if isinstance(declared, Boxes):
        format = box_format(declared.format)
        stated = (
            (cell.format if isinstance(cell, tv_tensors.BoundingBoxes) else None)
            or cells.get(FORMAT.format(name))
            or format
        )
        if box_format(stated) is not format:
            raise BadImage(
                f"it is declared as {format.name} and says that it is {box_format(stated).name}. Declare that."
            )
        target = BoxSet(cell, format, declared.clamping_mode)
    else:
        flags: Any = targets[declared.visibility] if declared.visibility else None
        if flags is None and (coords := as_coordinates(cell)).shape[-1:] == (3,):
            cell, flags = coords[..., :2], Plain(torch.from_numpy(coords[..., 2].copy()))
            targets[_FLAGS.format(name)] = flags
        target = PointSet(cell, declared.flip_pairs, flags)
    target.normalized = declared.normalized
    if (canvas := cells.get(CANVAS.format(name))) is not None:
        target.stated_size = int(canvas[0]), int(canvas[1])
    return target


def _labels(cell: Any) -> Any:
    """Numbers as a tensor of the row's own. Names and anything else stay as they are."""
    if isinstance(cell, torch.Tensor):
        return cell.clone()
    if cell is None or (isinstance(cell, list | tuple) and not cell):
        return torch.zeros(0, dtype=torch.int64)
    try:
        return torch.from_numpy(as_array(cell, np.float64))
    except BadImage:
        return cell.tolist() if isinstance(cell, np.ndarray) else cell


def _has_instances(target: Target) -> bool:
    if not isinstance(target, Planes) or not isinstance(target.role, Mask):
        return False
    return target.count() is not None if target.role.instances is None else target.role.instances


def _notes(name: str, value: Any) -> dict[str, Any]:
    notes = {FORMAT.format(name): value.format.name} if isinstance(value, tv_tensors.BoundingBoxes) else {}
    if isinstance(value, tv_tensors.BoundingBoxes | tv_tensors.KeyPoints):
        return notes | {CANVAS.format(name): np.array(value.canvas_size)}
    return notes
