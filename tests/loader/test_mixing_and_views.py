"""MixUp, CutMix and several views."""

import pytest
import torch
from torchvision.transforms import v2

from preprocessors import Loader, Pipeline
from tests.pictures import class_folder, train

MIX = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])


@pytest.mark.parametrize("transform", [train(), v2.Compose([train(), torch.clone])], ids=["threads", "processes"])
def test_mixed_batches_are_those_of_a_pipeline(tmp_path, transform):
    files = sorted(class_folder(tmp_path).glob("*/*"))
    pipe = Pipeline(transform, batch_transform=MIX, seed=1)
    for batch in Loader(tmp_path, transform, batch_size=5, shuffle=True, seed=1, batch_transform=MIX):
        ids = batch["row_id"]
        expected = pipe([files[i] for i in ids], ids, labels=ids // 4)
        torch.testing.assert_close((batch["image"], batch["label"]), expected)


@pytest.mark.parametrize("last", [v2.Identity(), torch.clone], ids=["threads", "processes"])
def test_views_are_columns(tmp_path, last):
    files, views = sorted(class_folder(tmp_path).glob("*/*")), {"big": train(16), "small": v2.Compose([train(8), last])}
    [(big, small, labels)] = Loader(tmp_path, views, batch_size=12, seed=1, as_tuple=True)
    torch.testing.assert_close({"big": big, "small": small}, Pipeline(views, seed=1)(files))
    assert labels.tolist() == [0] * 4 + [1] * 4 + [2] * 4


def test_mistakes(tmp_path):
    class_folder(tmp_path)
    with pytest.raises(ValueError, match="no column 'y' to mix"):
        list(Loader(tmp_path, train(), batch_size=4, batch_transform=MIX, label_column="y"))
    with pytest.raises(ValueError, match="view 'label' has the name of a column"):
        list(Loader(tmp_path, {"label": train()}, batch_size=4))


def test_mixed_batches_resume(dataset):
    whole, rest = (Loader(dataset, train(), batch_size=4, shuffle=True, batch_transform=MIX) for _ in range(2))
    batches = iter(whole)
    next(batches)
    rest.load_state_dict(whole.state_dict())
    torch.testing.assert_close(*([(b["image"], b["label"]) for b in part] for part in (batches, rest)), rtol=0, atol=0)
