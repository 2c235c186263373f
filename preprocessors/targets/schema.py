"""Rows whose targets are declared by column."""

import contextlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import codecs
from preprocessors.ops.cleanup import Sanitize
from preprocessors.targets.base import Plain, Size, Target
from preprocessors.targets.declarations import FLAGS, Targets, specs_of
from preprocessors.targets.sample import Links, Sample, in_column
from preprocessors.targets.specs import CANVAS, FORMAT, LABELS, Context, notes_of

_DEFAULT_GETTER = v2.SanitizeBoundingBoxes()._labels_getter


class Schema:
    """`targets=`, checked against the columns that the data has. `columns` is None where those are not known.

    Boxes and points that name no labels get those that the transform's `sanitizers` would find.
    """

    def __init__(self, targets: Targets, columns: Collection[str] | None, sanitizers: Sequence[Sanitize] = ()) -> None:
        self.specs, self.targets = specs_of(targets), dict(targets)
        self.kinds = {name: spec.kind for name, spec in self.specs.items()}
        self.links: Links = {}
        for name, spec in self.specs.items():
            if spec.has_coordinates:
                is_first = spec.kind not in [self.kinds[other] for other in self.links]
                self.links[name] = spec.labels or ()
                if spec.labels is None and is_first and columns:
                    self.links[name] = _default_labels(name, spec.kind, columns, sanitizers)
        flags = [spec.visibility for spec in self.specs.values() if spec.visibility]
        self.labels = list(
            dict.fromkeys(name for own in (*self.links.values(), flags) for name in own if name not in targets)
        )
        if columns is not None and (missing := [name for name in (*targets, *self.labels) if name not in columns]):
            raise ValueError(f"targets= names the column {missing[0]!r}, and there are only {list(columns)}.")
        self.notes = [note for name in self.links for note in notes_of(name) if note in (columns or ())]
        self.noted = self.notes  # the notes to write beside the results; by default, the same as were read

    @property
    def columns(self) -> list[str]:
        """All that a row's targets are read from, and that change with them."""
        return [*self.targets, *self.labels, *self.notes]

    def read(
        self,
        cells: Mapping[str, Any],
        image: str | None,
        size: Size,
        decoding: codecs.Decoding,
        predicted: bool = False,
    ) -> Sample:
        """`cells` has `columns`, and may have others. `size` is the image's, upright or as stored."""
        targets: dict[str, Target] = {name: Plain(cell) for name, cell in cells.items()}
        if image:
            targets[image] = Plain(None)
        context = Context(decoding, size, targets, predicted)
        for name in self.labels:
            targets[name] = LABELS.read(name, cells[name], context)
        for name, spec in self.specs.items():
            with in_column(name):
                targets[name] = spec.read(name, cells[name], context)
        return DeclaredSample(self, image, targets, [name for name in targets if name != image and name not in cells])


class DeclaredSample(Sample):
    """A sample that is a dict by column. `split_flags` are the flags that came as a third number of their points."""

    def __init__(self, schema: Schema, image: str | None, targets: dict[str, Target], split_flags: list[str]) -> None:
        super().__init__(None, image, targets)
        self.links, self.notes, self.split_flags = schema.links, schema.noted, split_flags
        self._checked(self.links)

    def _links(self, op: Sanitize) -> Links:
        return self.links

    def _per_box(self, target: Target, boxes: int | None) -> bool:
        """Several planes are meant as instances, so that a wrong number of them is a fault in the data."""
        if target.instances is None and target.count() == 1 != boxes:
            target.instances = False  # as in torchvision, one plane beside another number of boxes holds classes
        return target.count() is not None if target.instances is None else target.instances

    def _take(self, values: Mapping[str, Any]) -> None:
        super()._take(values)
        self._checked(self.links)

    def returned(self, structure: Any, decoding: codecs.Decoding) -> tuple[Any, Sample]:
        if not isinstance(structure, Mapping) or structure.keys() != self.targets.keys():
            raise TypeError(f"It must return a dict of {[*self.targets]}, as it received one.")
        self._take({name: value for name, value in structure.items() if name != self.image})
        return structure[self.image], self

    def results(self) -> dict[str, Any]:
        values = super().results()
        for name in self.links:
            if (flags := FLAGS.format(name)) in self.split_flags:
                points = values[name].as_subclass(torch.Tensor)
                values[name] = torch.cat([points, values.pop(flags).to(points).view(*points.shape[:-1], 1)], dim=-1)
            if self.notes:
                result = self.targets[name].result(self.size)
                notes = {FORMAT.format(name): result.format.name} if hasattr(result, "format") else {}
                notes[CANVAS.format(name)] = np.array(result.canvas_size)
                values |= {note: value for note, value in notes.items() if note in self.notes}
        return values


def _default_labels(name: str, kind: type, columns: Collection[str], sanitizers: Sequence[Sanitize]) -> list[str]:
    """The column "labels" of boxes, and whichever a labels_getter picks from a dict, or from (image, dict)."""
    found = ["labels"] if kind is tv_tensors.BoundingBoxes and "labels" in columns else []
    for op in sanitizers:
        if op.needs is not kind:
            continue
        # Call the getter on a dummy for each column, and see which ones it returns.
        stand_ins = {column: torch.empty(0) for column in columns}
        for sample in stand_ins, (None, stand_ins):
            with contextlib.suppress(Exception):  # it may be written for the other form of sample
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
