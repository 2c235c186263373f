"""The Loader: its options, and the passes over its data."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from preprocessors import codecs, files, storage
from preprocessors.errors import all_rows_skipped
from preprocessors.loader import ranks, state, stored_targets
from preprocessors.loader.batches import ROW_ID, BatchMaker
from preprocessors.loader.crew import Budget
from preprocessors.loader.naming import Naming
from preprocessors.loader.padding import Padding
from preprocessors.loader.prefetch import Prefetcher
from preprocessors.loader.resident import ResidentSource
from preprocessors.loader.samplers import Sampled, Selection
from preprocessors.loader.schedule import Blocks, Epoch, Schedule
from preprocessors.loader.seeds import Seed
from preprocessors.loader.selection import Fixed, Weighted
from preprocessors.loader.state import Place
from preprocessors.loader.stats import Stats
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.arguments import check_choice, check_count
from preprocessors.pipeline.rows.collation import unwrapped
from preprocessors.pipeline.tracking.annotations import Annotations, prefix_of
from preprocessors.pipeline.tracking.hooks import Hook
from preprocessors.storage.format.columns import LABEL
from preprocessors.storage.machine import memory_bytes
from preprocessors.storage.reading.packed_source import PackedSource
from preprocessors.targets import Declaration, undeclared

logger = logging.getLogger("tvprep")

Transform = Callable[..., Any] | None
TransformOrViews = Transform | Mapping[str, Callable[..., Any]]


class Loader:
    """Batches of a packed dataset or a folder of images, through a torchvision transform that is compiled.

    A batch is a dict of the dataset's columns and "row_id". Each pass is the next epoch. Edits to the transform
    take effect from the next batch. It needs no closing.

    Args:
        source: A packed dataset, a folder or a CSV manifest, as a path or a URI.
        transform: Any callable on one image. A dict of them makes a column for each name, from one decode.
        batch_size: Rows in a batch, for each rank.
        shuffle: True for a new order in each epoch, or "blocks" to mix only `window` shards at a time. For a remote
            packed dataset that is larger than the cache, True mixes short runs of rows from all over it.
        seed: Fixes the order and every native draw. By default one is drawn from torch's generator.
        columns: The image columns to transform, each with draws of its own.
        targets: Which columns follow the image, as for `Pipeline`. By default those that the dataset was packed
            with; a list of names picks some of them. The rest of those are left out of the batches.
        params_column: A column for each row's draws, as JSON text.
        pad_to: Stack images of different sizes by padding them: to the batch's "largest", or to a (height, width).
        pad_multiple: Round that size up to a multiple of this.
        label_column: For `class_weights` and `as_tuple`. MixUp and CutMix replace it with class probabilities.
        as_tuple: True for batches of the images and the label, or the targets where there is no label. Or the
            names of the columns to give as a tuple.
        indices: The rows to use.
        class_weights: "balanced", or a weight for each class, as a list or a dict by name or number. Rows are then
            drawn with replacement, each with the weight of its class.
        sampler: A torch `Sampler` or other iterable of row numbers. It is never shared out among ranks.
        distributed: Whether the ranks of `torch.distributed` share the rows. It must be said if there are several.
        rank, world_size: Share the rows among ranks of the caller's own numbering.
        classes: Class names, in the order of their numbers.
        device: Where the tensors of a batch are.
        resident: Keep a raw dataset's pixels on the GPU.
        threads: The cores to use. By default, this rank's share of those available.
        processes: Whether Python code for single rows runs in forked processes rather than on threads.
        prefetch_bytes: Roughly the most memory for batches in the making. Two are always allowed.
        cache_dir, cache_bytes, index_bytes, path_header, label_header, image_folder, filesystem: As for
            `storage.open_source`.
        naming: How `TorchTrainer` passes on a preprocessor's output columns, id column and pinned epoch.
        batch_transform, hook, decoder, mode, layout, memory_format, exif, draft, max_pixels, on_error: As for
            `Pipeline`.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        transform: TransformOrViews = None,
        *,
        batch_size: int,
        shuffle: bool | str = False,
        seed: int | None = None,
        drop_last: bool = False,
        columns: Sequence[str] = ("image",),
        batch_transform: Transform = None,
        targets: Mapping[str, Declaration] | Collection[str] | None = None,
        hook: Hook | None = None,
        params_column: str | None = None,
        pad_to: str | tuple[int, int] | None = None,
        pad_multiple: int | None = None,
        label_column: str = LABEL,
        as_tuple: bool | Sequence[str] = False,
        indices: Any = None,
        class_weights: Any = None,
        sampler: Any = None,
        window: int | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        classes: Sequence[str] | None = None,
        device: str | torch.device = "cpu",
        decoder: str = "cpu",
        resident: bool = False,
        threads: int | None = None,
        processes: bool = True,
        prefetch_bytes: int = 2 << 30,
        mode: str | None = None,
        layout: str | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        exif: bool | None = None,
        draft: bool = False,
        max_pixels: int = codecs.Decoding.max_pixels,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = 16 << 30,
        index_bytes: int = 1 << 30,
        path_header: str | None = None,
        label_header: str | None = None,
        image_folder: str | os.PathLike[str] | None = None,
        filesystem: files.FileSystem = None,
        naming: Naming = Naming(),  # noqa: B008  (immutable)
    ) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a path or a URI, not a {type(source).__name__}. Use pack() on a dataset.")
        check_count("batch_size", batch_size or 0)
        for option, count in (("window", window), ("world_size", world_size), ("prefetch_bytes", prefetch_bytes)):
            check_count(option, count)
        check_choice("shuffle", shuffle, (False, True, "blocks"))
        check_choice("distributed", distributed, (None, False, True))
        if sampler is not None and (shuffle or indices is not None or class_weights is not None):
            raise ValueError(
                "A sampler decides the rows and their order. Leave out shuffle, indices and class_weights."
            )
        if resident and torch.device(device).type != "cuda":
            raise ValueError("resident=True needs device='cuda'. Pass both, or neither.")
        self._whom = distributed, rank, world_size, sampler is not None
        ranks.find_ranks(*self._whom)

        options: dict[str, Any] = {"device": device, "decoder": decoder, "layout": layout, "on_error": on_error}
        options |= {"mode": "RGB" if mode is None else mode, "exif": exif, "draft": draft, "max_pixels": max_pixels}
        options |= {"memory_format": memory_format, "threads": ranks.default_threads() if threads is None else threads}
        options["hook"], padding = hook, Padding.of(pad_to, pad_multiple)
        pipe = Pipeline(transform, batch_transform=batch_transform, seed=seed, **options)
        self._columns = list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
        # Kept, so that a pickled Loader takes their mounts along.
        self._paths = files.mount(source, filesystem), image_folder and files.mount(image_folder, filesystem)
        rows = storage.open_source(
            self._paths[0],
            columns=self._columns,
            classes=classes,
            decoding=pipe.decoding,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            index_bytes=index_bytes,
            path_header=path_header,
            label_header=label_header,
            image_folder=self._paths[1],
            file_columns=stored_targets.rasters_among(targets),
            on_error=on_error,
        )
        stored = rows.targets
        options["targets"] = followed = stored_targets.chosen(undeclared.moving(targets), stored)
        upright = bool(followed.keys() & stored.keys())
        annotations = Annotations(followed, params_column, upright=upright, staying=undeclared.staying(targets))
        annotations.check(self._columns, list(pipe.plan().views))
        annotations.check_needs(pipe.plan())
        stored_targets.check_frame(annotations.upright and rows.targets_upright, exif)
        options["mode"] = mode or rows.mode
        if followed or options["mode"] != pipe.decoding.mode:
            pipe = Pipeline(transform, batch_transform=batch_transform, seed=seed, **options)

        self._shuffle = _choose_shuffle(shuffle or class_weights is not None, rows, cache_bytes)
        self._selection: Selection
        if sampler is not None:
            self._selection = Sampled(len(rows), sampler, batch_size)
        elif class_weights is not None:
            self._selection = Weighted(rows, indices, class_weights, label_column)
        else:
            self._selection = Fixed(rows, indices, ascending=self._shuffle in ("blocks", "runs"))
        rows = ResidentSource(rows, pipe.result_device) if resident else rows
        outputs = len(naming.pairs or self._columns)
        self._maker = BatchMaker(rows, pipe, options, outputs, label_column, annotations, padding, naming)
        self._batch_size, self._drop_last, self._as_tuple = int(batch_size), bool(drop_last), as_tuple
        if isinstance(as_tuple, str):
            self._as_tuple = (as_tuple,)
        self._window, self._cache_bytes, self._sampler = window, cache_bytes, sampler
        self._threads, self._processes, self._prefetch_bytes = threads, processes, prefetch_bytes

        self._seed = Seed(None if seed is None else int(seed), "/".join(self._identity()))
        self._keyed = seed is not None  # whether a sampler is to draw from the seed
        self._last_schedule: Schedule | None = None
        self._spare: Prefetcher | None = None  # left by a finished pass, with the next one's first batches
        self._place = self._start = Place(0)  # of the latest batch, and of the next pass
        self._epoch_was_set, self._stats = False, Stats()
        if seed is None and sampler is None:
            self._seed.draw(ranks.find_ranks(*self._whom))

    @property
    def transform(self) -> TransformOrViews:
        return self._maker.pipe.transform

    @transform.setter
    def transform(self, transform: TransformOrViews) -> None:
        self._maker.pipe.transform = transform

    @property
    def batch_transform(self) -> Transform:
        return self._maker.pipe.batch_transform

    @batch_transform.setter
    def batch_transform(self, transform: Transform) -> None:
        self._maker.pipe.batch_transform = transform

    @property
    def batch_size(self) -> int:
        return self._batch_size

    @property
    def sampler(self) -> Any:
        """The caller's sampler, or else this Loader, so that `loader.sampler.set_epoch(n)` works either way."""
        return self if self._sampler is None else self._sampler

    @property
    def batch_sampler(self) -> Any:
        """Lightning announces each epoch to `batch_sampler.sampler`, also where it does not restore the state."""
        return SimpleNamespace(sampler=self)

    @property
    def classes(self) -> list[str] | None:
        return self._maker.source.classes

    @property
    def targets(self) -> dict[str, Declaration]:
        """The declarations of the columns that follow the image."""
        return dict(self._maker.annotations.targets)

    @property
    def seed(self) -> int:
        return self._schedule().seed

    @property
    def epoch(self) -> int:
        """That of the pass in progress, or else of the next."""
        return self._place.epoch

    @property
    def skipped(self) -> int:
        """How many bad rows were left out of the batches so far."""
        return self._maker.pipe.skipped

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """The time that the caller has spent waiting, the time in each stage, and the rows given and skipped.

        With `reset`, counting starts again afterwards.
        """
        summary = self._stats.summary()
        if reset:
            self._stats = Stats()
        return summary

    def explain(self) -> str:
        """The plan for encoded images, as `Pipeline.explain` gives it."""
        return self._maker.pipe.explain()

    def inverse(self, predictions: Any, params: Sequence[Any], **options: Any) -> list[Any]:
        """As `Pipeline.inverse`, with a batch's `params_column`. It undoes the padding too."""
        return self._maker.pipe.inverse(predictions, params, **options)

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._schedule_for(ranks.find_ranks(*self._whom), seed=0).pace.steps(len(self._selection))

    def __iter__(self) -> Iterator[Any]:
        yield from self._epoch()
        while isinstance(self._selection, Sampled) and self._selection.has_more:
            yield from self._epoch()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a state was just restored to a point in it, the pass goes on from there."""
        if not isinstance(epoch, int | np.integer) or epoch < 0:
            raise ValueError(f"epoch must be an integer from 0 up, not {epoch!r}.")
        self._place = self._start = self._start if self._start.epoch == epoch else Place(int(epoch))
        self._epoch_was_set = True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over, as a little JSON. It restores any rank."""
        saved = state.save(self._place, self.seed, *self._identity())
        if isinstance(self._selection, Sampled) and not self._selection.keyed:
            saved["generators"] = self._selection.start
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from `saved`, with its seed. The ranks and the batch size may have changed."""
        place, seed = state.restore(saved, *self._identity())
        missed = range(0)
        if isinstance(self._selection, Sampled):
            is_own = not place.sampled or place.sampled[0] == ranks.find_ranks(*self._whom).rank
            missed = self._selection.restore(place.epoch, bool(place.position), saved.get("generators", {}), is_own)
            self._keyed = self._selection.keyed = "generators" not in saved
        self._place = self._start = place
        self._seed.given, self._last_schedule, self._spare, self._epoch_was_set = seed, None, None, False
        for number in missed:
            self._schedule().epoch(number)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None}

    def _epoch(self) -> Iterator[Any]:
        self._stats.resumed(in_a_pass=False)
        if isinstance(self._selection, Sampled) and not self._selection.has_more:
            among = ranks.find_ranks(*self._whom)
            # A seed cannot say whether ranks are to draw alike. Their generators do.
            self._selection.keyed = self._keyed and (among.size == 1 or bool(self._start.position))
            if not self._selection.keyed:
                self._seed.draw(among)  # in every pass, so that the sampler finds what it would under a DataLoader
        schedule = self._schedule()
        epoch, place = self._begin(schedule)
        prefetcher, self._spare = self._spare, None
        if prefetcher is None or prefetcher.schedule is not schedule:
            budget = Budget(self._threads or ranks.default_threads(), self._processes, self._prefetch_bytes)
            prefetcher = Prefetcher(self._maker, schedule, budget)
        step = epoch.step_at(place.position)
        source, none_kept = self._maker.source, not place.position
        try:
            source.check_unchanged()
            while step:
                batch = prefetcher.take(step)
                self._maker.pipe.note_skipped(batch.skipped, self._maker.source.name)
                self._place, step = place._replace(position=step.stop), step.next()
                none_kept = none_kept and not len(batch.columns[ROW_ID])
                if none_kept and not step:
                    raise all_rows_skipped(f"{source.name(batch.skipped[0].position)}: {batch.skipped[0].cause}")
                self._stats.handed_over(batch)
                yield self._shaped(batch.columns)
                self._stats.resumed(in_a_pass=True)
            if isinstance(source, PackedSource) and not source.remote:
                prefetcher.settle()  # Reading a shard at the moment that it is cut would end the process.
            source.check_unchanged()
        except BaseException as error:
            if step or not isinstance(error, GeneratorExit):
                _stop(prefetcher, error)
                raise
        else:
            self._place = self._start
        self._spare = prefetcher

    def _begin(self, schedule: Schedule) -> tuple[Epoch, Place]:
        place = self._start
        epoch = schedule.epoch(place.epoch, place.blocks)
        if place.position and epoch.is_over_at(place.position) and not self._epoch_was_set:
            place = Place(place.epoch + 1)
            epoch = schedule.epoch(place.epoch)
        sampled = None
        if schedule.sampled:
            sampled = schedule.ranks.rank, epoch.members.size, epoch.members.fingerprint
            state.check_sampled(place, sampled)
        self._place, self._start, self._epoch_was_set = place, Place(place.epoch + 1), False
        return epoch, place._replace(blocks=place.blocks or schedule.blocks, sampled=sampled)

    def _schedule(self) -> Schedule:
        """For the ranks as they are now."""
        among = ranks.find_ranks(*self._whom)
        if self._last_schedule is None or self._last_schedule.ranks != among:
            seed = self._maker.pipe.seed = self._seed.value(among)
            self._last_schedule = self._schedule_for(among, seed)
        return self._last_schedule

    def _schedule_for(self, among: ranks.Ranks, seed: int) -> Schedule:
        order = self._selection, bool(self._shuffle), self._blocks(among), self._maker.source.shard_starts
        return Schedule(*order, seed, among, self._batch_size, self._drop_last)

    def _blocks(self, among: ranks.Ranks) -> Blocks | None:
        setting = self._maker.source, among.size, self._cache_bytes, self._window
        if self._shuffle == "runs":
            return Blocks.of_runs(*setting, len(self._selection), self._batch_size)
        return Blocks.of_shards(*setting) if self._shuffle == "blocks" else None

    def _identity(self) -> tuple[str, str]:
        """What a state must share with this Loader: the dataset, and the kind of order."""
        order = {False: "sequential", True: "random", "blocks": "blocks", "runs": "blocks"}[self._shuffle]
        return self._maker.source.fingerprint, f"{order}:{self._selection.fingerprint}"

    def _shaped(self, columns: dict[str, Any]) -> Any:
        names = self._as_tuple
        if self._maker.naming.unwraps:
            columns = {name: unwrapped(values) for name, values in columns.items()}
        if not names:
            return columns
        if names is True:
            views = [*(self.transform if isinstance(self.transform, Mapping) else self._columns)]
            label = self._maker.label_column
            if self._maker.annotations.targets and label == LABEL and label not in columns:
                return *(columns[view] for view in views), *(self._targets_of(columns, view) for view in views)
            names = [*views, label] if label in columns or label != LABEL else views  # only the default may be absent
        if missing := [name for name in names if name not in columns]:
            raise ValueError(f"as_tuple names the column {missing[0]!r}. Choose among {list(columns)}.")
        return tuple(columns[name] for name in names)

    def _targets_of(self, columns: dict[str, Any], view: str) -> Any:
        """As torchvision's models take them: a batch of class masks, or else a dict for each row."""
        annotations = self._maker.annotations
        views = list(self.transform) if isinstance(self.transform, Mapping) else []
        prefix = prefix_of(view, self._columns[0], not views)
        others = (*views, *self._columns, annotations.params_column)
        own = {name.removeprefix(prefix): rows for name, rows in columns.items() if name.startswith(prefix)}
        (first, *rest) = annotations.targets
        if not rest and annotations.is_dense(first, own[first]):
            return own[first]
        own = {name: rows for name, rows in own.items() if name not in others}
        return [dict(zip(own, row, strict=True)) for row in zip(*own.values(), strict=True)]


def _stop(prefetcher: Prefetcher, cause: BaseException) -> None:
    try:
        prefetcher.stop(wait=not isinstance(cause, KeyboardInterrupt))
    except KeyboardInterrupt:
        if not isinstance(cause, GeneratorExit):
            raise
        # A `break` closes the pass in a finalizer, which would swallow it.
        threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()


def _choose_shuffle(shuffle: bool | str, source: storage.Source, cache_bytes: int) -> bool | str:
    """It cannot go by this machine's memory, since all ranks must choose alike."""
    if shuffle in (False, "blocks") or not isinstance(source, PackedSource):
        return shuffle
    if source.remote:
        return "runs" if source.nbytes > cache_bytes else True
    if source.nbytes > memory_bytes():
        logger.info("The dataset is larger than memory. If its disk is slow to seek, pass shuffle='blocks'.")
    return True
