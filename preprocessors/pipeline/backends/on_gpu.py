"""Run launches with the Triton kernels. They are queued on the current stream, like any torch operation."""

import contextlib
import functools
import threading
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch

from preprocessors import timing
from preprocessors.codecs import nvjpeg, upright_sizes
from preprocessors.errors import BadRow
from preprocessors.images import ADDRESS, Encoded, Pixels, whole_origins
from preprocessors.ops.pixels import Work
from preprocessors.pipeline.backends.buffers import Images, dense_images, dense_views
from preprocessors.pipeline.backends.crops import cut_out
from preprocessors.pipeline.backends.on_cpu import OnCpu
from preprocessors.pipeline.backends.staging import Staging, upload_table
from preprocessors.pipeline.planning.fuse import Pass
from preprocessors.pipeline.planning.job import Job, Launch
from preprocessors.pipeline.rows.samples import as_pixels
from preprocessors.pipeline.streams import on_side_stream

try:
    from preprocessors.gpu import resample, tiles
    from preprocessors.gpu.launches import launch_ops
    from preprocessors.gpu.queue import Queue
except ModuleNotFoundError as error:
    raise ImportError("device='cuda' needs Triton, which torch's CUDA builds for Linux install.") from error

INTERPRETED = bool(tiles.INTERPRETED)

_launching = threading.Lock()  # the interpreter has global state, and threads need not compile a kernel twice


class OnGpu:
    """Under TRITON_INTERPRET=1, `device` is the CPU and everything else is the same."""

    def __init__(self, device: torch.device, cpu: OnCpu, decoder: str = "cpu") -> None:
        self.device, self.cpu = _resolve(device), cpu
        self.nvjpeg = nvjpeg.Decoder(cpu.decoding, self.device) if decoder == "gpu" else None

    def run(self, images: Encoded | Pixels, job: Job) -> tuple[Images, list[BadRow]]:
        form, queue = job.form, Queue(self.device)

        def place(rows: np.ndarray, slots: np.ndarray, sizes: np.ndarray) -> np.ndarray:
            rooms = np.zeros(job.count, np.int64)
            np.maximum.at(rooms, rows, sizes)
            total = int(rooms.sum())
            return queue.allocate(total * (int(slots.max()) + 1)) + slots * total + (rooms.cumsum() - rooms)[rows]

        with torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext():
            pixels, bad = self._fetch(images, job.launches[0])
            targets, size = dense_views(job.sizes, form.channels, form.dtype.itemsize, job.channels_last)
            result = torch.empty(size // form.dtype.itemsize, dtype=form.dtype, device=self.device)
            targets[:, ADDRESS] += result.data_ptr()
            with timing.stage(timing.KERNELS):
                _enqueue(job.launches, job.wire(pixels.views, targets, place), pixels.origins, queue)
                with _launching:
                    queue.flush(functools.partial(upload_table, device=self.device))
        return dense_images(result, job.sizes, form.channels, job.channels_last), bad

    def _fetch(self, images: Encoded | Pixels, launch: Launch) -> tuple[Pixels, list[BadRow]]:
        """What `launch` reads, on the device and ready for the current stream."""
        if isinstance(images, Encoded):
            return self._decode(images, launch, self.nvjpeg) if self.nvjpeg else self._upload(images, launch)
        if images.device.type == "cpu":
            return self._upload(images, launch)
        if images.device.index not in (None, self.device.index):
            raise ValueError(f"The images are on {images.device} and the pipeline on {self.device}. Use one device.")
        if isinstance(images.owner, torch.Tensor) and images.owner.is_cuda:  # it may have been made on another stream
            images.owner.record_stream(torch.cuda.current_stream(self.device))
        return images, []

    def _upload(self, images: Encoded | Pixels, launch: Launch) -> tuple[Pixels, list[BadRow]]:
        staging = Staging(self.device)
        crops, bad = cut_out(self.cpu, images, launch, staging.take)
        memory = on_side_stream(self.device, staging.upload)()
        crops.views[:, ADDRESS] += memory.data_ptr()
        return replace(crops, owner=memory, device=self.device), bad

    def _decode(self, images: Encoded, launch: Launch, decoder: nvjpeg.Decoder) -> tuple[Pixels, list[BadRow]]:
        """Whole images from nvJPEG, and crops from the CPU for the files that it leaves."""
        decoded = on_side_stream(self.device, lambda: decoder.decode(images.files, images.headers))()
        if not decoded:
            return self._upload(images, launch)
        whole = as_pixels(list(decoded.values()))
        if len(decoded) == len(images):
            return whole, []
        taken, left = list(decoded), np.delete(np.arange(len(images)), list(decoded))
        crops, bad = self._upload(
            images.take(left), launch._replace(makes=launch.makes[left], params=launch.params.take(left, axis=1))
        )
        order = np.argsort(np.concatenate([taken, left]))
        views, origins = np.concatenate([whole.views, crops.views]), np.concatenate([whole.origins, crops.origins])
        frames = np.concatenate([upright_sizes(images.headers, self.cpu.decoding), origins[order]], axis=1)
        pixels = replace(crops, views=views[order], frames=frames, owner=(whole.owner, crops.owner))
        return pixels, [BadRow(int(left[row.position]), row.cause) for row in bad]


def _enqueue(
    launches: list[Launch], wires: list[tuple[np.ndarray, np.ndarray]], origins: np.ndarray, queue: Queue
) -> None:
    """`origins` is for the first launch."""
    steps: dict[int, list[tuple[Launch, tuple[np.ndarray, np.ndarray]]]] = defaultdict(list)
    for wired in zip(launches, wires, strict=True):
        steps[wired[0].step].append(wired)
    for step in sorted(steps):
        works = []
        for launch, (sources, made) in steps[step]:
            if isinstance(stage := launch.stage, Pass):
                own = origins[: len(made)] if launch is launches[0] else whole_origins(len(made))
                dtypes = stage.source, stage.middle, stage.dtype
                resample.launch((sources, own, made), launch.params, stage.colours, stage.settings, dtypes, queue)
            else:
                works.append(Work(stage.op, stage.source, sources, made, launch.params))
        launch_ops(works, queue)


def _resolve(device: torch.device) -> torch.device:
    """With its index, since other threads have a current device of their own."""
    if INTERPRETED:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"device={str(device)!r} needs an NVIDIA GPU, and torch finds none. Use device='cpu', or set "
            "TRITON_INTERPRET=1 before Python starts to run the GPU kernels slowly on the CPU."
        )
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise ValueError(f"There is no {device}: torch finds {torch.cuda.device_count()} GPUs, numbered from 0.")
    return torch.device("cuda", index)
