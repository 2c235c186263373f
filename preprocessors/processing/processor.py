"""Run a pipeline on the image columns of a batch: keys, targets, bad rows, padding and parameters."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.results import Result
from preprocessors.pipeline.rows.generators import held_by, seed_generators
from preprocessors.pipeline.split import KEY
from preprocessors.pipeline.tracking.annotations import Annotations, as_text, prefix_of
from preprocessors.pipeline.tracking.side_inputs import SideInputs
from preprocessors.processing import stored_targets
from preprocessors.processing.batch import ROW_ID, Batch, ColumnSpec, PreparedRow, Results, Roles
from preprocessors.processing.padding import SIZE, Padding
from preprocessors.targets import Declaration, Schema

Namer = Callable[[int], str]  # describes a position in a batch, for an error
_T = TypeVar("_T")


@dataclass(frozen=True)
class BatchProcessor:
    pipeline: Pipeline
    columns: ColumnSpec
    annotations: Annotations
    epoch: int | None = None  # takes the place of each batch's own
    padding: Padding | None = None
    stored: Mapping[str, Declaration] = field(default_factory=dict)  # the targets that the data was packed with
    adds_notes: bool = False  # columns for the format and canvas of coordinates, where tv_tensors cannot be kept
    seeds_user_code: bool = False  # only in a process whose generators are not the training loop's
    _known: dict[str, tuple[Any, Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.annotations.check(self.columns.inputs, self.image_outputs)
        self._check_inputs(self.pipeline.plan())

    def with_options(self, **changes: Any) -> "BatchProcessor":
        """One with a pipeline of its own, as `Pipeline.replace` makes it."""
        return replace(self, pipeline=self.pipeline.replace(**changes))

    def with_annotations(self, annotations: Annotations) -> "BatchProcessor":
        pipeline = self.pipeline.replace(targets=dict(annotations.targets) or self.pipeline.targets)
        return replace(self, pipeline=pipeline, annotations=annotations)

    def for_data(
        self, targets: Any, stored: Mapping[str, Declaration], mode: str | None, has_exif: bool
    ) -> "BatchProcessor":
        """For data that was packed with `stored` targets and in `mode`. `targets` is what the caller asked for."""
        followed, options = stored_targets.chosen(targets, stored), self.pipeline.options
        upright = not stored.keys().isdisjoint(followed)
        stored_targets.check_frame(upright and has_exif, options.exif)
        fitting = replace(self.with_options(mode=options.mode or mode), stored=dict(stored))
        return fitting.with_annotations(replace(self.annotations, targets=followed, upright=upright))

    @property
    def image_outputs(self) -> list[str]:
        return list(self.pipeline.plan().views or self.columns.outputs)

    def prefix(self, view: str) -> str:
        """What goes before the names of this view's targets."""
        is_alone = len(self.columns.outputs) == 1 and not self.pipeline.plan().views
        return prefix_of(view, self.columns.inputs[0], is_alone)

    def annotation_outputs(self, present: Collection[str]) -> list[str]:
        """The columns of targets and parameters that are written, for data with the columns `present`."""
        annotations, schema = self.annotations, self.annotations.schema(present, self.pipeline.plan())
        names = dict.fromkeys([*schema.columns, *annotations.notes] if schema else ())
        targets = [self.prefix(view) + name for view in self.image_outputs for name in names]
        return targets + ([annotations.params_column] if annotations.params_column else [])

    def roles(self, present: Collection[str], plan: Plan) -> Roles:
        """For data with these columns."""
        return self._once("roles", (*present, plan), lambda: self._roles(present, plan))

    def begin(self, batch: Batch) -> Callable[[], Results]:
        """Run up to the first step on whole batches, and return the rest."""
        plan, rests = batch.roles.plan, {}
        labels = batch.roles.labels and batch.cells[batch.roles.labels]
        for output, images, keys, name, among_colour, inputs in self._calls(batch):
            rests[output] = self.pipeline.begin(images, keys, name, plan, among_colour, labels, inputs), name
        return functools.partial(self._results, rests)

    def first_half(self, batch: Batch, keeps_files: bool) -> Results:
        """Its images are lists of `PreparedRow`, which may be regrouped freely on their way to `second_half`."""
        halves = {}
        for output, images, keys, name, among_colour, inputs in self._calls(batch):
            half = images, keys, name, batch.roles.plan, among_colour, inputs, keeps_files
            prepared, states = self.pipeline.first_half(*half)
            names, own = map(name, prepared.kept.tolist()), states or itertools.repeat(None)
            rows = list(map(PreparedRow, prepared.crops, prepared.table.tolist(), names, own))
            halves[output] = Result(rows, prepared.kept, prepared.bad), name
        kept, skipped, name = _kept(halves)
        return Results({output: half.only(kept) for output, (half, _) in halves.items()}, {}, None, kept, skipped, name)

    def second_half(self, rows: Mapping[str, Sequence[PreparedRow]], labels: Any) -> Callable[[], Results]:
        """As `begin`. `rows` are by output column."""
        plan, rests = self.pipeline.plan(), {}
        if not any(rows.values()):
            return lambda: Results({output: [] for output in self.image_outputs}, {}, None, None, [], str)
        for output, own in rows.items():
            crops, facts, names, states = zip(*own, strict=True)
            if output == self.columns.outputs[0]:
                self._seed(facts[0][KEY], plan)
            half = crops, np.array(facts), names.__getitem__, plan, labels, states if states[0] else None
            rests[output] = self.pipeline.second_half(*half), names.__getitem__
        return functools.partial(self._results, rests)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_known": {}}

    def _once(self, what: str, key: Any, work_out: Callable[[], _T]) -> _T:
        """What is the same for every batch, until `key` changes, as it does when the transform is edited."""
        known = self._known.get(what)
        if known is None or known[0] != key:
            known = self._known[what] = key, work_out()
        return known[1]

    def _roles(self, present: Collection[str], plan: Plan) -> Roles:
        columns = self.columns
        self._check_inputs(plan)
        if plan.mixes and columns.label_column not in present:
            raise ValueError(
                f"There is no column {columns.label_column!r} to mix. Set label_column= to one of {[*present]}."
            )
        schema: Schema | None = self.annotations.schema(present, plan)
        if schema and self.adds_notes:
            schema.noted = self.annotations.notes
        stale = stored_targets.left_out(schema, self.stored, present)
        known = {*stale, *columns.inputs, *(plan.views or columns.outputs)}
        undeclared = [name for name in self.annotations.undeclared(present, schema) if name not in known]
        ids = columns.id_column or (ROW_ID if ROW_ID in present else None)
        return Roles(plan, schema, ids, columns.label_column if plan.mixes else None, undeclared, stale)

    def _check_inputs(self, plan: Plan) -> None:
        if (plan.mixes or plan.views) and len(self.columns.inputs) > 1:
            raise ValueError("MixUp, CutMix and a dict of transforms take one image column. Name one in columns=.")

    def _calls(self, batch: Batch) -> Iterator[tuple[str, Any, np.ndarray, Namer, bool, SideInputs]]:
        """For each output column, what the pipeline needs."""
        (plan, schema, *_), inputs, outputs = batch.roles, self.columns.inputs, self.columns.outputs
        epoch = batch.epoch if self.epoch is None else self.epoch
        for column, output in zip(inputs, outputs, strict=True):
            keys = self.pipeline.keys(batch.ids, epoch, column if plan.views else output, batch.repeats)
            if output == outputs[0] and len(keys):
                self._seed(int(keys[0]) if batch.user_seed is None else batch.user_seed, plan)
            view = output if len(outputs) > 1 else None
            side_inputs = self.annotations.extras(schema, batch.cells, inputs[0], view, batch.rasters)
            name = functools.partial(batch.name, column)
            yield output, batch.images[column], keys, name, column in batch.among_colour, side_inputs

    def _seed(self, seed: int, plan: Plan) -> None:
        """So that each batch draws apart from all others, and the same when it is made again."""
        if self.seeds_user_code and ((code := self.pipeline.user_code(plan)) or plan.registered):
            seed_generators(seed, self._once("generators", plan, lambda: held_by(step for _, step in code)))

    def _results(self, rests: Mapping[str, tuple[Callable[[], Result], Namer]]) -> Results:
        named = {output: (rest(), name) for output, (rest, name) in rests.items()}
        (kept, skipped, name), results = _kept(named), {output: result for output, (result, _) in named.items()}
        images: dict[str, Any] = {}
        for output, result in results.items():
            own = result.only(kept)
            images |= own if isinstance(own, dict) else {output: own}
            if result.labels is not None:  # then there is only one result
                images[self.columns.label_column] = result.labels
        annotations, targets = self.annotations, {}
        records = annotations.records(results, kept) if annotations.params_column else []
        if annotations.targets or self.padding:
            for view in annotations.views(results, kept, self.columns.inputs[0]):
                if self.padding and len(view.images):
                    view, sizes = self.padding.apply(view, annotations, name, self.pipeline.options.channels_last)
                    images |= {view.name: view.images, SIZE.format(view.name): sizes}
                    for record in records:
                        (record if view.is_alone else record[view.name])["padded"] = list(view.images.shape[-2:])
                targets[view.prefix] = annotations.target_columns(view)
        params = list(map(as_text, records)) if annotations.params_column else None
        return Results(images, targets, params, kept, skipped, name)


def _kept(results: Mapping[str, tuple[Result, Namer]]) -> tuple[np.ndarray | None, list[str], Namer]:
    """A row that is bad in any column is left out of all."""
    skipped: dict[int, str] = {}
    for result, name in results.values():
        for row in result.bad:
            skipped.setdefault(row.position, f"{name(row.position)}: {row.cause}")
    first, name = next(iter(results.values()))
    if not skipped:
        return None, [], name
    kept = np.setdiff1d(first.kept, list(skipped))
    return kept, [skipped[position] for position in sorted(skipped)], lambda row: name(int(kept[row]))
