"""The Loader: its keywords, and the shape of its batches."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from preprocessors import codecs, files
from preprocessors.loader.accelerators import Accelerated, accelerator_calling, may_be_prepared, prepared
from preprocessors.loader.buckets import checked_buckets, fitting_steps
from preprocessors.loader.collating import COLLATED, Collator
from preprocessors.loader.epochs import Epochs, Passes, Sampling
from preprocessors.loader.parts import Finished, LoaderBatchSampler, LoaderDataset
from preprocessors.loader.pool import Budget
from preprocessors.loader.shapes import Shape
from preprocessors.loader.streams.base import open_stream
from preprocessors.loader.streams.epochs import StreamEpochs
from preprocessors.loader.streams.iterables import RowStream
from preprocessors.pipeline import Pipeline
from preprocessors.pipeline.arguments import explains_keywords
from preprocessors.pipeline.tracking.annotations import Annotations
from preprocessors.pipeline.tracking.hooks import Hook
from preprocessors.processing import BatchProcessor, ColumnSpec
from preprocessors.processing.padding import Padding
from preprocessors.sources import Source, SourceOptions, Stream, open_source
from preprocessors.sources.datasets.compiling import split_transform
from preprocessors.sources.datasets.item_forms import item_form
from preprocessors.sources.shards.listing import is_list_of_shards
from preprocessors.sources.shards.source import ShardedSource
from preprocessors.storage.format.columns import LABEL
from preprocessors.targets import Declaration, undeclared

Transform = Callable[..., Any] | None
TransformOrViews = Transform | Mapping[str, Callable[..., Any]]
_passes_begun: weakref.WeakSet[Any] = weakref.WeakSet()


@atexit.register
def _end_passes() -> None:
    """Left to the collector, one could be closed when the modules that it needs are gone."""
    for batches in list(_passes_begun):
        with contextlib.suppress(ValueError):  # A daemon thread is in it.
            batches.close()


class Loader:
    """Batches of a dataset through a compiled transform, in place of a `DataLoader`.

    Args:
        source: A path, a URI or a dataset: any source.
        batch_size, drop_last, sampler, batch_sampler, collate_fn: As for a `DataLoader`, but there is no default size.
        shuffle: True for a new order in each epoch, or "blocks" to mix only `window` shards at a time.
        window: How many shards are mixed at a time; for a pack, 16 by default.
        shuffle_buffer: How many rows of an iterable or a Ray Dataset are mixed at a time.
        columns: The image columns, each with draws of its own.
        buckets: Sizes, as (height, width). Each image is resized and centre-cropped to the nearest in aspect ratio,
            before the transform, and each batch has one size.
        targets: By default the source's own; a list of names picks some of them.
        params_column: A column for each row's draws, as JSON, which `inverse` takes.
        pad_to: Pad images at the bottom and right, to the batch's "largest" or to a (height, width).
        pad_multiple: Round that size up to a multiple of this.
        label_column: For MixUp, CutMix, `class_weights` and `as_tuple`.
        as_tuple: True gives (images, labels), or (images, targets) without a label. Or the names of columns.
        indices: The rows to use.
        class_weights: "balanced", or a list or dict of weights. Rows are then drawn with replacement.
        distributed: Whether the ranks of `torch.distributed` share the rows.
        rank, world_size: Share them by your own numbering instead.
        resident: Keep a raw pack's pixels on the GPU.
        threads: By default, this rank's share of the cores.
        processes: False runs Python steps on threads, not in forked workers.
        prefetch_bytes: Roughly the most memory for batches in the making, and as much again for decoding.
        cache_dir, cache_bytes: The disk cache for remote shards and Parquet row groups.
        index_bytes: The memory for seek indexes of files that are not packed.
        classes, path_header, label_header, image_folder: As for `pack`.
        transform, batch_transform, hook, seed, device, decoder, mode, layout, memory_format, exif, draft, max_pixels,
            on_error, filesystem: As for `Pipeline`.

    Notes:
        A batch is a dict of the dataset's columns and "row_id". Numbers and arrays of one shape are tensors, and all
        else is a list. A pass begins at its first batch, and the next pass is the next epoch even if this one was left
        early. It needs no closing. An error comes when its batch is due.

        `collate_fn` runs ahead of the loop, after `batch_transform`, on rows that are shaped as the source's are. A
        sampler is never shared out among ranks. A bucket's last batch is short, unless `drop_last` leaves it out.
        Boxes, keypoints, their labels and instance masks are always lists. Stored targets that do not follow the image
        are left out. Padding adds the column "image_size", and fills images with 0 and class masks with 255.

        `prefetch_bytes` always allows two batches and one file, and is at most a quarter of this rank's share of
        memory.

        An iterable is never shared out among ranks, and resumes by reading the epoch's earlier rows again. For a Ray
        Dataset, give each rank its own iterator of an equal split. Both refuse the options that need rows by number.
    """

    num_workers, prefetch_factor = 0, None  # of a DataLoader that a trainer builds from its parts
    _accelerator: Any = None

    @explains_keywords(
        num_workers="Leave it out to use this rank's cores, or pass threads=.",
        prefetch_factor="Leave it out, or pass prefetch_bytes=.",
        generator="Pass seed=.",
        worker_init_fn="Leave it out: the workers' generators are seeded already.",
        **dict.fromkeys(["pin_memory", "pin_memory_device"], "Leave it out; device='cuda' puts batches on the GPU."),
        **dict.fromkeys(["persistent_workers", "multiprocessing_context", "timeout", "in_order"], "Leave it out."),
    )
    def __init__(
        self,
        source: Any,
        transform: TransformOrViews = None,
        *,
        batch_size: int | None = None,
        shuffle: bool | str = False,
        seed: int | None = None,
        drop_last: bool = False,
        columns: Sequence[str] = ("image",),
        batch_transform: Transform = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        buckets: Sequence[tuple[int, int]] | None = None,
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
        batch_sampler: Any = None,
        window: int | None = None,
        shuffle_buffer: int | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        classes: Sequence[str] | None = None,
        device: str | torch.device = "cpu",
        decoder: str = "cpu",
        resident: bool = False,
        threads: int | None = None,
        processes: bool = True,
        prefetch_bytes: int = Budget.prefetch_bytes,
        mode: str | None = None,
        layout: str | None = None,
        memory_format: torch.memory_format = torch.contiguous_format,
        exif: bool | None = None,
        draft: bool = False,
        max_pixels: int = codecs.Decoding.max_pixels,
        on_error: str = "raise",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_bytes: int = SourceOptions.cache_bytes,
        index_bytes: int = SourceOptions.index_bytes,
        path_header: str | None = None,
        label_header: str | None = None,
        image_folder: str | os.PathLike[str] | None = None,
        filesystem: files.FileSystem = None,
    ) -> None:
        if (
            filesystem is not None
            and image_folder is None
            and not (isinstance(source, str | os.PathLike | Mapping) or is_list_of_shards(source))
        ):
            raise ValueError(
                "filesystem= holds a source that is a path. Have the dataset give its files' bytes or URIs."
            )
        sampling = Sampling(
            batch_size=batch_size,
            shuffle=shuffle,
            drop_last=drop_last,
            window=window,
            shuffle_buffer=shuffle_buffer,
            indices=list(indices) if isinstance(indices, Iterator | Set) else indices,
            class_weights=class_weights,
            sampler=sampler,
            batch_sampler=batch_sampler,
            buckets=checked_buckets(buckets),
            distributed=distributed,
            rank=rank,
            world_size=world_size,
        )
        budget, padding = Budget(threads, processes, prefetch_bytes, resident), Padding.of(pad_to, pad_multiple)
        pipeline = Pipeline(
            transform,
            batch_transform=batch_transform,
            hook=hook,
            seed=seed,
            device=device,
            decoder=decoder,
            mode=mode,
            layout=layout,
            memory_format=memory_format,
            exif=exif,
            draft=draft,
            max_pixels=max_pixels,
            on_error=on_error,
        )
        pipeline.first_steps = fitting_steps(sampling.buckets)
        columns = list(dict.fromkeys([columns] if isinstance(columns, str) else columns))
        reading = SourceOptions(
            columns=columns,
            targets=targets,
            mode=mode,
            exif=exif,
            max_pixels=max_pixels,
            layout=layout,
            on_error=on_error,
            classes=classes,
            path_header=path_header,
            label_header=label_header,
            image_folder=image_folder,
            cache_dir=cache_dir,
            cache_bytes=cache_bytes,
            index_bytes=index_bytes,
        )
        spec = ColumnSpec(tuple(columns), tuple(columns), None, label_column)
        annotations = Annotations(params_column=params_column, staying=undeclared.staying(targets))
        processor = BatchProcessor(pipeline, spec, annotations, padding=padding)
        self._passes: Passes
        opened = open_stream(source, reading) or open_source(source, reading, filesystem)
        if not isinstance(opened, Source):
            stream = RowStream(opened, processes) if isinstance(opened, Stream) else opened
            self._passes = StreamEpochs(stream, stream.fitted(processor), sampling, budget)
        else:
            sampling.ranks(undecided=may_be_prepared())
            rows, pipeline.source_steps = split_transform(opened, transform)
            stored = rows.targets, rows.mode, rows.targets_upright
            processor = processor.for_data(undeclared.moving(rows.options.targets), *stored)
            self._passes = Epochs(rows, processor, sampling, budget)
        self._shape = Shape.of(self._passes.maker.processor, as_tuple, self._passes.maker.source)
        if collate_fn is not None:
            collator = Collator(collate_fn, self._shape, None if as_tuple else item_form(self._passes.maker.source))
            self._passes.maker = replace(self._passes.maker, collator=collator)
        self._maker = self._passes.maker
        self._maker.processor.annotations.check_needs(pipeline.plan())
        self._dataset = LoaderDataset(self._passes, self._shape, source)

    def __iter__(self) -> Iterator[Any]:
        self._serve_caller()
        self._passes.settle_device()
        return self._batches()

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        self._serve_caller()
        source, caller = self._maker.source, sys._getframe(1).f_globals.get("__name__")
        if caller == "tqdm.std" and isinstance(source, ShardedSource) and source.is_slow_to_count:
            raise TypeError("The shards are not counted yet.")  # A progress bar does without.
        return len(self._passes)

    @property
    def seed(self) -> int:
        """The one that was given, drawn or restored."""
        return self._passes.seed

    @property
    def epoch(self) -> int:
        """That of the pass in progress, or else of the next."""
        return self._passes.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this `epoch`.

        Notes:
            If a state was just restored to a point in it, the pass goes on from there.
        """
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch that was handed over, and the seed, as JSON.

        Notes:
            Any rank's state restores every rank, but for an iterable's. After an epoch's last batch, the next pass is
            the next epoch. One share of a Ray split cannot resume in mid-epoch by itself; `TorchTrainer` does that for
            all ranks.

            A sampler resumes if it gives the same rows again: by the global generators, `set_epoch`, or a generator of
            its own that is seeded as before. It needs as many ranks, and each rank's own state if they were seeded
            apart.

            Lightning saves this state. From a checkpoint at an epoch's end it passes on only the epoch, so give a
            `seed`.
        """
        return self._passes.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from `saved`."""
        self._passes.load_state_dict(saved)

    @property
    def skipped(self) -> int:
        """How many bad rows were left out of the batches so far."""
        return self._passes.skipped

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """The time in each stage, and the `waiting_share` of your loop. `reset` starts the count again.

        Notes:
            "batches", "rows" and "skipped" count what was handed over. "seconds" is the time inside passes, of which
            the loop spent "waiting" on batches. "stages" has the seconds of all threads together. The first batch
            includes loading the kernels, so reset after it. On CUDA, "kernels" is only the time to queue them.
        """
        return self._passes.stats(reset)

    @property
    def transform(self) -> TransformOrViews:
        return self._maker.pipeline.transform

    @transform.setter
    def transform(self, transform: TransformOrViews) -> None:
        self._maker.pipeline.transform = transform

    @property
    def batch_transform(self) -> Transform:
        return self._maker.pipeline.batch_transform

    @batch_transform.setter
    def batch_transform(self, transform: Transform) -> None:
        self._maker.pipeline.batch_transform = transform

    @property
    def batch_size(self) -> int | None:
        return self._passes.sampling.batch_size and int(self._passes.sampling.batch_size)

    @property
    def drop_last(self) -> bool:
        return bool(self._passes.sampling.drop_last)

    @property
    def sampler(self) -> Any:
        """The caller's sampler, or else this Loader, so that `loader.sampler.set_epoch(n)` works either way."""
        return self if self._passes.sampling.sampler is None else self._passes.sampling.sampler

    @property
    def dataset(self) -> LoaderDataset:
        """Has the rows' `len()`, `classes` and `image_sizes`, and your own dataset's attributes.

        Notes:
            `dataset[i]` is a transformed row, with new draws at each call. `image_sizes` is an N×2 array of heights and
            widths after EXIF rotation, with 0 for a file that cannot be read.
        """
        return self._dataset

    @property
    def batch_sampler(self) -> LoaderBatchSampler:
        """Gives the row numbers of each batch of a pass."""
        return LoaderBatchSampler(self, self._announced, self._passes.sampling.batch_sampler)

    def collate_fn(self, rows: Any) -> Any:
        """Makes a batch of what `dataset` gives."""
        if isinstance(rows, Finished):
            return rows.batch
        return (self._maker.collator.collate_fn if self._maker.collator else default_collate)(rows)

    @property
    def classes(self) -> list[str] | None:
        """The class names, in the order of their numbers."""
        return self._maker.source.classes

    @property
    def targets(self) -> dict[str, Declaration]:
        """The declarations of the columns that follow the image."""
        return dict(self._maker.processor.annotations.targets)

    def explain(self) -> str:
        """The plan for encoded images, as `Pipeline.explain` gives it."""
        return self._maker.pipeline.explain()

    def inverse(self, predictions: Any, params: Sequence[Any], **options: Any) -> list[Any]:
        """As `Pipeline.inverse` for `predictions`, `params` and `options`, and undoes padding too."""
        return self._maker.pipeline.inverse(predictions, params, **options)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """accelerate prepares only what passes for a DataLoader."""
        return DataLoader if self._serve_caller() else type(self)

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Or else accelerate would build one of torch's in its place."""
        return self._serve_caller()

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_accelerator": None}

    def _serve_caller(self) -> bool:
        """Whether accelerate called the method that calls this, in which case it is in charge from now on."""
        accelerator = accelerator_calling(sys._getframe(1).f_back)
        if accelerator is not None and accelerator is not self._accelerator:
            self._passes.sampling, self._accelerator = prepared(self._passes, accelerator), accelerator
            self._passes.seed  # noqa: B018  (drawn now, before a trainer that resumes restores torch's generator)
        return accelerator is not None

    def _batches(self) -> Iterator[Any]:
        with self._pass(asks=False) as (batches, finish):
            yield from map(finish, batches)

    def _announced(self) -> Iterator[tuple[Any, Callable[[], Any]]]:
        """Each batch's rows, and a function that gives it."""
        self._passes.settle_device()
        with self._pass(asks=True) as (batches, finish):
            for rows in batches:
                yield rows, lambda: finish(batches.send(True))

    @contextlib.contextmanager
    def _pass(self, asks: bool) -> Iterator[tuple[Any, Callable[[dict[str, Any]], Any]]]:
        with contextlib.closing(self._passes.one_pass(asks)) as batches:
            _passes_begun.add(batches)
            if self._accelerator is None:
                yield batches, self._shaped
                return
            with (own := Accelerated(self._accelerator, self._passes)).running():
                yield batches, lambda columns: own.handed_over(self._shaped(columns))

    def _shaped(self, columns: dict[str, Any]) -> Any:
        return columns[COLLATED] if self._maker.collator else self._shape.batch(columns)
