"""Run a program on one image, with as little Python as possible.

Only the first pass depends on the source's size. The launches after it are set up for many calls at once.
"""

import functools
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from preprocessors import codecs
from preprocessors.codecs.memory import Scratch
from preprocessors.codecs.unread_images import file_of
from preprocessors.errors import BadImage
from preprocessors.images import ADDRESS, CHANNEL_STRIDE, HEIGHT, WIDTH
from preprocessors.ops.base import Form, Kind, Op
from preprocessors.ops.pixels import Kernel
from preprocessors.ops.rng import RowRng
from preprocessors.ops.window import SIZE, Window
from preprocessors.pipeline.backends.buffers import dense_views
from preprocessors.pipeline.backends.on_cpu import bind, bind_pass, reach_of
from preprocessors.pipeline.planning.fuse import READABLE, Pass, Program
from preprocessors.pipeline.planning.job import Job
from preprocessors.pipeline.rows.samples import pixels_of, view_of
from preprocessors.pipeline.seeds import RowCounter
from preprocessors.pipeline.single.ahead import Ahead, Key, Size

_STREAM_BYTES = 1 << 16  # results are mostly kept until their batch is whole, by when they have left the cache
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_PIL_FORMS = {mode: Form(Kind.PIL, torch.uint8, channels) for channels, mode in _MODES.items()}
_DECODINGS = {mode: codecs.Decoding(mode) for mode in _MODES.values()}
_TENSOR_KINDS = {torch.Tensor: Kind.TENSOR, tv_tensors.Image: Kind.IMAGE}
_WHOLE = np.array([[0, 0, 1]])
_DECODED = "_tvprep_decoded"  # the attribute of an unread image of which a part has been decoded
_scratch = Scratch()


def form_of(image: Any) -> Form | None:
    """None for all but one image that kernels read."""
    if isinstance(image, PIL.Image.Image):
        return _PIL_FORMS.get(image.mode) if image.width and image.height else None
    if type(image) is np.ndarray:
        is_image = image.dtype == np.uint8 and image.ndim == 3 and image.shape[2] in _MODES and image.size
        return Form(Kind.ARRAY, torch.uint8, image.shape[2]) if is_image else None
    if (kind := _TENSOR_KINDS.get(type(image))) is None:
        return None
    image = image if kind is Kind.TENSOR else image.as_subclass(torch.Tensor)  # whose attributes are quicker
    is_plain = image.is_cpu and image.layout is torch.strided and not image.requires_grad and image.dtype in READABLE
    return Form(kind, image.dtype, len(image)) if is_plain and image.ndim == 3 and image.numel() else None


class _Wired(NamedTuple):
    """A job whose sources lie at the start of scratch memory. Its last launch writes `targets`, which are not set."""

    kernels: list[tuple[Kernel, list[int]]]  # each with where its own rows start, for each row of the job
    targets: np.ndarray
    scratch_bytes: int


class Kernels:
    """Several threads may call it at once."""

    def __init__(self, program: Program, form: Form, after: Form, draws: bool) -> None:
        first, rest = program[0], program[1:]
        self._first, self._rest = (first, rest) if isinstance(first, Pass) else (Pass(form), program)
        if self._rest and not isinstance(self._rest[-1], Pass):
            self._rest = [*self._rest, Pass(after)]
        self._forms = replace(form, dtype=self._first.dtype, channels=self._first.channels), after
        self._draws, self._counted = draws, itertools.count()
        self._crops_at_random = any(op.random for op, _ in self._first.geometry)
        self._windows, self._jobs = Ahead(self._windows_for), Ahead(self._wired)
        self._fixed_window = functools.lru_cache(maxsize=64)(lambda size: self._windows_for(np.zeros(1, int), size)[0])
        self.only_copies = self._first.is_copy and not self._rest

    def __call__(self, image: Any, rows: RowCounter) -> Any:
        key, first = Key.drawn(rows.start()) if self._draws else Key(next(self._counted), None), self._first
        if file := _unread_file(image):
            window = self._window(key, (image.height, image.width))
            pixels, origins = _decoded(image, file, window, first)
            source = view_of(pixels)
        else:
            source, origins = view_of(pixels := pixels_of(image)), _WHOLE  # named, to outlive the kernels
            window = self._window(key, (source[HEIGHT], source[WIDTH]))
        sources = np.array([source if first.channels == first.form.channels else (*source[:CHANNEL_STRIDE], 0)])
        height, width = window[SIZE, 0].tolist()
        if not self._rest:
            result, view = self._empty(height, width)
            bind_pass(first, window, sources, np.array([view]), origins, self._streams(height * width))(0, 0, 1)
            return self._finished(result, image)
        wired, row = self._jobs.take(key, (height, width))
        memory = _scratch.take(wired.scratch_bytes + 64)
        scratch = -(-memory.ctypes.data // 64) * 64
        targets = np.array([(scratch, height, width, width, 1, height * width)])
        bind_pass(first, window, sources, targets, origins, False)(0, 0, 1)
        result, view = self._empty(*wired.targets[row, HEIGHT : WIDTH + 1].tolist())
        wired.targets[row, ADDRESS] = view[ADDRESS]
        for kernel, bounds in wired.kernels:
            if bounds[row] < bounds[row + 1]:
                kernel(scratch, bounds[row], bounds[row + 1])
        return self._finished(result, image)

    def _streams(self, area: int) -> bool:
        form = self._forms[1]
        return form.kind is not Kind.PIL and area * form.channels * form.dtype.itemsize >= _STREAM_BYTES

    def _window(self, key: Key, size: Size) -> np.ndarray:
        return self._windows.take(key, size) if self._crops_at_random else self._fixed_window(size)

    def _windows_for(self, keys: np.ndarray, size: Size) -> Any:
        """For each key, the table of a batch of one."""
        window = Window(np.array([size]).repeat(len(keys), axis=0))
        for op, salt in self._first.geometry:
            op.fold(window, op.draw(window.sizes, RowRng(keys, salt)))
        return window.table.transpose(1, 0, 2).copy()[:, :, None]

    def _wired(self, keys: np.ndarray, size: Size) -> list[tuple[_Wired, int]]:
        (between, after), (height, width), count = self._forms, size, len(keys)
        scratch_bytes = -(-height * width * between.channels * between.dtype.itemsize // 64) * 64

        def draw(op: Op, salt: int, picked: Any, sizes: np.ndarray) -> np.ndarray:
            return op.draw(sizes, RowRng(keys[picked], salt))

        def place(_: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            nonlocal scratch_bytes
            start, largest = scratch_bytes, int(sizes.max())
            scratch_bytes += (int(slots.max()) + 1) * largest
            return -start - largest * slots

        sources = np.full((count, 6), (0, height, width, width, 1, height * width))
        job = Job(self._rest, self._forms, sources[:, 1:3], draw, True, after.kind is Kind.PIL)
        wires = job.wire(sources, dense_views(job.sizes, after.channels, 1, job.channels_last)[0], place)
        edges = np.arange(count + 1)
        kernels = [
            (bind(launch, *views, None, False), launch.rows.searchsorted(edges).tolist())
            for launch, views in zip(job.launches, wires, strict=True)
        ]
        wired = _Wired(kernels, wires[-1][1], scratch_bytes)
        return [(wired, row) for row in range(count)]

    def _empty(self, height: int, width: int) -> tuple[Any, tuple[int, ...]]:
        form = self._forms[1]
        if form.kind is Kind.PIL:
            array = np.empty((height, width, form.channels), np.uint8)
            return array, (array.ctypes.data, height, width, width * form.channels, form.channels, 1)
        tensor = torch.empty(form.channels, height, width, dtype=form.dtype, device="cpu")
        return tensor, (tensor.data_ptr(), height, width, width, 1, height * width)

    def _finished(self, result: Any, source: Any) -> Any:
        kind = self._forms[1].kind
        if kind is not Kind.PIL:
            return result if kind is Kind.TENSOR else result.as_subclass(kind.value)
        height, width, channels = result.shape
        image = PIL.Image.frombytes(_MODES.get(channels, "LA"), (width, height), result)
        image.info = source.info.copy() if isinstance(source, PIL.Image.Image) else {}
        return image


def _unread_file(image: Any) -> bytes | None:
    """Only the first time. An image that comes again, as for several crops, is better loaded once."""
    if not isinstance(image, PIL.Image.Image) or _DECODED in vars(image):
        return None
    if file := file_of(image, _DECODINGS[image.mode]):
        vars(image)[_DECODED] = True
    return file


def _decoded(image: PIL.Image.Image, file: Any, window: np.ndarray, first: Pass) -> tuple[np.ndarray, np.ndarray]:
    """The pixels that the first pass reads, and their origin."""
    decoding = _DECODINGS[image.mode]
    if codecs.read_header(file, decoding)[:2] != (image.height, image.width):
        raise BadImage("The file has changed since it was opened.")
    pixels, *origin = codecs.decode_region(file, decoding, reach_of(first, window)[0].tolist(), orientation=1)
    return pixels, np.array([origin])
