"""A Loader on the dataset that a DataLoader had: users' own classes, torchvision's and Hugging Face's."""

import ast
import inspect
import io
import os
import pickle
import random
import textwrap
import time
import zipfile

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFile, ImageOps
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, get_worker_info, random_split
from torchvision import datasets as tv
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, storage
from preprocessors.codecs.unread_images import deferring_conversions
from preprocessors.images import Encoded
from preprocessors.loader import pool
from preprocessors.sources.datasets import torchvision_datasets
from tests.sources.examples import coco
from tests.sources.test_datasets import CHANGED, UNCHANGED, Made
from tests.storage.annotated import tagged
from tests.storage.drawn import class_folder, encoded, open_source, pack, picture

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")  # in pycocotools
EXACT = v1.Compose([v1.RandomHorizontalFlip(1), v1.CenterCrop(20), v1.ToTensor()])


def assert_as_a_dataloader(dataset, transform=None, columns=("image", "label"), **options):
    loader = Loader(dataset, transform, batch_size=3, processes=False, **options)
    for ours, (images, *others) in zip(loader, DataLoader(dataset, 3), strict=True):
        images = images if transform is None else torch.stack(list(map(transform, images)))
        for name, theirs in zip(columns, (images, *others), strict=True):
            torch.testing.assert_close(ours[name], theirs, rtol=0, atol=1e-6)
    return loader


def takes_the_fast_path(dataset):
    return isinstance(open_source(dataset).read(np.arange(len(dataset))).images["image"], Encoded)


def is_compiled(loader):
    return "CenterCrop" in loader.explain()


def drawn_on(path):
    image = Image.open(path).convert("RGB")
    ImageDraw.Draw(image).line((0, 0, 9, 9), "red")
    return image


def thumbnail(path):
    image = Image.open(path).convert("RGB")
    image.thumbnail((6, 6))
    return image


LOADS = UNCHANGED | CHANGED | {"drawn on": drawn_on, "a thumbnail": thumbnail}


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("how", LOADS)
def test_a_pil_image_gives_pillows_pixels_and_is_a_file_until_it_is_loaded(tmp_path, how, orientation):
    (path := tmp_path / "a.jpg").write_bytes(tagged(picture(0), orientation, "JPEG"))
    dataset = Made(2, lambda _: LOADS[how](path))
    (batch,) = Loader(dataset, batch_size=2, processes=False)
    assert torch.equal(batch["image"][1], v2.functional.to_image(dataset[1]))
    assert takes_the_fast_path(dataset) == (how in UNCHANGED and how not in ("an array", "a tensor"))


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_conversion_that_is_put_off_cannot_be_told_from_pillows(mode):
    file = encoded(picture(0) if mode == "RGB" else picture(0)[..., 0])
    theirs = Image.open(io.BytesIO(file)).convert("RGB")
    for use in (np.array, pickle.dumps, Image.Image.histogram, lambda image: image.im.getpixel((3, 3)), theirs.__eq__):
        with deferring_conversions():
            ours = Image.open(io.BytesIO(file)).convert("RGB")
        assert type(ours) is Image.Image and "_im" not in vars(ours)
        np.testing.assert_array_equal(use(ours), use(theirs))


def test_the_image_that_was_converted_outlives_its_file(tmp_path):
    (tmp_path / "0.jpg").write_bytes(encoded(picture(0)))
    theirs = Image.open(tmp_path / "0.jpg")
    theirs.load()
    for use in (np.array, Image.Image.copy, lambda image: image.convert("RGB"), lambda image: image.resize((5, 5))):
        with deferring_conversions(), Image.open(tmp_path / "0.jpg") as original:
            converted = original.convert("RGB")
        np.testing.assert_array_equal(use(original), use(theirs))
        original.paste(0, (0, 0, 9, 9))
        np.testing.assert_array_equal(converted, theirs)


def test_a_dataset_may_deal_with_cut_files_itself(monkeypatch):
    files = [encoded(picture(0))[:-60], encoded(picture(1))]

    def or_the_next(i):
        try:
            return v1.ToTensor()(Image.open(io.BytesIO(files[i])).convert("RGB")), i
        except OSError:
            return or_the_next(i + 1)

    assert next(iter(assert_as_a_dataloader(Made(2, or_the_next))))["label"].tolist() == [1, 1]
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    (batch,) = Loader(Made(2, lambda i: Image.open(io.BytesIO(files[i]))), batch_size=2, processes=False)
    assert torch.equal(batch["image"][0], v2.functional.to_image(Image.open(io.BytesIO(files[0]))))


def test_opened_files_are_closed_row_by_row(tmp_path):
    (path,) = class_folder(tmp_path, 1)
    dataset = Made(50, lambda _: (Image.open(path), len(os.listdir("/proc/self/fd"))))
    (batch,) = Loader(dataset, batch_size=50, processes=False)
    assert batch["label"].max() - batch["label"].min() < 4


def test_workers_do_not_share_a_position_in_a_file_that_was_opened_before(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as writing:
        for i in range(24):
            writing.writestr(str(i), encoded(picture(i)))
    with zipfile.ZipFile(tmp_path / "all.zip") as archive:
        descriptor = archive.fp.fileno()
        position = os.lseek(descriptor, 0, os.SEEK_CUR)
        batches = list(Loader(Made(24, lambda i: archive.read(str(i))), batch_size=2, threads=2))
        assert os.lseek(descriptor, 0, os.SEEK_CUR) == position
    (wanted,) = Loader([encoded(picture(i)) for i in range(24)], batch_size=24, processes=False)
    assert torch.equal(torch.cat([batch["image"] for batch in batches]), wanted["image"])


def test_a_dataset_knows_its_worker():
    def item(i):
        info = get_worker_info()
        return picture(i), info.id, info.num_workers, info.dataset is dataset, str(info.seed)

    dataset = Made(12, item)
    batches = list(Loader(dataset, batch_size=2, threads=2))[1:]
    assert {batch["label"][0].item() for batch in batches} == {0, 1}
    assert all(batch["item[2]"][0] == 2 and batch["item[3]"].all() for batch in batches)
    assert len({batch["item[4]"][0] for batch in batches}) == 5 and get_worker_info() is None


def test_a_dataset_that_waits_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr(pool, "default_threads", lambda: 1)
    loader = Loader(Made(8, lambda i: (time.sleep(0.05) or picture(i), os.getpid())), batch_size=1)
    list(loader)
    assert len({batch["label"].item() for batch in loader}) > 1


def test_batches_that_are_kept_outlive_later_passes():
    dataset = Made(12, lambda i: picture(i + dataset.first, 128, 128))
    dataset.first = 0
    loader = Loader(dataset, v2.RandomVerticalFlip(1), batch_size=2, threads=2)
    kept = [batch["image"] for dataset.first in (0, 12, 24) for batch in loader]
    np.testing.assert_array_equal(torch.cat(kept).permute(0, 2, 3, 1), [picture(i, 128, 128)[::-1] for i in range(36)])


def test_getitems_is_asked_for_whole_batches():
    class Batched(Dataset):
        def __len__(self):
            return 7

        def __getitems__(self, numbers):
            return [(torch.full((3, 5, 5), 6 // (i - 5)), len(numbers)) for i in numbers]

    batches = Loader(Subset(Batched(), range(7)), batch_size=4, on_error="skip", processes=False)
    assert [batch["label"].tolist() for batch in batches] == [[4] * 4, [1, 1]]


def test_other_cells_keep_their_rows():
    rows = [(picture(i), {"meta": {"at": (i, 0.5)}, "id": i}, f"row {i}", np.float32(i)) for i in range(3)]
    (batch,) = Loader(rows, batch_size=3)
    assert batch["meta"][2] == {"at": (2, 0.5)} and batch["item[2]"] == ["row 0", "row 1", "row 2"]
    assert batch["id"].tolist() == batch["item[3]"].tolist() == [0, 1, 2]
    ((_, labels, names),) = Loader([(picture(i), i, f"row {i}") for i in range(2)], batch_size=2, as_tuple=True)
    assert (labels.tolist(), names) == ([0, 1], ["row 0", "row 1"])


@settings(max_examples=25)
@given(
    bands=st.sampled_from([1, 2, 3, 5, 13]),
    dtype=st.sampled_from(["u1", "u2", "i2", "i8", "f2", "f4", "f8", "?"]),
    form=st.sampled_from(["HWC", "CHW", "tensor", "clip"]),
)
def test_any_array_is_transformed_as_it_is_and_can_be_packed(tmp_path_factory, bands, dtype, form):
    values = (np.random.default_rng(bands).random((3, 2, bands, 9, 11)) * 200).astype(dtype)
    values = values if form == "clip" else values[:, 0]
    wrap = {"HWC": lambda each: np.moveaxis(each, 0, 2), "CHW": np.copy, "clip": tv_tensors.Video}
    dataset = Made(3, lambda i: wrap.get(form, torch.from_numpy)(values[i]))
    options = {"layout": form} if form in ("HWC", "CHW") else {}
    transform = v2.Compose([v2.CenterCrop((7, 9)), v2.RandomHorizontalFlip(1)])
    packed = pack(dataset, tmp_path_factory.mktemp("packed"), **options)
    is_png = form != "clip" and (dtype, bands) == ("u2", 1)  # which is read as any 16-bit file is
    for source in [dataset] if is_png else [dataset, packed, pack(packed, tmp_path_factory.mktemp("again"))]:
        (batch,) = Loader(source, transform, batch_size=3, processes=False, **options)
        assert batch["image"].numpy().dtype == dtype
        np.testing.assert_array_equal(batch["image"], values[..., 1:-1, -2:0:-1])
    assert storage.verify(packed, progress=False) == [] and open_source(packed).image_sizes.tolist() == [[9, 11]] * 3


def test_arrays_shrink_with_their_masks(tmp_path):
    bands = torch.rand(6, 16, 24, generator=torch.Generator().manual_seed(0))
    row = {"image": bands, "mask": tv_tensors.Mask(torch.ones(16, 24, dtype=torch.uint8))}
    (batch,) = Loader(pack([row], tmp_path, max_side=12), batch_size=1)
    torch.testing.assert_close(batch["image"][0], v2.functional.resize(bands, [8, 12]))
    assert batch["mask"].shape == (1, 8, 12)


def test_pack_does_not_freeze_random_rows(tmp_path):
    class_folder(tmp_path / "in", 4)
    captions = Made(4, lambda i: (picture(i), random.choice("ab")))
    unseeded = Made(4, lambda i: (picture(i), np.random.default_rng().random()))
    for dataset in (tv.ImageFolder(tmp_path / "in", v1.RandomHorizontalFlip()), captions, unseeded):
        with pytest.raises(ValueError, match=r"Row \d.* is different each time.* without its transform"):
            pack(dataset, tmp_path / "out")
    assert storage.describe(pack((captions[i] for i in range(4)), tmp_path / "once"))["rows"] == 4
    assert storage.describe(pack(Made(4, lambda i: (random.seed(i), captions[i])[1]), tmp_path / "seeded"))["rows"] == 4


def made(kind, transform=None, target_transform=None, **attributes):
    """One of torchvision's datasets, without the download that its constructor checks."""
    dataset = kind.__new__(kind)
    tv.VisionDataset.__init__(dataset, "", transform=transform, target_transform=target_transform)
    vars(dataset).update(attributes)
    return dataset


@pytest.fixture
def paths(tmp_path):
    paths = class_folder(tmp_path / "in", 5)
    paths[1].write_bytes(tagged(picture(1), 6, "JPEG"))
    paths[2].write_bytes(encoded(picture(2)[..., 0]))
    paths[3].write_bytes(encoded(picture(3)[..., 0] * np.uint16(2), "PNG"))
    return paths


def torchvisions(paths, transform):
    pixels, labels = np.stack([picture(i) for i in range(5)]), list(range(5))
    listed = {"_image_files": paths, "_labels": labels, "loader": tv.folder.default_loader}
    folder = tv.ImageFolder(paths[0].parents[1], transform)
    return {
        "ImageFolder": folder,
        "wrapped": tv.wrap_dataset_for_transforms_v2(tv.ImageFolder(folder.root, transform)),
        "split": random_split(folder, [4, 1], torch.Generator().manual_seed(0))[0],
        "joined": ConcatDataset([Subset(folder, [4, -5]), tv.ImageFolder(folder.root, transform)]),
        "one-hot": tv.ImageFolder(folder.root, transform, lambda label: torch.eye(2)[label]),
        "CIFAR": made(tv.CIFAR100, transform, data=pixels, targets=labels),
        "MNIST": made(tv.FashionMNIST, transform, data=torch.from_numpy(pixels[..., 0]), targets=labels),
        "Flowers": made(tv.Flowers102, transform, **listed),
        "Food": made(tv.Food101, transform, **listed),
        "Pet": made(tv.OxfordIIITPet, transform, _images=paths, _labels=labels, _target_types=["category"]),
    }


@pytest.mark.parametrize("name", "ImageFolder wrapped split joined one-hot CIFAR MNIST Flowers Food Pet".split())  # noqa: SIM905
def test_torchvisions_datasets_have_their_transform_compiled(paths, name):
    dataset = torchvisions(paths, EXACT)[name]
    assert is_compiled(assert_as_a_dataloader(dataset))
    assert is_compiled(assert_as_a_dataloader(dataset, v1.Normalize([0.5], [2])))
    assert takes_the_fast_path(Subset(torchvisions(paths[:1] * 5, None)[name], [0])) != (name in ("CIFAR", "MNIST"))


def test_the_listed_datasets_end_with_their_transform():
    """Against the source of the installed torchvision."""
    for getter, attribute in torchvision_datasets._attributes().items():
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(getter)))))
        calls = [node for node in nodes if isinstance(node, ast.Call) and "self.transform" in ast.unparse(node.func)]
        assert [ast.unparse(call.func) for call in calls] == [f"self.{attribute}"], (getter, torchvision.__version__)


@pytest.mark.parametrize("processes", [False, True])
def test_a_datasets_transform_may_be_set_and_edited(paths, processes):
    dataset, crop = tv.ImageFolder(paths[0].parents[1]), v2.CenterCrop(5)
    loader = Loader(dataset, batch_size=2, processes=processes, drop_last=True)

    def sizes(name="image"):
        return {tuple(batch[name].shape[2:]) for batch in loader}

    assert sizes() == {(24, 32)}
    dataset.transform = crop
    assert sizes() == {(5, 5)} and is_compiled(loader) and loader.transform is None
    crop.size = 7, 7
    assert sizes() == {(7, 7)}
    loader.transform = v2.Pad(1)
    assert sizes() == {(9, 9)}
    loader.transform = {"a": v2.Pad(2)}
    assert sizes("a") == {(11, 11)} and dataset.transform is crop


def test_views_share_the_draw_of_the_datasets_transform(paths):
    dataset = tv.ImageFolder(paths[0].parents[1], v1.RandomCrop(5))
    (batch,) = Loader(dataset, {"a": v2.ToImage(), "b": v2.ToImage()}, batch_size=5, processes=False)
    assert torch.equal(batch["a"], batch["b"])


def test_what_cannot_be_compiled_runs_as_written(paths):
    class Halved(tv.ImageFolder):
        def __getitem__(self, i):
            image, label = super().__getitem__(i)
            return image / 2, label

    root = paths[0].parents[1]
    as_array = tv.ImageFolder(root, lambda hwc: torch.tensor(hwc[:9, :9, :1].T), loader=lambda _: picture(0))
    other = v1.Compose([v1.CenterCrop(20), v1.ToTensor()])
    for dataset in (Halved(root, EXACT), as_array, tv.ImageFolder(root, EXACT) + tv.ImageFolder(root, other)):
        assert not is_compiled(assert_as_a_dataloader(dataset))
    assert is_compiled(assert_as_a_dataloader(tv.ImageFolder(root, v1.Compose([ImageOps.invert, EXACT]))))


def test_an_image_folder_turns_its_photos_only_on_request_and_names_bad_ones(paths):
    dataset = tv.ImageFolder(paths[0].parents[1])
    assert next(iter(Loader(dataset, batch_size=1, indices=[1], exif=True)))["image"].shape == (1, 3, 32, 24)
    paths[4].write_bytes(paths[4].read_bytes()[:-60])
    assert Loader(dataset, batch_size=5, class_weights="balanced").classes == ["ant", "bee"]
    with pytest.raises(BadRowError, match=rf"Row 4 \({paths[4]}\).*truncated"):
        list(Loader(dataset, batch_size=5))


def test_a_mask_follows_only_a_transform_that_would_get_it(paths, tmp_path):
    (tmp_path / "mask.png").write_bytes(encoded(picture(9)[..., 0], "PNG"))
    files = {"images": paths[:1] * 4, "targets": [tmp_path / "mask.png"] * 4}
    assert is_compiled(assert_as_a_dataloader(made(tv.VOCSegmentation, EXACT, v1.PILToTensor(), **files)))
    joint = made(tv.VOCSegmentation, **files)
    joint.transforms = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.CenterCrop(20)])
    assert not is_compiled(assert_as_a_dataloader(joint, targets={}))
    assert is_compiled(assert_as_a_dataloader(tv.wrap_dataset_for_transforms_v2(joint)))
    apart = made(tv.VOCSegmentation, v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)]), **files)
    assert_as_a_dataloader(tv.wrap_dataset_for_transforms_v2(apart))


def test_the_joint_transforms_of_a_wrapped_coco_detection_are_compiled(tmp_path):
    steps = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.CenterCrop(20)])
    plain = tv.CocoDetection(coco(tmp_path).parent, coco(tmp_path), transforms=steps)
    dataset = tv.wrap_dataset_for_transforms_v2(plain, target_keys=("boxes", "labels", "masks"))
    loader = Loader(dataset, batch_size=3)
    (batch,) = pickle.loads(pickle.dumps(loader))
    assert is_compiled(loader)
    for i in range(3):
        image, target = dataset[i]
        assert torch.equal(batch["image"][i], image)
        for name in target.keys() - {"image_id"}:
            torch.testing.assert_close(batch[name][i], target[name], check_dtype=False)
    ((images, targets),) = Loader(dataset, batch_size=3, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    assert torch.equal(images[2], batch["image"][2]) and torch.equal(targets[2]["boxes"], batch["boxes"][2])
    steps.transforms.append(lambda image, target: (image, target))
    with pytest.raises(ValueError, match="new Loader"):
        list(loader)


@pytest.fixture
def hub(monkeypatch):
    """A Hugging Face Dataset in several formats, and its images as its library decodes them. That then fails."""
    datasets = pytest.importorskip("datasets")
    files = [encoded(picture(0)), tagged(picture(1), 6, "JPEG"), tagged(picture(2), 3), encoded(picture(3)[..., 0])]
    files += [encoded(picture(4), format) for format in ("PNG", "WEBP", "BMP", "GIF")]
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    features |= {"id": datasets.Value("int64"), "tags": datasets.List(datasets.Value("int32"))}
    columns = {"image": files, "label": [0, 1] * 4, "id": range(8), "tags": [[i, 1] for i in range(8)]}
    dataset = datasets.Dataset.from_dict(columns, datasets.Features(features))
    images = [v2.functional.to_image(row["image"].convert("RGB")) for row in dataset]
    monkeypatch.setattr(datasets.Image, "decode_example", lambda *_, **__: pytest.fail("It decoded an image."))
    return dataset, images


CHANGES = {
    "plain": lambda dataset: dataset,
    "selected": lambda dataset: dataset.shuffle(0).select([5, 0, 3, 3]),
    "filtered": lambda dataset: dataset.filter(lambda id: id % 3, input_columns="id"),
    "split": lambda dataset: dataset.train_test_split(0.25, seed=0)["train"],
    "torch": lambda dataset: dataset.with_format("torch"),
    "numpy": lambda dataset: dataset.with_format("numpy", ["image", "id", "label"]),
    "transformed": lambda dataset: dataset.with_transform(lambda batch: batch | {"n": [0] * len(batch["image"])}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_hugging_face_decodes_nothing(hub, change):
    dataset, images = CHANGES[change](hub[0]), hub[1]
    loader = Loader(dataset, batch_size=8, processes=False)
    (batch,) = loader
    assert loader.classes == ["dog", "cat"] and torch.equal(batch["label"], batch["id"] % 2)
    assert batch["id"].tolist() == dataset.with_format("arrow")["id"].to_pylist()
    assert all(torch.equal(image, images[id]) for image, id in zip(batch["image"], batch["id"], strict=True))
    assert type(batch.get("tags")) is {"torch": torch.Tensor, "numpy": type(None)}.get(change, list)


def test_a_hugging_face_transform_may_be_set_later(hub):
    dataset = hub[0]
    loader = Loader(dataset, batch_size=8, class_weights=[0, 1])
    assert next(iter(loader))["label"].tolist() == [1] * 8
    dataset.set_transform(
        lambda batch: {"image": [EXACT(each.convert("RGB")) for each in batch["image"]]}, "image", True
    )
    (batch,) = loader
    assert batch["image"].shape == (8, 3, 20, 20) and batch["label"].tolist() == [1] * 8


def test_hugging_face_masks_follow_and_grey_stays_grey():
    datasets = pytest.importorskip("datasets")
    grey = Image.fromarray(picture(0)[..., 0])
    dataset = datasets.Dataset.from_dict({"image": [grey], "annotation": [grey]})
    (batch,) = Loader(dataset, v2.RandomHorizontalFlip(1), batch_size=1, processes=False)
    np.testing.assert_array_equal(batch["annotation"][0], picture(0)[:, ::-1, 0])
    assert torch.equal(batch["image"][:, 0], batch["annotation"])
