"""The cells: a source, a recipe and an interface, with the peers that do the same job."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import from_addresses, on_ray, ours, peers, public_recipes, storage, training, with_targets
from benchmarks.job import Contender, Peer


@dataclass(frozen=True)
class Heat:
    """Cells of one heat are timed in turns, beside the same peers."""

    peers: tuple[Peer, ...]
    pictures: str = "photos"
    rows: int = 1024
    recipe: str = "train"
    batch: int = 64
    first: bool = False  # The contender is built anew for each pass, and that is timed too.
    cold: bool = False  # Each pass begins with the files out of the page cache.


@dataclass(frozen=True)
class Cell:
    section: str
    stored: str
    interface: str
    ours: Contender
    heat: Heat

    @property
    def source(self) -> str:
        heat = self.heat
        notes = {heat.pictures: heat.pictures != "photos", "first pass": heat.first, "cold": heat.cold}
        notes[f"batch {heat.batch:,}"] = heat.batch in (1, 1024)
        return ", ".join([self.stored, *(note for note, holds in notes.items() if holds)])

    @property
    def name(self) -> str:
        return f"{self.source} / {self.heat.recipe} / {self.interface}"


def _cells(section: str, interface: str, sources: dict[str, Contender], *others: Peer, **heat: Any) -> list[Cell]:
    return [Cell(section, name, interface, build, Heat(others, **heat)) for name, build in sources.items()]


FOLDER, PACK = {"folder": ours.loader(storage.folder)}, {"pack": ours.loader(storage.packed)}
ON_FILES = peers.dataloader, peers.albumentations, peers.dali
ON_SHARDS = peers.webdataset, peers.hugging_face
LOOPS = peers.torchvision_loop, peers.albumentations_loop
ENGINES = on_ray.by_hand, on_ray.daft
TINY = {"pictures": "32×32", "recipe": "cifar", "rows": 8192}
LARGE = {"pictures": "12 megapixels", "rows": 32, "batch": 4}


def _on_ray() -> Iterator[list[Cell]]:
    cells = partial(_cells, "On Ray")
    folder, pack = {"folder": on_ray.preprocessor(on_ray.folder)}, {"pack": on_ray.preprocessor(on_ray.packed)}
    many = {"rows": 12_000}  # so that the start of an execution does not decide
    yield cells("Ray Data", pack | folder, *ENGINES, **many)
    yield cells("Loader", {"filtered Ray Dataset": ours.loader(on_ray.filtered, cache_dir=None)}, *ENGINES, **many)
    yield cells("Ray Data", folder, *ENGINES, **TINY | {"rows": 32_768})
    yield cells("Ray Data", folder, *ENGINES, **LARGE | {"rows": 96})
    yield cells("Ray Data", folder, on_ray.thumbnails_by_hand, recipe="thumbnail", rows=4096)
    predictions = {"pack": on_ray.predict(on_ray.packed), "folder": on_ray.predict(on_ray.folder)}
    yield cells("predict", predictions, on_ray.predict_by_hand, recipe="eval", rows=4096)
    for name, on_s3 in ("addresses", False), ("addresses on S3", True):
        program, others = from_addresses.contenders(on_s3)
        yield cells("predict", {name: program}, *others, recipe="weights", rows=4096, batch=100)
    trainers = {"pack": training.trainer(on_ray.packed), "filtered pack": training.trainer(on_ray.filtered)}
    yield cells("TorchTrainer", trainers, training.by_hand, rows=4096)


def _sources() -> Iterator[list[Cell]]:
    cells = partial(_cells, "Sources", "Loader")
    own = {"Dataset": ours.loader(storage.dataset), "iterable": ours.loader(storage.Iterated, shuffle=False)}
    own |= {"mix": ours.loader(storage.mixed), "Dataset that transforms": ours.with_transform_inside}
    shards = {"tar": storage.tars, "Parquet": storage.parquet, "tar on S3": storage.tars_on_s3}
    shards = {name: ours.loader(source) for name, source in shards.items()}
    yield cells(PACK | FOLDER, *ON_FILES, peers.turboloader, rows=2048)
    yield cells(own, peers.dataloader, rows=2048)
    yield cells(shards, *ON_SHARDS, rows=2048)
    yield cells({"pack at quality 90": ours.loader(storage.packed_q90)}, peers.ffcv_q90, rows=2048)
    raw = {"pack of pixels": ours.loader(storage.packed_raw)}
    yield cells(raw, peers.ffcv_raw, peers.turboloader_raw, rows=2048)
    yield cells(raw, peers.ffcv_raw, **TINY)
    yield cells({"CSV of 200 columns": ours.loader(storage.wide_csv)}, peers.wide_dataloader)
    for recipe in "cifar", "none":
        in_memory = {"TensorDataset": ours.loader(storage.tensors)}
        yield cells(in_memory, peers.dataloader_in_memory, **TINY | {"recipe": recipe})
    yield cells(FOLDER, *ON_FILES, rows=2048, first=True)
    yield cells(shards, *ON_SHARDS, rows=2048, first=True)
    yield cells(FOLDER, *ON_FILES, rows=2048, cold=True)
    yield cells(PACK, *ON_FILES, rows=2048, first=True, cold=True)


def _pictures() -> Iterator[list[Cell]]:
    cells = partial(_cells, "Sizes and formats", "Loader", FOLDER, *ON_FILES)
    yield cells(batch=1)
    yield cells(batch=1024, rows=2048)
    yield cells(**TINY)
    yield cells(**TINY | {"pictures": "32×32 PNG"})
    yield cells(pictures="128×128", recipe="small", rows=4096)
    yield cells(pictures="grey 1024×1024", rows=256, batch=32)
    yield cells(pictures="1080p 4:2:2", rows=256, batch=32)
    yield cells(**LARGE)
    yield cells(**LARGE, first=True)
    for pictures in "progressive", "PNG", "WebP":
        yield cells(pictures=pictures, rows=512, batch=32)


def _recipes() -> Iterator[list[Cell]]:
    cells = partial(_cells, "Recipes", "Loader", FOLDER, peers.dataloader)
    yield cells(peers.albumentations, peers.dali, recipe="eval")
    yield cells(peers.dali, recipe="randaugment")
    for recipe in "simclr", "lambda":
        yield cells(peers.albumentations, recipe=recipe)
    for recipe in "processor", "lanczos", "kaggle":
        yield cells(recipe=recipe)
    for recipe in with_targets.TARGETS:
        others = with_targets.v2, with_targets.albumentations
        yield _cells("Recipes", "Loader", {"COCO pack": with_targets.tvprep}, *others, recipe=recipe, rows=192, batch=8)


def _public() -> Iterator[list[Cell]]:
    for recipe in public_recipes.BUILDERS:
        cells = partial(_cells, "Recipes of public repositories", recipe=recipe, rows=512, batch=32)
        yield cells("Loader", FOLDER, peers.dataloader)
        if recipe in public_recipes.HIDDEN:
            yield cells("compile inside", {"folder": ours.with_compile_inside}, peers.dataloader)


def _one_thread() -> Iterator[list[Cell]]:
    cells = partial(_cells, "Other interfaces", rows=512)
    for heat in {}, {"batch": 1}, TINY, LARGE | {"rows": 16}:
        yield cells("Pipeline", {"files": ours.pipeline}, *LOOPS, **heat)
    decoded = peers.torchvision_on_tensors, peers.albumentations_on_arrays
    yield cells("Pipeline", {"tensors": ours.pipeline_on_tensors}, *decoded)
    for batch in 64, 1:
        yield cells("transform_batch", {"arrays": on_ray.transform_batch}, on_ray.rays_transform_batch, batch=batch)
    yield cells("compile", {"opened files": ours.compiled}, *LOOPS, recipe="small", batch=1)
    yield cells("pack", {"folder": ours.pack}, peers.ffcv_writer, recipe="none", rows=1024)


_PARTS = _on_ray, _sources, _pictures, _recipes, _public, _one_thread
CELLS = [cell for part in _PARTS for cells in part() for cell in cells]
