import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import cloudpickle
from ray.data import Preprocessor
from ray.data.preprocessors import Chain, StandardScaler
from ray.data.preprocessors import TorchVisionPreprocessor as RaysPreprocessor
from ray.train import Checkpoint
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors import TorchTrainer, TorchVisionPreprocessor, operation, read_packed
from preprocessors.loader.ranks import Ranks
from preprocessors.loader.streams.seen import from_text
from preprocessors.ray_data import checkpoints
from preprocessors.ray_data.randomness import suspect_in
from preprocessors.ray_train.fused import FusedShard
from tests.pictures import evaluation, train
from tests.ray_train.support import assert_same_rows, batches, by_row, feed, trainer
from tests.ray_train.support import shard as shard_of


def ours(transform):
    return TorchVisionPreprocessor(["image"], transform)


def saved(shard):
    return json.loads(json.dumps(shard.position()))


@pytest.fixture(scope="module")
def sent(ray_cluster, packed):
    return feed(ours(train()), packed)


@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 6), st.integers(2, 6), st.integers(1, 2), st.booleans())
def test_an_epoch_goes_on_with_other_ranks_and_batches(sent, before, after, size, new_size, steps, leave):
    taken = []
    for rank in range(before):
        shard = FusedShard(sent, Ranks(rank, before), {"epoch": 1, "seed": 9})
        passing = iter(batches(shard, size))
        taken += [next(passing) for _ in range(steps)]
        if leave:
            passing.close()
        position = saved(shard)
    for rank in range(after):
        taken += batches(FusedShard(sent, Ranks(rank, after), position), new_size)
    assert sum(len(batch["row_id"]) for batch in taken) >= 41 - (after - 1)  # fewer than the ranks may sit out
    rows, unbroken = by_row(taken), by_row(batches(FusedShard(sent, Ranks(), {"epoch": 1, "seed": 9})))
    assert len(rows) == sum(len(batch["row_id"]) for batch in taken)
    assert_same_rows(rows, {row: unbroken[row] for row in rows})


def test_a_checkpoint_at_the_last_step_neither_repeats_nor_loses_an_epoch(sent):
    shard = FusedShard(sent, Ranks(), {})
    passing = iter(batches(shard, 41))
    next(passing)
    inside = saved(shard)  # the loop is still in epoch 0, and will go through it again
    passing.close()
    outside = saved(shard)
    following = by_row(batches(shard))

    resumed = FusedShard(sent, Ranks(), inside)
    assert list(batches(resumed)) == []
    assert_same_rows(by_row(batches(resumed)), following)
    assert_same_rows(by_row(batches(FusedShard(sent, Ranks(), outside))), following)


def test_validation_starts_again_and_set_epoch_overrides_a_position(sent, packed):
    for name, epoch in [("valid", 0), ("train", 4)]:
        own = feed(ours(train()), packed, name)
        shard = FusedShard(own, Ranks(), {})
        passing = iter(batches(shard))
        next(passing)
        resumed = FusedShard(own, Ranks(), saved(shard))
        resumed.set_epoch(epoch)
        assert len(by_row(batches(resumed))) == 41 and resumed.epoch == epoch + 1


@pytest.mark.parametrize("fused", [True, False])
def test_a_pass_is_the_next_epoch_though_the_last_is_still_held(ray_cluster, packed, fused):
    dataset = packed if fused else read_packed(packed, override_num_blocks=1).limit(9)
    shard, epochs = shard_of(ours(train()), dataset), []
    for _ in range(3):
        fresh = iter(batches(shard, 4))
        next(fresh)
        held = fresh  # as a prefetching wrapper does: the earlier pass goes only now
        within = saved(shard)["within"]
        epochs.append((shard.epoch, within["position"] if fused else len(from_text(within["seen"]))))
    held.close()
    assert epochs == [(epoch, 4) for epoch in range(3)] and shard.epoch == 3


def test_set_epoch_finds_the_position_after_a_peek_and_after_counted_steps(sent):
    shard = FusedShard(sent, Ranks(), {})
    passing = iter(batches(shard))
    next(passing)
    resumed = FusedShard(sent, Ranks(), saved(shard))
    rest = [next(passing) for _ in range(5)]
    next(iter(batches(resumed, 1)))
    resumed.set_epoch(0)
    assert_same_rows(by_row(batches(resumed)), by_row(rest))
    assert resumed.stats()["rows"] == 33
    resumed.set_epoch(0)
    assert len(by_row(batches(resumed))) == 41

    following = batches(FusedShard(sent, Ranks(), saved(shard)))
    following.sampler.set_epoch(1)
    assert len(by_row(following)) == 41


@pytest.mark.parametrize(("ranks", "size"), [(2, 4), (3, 1), (4, 5), (3, 4)])
def test_ranks_keep_in_step_without_a_shuffle(sent, ranks, size):
    unshuffled = dataclasses.replace(sent, options={"shuffle": False})
    passes = [batches(FusedShard(unshuffled, Ranks(rank, ranks), {}), size) for rank in range(ranks)]
    shares = [list(each) for each in passes]
    assert len({*map(len, shares), *map(len, passes)}) == 1
    rows = sorted(row for share in shares for batch in share for row in batch["row_id"].tolist())
    assert rows == list(range(len(rows))) and len(rows) > 41 - ranks


def checkpoint_of(path, **preprocessors):
    checkpoint = Checkpoint.from_directory(path)
    checkpoints.add_to(checkpoint, cloudpickle.dumps(preprocessors), {"train": {"epoch": 2}}, report=1, rank=1)
    return checkpoint


def test_inference_takes_the_preprocessor_without_random_steps(tmp_path):
    def choice(**preprocessors):
        return repr(checkpoints.preprocessor_for_inference(checkpoint_of(tmp_path, **preprocessors)))

    with pytest.raises(ValueError, match="There is no preprocessor in"):
        TorchTrainer.preprocessors_in(Checkpoint.from_directory(tmp_path))
    small, large, augmenting = ours(evaluation()), Chain(ours(evaluation(32))), ours(train())
    assert choice(train=small) == choice(train=large, valid=small, test=ours(evaluation())) == repr(small)
    assert choice(train=augmenting, valid=large) == repr(large)
    with pytest.raises(ValueError, match="for 'train', RandomResizedCrop is random"):
        choice(train=augmenting)
    own = ours(v2.Compose([evaluation(), torch.nn.Dropout()]))
    assert choice(train=augmenting, valid=own) == repr(own)
    with pytest.raises(ValueError, match=r"Dropout is your own code.*preprocessors_in"):
        choice(train=own, valid=own)
    with pytest.raises(ValueError, match="different preprocessors"):
        choice(valid=small, test=TorchVisionPreprocessor(["image"], evaluation(), mode="L"))
    with pytest.raises(ValueError, match=r"different preprocessors for \['valid', 'test'\]"):
        choice(valid=small, test=large)


def test_the_users_metadata_is_left_alone(tmp_path):
    Checkpoint.from_directory(tmp_path).set_metadata({"mine": 1})
    checkpoint = checkpoint_of(tmp_path, train=ours(train()))
    assert checkpoint.get_metadata() == {"mine": 1}
    assert checkpoints.positions_in(checkpoint) == {"train": {"epoch": 2}}


def test_a_restored_folder_that_is_reported_again_gives_the_newest_position(tmp_path):
    """Each rank restores into a folder of its own, and Ray copies those into one, in any order."""
    shutil.copytree(Path(__file__).parents[1] / "released/0.2.0/checkpoint", restored := tmp_path / "restored")
    for epoch in 4, 7:
        report = checkpoints.reports_before(Checkpoint.from_directory(restored)) + 1
        for rank in 0, 1:
            own = Checkpoint.from_directory(shutil.copytree(restored, tmp_path / f"{epoch}-{rank}"))
            checkpoints.add_to(own, b"", {"train": {"epoch": epoch}}, report, rank)
        for rank in 0, 1:
            restored = shutil.copytree(tmp_path / f"{epoch}-{rank}", tmp_path / f"{epoch}", dirs_exist_ok=True)
        assert checkpoints.positions_in(Checkpoint.from_directory(restored)) == {"train": {"epoch": epoch}}


class Shuffler(Preprocessor):
    _is_fittable = False

    def _transform_numpy(self, batch):
        return batch


@pytest.mark.parametrize(
    "preprocessor",
    [
        ours(v2.RandAugment()),
        ours(v2.RandomApply([v2.Grayscale()])),
        ours(v2.ElasticTransform()),
        ours(torch.nn.Dropout()),
        ours(lambda image: v2.ColorJitter(0.5)(image)),
        ours(v2.RandomResizedCrop(8, interpolation=v2.InterpolationMode.HAMMING)),
        TorchVisionPreprocessor(["image"], v2.ToImage(), hook=lambda step, targets: None),
        RaysPreprocessor(["image"], v2.RandomCrop(3)),
        Chain(ours(evaluation()), Shuffler()),
    ],
)
def test_what_may_augment_needs_the_dict_form(ray_cluster, packed, preprocessor):
    with pytest.raises(ValueError, match=r"could augment 'valid' too.*preprocessor=\{"):
        trainer(preprocessor, train=packed, valid=packed)


@pytest.mark.parametrize(
    "preprocessor",
    [
        ours(evaluation()),
        ours(v2.Compose([v2.FiveCrop(3), v2.Grayscale()])),
        ours(v1.Compose([v1.ToPILImage(), v1.Resize(8, v1.InterpolationMode.LANCZOS)])),
        ours(operation(layout="CHW", moves_pixels=False)(lambda image: image)),
        Chain(RaysPreprocessor(["image"], v2.CenterCrop(3)), StandardScaler(["label"])),
    ],
)
def test_plain_steps_are_not_taken_for_random(preprocessor):
    assert suspect_in(preprocessor) is None
