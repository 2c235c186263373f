"""The auto-augment policies, against torchvision's own."""

import random
from collections import Counter

import numpy as np
import PIL.Image
import pytest
import torch
from scipy import stats
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from preprocessors import Augment, Pipeline
from tests.pictures import chw, distinct, noise, train
from tests.transforms.parity import by_reference, devices, levels_off

IMAGE = chw(noise(23, 31)) // 2 + 40
BILINEAR = v2.InterpolationMode.BILINEAR


def outcomes(images):
    return Counter(image.numpy().tobytes() for image in images)


def by_torchvision(policy, count):
    torch.manual_seed(0)
    random.seed(0)
    return [policy(IMAGE) for _ in range(count)]


@pytest.mark.parametrize(
    "policy",
    [
        v2.RandAugment(1, 9),
        v2.RandAugment(1, 30, interpolation=BILINEAR, fill=(1, 2, 3)),
        v2.TrivialAugmentWide(3),
        v2.AutoAugment(),
        v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10),
    ],
    ids=repr,
)
def test_the_same_results_come_as_often_as_in_torchvision(policy):
    ours, theirs = outcomes(by_reference(policy, [IMAGE] * 2500)), outcomes(by_torchvision(policy, 2500))
    table = np.array([[counts[key] for key in ours | theirs] for counts in (ours, theirs)])
    assert table[0, table[1] == 0].sum() < 25  # results too rare to have come up there
    assert stats.chi2_contingency(table).pvalue > 1e-3


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize(
    "make",
    [
        lambda version: version.RandAugment(3, 15),
        lambda version: version.TrivialAugmentWide(),
        lambda version: version.AutoAugment(version.AutoAugmentPolicy.SVHN),
        lambda version: version.AugMix(),
        lambda version: version.AugMix(8, 2, 2, 0.5, all_ops=False),
    ],
)
def test_kernels_give_results_distributed_as_torchvisions(make, version):
    policy = make(version)
    pipe = Pipeline(policy, seed=0)
    assert "as written" not in pipe.explain() and "library" not in pipe.explain()
    ours, theirs = pipe([IMAGE] * 500).float(), torch.stack(by_torchvision(policy, 500)).float()
    for measure in (
        lambda x: x.mean((1, 2, 3)),
        lambda x: x.std((1, 2, 3)),
        lambda x: (x - IMAGE).abs().mean((1, 2, 3)),
    ):
        assert stats.ks_2samp(measure(ours).round(), measure(theirs).round(), method="asymp").pvalue > 1e-3


@devices
@pytest.mark.parametrize("policy", [v2.TrivialAugmentWide(interpolation=BILINEAR), v2.AugMix(chain_depth=1)], ids=repr)
def test_one_operation_is_within_a_level(policy, device):
    images = [chw(noise(9 + i % 7, 17, seed=i)) for i in range(120 if device == "cpu" else 14)]
    assert levels_off(policy, images, device) <= 1


def test_an_edited_table_is_followed():
    policy = v2.RandAugment(1)
    policy._AUGMENTATION_SPACE = {"Invert": (lambda bins, height, width: None, False)}
    assert torch.equal(Pipeline(policy)([IMAGE])[0], 255 - IMAGE)


def test_what_torchvision_refuses():
    with pytest.raises(ValueError, match="below the number of bins"):
        Pipeline(v2.RandAugment(magnitude=31))
    assert "as written: RandAugment" in Pipeline(v2.RandAugment(interpolation="lanczos")).explain()


def test_a_policy_of_ones_own():
    pieces = [
        Augment("Rotate", 90, signed=True),
        Augment("Solarize", [0.25, 0.5]),
        Augment("TranslateX", 3, relative=False),
    ]
    expected = [F.rotate(IMAGE[..., :23], angle) for angle in (90, -90)]
    expected += [F.solarize(IMAGE[..., :23], 255 * share) for share in (0.25, 0.5)]
    expected.append(F.affine(IMAGE[..., :23], 0, [3, 0], 1, [0, 0]))
    policy = v2.Compose([v2.Pad((0, 0, -8, 0)), v2.RandomChoice(pieces)])
    assert "as written" not in Pipeline(policy).explain()
    assert set(outcomes(Pipeline(policy, seed=0)([IMAGE] * 100))) == set(outcomes(expected))
    assert set(outcomes(policy(IMAGE) for _ in range(200))) == set(outcomes(expected))
    assert isinstance(pieces[0](PIL.Image.fromarray(noise(5, 5))), PIL.Image.Image)
    with pytest.raises(ValueError, match="no operation 'Blur'"):
        Augment("Blur")


def test_each_row_has_its_own_draw():
    assert distinct(Pipeline(v2.Compose([v2.RandAugment(), v2.AugMix(), train()]), seed=0)([IMAGE] * 64)) == 64


@pytest.mark.parametrize("version", [v1, v2])
@pytest.mark.parametrize("level", [3, 6, 9])
def test_a_share_of_the_side_truncates_as_in_torchvision(version, level):
    policy = version.AutoAugment()
    policy.policies = policy._policies = [(("TranslateX", 1.0, level),)]
    for width in (331, 662, 993, 1655):
        image = torch.ones(1, 2, width, dtype=torch.uint8)
        assert Pipeline(policy)([image]).sum() == policy(image).sum()


def test_outside_a_pipeline_augment_follows_torchs_seed():
    step, image, runs = Augment("Rotate", range(5, 90, 5), signed=True), chw(noise(12, 12)), []
    for _ in range(2):
        torch.manual_seed(0)
        runs.append(torch.stack([step(image) for _ in range(8)]))
    assert torch.equal(*runs) and len(runs[0].unique(dim=0)) > 1
