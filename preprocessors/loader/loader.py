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
    """Batches of a dataset, through a torchvision transform that is compiled.

    A batch is a dict of the dataset's columns and "row_id". Each pass is the next epoch. Edits to the transform
    take effect from the next batch. It needs no closing.

    Args:
        source: A packed dataset, a folder, a CSV manifest, a COCO or FFCV file, tar or Parquet files, a table, a
            dict of folders, an indexable or iterable dataset, a `mix`, or a Ray Dataset or DataIterator.
        transform: Any callable on one image. A dict of them makes a column for each name, from one decode.
        batch_size: Rows in a batch, for each rank. It is needed unless there is a `batch_sampler`.
        shuffle: True for a new order in each epoch, or "blocks" to mix only `window` shards at a time. For a remote
            packed dataset that is larger than the cache, True mixes short runs of rows from all over it.
        shuffle_buffer: How many rows of a Ray Dataset are mixed at a time. By default, as many as its source needs.
        seed: Fixes the order and every native draw. By default one is drawn from torch's generator.
        columns: The image columns to transform, each with draws of its own.
        collate_fn: Makes the batch from a list of transformed rows, which are shaped as the source's are.
        buckets: Sizes, as (height, width). Each image is fitted to the one nearest in aspect ratio before the
            transform, and each batch has images of one.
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
        batch_sampler: The same for lists of row numbers, each of which is a batch.
        distributed: Whether the ranks of `torch.distributed` share the rows. It must be said if there are several.
        rank, world_size: Share the rows among ranks of the caller's own numbering.
        classes: Class names, in the order of their numbers.
        device: Where the tensors of a batch are.
        resident: Keep a raw dataset's pixels on the GPU.
        threads: The cores to use. By default, this rank's share of those available.
        processes: Whether Python code for single rows runs in forked processes rather than on threads.
        prefetch_bytes: Roughly the most memory for batches in the making. Two are always allowed.
        cache_dir, cache_bytes: Where copies of remote shards are kept, and in how much space.
        index_bytes: The memory for the headers and seek indexes of files that are not packed.
        path_header, label_header, image_folder, filesystem: As for `pack`.
        batch_transform, hook, decoder, mode, layout, memory_format, exif, draft, max_pixels, on_error: As for
            `Pipeline`.
    """

    num_workers, prefetch_factor = 0, None  # of a DataLoader that a trainer builds from its parts
    _accelerator: Any = None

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
        return self._passes.seed

    @property
    def epoch(self) -> int:
        """That of the pass in progress, or else of the next."""
        return self._passes.epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If a state was just restored to a point in it, the pass goes on from there."""
        self._passes.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that was handed over, as JSON. It restores any rank."""
        return self._passes.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Make the next pass go on from `saved`, with its seed. The ranks and the batch size may have changed."""
        self._passes.load_state_dict(saved)

    @property
    def skipped(self) -> int:
        """How many bad rows were left out of the batches so far."""
        return self._passes.skipped

    def stats(self, reset: bool = False) -> dict[str, Any]:
        """The time that the caller has spent waiting, the time in each stage, and the rows given and skipped.

        With `reset`, counting starts again afterwards.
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
        """Has the `len()`, `classes` and `image_sizes` of the rows, and gives a transformed one by its number."""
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
        return self._maker.source.classes

    @property
    def targets(self) -> dict[str, Declaration]:
        """The declarations of the columns that follow the image."""
        return dict(self._maker.processor.annotations.targets)

    def explain(self) -> str:
        """The plan for encoded images, as `Pipeline.explain` gives it."""
        return self._maker.pipeline.explain()

    def inverse(self, predictions: Any, params: Sequence[Any], **options: Any) -> list[Any]:
        """As `Pipeline.inverse`, with a batch's `params_column`. It undoes the padding too."""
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
