"""The trainer and the command line take them too."""

import json

import pandas as pd
import pytest
from torchvision.transforms import v2

from preprocessors import Loader, TorchTrainer, TorchVisionPreprocessor
from preprocessors.loader.ranks import Ranks
from preprocessors.ray_train.fused import FusedShard
from preprocessors.sources.shards.tar import TarSource
from tests.cli.conftest import tvprep  # noqa: F401  (a fixture)
from tests.ray_train.support import assert_same_rows, batches, by_row, feed, shard
from tests.shards.support import checked_labels, column, photo, shards
from tests.shards.test_orders import KINDS, watch


def flipping():
    return TorchVisionPreprocessor(["image"], v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip()]), seed=3)


@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("kind", ["tar", "parquet", "many", "frame"])
def test_both_of_the_trainers_routes_give_the_same(kind, tmp_path, cache, uri, request):
    if kind == "many":
        request.getfixturevalue("many")
    source = {
        "tar": lambda: f"{shards('tar', tmp_path, [4, 0, 5])}/{{000..002}}.tar",
        "parquet": lambda: sorted(shards("parquet", tmp_path, [4, 5]).iterdir()),
        "many": lambda: uri(shards("tar", tmp_path, [4, 2, 3])),
        "frame": lambda: pd.DataFrame({"image": list(map(photo, range(9))), "label": pd.Categorical(list("abc") * 3)}),
    }[kind]()
    made = TorchTrainer(print, preprocessor=flipping(), datasets={"train": source}, loader_options={"cache_dir": cache})
    fused, streamed = (shard(flipping(), data, "valid") for data in (source, made.datasets["train"].limit(9)))
    assert type(fused) is FusedShard is not type(streamed)
    fused._feed.check_visible()
    ours = by_row(batches(fused))
    assert len(ours) == 9
    assert_same_rows(ours, by_row(batches(streamed)))


@pytest.mark.usefixtures("ray_cluster", "many")
def test_the_trainer_starts_before_many_shards_are_counted(tmp_path, uri, monkeypatch):
    indexed = watch(monkeypatch, TarSource, "_index")
    monkeypatch.setattr(TarSource, "pieces_within", lambda *_: 1)
    planned = feed(flipping(), uri(shards("tar", tmp_path, [71] * 10)))
    first = FusedShard(planned, Ranks(), {})
    before = next(running := iter(batches(first, 2)))
    assert len(indexed) <= 5
    after = [[*iter(batches(FusedShard(planned, Ranks(rank, 3), first.position()), 32))] for rank in range(3)]
    assert len(set(map(len, after))) == 1 and running
    assert sorted(column([before, *after[0], *after[1], *after[2]])) == list(range(710))


@KINDS
def test_the_command_line_packs_and_previews_them(kind, tmp_path, tvprep):  # noqa: F811
    pattern = shards(kind, tmp_path / "in", [3, 4]) / f"*.{kind}"
    assert json.loads(tvprep("pack", pattern, tmp_path / "out", "--json").out)["rows"] == 7
    assert checked_labels(Loader(tmp_path / "out", batch_size=4)) == list(range(7))
    tvprep("preview", "preprocessors.cli.demo:TRAIN", pattern, "--sheet", tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").exists()
