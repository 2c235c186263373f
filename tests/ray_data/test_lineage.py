"""Packed targets follow their image after any Ray operation, or else it is an error."""

import numpy as np
import pytest
import torch
from ray.data.expressions import col
from ray.data.preprocessors import Chain, StandardScaler
from torchvision.transforms import v2

from preprocessors import Boxes, Loader, TorchVisionPreprocessor, pack, read_packed
from tests.pictures import noise

TARGETS = {"boxes": Boxes("XYXY", labels=["names"])}
KNOWN = {
    "select": lambda rows: rows.select_columns(["image", "boxes", "names"]),
    "select without labels": lambda rows: rows.select_columns(["image", "boxes"]),
    "rename": lambda rows: rows.rename_columns({"boxes": "found", "names": "kinds"}),
    "rename to an old name": lambda rows: rows.rename_columns({"n": "found"}).rename_columns(
        {"boxes": "found", "found": "n"}
    ),
    "add": lambda rows: rows.add_column("one", lambda frame: frame["n"] + 1).drop_columns(["n"]),
    "add and rename": lambda rows: rows.add_column("one", lambda frame: frame["n"]).rename_columns({"boxes": "found"}),
    "expression": lambda rows: rows.with_column("one", col("n") + 1).filter(lambda row: True).random_shuffle(),
    "union": lambda rows: rows.union(rows).limit(3),
    "scaled": lambda rows: Chain(StandardScaler(["n"])).fit(rows).transform(rows),
}
UNKNOWN = {
    "map": lambda rows: rows.map(lambda row: row),
    "map_batches": lambda rows: rows.map_batches(lambda batch: {"image": batch["image"], "found": batch["boxes"]}),
    "materialised": lambda rows: rows.map(lambda row: row).materialize(),
    "renamed and materialised": lambda rows: rows.rename_columns({"boxes": "found"}).materialize(),
}


@pytest.fixture(scope="module")
def path(ray_cluster, tmp_path_factory):
    rows = [{"image": noise(20, 40), "boxes": np.float32([[2, 4, 10, 8]]), "names": [7], "n": n} for n in range(3)]
    pack(rows, path := tmp_path_factory.mktemp("packed"), targets=TARGETS, progress=False)
    return path


def flipped(rows, **options):
    row = TorchVisionPreprocessor(["image"], v2.RandomHorizontalFlip(1), **options).transform(rows).take(1)[0]
    return np.stack(row.get("found", row.get("boxes"))).tolist()


@pytest.mark.parametrize("name", KNOWN)
def test_they_move_after_an_operation_that_ray_describes(path, name):
    assert flipped(KNOWN[name](read_packed(path))) == [[30, 4, 38, 8]]


@pytest.mark.parametrize("name", ["select", "add and rename"])
def test_they_shrink_when_packed_again(path, tmp_path, name):
    pack(KNOWN[name](read_packed(path)), tmp_path, max_side=20, progress=False)
    [batch] = Loader(tmp_path, batch_size=3)
    assert torch.cat(batch.get("found", batch.get("boxes"))).tolist() == [[1, 2, 5, 4]] * 3


@pytest.mark.parametrize("name", UNKNOWN)
def test_after_user_code_they_must_be_declared(path, tmp_path, name):
    rows = UNKNOWN[name](read_packed(path))
    for attempt in (lambda: flipped(rows), lambda: pack(rows, tmp_path, max_side=20)):
        with pytest.raises(ValueError, match=r"packed with the targets.*targets="):
            attempt()
    column = "boxes" if name in ("map", "materialised") else "found"
    assert flipped(rows, targets={column: Boxes("XYXY")}) == [[30, 4, 38, 8]]
    assert flipped(rows, targets={}) == [[2, 4, 10, 8]]
    assert TorchVisionPreprocessor(["image"], v2.RandomInvert()).transform(rows).count() == 3


def test_nothing_is_asked_once_they_are_dropped(path):
    rows = read_packed(path).select_columns(["image", "n"])
    for each in rows, rows.materialize():
        assert TorchVisionPreprocessor(["image"], v2.CenterCrop(4)).transform(each).count() == 3
