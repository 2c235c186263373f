"""What `ray.train.get_dataset_shard` returns for a dataset with an image preprocessor."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import pyarrow as pa
import ray.train.torch
import torch
from ray.data.block import BlockAccessor
from ray.data.collate_fn import ArrowBatchCollateFn, PandasBatchCollateFn

from preprocessors.devices import moved
from preprocessors.loader.epochs import Passes, check_epoch
from preprocessors.loader.ranks import Ranks
from preprocessors.pipeline.arguments import check_choice, check_count
from preprocessors.pipeline.rows.collation import map_tensors, take, unwrapped
from preprocessors.ray_data import skips
from preprocessors.ray_data.internals import RayBatches
from preprocessors.ray_train.columns import Columns, to_table
from preprocessors.ray_train.feeds import Feed
from preprocessors.ray_train.recipe import TRAIN

_Loader = TypeVar("_Loader", bound=Passes)
_CPU = torch.device("cpu")
_WHOLE_BLOCK = 256  # rows for batch_size=None. Ray gives a block at a time, and so ranks unequal numbers of steps.


@dataclass(frozen=True)
class Batching:
    batch_size: int | None
    drop_last: bool
    device: torch.device  # where the transform is finished
    local_shuffle_buffer_size: int | None

    def __post_init__(self) -> None:
        check_count("batch_size", self.batch_size)

    @property
    def rows(self) -> int:
        return self.batch_size or _WHOLE_BLOCK


class Shard(ABC, Generic[_Loader]):
    """This rank's rows. Each pass over any of its iterables is the next epoch."""

    def __init__(self, feed: Feed, classes: list[str] | None, ranks: Ranks, position: Mapping[str, Any]) -> None:
        self._feed, self.classes, self._ranks = feed, classes, ranks if feed.split else Ranks()
        given = feed.images.processor.pipeline.seed
        self._seed = position.get("seed", feed.seed) if given is None else int(given)
        self._epoch: int = position.get("epoch", 0)
        # A Loader's state part-way through an epoch. It is kept until a pass ends, so that a peek does not use it up.
        self._restored: dict[str, Any] | None = position.get("within")
        self._loader: tuple[Any, _Loader] | None = None  # with the settings that it was made for
        self._pass: object | None = None  # stands for the latest pass, until it ends or is released
        self._epoch_is_taken = False  # by that pass
        self._rows_remain = False  # after its latest batch

    @property
    def epoch(self) -> int:
        """That of the pass in progress, or else of the next."""
        return self._epoch

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. If the checkpoint was taken part-way through it, the pass goes on there."""
        check_epoch(epoch)
        self._epoch, self._epoch_is_taken, self._rows_remain = int(epoch), False, False

    @abstractmethod
    def position(self) -> dict[str, Any]:
        """For a checkpoint."""

    def iter_torch_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        dtypes: torch.dtype | Mapping[str, torch.dtype] | None = None,
        device: str | int | torch.device = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
        pin_memory: bool = False,
    ) -> "Batches":
        """As Ray's method of this name. Text, bytes and ragged values come as lists."""
        if collate_fn is not None and dtypes is not None:
            raise ValueError("collate_fn cannot be used with dtypes. Convert the tensors inside collate_fn.")
        target = ray.train.torch.get_device() if device == "auto" else torch.device(device)
        if target == torch.device("cuda") and torch.cuda.is_available():  # The loop may be on another thread.
            target = torch.device("cuda", torch.cuda.current_device())
        maker = target if target.type == "cuda" and collate_fn is None else _CPU
        if target.type == "cuda" and not torch.cuda.is_available():  # Triton's interpreter, or a logical GPU
            target = _CPU

        def deliver(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.pin_memory() if pin_memory and target == _CPU and tensor.is_cpu else moved(tensor, target)

        def shape(columns: Columns) -> Any:
            if collate_fn is None:
                return {name: map_tensors(unwrapped(own), deliver) for name, own in _cast(columns, dtypes).items()}
            return map_tensors(collate_fn(_formatted(columns, _format_for(collate_fn))), deliver)

        return Batches(self, Batching(batch_size, drop_last, maker, local_shuffle_buffer_size), shape)

    def iter_batches(
        self,
        *,
        prefetch_batches: int = 1,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        drop_last: bool = False,
        local_shuffle_buffer_size: int | None = None,
        local_shuffle_seed: int | None = None,
    ) -> "Batches":
        """As Ray's method of this name."""
        check_choice("batch_format", batch_format, ("default", "numpy", "pandas", "pyarrow", None))
        batching = Batching(batch_size, drop_last, _CPU, local_shuffle_buffer_size)
        return Batches(self, batching, partial(_formatted, batch_format=batch_format))

    @abstractmethod
    def one_pass(self, batching: Batching) -> Generator[Columns, None, None]:
        """Runs within `_next_epoch`."""

    @contextlib.contextmanager
    def _next_epoch(self) -> Iterator[int]:
        """For one pass. The loop may still hold an earlier one, whose release must then change nothing."""
        epoch, this = self._epoch + self._epoch_is_taken, object()
        self._epoch, self._epoch_is_taken, self._pass = epoch, True, this
        try:
            yield epoch
        finally:
            if self._pass is this:
                self._epoch += self._epoch == epoch  # unless the loop has set another
                self._epoch_is_taken, self._pass = False, None

    @property
    def _is_part_way(self) -> bool:
        return bool(self._pass or self._rows_remain)

    def _position(self, within: dict[str, Any] | None) -> dict[str, Any]:
        """Only training goes on part-way: half a validation pass would give wrong metrics."""
        if within and self._feed.name == TRAIN:
            return {"epoch": within["epoch"], "seed": self._seed, "within": within}
        return {"epoch": self._epoch, "seed": self._seed}

    def _restored_in(self, epoch: int) -> dict[str, Any] | None:
        return self._restored if self._restored and self._restored["epoch"] == epoch else None

    def _loader_for(self, batching: Batching) -> _Loader:
        """Kept from pass to pass, for its prefetched batches and what it has learnt of the files."""
        if self._loader is None or self._loader[0] != self._settings(batching):
            self._loader = self._settings(batching), self._new_loader(batching)
        return self._loader[1]

    def _settings(self, batching: Batching) -> tuple[Any, ...]:
        return batching.rows, batching.drop_last, batching.device

    @abstractmethod
    def _new_loader(self, batching: Batching) -> _Loader: ...

    @contextlib.contextmanager
    def _counting_skips(self, loader: _Loader) -> Iterator[None]:
        before = loader.skipped
        try:
            yield
        finally:
            if loader.skipped > before:
                skips.add(self._feed.images.token, loader.skipped - before)

    def steps(self, batching: Batching) -> int:
        raise TypeError("The number of batches is not known on the Ray Data route.")


@dataclass(frozen=True)
class Batches(RayBatches):
    shard: Shard[Any]
    batching: Batching
    shape: Callable[[Columns], Any]

    def __iter__(self) -> Iterator[Any]:
        with contextlib.closing(self.shard.one_pass(self.batching)) as batches:
            yield from map(self.shape, _alike_when_empty(batches))

    @property
    def sampler(self) -> Shard[Any]:
        """Lightning announces each epoch to this. It reports before it lets go of a pass, which looks unfinished."""
        return self.shard

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this of whatever has a `sampler`."""

    def __len__(self) -> int:
        return self.shard.steps(self.batching)

    def __bool__(self) -> bool:
        return True


def _alike_when_empty(batches: Iterator[Columns]) -> Iterator[Columns]:
    """A batch that lost every row is still a step, so it takes the columns, shapes and types of an earlier one."""
    empty: Columns | None = None
    for batch in batches:
        has_rows = len(next(iter(batch.values())))
        if has_rows and empty is None:
            empty = {name: take(values, []) for name, values in batch.items()}
        yield batch if has_rows or empty is None else empty


def _cast(columns: Columns, dtypes: torch.dtype | Mapping[str, torch.dtype] | None) -> Columns:
    if dtypes is None:
        return columns
    by_name = dtypes if isinstance(dtypes, Mapping) else dict.fromkeys(columns, dtypes)
    if unknown := [name for name in by_name if name not in columns]:
        raise ValueError(f"dtypes names the column {unknown[0]!r}. Choose among {list(columns)}.")
    cast = {name: map_tensors(columns[name], partial(torch.Tensor.to, dtype=to)) for name, to in by_name.items()}
    return columns | cast


def _format_for(collate_fn: Any) -> str:
    if isinstance(collate_fn, ArrowBatchCollateFn):
        return "pyarrow"
    return "pandas" if isinstance(collate_fn, PandasBatchCollateFn) else "numpy"


def _formatted(columns: Columns, batch_format: str | None) -> pa.Table | Any:
    return BlockAccessor.for_block(to_table(columns)).to_batch_format(
        "numpy" if batch_format == "default" else batch_format
    )
