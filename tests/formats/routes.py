"""Every way from a class folder to tensors. Each gives the images and labels in order, and how many it skipped."""

import tempfile
from typing import NamedTuple

import numpy as np
import pytest
import torch

import preprocessors
from preprocessors import Loader, Pipeline, pack
from tensor_extension import to_numpy
from tests.storage.drawn import open_source


class Outcome(NamedTuple):
    images: list
    labels: list
    skipped: int


def class_each(folder, files):
    """A class for each file, so that its label is its position. `files` is a list, or a dict by name."""
    named = files if isinstance(files, dict) else {f"{i}.jpg": data for i, data in enumerate(files)}
    for i, (name, data) in enumerate(named.items()):
        (folder / "images" / f"{i:04}").mkdir(parents=True)
        (folder / "images" / f"{i:04}" / name).write_bytes(data)
    return folder / "images"


def pipeline(folder, transform, **options):
    listing, pipe = open_source(folder), Pipeline(transform, seed=0, **options)
    images, labels = pipe(listing.paths.to_pylist(), labels=listing.column("label"))
    return Outcome([image.cpu() for image in images], labels.tolist(), pipe.skipped)


def cuda(folder, transform, **options):
    return pipeline(folder, transform, device="cuda", **options)


def halves(folder, transform, **options):
    """As between Ray's CPU tasks and its GPU actors."""
    listing = open_source(folder)
    paths, first = listing.paths.to_pylist(), Pipeline(transform, seed=0, **options)
    crops, table, kept, bad = first.prepare(paths, first.keys(range(len(paths)), 0), paths.__getitem__)
    result = Pipeline(transform, device="cuda", **options).finish(crops, table, str)
    return Outcome([image.cpu() for image in result.images], listing.column("label")[kept].tolist(), len(bad))


def loose(source, transform, **options):
    loader = Loader(source, transform, batch_size=5, seed=0, **options)
    batches = list(loader)
    images = [image.cpu() for batch in batches for image in batch["image"]]
    return Outcome(images, [int(label) for batch in batches for label in batch["label"]], loader.skipped)


def _packed_with(read=loose, **packing):
    def route(folder, transform, **options):
        with tempfile.TemporaryDirectory() as place:
            pack(folder, place, progress=False, **packing, **options)
            outcome = read(place, transform, **options)
            left_out = len(open_source(folder)) - len(Loader(place, batch_size=1))
        return outcome._replace(skipped=outcome.skipped + left_out)

    return route


def _through_ray(dataset, transform, **options):
    preprocessor = preprocessors.TorchVisionPreprocessor(["image"], transform, seed=0, epoch=0, **options)
    blocks = list(preprocessor.transform(dataset).iter_batches(batch_size=None, batch_format="pyarrow"))
    blocks = [block for block in blocks if len(block)]
    assert len({to_numpy(block["image"])[0].dtype for block in blocks}) == 1
    rows = sorted(
        (row for block in blocks for row in zip(block["label"].to_pylist(), to_numpy(block["image"]), strict=True)),
        key=lambda row: row[0],
    )
    images = [torch.from_numpy(np.array(image)) for _, image in rows]
    return Outcome(images, [label for label, _ in rows], preprocessor.skipped)


def ray(folder, transform, **options):
    return _through_ray(preprocessors.read_image_folder(folder, override_num_blocks=2), transform, **options)


def _ray_packed(place, transform, **options):
    return _through_ray(preprocessors.read_packed(place), transform, **options)


ROUTES = {
    "pipeline": pipeline,
    "cuda": cuda,
    "halves": halves,
    "ray": ray,
    "loose": loose,
    "loose cuda": lambda *arguments, **options: loose(*arguments, device="cuda", **options),
    "packed": _packed_with(),
    "ray packed": _packed_with(_ray_packed),
    "raw": _packed_with(raw=True),
    "max_side": _packed_with(max_side=10_000),
}


def on_routes(*, but=()):
    """Parametrizes the `route` fixture."""
    names = [pytest.param(name, marks=[pytest.mark.gpu] * (name == "halves")) for name in ROUTES if name not in but]
    return pytest.mark.parametrize("route", names, indirect=True)
