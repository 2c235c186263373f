"""Keep a raw dataset's pixels in a GPU's memory."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from preprocessors.images import ADDRESS, Pixels
from preprocessors.sources import Bundles, Rows, Source

_CHUNK_BYTES = 64 << 20


class ResidentSource(Source):
    """Reads like `source`, but its images are copies after `copy_to`. Other columns still come from the files."""

    def __init__(self, source: Source) -> None:
        super().__init__(source.location, source.options)
        self._source = source
        self.classes, self.shard_starts, self.remote = source.classes, source.shard_starts, source.remote
        self.targets, self.fingerprint, self.nbytes = source.targets, source.fingerprint, source.nbytes
        list(self._chunks(min(1, len(self))))  # raises now if it holds files
        self._addresses: dict[str, np.ndarray] = {}

    def copy_to(self, device: torch.device) -> None:
        self.check_unchanged()
        memory, used = _allocate(sum(int(_sizes(images).sum()) for *_, images in self._chunks(len(self))), device), 0
        addresses: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(self), np.int64))
        for column, rows, images in self._chunks(len(self)):
            sizes = _sizes(images)
            starts, staged = sizes.cumsum() - sizes, torch.empty(int(sizes.sum()), dtype=torch.uint8, device="cpu")
            for start, address, size in np.stack([starts, images.views[:, ADDRESS], sizes], axis=1).tolist():
                ctypes.memmove(staged.data_ptr() + start, address, size)
            memory[used : used + len(staged)].copy_(staged)
            addresses[column][rows] = memory.data_ptr() + used + starts
            used += len(staged)
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # batches are made on a stream that waits for no other
        self._memory, self._device, self._addresses = memory, device, dict(addresses)

    def _chunks(self, stop: int) -> Iterator[tuple[str, np.ndarray, Pixels]]:
        count = max(1, _CHUNK_BYTES * len(self) // max(1, self.nbytes))
        for first in range(0, stop, count):
            read = self._source.read(np.arange(first, min(first + count, stop)))
            for column, images in read.images.items():
                if not isinstance(images, Pixels):
                    raise ValueError(f"resident=True needs pixels, and {column!r} holds files. Pack it with raw=True.")
                yield column, first + read.kept, images

    def read(self, rows: np.ndarray) -> Rows:
        return self._resident(rows, self._source.read(rows))

    def read_bundled(self, rows: np.ndarray, bundles: Bundles) -> Rows:
        return self._resident(rows, self._source.read_bundled(rows, bundles))

    def _resident(self, rows: np.ndarray, read: Rows) -> Rows:
        for column, images in read.images.items() if self._addresses else ():
            assert isinstance(images, Pixels)
            views = images.views.copy()
            views[:, ADDRESS] = self._addresses[column][rows[read.kept]]
            if not views[:, ADDRESS].all():
                raise RuntimeError("The dataset was repaired after it was copied to the GPU. Make a new Loader.")
            read.images[column] = replace(images, views=views, owner=self._memory, device=self._device)
        return read

    def check_unchanged(self) -> None:
        self._source.check_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        return ResidentSource, (self._source,)

    def __len__(self) -> int:
        return len(self._source)

    def row(self, number: int) -> dict[str, Any]:
        return self._source.row(number)

    def column(self, name: str) -> np.ndarray:
        return self._source.column(name)

    def name(self, row: int) -> str:
        return self._source.name(row)


def _sizes(images: Pixels) -> np.ndarray:
    return images.sizes.prod(axis=1) * images.channels


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"The dataset's {size / 2**30:.1f} GiB of pixels do not fit in the memory of {device}. "
            "Leave out resident=True, or pack it with a smaller max_side."
        ) from error
