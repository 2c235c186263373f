"""Make one batch: read its rows, and feed them to the processor."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from preprocessors import timing
from preprocessors.codecs import Decoding, is_decoded_alone
from preprocessors.devices import moved
from preprocessors.errors import BadRowError
from preprocessors.images import Encoded
from preprocessors.loader.collating import Collator
from preprocessors.ops.rng import digest
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.collation import map_tensors, take
from preprocessors.pipeline.rows.generators import held_by, seed_generators
from preprocessors.processing import ROW_ID, Batch, BatchProcessor, Results, Roles
from preprocessors.sources import Bundles, Rows, Source
from preprocessors.targets.batches import rewrapped
from preprocessors.targets.undeclared import RASTERS

_TINY_BYTES = 1 << 13
_WORTH_FORKING = 2000  # rows of tiny files
_STAND_INS = 16  # rows to try for the shapes of an empty batch


class Request(NamedTuple):
    rows: Any  # their numbers, or a chunk of a stream
    repeats: np.ndarray | None
    epoch: int
    user_seed: int
    bundles: Bundles | None = None


class Loaded(NamedTuple):
    columns: dict[str, Any]
    skipped: list[str]  # names each row that was left out, and the cause
    tiny_files: bool  # whether decoding its files was mostly Python, and there are enough to be worth a fork
    seconds: Mapping[str, float] = {}  # that each stage of making it took


@dataclass(frozen=True)
class BatchMaker(ABC):
    source: Any  # a Source or a ChunkStream
    processor: BatchProcessor
    collator: Collator | None = field(default=None, kw_only=True)

    @property
    def runs_user_code(self) -> bool:
        """Besides that in the transform."""
        return self.source.runs_user_code or self.collator is not None

    @property
    def holds_the_gil(self) -> bool:
        """Besides in the transform."""
        return self.runs_user_code

    @property
    def pipeline(self) -> Pipeline:
        return self.processor.pipeline

    def begin(self, request: Request, plan: Plan) -> Callable[[], Loaded]:
        """Read the rows and run the steps on single ones. The result does the rest."""
        return self._timed(request, plan, partial(self._begin, request, plan), {})

    def can_join(self, plan: Plan) -> bool:
        """Whether a row's result is the same in any batch, and needs no hand-over."""
        return False

    def _rows_stand_alone(self, plan: Plan) -> bool:
        """As `can_join`, whatever the source."""
        together = plan.mixes or plan.encodes or self.processor.padding or self.processor.annotations.targets
        return not (together or self.pipeline.runs_user_code(plan) or self.collator or self.pipeline.options.on_gpu)

    def _joined_rows(self, rows: Sequence[Any]) -> Any:
        """None if they would give other columns together than apart."""
        return np.concatenate(rows)

    def joined(self, requests: list[Request], plan: Plan) -> list[Loaded] | None:
        """Several batches, made as one. None if a row was skipped, or the images did not come out alike."""
        rows, repeats, *_ = zip(*requests, strict=True)
        if (together := self._joined_rows(rows)) is None:
            return None
        repeated = None if repeats[0] is None else np.concatenate(repeats)
        whole = self.begin(requests[0]._replace(rows=together, repeats=repeated), plan)()
        if whole.skipped or not all(
            torch.is_tensor(whole.columns[name]) for name in plan.views or self.processor.columns.outputs
        ):
            return None
        batches, start = [], 0
        for count in map(len, rows):
            columns = {name: _apart(values[start : start + count]) for name, values in whole.columns.items()}
            batches.append(Loaded(columns, [], whole.tiny_files, {} if start else whole.seconds))
            start += count
        return batches

    def first_half(self, request: Request, plan: Plan) -> Loaded:
        """Its image columns are rows for `second_half`, in another process."""
        with timing.timed() as watch:
            batch, read = self._read(request, plan)
            half = self._loaded(batch.roles, read, self.processor.first_half(batch, keeps_files=False))
        return half._replace(seconds=watch.seconds)

    def second_half(self, half: Loaded, request: Request, plan: Plan) -> Callable[[], Loaded]:
        def begin() -> Callable[[], Loaded]:
            spec, columns = self.processor.columns, dict(half.columns)
            if not len(columns[ROW_ID]):
                return lambda: half
            labels = spec.label_column if plan.mixes else None
            rows = {output: columns.pop(output) for output in spec.outputs}
            rest = self.processor.second_half(rows, labels and columns[labels])
            roles = Roles(plan, None, None, labels, [], set())
            return lambda: self._loaded(roles, half._replace(columns=columns), rest())

        return self._timed(request, plan, begin, half.seconds)

    def with_options(self, pool: BufferPool, seeds_user_code: bool = False, **changes: Any) -> "BatchMaker":
        """One with a pipeline of its own, for the same transform and seed."""
        processor = replace(self.processor.with_options(**changes), seeds_user_code=seeds_user_code)
        processor.pipeline.use_pool(pool)
        return replace(self, processor=processor)

    def find_generators(self) -> None:  # noqa: B027
        """Those that the source holds, ahead of the first batch."""

    def on_device(self, batch: Loaded) -> Loaded:
        device = self.pipeline.result_device
        if device.type == "cpu":
            return batch
        return batch._replace(columns=map_tensors(batch.columns, partial(moved, device=device)))

    def _timed(
        self, request: Request, plan: Plan, begin: Callable[[], Callable[[], Loaded]], before: Mapping[str, float]
    ) -> Callable[[], Loaded]:
        with timing.timed() as watch:
            rest = begin()

        def finish() -> Loaded:
            with timing.timed(watch):
                columns, skipped, tiny_files, _ = rest()
                columns = columns if len(columns[ROW_ID]) else self._empty(request, plan) or columns
                columns = self._collated(columns, request)
            for stage, seconds in before.items():
                watch.add(stage, seconds)
            return Loaded(columns, skipped, tiny_files, watch.seconds)

        return finish

    def _collated(self, columns: dict[str, Any], request: Request) -> dict[str, Any]:
        if self.collator is None:
            return columns
        if self.processor.seeds_user_code:
            seed_generators(digest(request.user_seed, "collate") % 2**63, self._collator_generators)
        with timing.stage(timing.USER_CODE):
            return self.collator(columns)

    @cached_property
    def _collator_generators(self) -> list[Any]:
        return held_by([self.collator and self.collator.collate_fn])

    def _begin(self, request: Request, plan: Plan) -> Callable[[], Loaded]:
        batch, read = self._read(request, plan)
        roles, rest = batch.roles, self.processor.begin(batch)
        return lambda: self._loaded(roles, read, rest())

    @abstractmethod
    def _read(self, request: Request, plan: Plan) -> tuple[Batch, Loaded]:
        """What the processor needs, and the other columns as they are."""

    def _from_rows(
        self, read: Rows, name_of: Callable[[int], str], request: Request, plan: Plan
    ) -> tuple[Batch, Loaded]:
        rows, repeats = request.rows, request.repeats
        unread = self.pipeline.check(read.bad, lambda position: name_of(rows[position]))
        kept, repeats = rows[read.kept], None if repeats is None else repeats[read.kept]
        roles, columns = self.processor.roles(read.columns, plan), read.columns
        batch = Batch(
            roles,
            read.images,
            cells=columns,
            rasters={name: columns[name] for name in roles.undeclared if _may_hold_rasters(columns[name])},
            ids=kept if roles.ids in (None, ROW_ID) else columns[roles.ids],
            name=lambda _, position: name_of(kept[position]),
            epoch=request.epoch,
            repeats=repeats,
            user_seed=request.user_seed,
        )
        columns = columns | dict(read.cells or {}) if self.collator else columns
        return batch, Loaded(columns | {ROW_ID: torch.from_numpy(kept)}, unread, False)

    def _loaded(self, roles: Roles, read: Loaded, results: Results) -> Loaded:
        used = roles.stale.union(roles.schema.columns) if roles.schema else roles.stale
        others = {name: values for name, values in read.columns.items() if name not in used}
        columns = dict(results.images)
        for targets in results.targets.values():
            columns |= targets
        for name in others.keys() & columns.keys() - {roles.labels}:
            what = f"The view {name!r} has the name of a column of the dataset"
            if name not in roles.plan.views:
                what = f"The dataset's column {name!r} has the name of one that the Loader makes"
            raise ValueError(f"{what}. Rename it.")
        if params_column := self.processor.annotations.params_column:
            columns[params_column] = results.params
        for name, values in others.items():
            if name not in columns:
                columns[name] = values if results.kept is None else take(values, results.kept)
        return Loaded(columns, read.skipped + results.skipped, read.tiny_files)

    def _empty(self, request: Request, plan: Plan) -> dict[str, Any] | None:
        """Columns without rows that have the shapes and types of any other batch, so that a model can take them."""
        return None


@dataclass(frozen=True)
class SourceMaker(BatchMaker):
    source: Source

    @property
    def holds_the_gil(self) -> bool:
        return self.source.holds_the_gil or self.collator is not None

    def can_join(self, plan: Plan) -> bool:
        return self.source.has_schema and not self.source.remote and self._rows_stand_alone(plan)

    def find_generators(self) -> None:
        if self.source.runs_user_code:
            self._source_generators  # noqa: B018

    @cached_property
    def _source_generators(self) -> list[Any]:
        return held_by([self.source.location])

    def _read(self, request: Request, plan: Plan) -> tuple[Batch, Loaded]:
        source, rows = self.source, request.rows
        if self.processor.seeds_user_code and source.runs_user_code:
            seed_generators(digest(request.user_seed, "source") % 2**63, self._source_generators)
        with timing.stage(timing.READ):
            read = source.read_bundled(rows, request.bundles) if request.bundles else source.read(rows)
        batch, others = self._from_rows(read, source.name, request, plan)
        tiny_files = source.about_rows >= _WORTH_FORKING and any(
            _are_tiny(own, self.pipeline.decoding) for own in read.images.values()
        )
        return batch, others._replace(tiny_files=tiny_files)

    def _empty(self, request: Request, plan: Plan) -> dict[str, Any] | None:
        for row in self.source.some_rows(_STAND_INS)[:, None]:
            try:
                columns = self._begin(request._replace(rows=row, repeats=None, bundles=None), plan)().columns
            except BadRowError:
                continue
            if len(columns[ROW_ID]):
                return {column: rewrapped(take(values, []), values) for column, values in columns.items()}
        return None


def _apart(values: Any) -> Any:
    """The same memory, as no view. Autograd would count an edit of one batch against all, and pickle store them all."""
    return from_dlpack(to_dlpack(values)) if isinstance(values, torch.Tensor) else values


def _may_hold_rasters(values: Any) -> bool:
    if isinstance(values, torch.Tensor):
        return values.ndim > 2
    return any(isinstance(value, RASTERS) for value in values[:2])


def _are_tiny(images: Any, decoding: Decoding) -> bool:
    """And decoded one by one, so that most of the time is Python's. The first stands for all."""
    if not isinstance(images, Encoded) or not len(images):
        return False
    return len(images.files[0]) < _TINY_BYTES and is_decoded_alone(images.files[0], decoding)
