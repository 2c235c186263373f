import io
import pickle
import subprocess
import sys

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Pipeline
from preprocessors.loader import batches as loader_batches
from tests.loader.support import cut_in_half, ids, images, packed, pixels, take
from tests.pictures import chw, class_folder, decoded, distinct, encoded, noise, on_tensor, train


@pytest.mark.parametrize("storage", ["folder", "dataset", "raw"])
def test_pixels_are_the_pipelines_in_every_epoch(storage, files, request):
    loader = Loader(request.getfixturevalue(storage), train(), batch_size=8, shuffle=True, seed=3)
    for epoch in range(3):
        batches = list(loader)
        rows = ids(batches)
        assert torch.equal(images(batches), Pipeline(train(), seed=3)([files[i] for i in rows], ids=rows, epoch=epoch))
        assert torch.cat([batch["label"] for batch in batches]).tolist() == [i * 3 // 41 for i in rows]
    assert loader.classes == ["class0", "class1", "class2"]
    assert list(batches[0]) == ["image", "label", "path", "row_id"]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "L"},
        {"memory_format": torch.channels_last},
        {"batch_transform": v2.RandomVerticalFlip()},
        {"batch_transform": torch.bitwise_not},
        {"draft": True},
    ],
)
@pytest.mark.parametrize("last", [v2.Identity(), on_tensor(torch.bitwise_not)])
def test_pipeline_options_pass_through(dataset, files, options, last):
    transform = v2.Compose([v2.Resize((6, 6)), last])
    batches = list(Loader(dataset, transform, batch_size=16, seed=0, threads=2, **options))
    expected = Pipeline(transform, seed=0, **options)(files, ids=range(41))
    assert torch.equal(images(batches), expected) and batches[1]["image"].stride() == expected.stride()


def test_threads_batch_size_and_ranks_change_no_pixel(dataset):
    def run(**options):
        return dict(pixels(Loader(dataset, train(), shuffle=True, seed=1, **options)))

    alone = run(batch_size=16, threads=1)
    assert alone == run(batch_size=64, threads=8) == run(batch_size=3, threads=8, prefetch_bytes=1)
    assert alone == {k: v for rank in range(3) for k, v in run(batch_size=4, rank=rank, world_size=3).items()}


@pytest.mark.parametrize("how", ["indices", "sampler"])
def test_copies_of_one_row_have_their_own_draws(dataset, files, how):
    options = {"batch_size": 64, "seed": 0, how: [5] * 64}
    assert distinct(images(Loader(dataset, train(), **options))) > 60
    flipped = images(Loader(dataset, v2.RandomHorizontalFlip(), **options))
    assert 20 < sum(torch.equal(image, decoded(files[5].read_bytes())) for image in flipped) < 44


def test_without_a_seed_every_loader_is_fresh(dataset):
    first, second = (list(Loader(dataset, train(), batch_size=41, shuffle=True)) for _ in range(2))
    assert ids(first) != ids(second) and not set(pixels(first)) & set(pixels(second))


@pytest.mark.parametrize("rows, batch_size, sizes", [(100, 4, [4] * 25), (5, 2, [2, 2, 1]), (3, 8, [3]), (0, 4, [])])
@pytest.mark.parametrize("drop_last", [False, True])
def test_length_and_the_last_batch(tmp_path, rows, batch_size, sizes, drop_last):
    path = packed([(np.full((5, 5, 3), i, np.uint8), i) for i in range(100)], tmp_path, raw=True)
    loader = Loader(path, batch_size=batch_size, shuffle=True, drop_last=drop_last, indices=range(rows))
    sizes = [size for size in sizes if size == batch_size or not drop_last]
    for _ in range(2):
        batches = list(loader)
        assert len(loader) == len(sizes) and [len(batch["image"]) for batch in batches] == sizes
        assert all((batch["image"] == batch["label"].view(-1, 1, 1, 1)).all() for batch in batches)


@pytest.mark.parametrize("last", [v2.Identity(), torch.neg])
@pytest.mark.parametrize("keep", [lambda batch: batch, lambda batch: batch[1:, 0].numpy()])
def test_batches_and_their_views_never_change(dataset, last, keep):
    loader = Loader(dataset, v2.Compose([train(64), last]), batch_size=4, seed=0, threads=2)
    kept = [(keep(b["image"]), keep(b["image"].clone())) for _ in range(3) for b in loader]
    assert len(kept) == 33 and all(np.array_equal(*pair) for pair in kept)


def test_buffers_are_reused(dataset, monkeypatch):
    def apart(values):
        if torch.is_tensor(values) and values.ndim == 4:
            hoard.append(np.empty((memory := values.untyped_storage()).nbytes() + 64, np.uint8))
            addresses.add(memory.data_ptr())
        return original(values)

    original, addresses = loader_batches._apart, set()  # before this, a batch still shows its whole buffer
    hoard = []  # of memory that the allocator would otherwise hand out again
    monkeypatch.setattr(loader_batches, "_apart", apart)
    loader = Loader(dataset, train(64), batch_size=4, drop_last=True, threads=2)
    assert sum(1 for _ in range(20) for _ in loader) == 200 and 0 < len(addresses) <= 10


def test_tuples(dataset):
    x, y = next(iter(Loader(dataset, train(), batch_size=20, as_tuple=True)))
    assert x.shape == (20, 3, 16, 16) and y.tolist() == [0] * 14 + [1] * 6
    rows, paths = next(iter(Loader(dataset, batch_size=1, as_tuple=("row_id", "path"))))
    assert rows.tolist() == [0] and paths == ["class0/0000.jpg"]
    with pytest.raises(ValueError, match="'labels'"):
        next(iter(Loader(dataset, batch_size=1, as_tuple=["labels"])))


@pytest.mark.parametrize("last", [v2.Identity(), on_tensor(torch.clone)])
def test_several_image_columns_among_others(tmp_path, last):
    rows = [{"a": noise(9, 9), "b": noise(9, 9), "text": str(i), "boxes": np.ones((i, 4))} for i in range(6)]
    rows[4]["b"] = noise(2, 9)
    path = packed(rows, tmp_path, columns=("a", "b"), raw=True, layout="HWC")
    transform = v2.Compose([v2.RandomCrop(5), last])
    first, second = Loader(path, transform, batch_size=3, columns=("a", "b"), seed=0, on_error="skip")
    assert not torch.equal(first["a"], first["b"]) and [len(boxes) for boxes in first["boxes"]] == [0, 1, 2]
    assert second["text"] == ["3", "5"] and second["boxes"][1].shape == (5, 4) and ids([second]) == [3, 5]
    (alone,) = Loader(path, transform, batch_size=2, columns="a", targets={}, seed=0, indices=[3, 5])
    assert torch.equal(second["a"], alone["a"])


@pytest.mark.parametrize("pack_it", [False, True])
def test_cmyk_grey_and_turned_files(tmp_path, pack_it):
    def turned(orientation):
        exif = PIL.Image.Exif()
        exif[0x0112] = orientation
        return encoded(noise(16, 24), "JPEG", exif=exif)

    contents = [encoded(noise(9, 17), "JPEG", "CMYK"), encoded(noise(20, 11), "JPEG", "L"), *map(turned, range(1, 9))]
    (source := tmp_path / "flat").mkdir()
    for i, data in enumerate(contents):
        (source / f"{i}.jpg").write_bytes(data)
    source = packed(source, tmp_path / "packed") if pack_it else source
    (batch,) = Loader(source, batch_size=10)
    for image, data in zip(batch["image"], contents, strict=True):
        expected = chw(np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB")))
        assert image.shape == expected.shape and (image.int() - expected).abs().max() <= 2
    assert "label" not in batch
    assert take(Loader(source, batch_size=10, exif=False), 1)[0]["image"][9].shape == (3, 16, 24)


def test_junk_takes_no_class_and_a_missing_class_renumbers_nothing(tmp_path):
    root = class_folder(tmp_path, 6)
    (root / ".ipynb_checkpoints").mkdir()
    for junk in (".ipynb_checkpoints/a.jpg", "class0/._0000.jpg", "class1/Thumbs.db", ".DS_Store"):
        (root / junk).write_bytes(b"junk")
    assert take(Loader(root, batch_size=9), 1)[0]["label"].tolist() == [0, 0, 1, 1, 2, 2]
    loader = Loader(root, batch_size=9, classes=["class0", "absent", "class1", "class2"])
    assert take(loader, 1)[0]["label"].tolist() == [0, 0, 2, 2, 3, 3] and loader.classes[1] == "absent"


@pytest.fixture
def spoiled(tmp_path):
    paths = sorted(class_folder(tmp_path, 12).glob("*/*"))
    cut_in_half(paths[4])
    paths[5].write_bytes(b"")
    paths[9].write_bytes(b"<html>Not found</html>")
    return tmp_path


@pytest.mark.parametrize("last", [v2.Identity(), torch.neg])
def test_bad_files_are_named_or_skipped(spoiled, last, caplog):
    transform = v2.Compose([train(), last])
    batches = iter(Loader(spoiled, transform, batch_size=1))
    assert ids(take(batches, 4)) == [0, 1, 2, 3]
    with pytest.raises(BadRowError, match=r"Row 4 .*0004\.jpg.*on_error='skip'"):
        next(batches)

    loader = Loader(spoiled, transform, batch_size=2, on_error="skip")
    batches = list(loader)
    assert ids(batches) == [0, 1, 2, 3, 6, 7, 8, 10, 11] and len(batches) == len(loader) == 6
    assert batches[4]["label"].tolist() == [2] and batches[4]["path"][0].endswith("0008.jpg")
    assert batches[2]["image"].shape == (0, 3, 16, 16) and batches[2]["label"].dtype == torch.int64
    assert loader.skipped == 3 and all(name in caplog.text for name in ("0004.jpg", "0005.jpg", "0009.jpg"))


def test_a_file_that_changes_between_passes(tmp_path):
    path = next(class_folder(tmp_path, 1, 1).glob("*/*"))
    loader = Loader(tmp_path, batch_size=1)
    list(loader)
    path.write_bytes(encoded(noise(40, 40, seed=9), "JPEG"))
    assert torch.equal(images(loader)[0], decoded(path.read_bytes()))


def test_too_many_pixels(dataset):
    assert ids(Loader(dataset, batch_size=41, max_pixels=24 * 32, on_error="skip")) == list(range(0, 41, 5))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size"),
        ({"threads": 0}, "threads"),
        ({"shuffle": "yes"}, "shuffle"),
        ({"sampler": [0], "shuffle": True}, "sampler decides"),
        ({"sampler": iter([0])}, "every pass"),
        ({"indices": [41]}, "include 41"),
        ({"indices": [True, False]}, "row numbers"),
        ({"rank": 0}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "both rank and world_size"),
        ({"resident": True}, "device='cuda'"),
        ({"class_weights": [1, 1]}, "label 2"),
        ({"class_weights": {"cat": 1}}, "'cat'"),
        ({"class_weights": [0, 0, 0]}, "above zero"),
        ({"columns": ["photo"]}, "'photo'"),
    ],
)
def test_wrong_options_are_refused_at_once(dataset, options, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        Loader(dataset, **{"batch_size": 4} | options)


def test_a_pickled_loader_goes_on_alike(dataset):
    loader = Loader(dataset, train(), batch_size=8, shuffle=True)
    list(loader)
    assert pixels(pickle.loads(pickle.dumps(loader))) == pixels(loader)


def test_it_loads_no_ray_and_lets_the_program_end(dataset):
    script = f"""
import sys, torch, preprocessors
passes = [iter(preprocessors.Loader({str(dataset)!r}, step, batch_size=2)) for step in (None, lambda image: image)]
class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(999, 3, 4, 4))
next(stream := iter(preprocessors.Loader(Rows(), batch_size=2)))
print([next(batches)["row_id"].tolist() for batches in passes * 2], "ray" in sys.modules)
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=100)
    assert (run.returncode, run.stdout) == (0, "[[0, 1], [0, 1], [2, 3], [2, 3]] False\n")
    assert "Traceback" not in run.stderr


def test_as_tuple_takes_one_name(dataset):
    [(rows,)] = Loader(dataset, batch_size=41, as_tuple="row_id")
    assert rows.tolist() == list(range(41))
