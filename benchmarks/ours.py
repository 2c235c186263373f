"""tvprep's interfaces that need no Ray."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torchvision.io import decode_image

import preprocessors
from benchmarks import public_recipes
from benchmarks.job import Contender, Job, Pass, Rows, passes
from preprocessors import Loader, Pipeline


def loader(source: Callable[[Job], Any], **options: Any) -> Contender:
    def build(job: Job) -> Pass:
        cache = tempfile.mkdtemp(dir=job.work)  # so that a first pass finds nothing
        options_ = {"batch_size": job.batch, "shuffle": True, "cache_dir": cache, "as_tuple": True} | options
        return passes(Loader(source(job), job.transform, **options_), 0)

    return build


def with_compile_inside(job: Job) -> Pass:
    transform = public_recipes.compiled_inside(job.transform)
    return passes(Loader(job.folder, transform, batch_size=job.batch, shuffle=True), "image")


def with_transform_inside(job: Job) -> Pass:
    rows = Rows(job.paths, lambda path: (job.transform(decode_image(path, "RGB")), 0))
    return passes(Loader(rows, batch_size=job.batch, shuffle=True, as_tuple=True), 0)


def pipeline(job: Job) -> Pass:
    pipe, batches = Pipeline(job.transform, threads=1), job.batches(job.paths)
    return lambda: map(pipe, batches)


def pipeline_on_tensors(job: Job) -> Pass:
    pipe, batches = Pipeline(job.transform, threads=1), job.batches([decode_image(path, "RGB") for path in job.paths])
    return lambda: map(pipe, batches)


def compiled(job: Job) -> Pass:
    torch.set_num_threads(1)
    fast = preprocessors.compile(job.transform)
    return lambda: ([fast(each if each.mode == "RGB" else each.convert("RGB"))] for each in map(Image.open, job.paths))


def pack(job: Job) -> Pass:
    def write() -> list[range]:
        options = {"max_side": 500, "quality": 90, "overwrite": True, "progress": False}
        return [range(preprocessors.pack(job.folder, job.work / "repacked", **options)["rows"])]

    return write
