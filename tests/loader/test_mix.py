"""`mix`, over several kinds of source."""

import itertools
import pickle
import tarfile
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import tv_tensors
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, mix
from preprocessors.sources.mix.interleaving import parts_at, places_of
from tests.loader.support import ids, packed, pixels, saved, take
from tests.pictures import encoded, noise, on_tensor, train
from tests.storage.conftest import s3, s3_endpoint  # noqa: F401
from tests.storage.stores import upload


def rows(first, count):
    """Each is a flat grey that tells its label."""
    flat = (np.full((9 + i % 3, 12, 3), i, np.uint8) for i in range(first, first + count))
    return [{"image": encoded(image), "label": first + i} for i, image in enumerate(flat)]


def labels(batches):
    found = [
        (int(label), image) for batch in batches for label, image in zip(batch["label"], batch["image"], strict=True)
    ]
    assert all((image == label).all() for label, image in found)
    return [label for label, _ in found]


def tars(own, folder):
    folder.mkdir()
    for shard in range(3):
        with tarfile.open(folder / f"{shard}.tar", "w") as tar:
            for row in own[shard::3]:
                for suffix, data in ("png", row["image"]), ("cls", b"%d" % row["label"]), ("txt", b"a caption"):
                    (member := folder.parent / f"{row['label']}.{suffix}").write_bytes(data)
                    tar.add(member, member.name)
    return folder


def parquet(own, folder):
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(own), folder / "a.parquet", row_group_size=4)
    return folder


KINDS = {
    "list": lambda own, folder: own,
    "pack": lambda own, folder: packed(own, folder, shard_bytes=600),
    "raw": lambda own, folder: packed(own, folder, raw=True),
    "tars": tars,
    "parquet": parquet,
    "table": lambda own, folder: pa.Table.from_pylist(own),
}


@given(st.lists(st.integers(0, 40), min_size=1, max_size=5))
def test_parts_are_spread_evenly_and_found_again(counts):
    parts, turns = parts_at(np.arange(sum(counts)), counts)
    for part, count in enumerate(counts):
        places = np.flatnonzero(parts == part)
        assert turns[places].tolist() == list(range(count))
        if count:
            assert places.tolist() == places_of(part, np.arange(count), counts).tolist()
            assert (
                np.abs((parts == part).cumsum() - np.arange(1, len(parts) + 1) * count / len(parts)).max() <= part + 1
            )


@pytest.mark.parametrize("one, other", list(itertools.pairwise([*KINDS, "list"])))
@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_has_every_row_in_proportion(one, other, shuffle, tmp_path):
    both = mix([KINDS[one](rows(0, 60), tmp_path / "a"), KINDS[other](rows(100, 8), tmp_path / "b")], [3, 1])
    loader = Loader(both, batch_size=8, shuffle=shuffle, cache_dir=tmp_path / "cache")
    counts = Counter(labels(loader))
    assert len(loader.dataset) == 80 and [counts[label] for label in range(60)] == [1] * 60
    assert sorted(counts[label] for label in range(100, 108)) == [2] * 4 + [3] * 4


def test_repeats_have_draws_of_their_own_and_no_row_is_favoured():
    small = [{"image": noise(30, 30, seed=i), "label": i} for i in range(4)]
    large = [{"image": noise(30, 30), "label": 9}] * 6
    loader = Loader(mix([small, large], [1, 1]), train(), batch_size=12, shuffle=True, seed=0)
    epochs = [next(iter(loader)) for _ in range(40)]
    assert all(len({image for _, image in pixels([batch])}) == 12 for batch in epochs)
    counts = Counter(torch.cat([batch["label"] for batch in epochs]).tolist())
    assert all(50 <= counts[label] <= 70 for label in range(4))


@pytest.mark.parametrize("remote", [False, True])
def test_it_resumes_on_other_ranks_and_each_rank_has_both(remote, tmp_path, request):
    sources = [packed(rows(0, 60), tmp_path / "a", shard_bytes=600), tars(rows(100, 60), tmp_path / "b")]
    if remote:
        sources = [upload(path, request.getfixturevalue("s3")(f"mixed-{path.name}")) for path in sources]

    def ranks(count, state=None):
        options = {"shuffle": True, "seed": 0, "world_size": count, "cache_dir": tmp_path / "cache"}
        options |= {"cache_bytes": 8000} if remote else {}
        loaders = [Loader(mix(sources, [1, 1]), batch_size=5, rank=rank, **options) for rank in range(count)]
        for loader in loaders if state else ():
            loader.load_state_dict(state)
        return loaders

    first = ranks(2)
    heads = [labels(take(loader, 6)) for loader in first]
    assert all(8 <= sum(label < 100 for label in head) <= 22 for head in heads)
    rest = [list(loader) for loader in ranks(3, saved(first[0]))]
    assert len(set(map(len, rest))) == 1
    assert sorted(itertools.chain(*heads, *map(labels, rest))) == [*range(60), *range(100, 160)]
    other = Loader(mix(sources, [2, 1]), batch_size=5, shuffle=True, cache_dir=tmp_path / "cache")
    with pytest.raises(ValueError, match="another dataset"):
        other.load_state_dict(saved(first[0]))


def test_columns_that_only_some_have_are_lists_with_none(tmp_path):
    both = mix([tars(rows(0, 6), tmp_path / "a"), rows(100, 2)], [3, 1])
    loader = Loader(both, on_tensor(lambda image: image), batch_size=1, cache_dir=tmp_path / "cache")
    assert Counter(batch["txt"][0] for batch in pickle.loads(pickle.dumps(Loader(both, batch_size=1)))) == {
        "a caption": 6,
        None: 2,
    }
    assert sorted(labels(loader)) == [*range(6), 100, 101]
    stored = Loader(packed(both, tmp_path / "pack"), batch_size=8)
    assert labels(stored) == labels(loader)


def test_it_takes_buckets_weights_and_a_mix():
    inner = mix([rows(0, 6), rows(10, 3)], [1, 1])
    both = mix([inner, rows(100, 4), "never opened"], [3, 1, 0])
    loader = Loader(both, batch_size=3, shuffle=True, buckets=[(6, 8), (8, 9)])
    assert Counter(labels(loader)) == Counter([*range(6), *range(10, 13), *range(10, 13), *range(100, 104)])
    assert set(labels(Loader(both, batch_size=4, class_weights={n: n == 11 for n in range(104)}))) == {11}


def test_classes_are_numbered_alike_or_refused(tmp_path):
    for path in "a/cat/0.png", "a/dog/1.png", "b/dog/1.png", "b/emu/2.png":
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_bytes(rows(int(path[-5]), 1)[0]["image"])
    both = mix([tmp_path / "a", tmp_path / "b"], [1, 1])
    with pytest.raises(ValueError, match="classes="):
        Loader(both, batch_size=4)
    assert labels(Loader(both, batch_size=4, classes=["cat", "dog", "emu"])) == [0, 1, 1, 2]


def test_targets_follow_in_every_source(tmp_path):
    boxes = tv_tensors.BoundingBoxes([[1.0, 2, 4, 5]], format="XYXY", canvas_size=(9, 12))
    own = [{"image": encoded(noise(9, 12)), "boxes": boxes}] * 2
    for other in own, iter(own):
        [batch] = Loader(
            mix([packed(own, tmp_path, overwrite=True), other], [1, 1]), v2.RandomHorizontalFlip(1), batch_size=9
        )
        assert {tuple(each[0].tolist()) for each in batch["boxes"]} == {(8, 2, 11, 5)}
    with pytest.raises(ValueError, match="different targets"):
        Loader(mix([own, rows(0, 2)], [1, 1]), batch_size=4)


@pytest.mark.parametrize("kind", [list, iter])
def test_a_bad_row_names_its_source(kind):
    def both():
        return mix([rows(0, 3), kind([*rows(100, 2), {"image": b"junk", "label": 0}])], [1, 1])

    with pytest.raises(BadRowError, match="Row 2 of source 1" if kind is list else "Row 5"):
        list(Loader(both(), batch_size=4))
    assert ids(Loader(both(), batch_size=4, on_error="skip")) == list(range(5))


def test_with_an_iterable_it_streams_and_resumes(tmp_path):
    class Again:
        def __iter__(self):
            return iter(rows(100, 5))

    def make():
        both = mix([packed(rows(0, 60), tmp_path, overwrite=True), Again()], [3, 1])
        return Loader(both, batch_size=8, shuffle=True, shuffle_buffer=8, seed=0)

    head, resumed = labels(take(loader := make(), 4)), make()
    resumed.load_state_dict(saved(loader))
    assert Counter(head + labels(resumed)) == Counter([*range(60), *[*range(100, 105)] * 4])
    assert max(label for label in head if label < 100) > 50


@pytest.mark.parametrize(
    "sources, weights, message",
    [
        ("photos", [1], "a list of sources"),
        ([[], []], [1], "a weight for each"),
        ([[], []], [0, 0], "one above zero"),
        ([[], []], [1, -1], "not negative"),
        ([[], []], [1, "2"], "finite"),
        ([rows(0, 1), []], [1, 1], "Source 1 of the mix has no rows"),
        ([rows(0, 1), rows(1, 1)], [1, 1e-10], "over the limit"),
    ],
)
def test_mistakes_are_named(sources, weights, message):
    with pytest.raises(ValueError, match=message):
        Loader(mix(sources, weights), batch_size=1)
