"""Targets and parameters as columns of a batch, for the Loader and for Ray Data."""

import functools
import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from preprocessors.codecs import Decoding
from preprocessors.pipeline.backends.buffers import stacked
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result
from preprocessors.pipeline.rows.collation import pick
from preprocessors.pipeline.tracking.side_inputs import SideInputs
from preprocessors.pipeline.tracking.tracker import needs_text
from preprocessors.targets import Sample, Schema, Targets, specs_of
from preprocessors.targets.base import Size
from preprocessors.targets.batches import conform_empty, rewrapped
from preprocessors.targets.specs import LABELS, TargetSpec


class View(NamedTuple):
    """One column of results, and the targets that followed it."""

    name: str
    images: Any
    targets: dict[str, list[Any]]  # by their own names, with an entry for each row
    is_alone: bool  # or else one of several, each with a part of the parameters
    prefix: str  # of the targets' columns


@dataclass(frozen=True)
class Annotations:
    """What is to go along with the images, and in which columns."""

    targets: Targets = field(default_factory=dict)
    params_column: str | None = None
    replay_column: str | None = None
    upright: bool = False  # whether the targets are known to be in the upright frame
    optional: bool = False  # whether the data may have no targets at all
    staying: frozenset[str] | None = None  # the columns that are declared not to follow; None stands for all

    def __post_init__(self) -> None:
        for option in ("params_column", "replay_column"):
            if not isinstance(getattr(self, option), str | None):
                raise TypeError(f"{option} must be the name of a column, not {getattr(self, option)!r}.")
        specs_of(self.targets)

    @property
    def specs(self) -> dict[str, TargetSpec]:
        return specs_of(self.targets)

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those that must be there."""
        return Schema(self.targets, None).columns

    @property
    def notes(self) -> list[str]:
        """The columns that say in which format, and on what canvas, the coordinates are."""
        return [note.format(name) for name, spec in self.specs.items() for note in spec.notes]

    def check_needs(self, plan: Plan) -> None:
        kinds = [spec.kind for spec in self.specs.values()]
        for node in () if self.replay_column else plan.nodes:
            if node.op.needs and node.op.needs not in kinds:
                raise TypeError(needs_text(node))

    def check(self, sources: Sequence[str], outputs: Sequence[str]) -> None:
        """Against the image columns that are read and written."""
        if clash := [name for name in self.columns if name in (*sources, *outputs)]:
            raise ValueError(f"{clash[0]!r} is both an image column and in targets=. Name it in only one of them.")
        if self.targets and len(set(sources)) > 1:
            raise ValueError(
                f"The targets can follow only one image, and each of {list(sources)} has draws of its own. "
                "Name one in columns=, and declare the others in targets= as ExtraImage(colour=True)."
            )
        if self.params_column in (*self.columns, *sources, *outputs):
            raise ValueError(f"params_column={self.params_column!r} would replace that column. Choose another name.")

    def schema(self, columns: Collection[str], plan: Plan | None) -> Schema | None:
        absent = self.optional and self.targets.keys().isdisjoint(columns)
        return Schema(self.targets, columns, plan.sanitizers if plan else ()) if self.targets and not absent else None

    def undeclared(self, columns: Iterable[str], schema: Schema | None) -> list[str]:
        """The columns that are declared neither to follow the image nor to stay."""
        said = {*(self.staying or ()), *(schema.columns if schema else ())}
        return [] if self.staying is None or self.optional else [name for name in columns if name not in said]

    def extras(
        self, schema: Schema | None, cells: Mapping[str, Any], image: str, output: str | None, others: Mapping[str, Any]
    ) -> SideInputs:
        """`cells` has the schema's columns and `replay_column`, and `others` the undeclared ones that may be rasters.

        `output` is None where it is the only one.
        """
        replay = None if self.replay_column is None else cells[self.replay_column]
        read = functools.partial(_read_row, schema, cells, image) if schema else None
        inputs = SideInputs(read, self.params_column is not None, replay, self.upright, undeclared=others)
        return inputs if output is None else inputs.in_view(output)

    def views(self, results: Mapping[str, Result], kept: np.ndarray | None, source: str) -> Iterator[View]:
        """At the positions `kept` in the batch, or all. `source` is the image column that the targets came with."""
        for output, result in results.items():
            images, rows = result.only(kept), _only(result.targets, result, kept)
            if isinstance(images, dict):
                for name, own in images.items():
                    yield View(name, own, self._by_name(rows and rows[name]), False, prefix_of(name, source, False))
            else:
                alone = len(results) == 1
                yield View(output, images, self._by_name(rows), alone, prefix_of(output, source, alone))

    def target_columns(self, view: View) -> dict[str, Any]:
        """Lists, but for rasters with one entry to a row, which are stacked if the images are."""
        columns: dict[str, Any] = {}
        for name, rows in view.targets.items():
            whole = isinstance(view.images, torch.Tensor) and isinstance(rows, list) and self.is_dense(name, rows)
            columns[view.prefix + name] = _stacked(rows) if whole else rows
        return columns

    def is_dense(self, name: str, rows: Sequence[Any]) -> bool:
        return self.specs.get(name, LABELS).is_dense(rows)

    def records(self, results: Mapping[str, Result], kept: np.ndarray | None) -> list[Any]:
        """Each row's parameters: a dict of them by output, where there are several."""
        each = {output: _only(result.params, result, kept) or [] for output, result in results.items()}
        rows = zip(*each.values(), strict=True)
        return [dict(zip(each, row, strict=True)) if len(each) > 1 else row[0] for row in rows]

    def _by_name(self, rows: list[dict[str, Any]] | None) -> dict[str, list[Any]]:
        if not rows:
            return {}
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        columns = {name: own for name, own in columns.items() if name in self.targets or own[0] is not None}
        linked = {name for spec in self.specs.values() for name in spec.labels or ()}
        for name, own in columns.items():
            conform_empty(own, self.specs.get(name, LABELS).empty_shape if name in linked else None)
        return columns


def prefix_of(view: str, source: str, is_alone: bool) -> str:
    """Targets keep their columns where there is one result, and beside a result that replaces their image."""
    return "" if is_alone or view == source else f"{view}_"


def as_text(record: Any) -> str:
    return json.dumps(record, separators=(",", ":"))


def _read_row(schema: Schema, cells: Mapping[str, Any], image: str, row: int, size: Size, decoding: Decoding) -> Sample:
    return schema.read({name: cells[name][row] for name in schema.columns}, image, size, decoding)


def _only(rows: Any, result: Result, kept: np.ndarray | None) -> Any:
    return rows if kept is None or not rows else pick(rows, result.kept, kept)


def _stacked(rows: list[Any]) -> Any:
    plain = [row.as_subclass(torch.Tensor) for row in rows if isinstance(row, torch.Tensor)]
    if len(plain) < len(rows) or len({(row.shape, row.dtype) for row in plain}) > 1:
        return rows
    return rewrapped(stacked(plain), rows[0])
