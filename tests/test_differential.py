"""Training code as people write it gives the same batches through a DataLoader and through each interface."""

import numpy as np
import PIL.Image
import pytest
import torch
from PIL import ImageFilter, ImageOps
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F1
from torchvision.transforms import v2

from preprocessors import Loader, Mask, Pipeline, TorchVisionPreprocessor, pack, predict, read_image_folder, read_packed
from tests.pictures import class_folder, noise
from tests.ray_train.support import batches, shard

SQUARE = v1.Compose([v1.Resize(20), v1.CenterCrop(16)])
NORMALISED = v1.Compose([SQUARE, v1.ToTensor(), v1.Normalize([0.5] * 3, [0.5] * 3)])


class TwoCrops:
    def __init__(self, base):
        self.base = base

    def __call__(self, x):
        return [self.base(x), self.base(x.transpose(PIL.Image.FLIP_LEFT_RIGHT))]


class MultiCrop:
    def __init__(self):
        self.large = v1.Compose([SQUARE, lambda image: image.filter(ImageFilter.GaussianBlur(1)), v1.ToTensor()])
        self.small = v1.Compose([v1.CenterCrop(8), ImageOps.solarize, v1.ToTensor()])

    def __call__(self, image):
        return [self.large(image), *(self.small(image) for _ in range(3))]


class ArrayLibrary:
    """As wrappers of Albumentations are written."""

    def __call__(self, image):
        result = {"image": np.array(image)[2:18, 2:18] / np.float32(255)}
        return torch.from_numpy(result["image"].transpose(2, 0, 1))


def processor(image):
    return {"pixel_values": NORMALISED(image.convert("RGB")), "width": image.size[0]}


def letterbox(image):
    return F1.to_tensor(ImageOps.pad(image, (20, 20)))


TRANSFORMS = {
    "plain": NORMALISED,
    "mirror": v1.Compose([v1.CenterCrop(16), lambda image: np.array(image)[:, ::-1].copy()]),
    "two crops": TwoCrops(NORMALISED),
    "multi-crop": MultiCrop(),
    "array library": ArrayLibrary(),
    "dict": processor,
    "letterbox": letterbox,
    "tuple": v1.Compose([v1.CenterCrop(9), lambda image: (F1.to_tensor(image), F1.to_tensor(image.convert("L")))]),
    "ten crops": v1.Compose([v1.TenCrop(8), v1.Lambda(lambda crops: torch.stack([F1.to_tensor(c) for c in crops]))]),
    "five crops": v2.Compose([v2.ToImage(), v2.FiveCrop(8)]),
    "after ToTensor": v1.Compose([SQUARE, v1.ToTensor(), v1.Lambda(lambda x: x[[2, 1, 0]] * 2 - 1)]),
    "through an array": v1.Compose([v1.CenterCrop(16), np.array, lambda array: array[::-1].copy(), v1.ToTensor()]),
    "branch": v1.Compose([v1.RandomApply([ImageOps.flip], p=1), SQUARE, v1.PILToTensor()]),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    class_folder(root / "folder", 6)
    for name, raw in ("packed", False), ("raw", True):
        pack(root / "folder", root / name, raw=raw, progress=False)
    return root


def preprocessor(transform):
    return TorchVisionPreprocessor(["image"], transform)


def columns_of(dataset, prefix):
    table = dataset.sort("row_id").take_batch(6)
    return [torch.tensor(table[name]) for name in table if name.startswith(prefix)]


def predicted(data, transform):
    class Leaves(torch.nn.Module):
        def forward(self, batch):
            return {f"leaf{number}": leaf for number, leaf in enumerate(pytree.tree_leaves(batch))}

    return columns_of(predict(read_packed(data / "packed"), Leaves(), preprocessor=preprocessor(transform)), "leaf")


def trained(dataset, transform):
    [batch] = batches(shard(preprocessor(transform), dataset, "valid"))
    return pytree.tree_map(lambda leaf: leaf[batch["row_id"].argsort()], batch["image"])


LOCAL = {
    "Pipeline": lambda data, transform: Pipeline(transform)(sorted(data.glob("folder/*/*"))),
    "folder": lambda data, transform: next(iter(Loader(data / "folder", transform, batch_size=6)))["image"],
    "raw": lambda data, transform: next(iter(Loader(data / "raw", transform, batch_size=6, as_tuple=True)))[0],
}
ON_RAY = {
    "fused": lambda data, transform: trained(data / "packed", transform),
    "streamed": lambda data, transform: trained(read_packed(data / "raw", override_num_blocks=1).limit(6), transform),
    "columns": lambda data, transform: columns_of(
        preprocessor(transform).transform(read_image_folder(data / "folder")), "image"
    ),
    "columns of raw": lambda data, transform: columns_of(
        preprocessor(transform).transform(read_packed(data / "raw")), "image"
    ),
    "predict": predicted,
}


def assert_same(ours, theirs):
    """Within one level, and with the same structure."""
    for own, other in zip(*map(pytree.tree_leaves, (ours, theirs)), strict=True):
        level = 2.01 / 255 if other.is_floating_point() else other.dtype == torch.uint8
        torch.testing.assert_close(own, other.as_subclass(torch.Tensor), rtol=0, atol=level)
    assert pytree.tree_structure(ours) == pytree.tree_structure(theirs)


def through_a_dataloader(data, transform):
    return next(iter(DataLoader(ImageFolder(data / "folder", transform), 6)))[0]


@pytest.mark.parametrize("interface", LOCAL)
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(data, name, interface):
    assert_same(LOCAL[interface](data, TRANSFORMS[name]), through_a_dataloader(data, TRANSFORMS[name]))


@pytest.mark.parametrize("interface", ON_RAY)
def test_transforms_on_ray(ray_cluster, data, interface):
    for transform in TRANSFORMS.values():
        expected, is_flat = through_a_dataloader(data, transform), interface not in ("fused", "streamed")
        assert_same(ON_RAY[interface](data, transform), pytree.tree_leaves(expected) if is_flat else expected)


def test_a_tensor_function_without_to_image_is_told_the_remedy(data):
    for run in (through_a_dataloader, *LOCAL.values()):
        with pytest.raises(AttributeError) as caught:
            run(data, lambda image: image.float())
        assert run is through_a_dataloader or "put v2.ToImage() before it" in "".join(caught.value.__notes__)


class Own(Dataset):
    def __init__(self, row, transform=lambda sample: sample):
        self.row, self.transform = row, transform

    def __len__(self):
        return 4

    def __getitem__(self, number):
        return self.transform(self.row(noise(12, 14, seed=number), number))


DATASETS = {
    "grey": lambda array, number: {"image": PIL.Image.fromarray(array[..., 0]), "label": number},
    "vectors": lambda array, number: {"image": PIL.Image.fromarray(array), "label": torch.eye(4)[number]},
    "masks": lambda array, _: {"image": PIL.Image.fromarray(array), "mask": tv_tensors.Mask(array[..., 0] // 64)},
}
MIRROR = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1), v2.CenterCrop(8)])


@pytest.mark.parametrize("name", DATASETS)
def test_datasets(ray_cluster, tmp_path, name):
    [expected] = DataLoader(Own(DATASETS[name], MIRROR), 4)
    pack(Own(DATASETS[name]), tmp_path, progress=False)
    [loaded], [fed] = Loader(tmp_path, MIRROR, batch_size=4), batches(shard(preprocessor(MIRROR), tmp_path, "valid"))
    table = preprocessor(MIRROR).transform(read_packed(tmp_path)).sort("row_id").take_batch(4)
    for batch in loaded, fed, table:
        assert_same({column: torch.tensor(np.stack(batch[column])) for column in expected}, expected)


def test_a_plain_mask_is_never_left_behind(ray_cluster):
    import ray

    rows = [{"image": noise(12, 14, seed=row), "mask": noise(12, 14, 1, seed=row)[..., 0]} for row in range(2)]
    pictures = [row | {"image": PIL.Image.fromarray(row["image"])} for row in rows]
    table, flip = {name: np.stack([row[name] for row in rows]) for name in rows[0]}, v2.RandomHorizontalFlip(1)

    def on_ray(**options):
        return TorchVisionPreprocessor(["image"], flip, **options).transform(ray.data.from_items(rows)).take(1)[0]

    for run in (
        lambda **options: Pipeline(flip, **options)(pictures)[0],
        lambda **options: {
            "mask": TorchVisionPreprocessor(["image"], flip, **options).transform_batch(table)["mask"][0]
        },
        lambda **options: on_ray(**options),
    ):
        with pytest.raises(Exception, match=r"'mask' has the size of the image.*targets="):
            run()
        for targets, step in ({"mask": Mask()}, -1), ({}, 1), ({"mask": None}, 1):
            assert any(np.array_equal(run(targets=targets)["mask"], row["mask"][:, ::step]) for row in rows)
    assert Pipeline(v2.RandomInvert(1))(pictures)[0]["mask"] is pictures[0]["mask"]
