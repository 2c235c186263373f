"""The trainer takes every source that `pack` does."""

import pytest
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor, mix
from preprocessors.ray_train.fused import FusedShard
from preprocessors.ray_train.streamed import StreamedShard
from tests.loader.support import packed
from tests.pictures import encoded, noise
from tests.ray_train.support import assert_same_rows, batches, by_row, shard, trainer
from tests.sources.examples import BY_NUMBER
from tests.sources.test_formats import Counting

pytestmark = pytest.mark.usefixtures("ray_cluster")


def flipping():
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(), v2.Resize((12, 16))]
    return TorchVisionPreprocessor(["image"], v2.Compose(steps), seed=3)


@pytest.mark.parametrize("name", ["COCO", "paired folders", "beton", "a new format", "grey pictures", "detections"])
def test_rows_by_number_take_the_fused_route_and_match_rays(name, tmp_path):
    source = BY_NUMBER[name](tmp_path)
    changed = trainer(flipping(), train=source).datasets["train"].limit(9)
    fused, streamed = (shard(flipping(), data, "valid") for data in (source, changed))
    assert (type(fused), type(streamed)) == (FusedShard, StreamedShard)
    ours, theirs = (by_row(batches(each)) for each in (fused, streamed))
    for row in (*ours.values(), *theirs.values()):
        row.pop("thumb", None)  # the beton's second image
    assert len(ours) > 2
    assert_same_rows(ours, theirs)


def test_a_mix_takes_either_route(tmp_path):
    rows = [{"image": encoded(noise(9, 9, seed=i)), "label": i} for i in range(8)]
    both = mix([packed(rows[:6], tmp_path), rows[6:]], [1, 1])
    fused, streamed = (
        shard(flipping(), data) for data in (both, trainer(flipping(), train=both).datasets["train"].limit(99))
    )
    assert (type(fused), type(streamed)) == (FusedShard, StreamedShard)
    for each in fused, streamed:
        assert sorted(label for batch in batches(each) for label in batch["label"].tolist()) == [
            *range(6),
            6,
            6,
            6,
            7,
            7,
            7,
        ]


def test_a_datasets_own_transform_is_compiled_in_the_workers(tmp_path):
    dataset = BY_NUMBER["ImageFolder"](tmp_path)
    dataset.transform = v2.Compose([v2.ToImage(), v2.CenterCrop(9)])
    fused = shard(flipping(), dataset, "valid")
    as_written = shard(flipping(), [dataset[i] for i in range(len(dataset))], "valid")
    assert_same_rows(by_row(batches(fused)), by_row(batches(as_written)))
    assert "CenterCrop" in fused._loader[1].maker.pipeline.explain()


def test_a_stream_takes_rays_route():
    streamed = shard(flipping(), Counting(70), "valid")
    assert type(streamed) is StreamedShard
    assert sorted(label for batch in batches(streamed) for label in batch["label"].tolist()) == list(range(70))
    with pytest.raises(TypeError, match="only once"):
        trainer(flipping(), train=iter(Counting(3)))
