"""Parquet files, Arrow tables and DataFrames."""

import pickle
import sys
from types import ModuleType

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torchvision.transforms import v2

from preprocessors import BadRowError, Boxes, Loader, Mask
from preprocessors.sources.arrow_table import TableSource
from preprocessors.sources.shards import parquet
from preprocessors.storage import DatasetError
from tensor_extension import to_arrow
from tests.loader.support import cut_in_half, packed, saved
from tests.pictures import chw, encoded, noise
from tests.shards.support import checked_labels, column, photo, shards, table

FLIP = v2.Compose([v2.ToImage(), v2.RandomHorizontalFlip(1)])
PIXELS = [noise(6, 8, seed=row) for row in range(5)]


def test_rows_are_those_of_hugging_faces_library(tmp_path):
    datasets = pytest.importorskip("datasets")
    masks = [Image.fromarray(pixels[..., 0]) for pixels in PIXELS]
    rows = {"img": list(map(Image.fromarray, PIXELS)), "label": [2, 0, 1, 1, 0], "text": list("abcde"), "seg": masks}
    kinds = datasets.Image(), datasets.ClassLabel(names=["z", "y", "x"]), datasets.Value("string"), datasets.Image()
    made = datasets.Dataset.from_dict(rows, datasets.Features(dict(zip(rows, kinds, strict=True))))
    made.to_parquet(file := tmp_path / "repo/data/train-00000-of-00001.parquet")
    (tmp_path / "repo/README.md").write_text("")
    theirs = datasets.Dataset.from_parquet(str(file), cache_dir=tmp_path / "hf")
    with pytest.raises(ValueError, match=r"no column 'image'.*columns=\['img'\]"):
        Loader(file, batch_size=5)
    with pytest.raises(ValueError, match="'seg' has the size of the image"):
        list(Loader(file, FLIP, batch_size=5, columns=["img"]))
    options = {"columns": ["img"], "targets": {"seg": Mask()}}
    for source in (tmp_path / "repo", pq.read_table(file), packed(file, tmp_path / "out", **options)):
        (batch,) = loader = Loader(source, FLIP, batch_size=5, **options)
        assert loader.classes == theirs.features["label"].names
        assert (batch["label"].tolist(), batch["text"]) == (list(theirs["label"]), list(theirs["text"]))
        assert torch.equal(batch["img"], torch.stack([chw(np.asarray(row["img"])).flip(-1) for row in theirs]))
        assert np.array_equal(batch["seg"], [np.asarray(row["seg"])[:, ::-1] for row in theirs])
    assert column(Loader(file, batch_size=5, columns=["img"], classes=["x", "y", "z"])) == [0, 2, 1, 1, 2]

    made.to_parquet(tmp_path / "repo/data/test-00000-of-00001.parquet")
    with pytest.raises(ValueError, match=r"several splits.*repo/data/train-\*.parquet"):
        Loader(tmp_path / "repo", batch_size=5)
    renamed = made.cast_column("label", datasets.ClassLabel(names=["a", "b", "c"]))
    renamed.to_parquet(tmp_path / "repo/data/train-1.parquet")
    with pytest.raises(DatasetError, match=r"train-1.parquet has another schema.*class names"):
        Loader(tmp_path / "repo/data/train-*.parquet", batch_size=5, columns=["img"])


def cells(kind, folder):
    for row, pixels in enumerate(PIXELS):
        (folder / f"{row}.png").write_bytes(encoded(pixels))
    names = [f"{row}.png" for row in range(5)]
    return {
        "paths": [str(folder / name) for name in names],
        "names": names,
        "bytes": list(map(encoded, PIXELS)),
        "structs": [{"bytes": encoded(PIXELS[i]) if i % 2 else None, "path": name} for i, name in enumerate(names)],
        "tensors": to_arrow(np.stack(PIXELS)),
        "lists": pa.array([each.tolist() for each in PIXELS], pa.list_(pa.list_(pa.list_(pa.uint8())))),
        "arrays": PIXELS,
        "PIL": list(map(Image.fromarray, PIXELS)),
        "Paths": [folder / name for name in names],
    }[kind]


@pytest.mark.parametrize(
    ("holder", "kind"),
    [(holder, kind) for holder in ("table", "file", "frame") for kind in ("paths", "names", "bytes", "structs")]
    + [(holder, kind) for holder in ("table", "file") for kind in ("tensors", "lists")]
    + [("frame", kind) for kind in ("arrays", "PIL", "Paths")],
)
def test_every_kind_of_image_cell(holder, kind, tmp_path):
    rows = {"image": cells(kind, tmp_path), "weight": np.arange(5, dtype=np.float32)}
    source = pd.DataFrame(rows, index=[9, 3, 4, 4, 0]) if holder == "frame" else pa.table(rows)
    options = {"image_folder": tmp_path}
    if holder == "file":
        pq.write_table(source, source := tmp_path / "all.parquet", row_group_size=2)
        options = {}
    elif holder == "table":
        source = pa.concat_tables([source[:2], source[:0], source[2:]])
    direct = Loader(source, FLIP, batch_size=5, **options)
    for (batch,) in (
        pickle.loads(pickle.dumps(direct)),
        Loader(packed(source, tmp_path / "out", **options), FLIP, batch_size=5),
    ):
        assert torch.equal(batch["image"], torch.stack([chw(pixels).flip(-1) for pixels in PIXELS]))
        torch.testing.assert_close(batch["weight"], torch.arange(5.0))


@pytest.mark.parametrize("holder", ["frame", "table", "file"])
def test_categories_are_classes_and_gaps_make_lists(holder, tmp_path):
    frame = pd.DataFrame({"image": list(map(photo, range(4))), "size": pd.array([1, 2, None, 4], "Int64")})
    frame["label"] = pd.Categorical(["dog", "cat", "cat", "ant"], ["dog", "bee", "cat", "ant"])
    frame["boxes"] = [[[1.0, 2, 5, 6]], [], [[0.0, 0, 2, 2], [1, 1, 3, 3]], []]
    frame.to_parquet(tmp_path / "a.parquet", row_group_size=2)
    source = {"frame": frame, "table": pa.Table.from_pandas(frame), "file": tmp_path}[holder]
    batches = list(loader := Loader(source, FLIP, batch_size=2, targets={"boxes": Boxes("XYXY")}))
    assert (loader.classes, column(batches)) == (["dog", "bee", "cat", "ant"], [0, 2, 2, 3])
    assert [batch["size"] for batch in batches] == [[1, 2], [None, 4]]
    assert [boxes.tolist() for boxes in batches[0]["boxes"]] == [[[11, 2, 15, 6]], []]
    (rows,) = Loader(source, batch_size=4, collate_fn=list)
    assert [row["size"] for row in rows] == [1, 2, None, 4]
    assert column(Loader(source, batch_size=4, class_weights={"dog": 0, "cat": 0, "ant": 1})) == [3] * 4
    assert column(Loader(source, batch_size=4, classes=["ant", "bee", "cat", "dog"])) == [3, 2, 2, 0]
    assert column(Loader(source, batch_size=4, classes=["ant", "cat", "dog"])) == [2, 1, 1, 0]


def test_a_state_knows_its_frame(tmp_path, uri):
    frame = pd.DataFrame({"image": [uri(tmp_path / name) for name in cells("names", tmp_path)], "label": range(5)})
    assert torch.equal(next(iter(Loader(frame, batch_size=5)))["image"], torch.stack(list(map(chw, PIXELS))))
    with pytest.raises(ValueError, match="another dataset"):
        Loader(frame[::-1], batch_size=2).load_state_dict(saved(Loader(frame, batch_size=2)))


def test_a_null_image_is_a_bad_row(tmp_path):
    pq.write_table(pa.table({"image": [photo(0), None], "label": [0, 1]}), tmp_path / "a.parquet")
    with pytest.raises(BadRowError, match=r"Row 1 \(row 1 of .*a.parquet\)"):
        list(Loader(tmp_path, batch_size=2))
    assert column(Loader(tmp_path, batch_size=2, on_error="skip")) == [0]


def test_folders_that_hold_a_column(tmp_path):
    pq.write_to_dataset(table(range(12)), tmp_path, partition_cols=["label"])
    assert sorted(checked_labels(Loader(tmp_path, batch_size=5))) == list(range(12))


@pytest.mark.parametrize("compression", ["zstd", None])
def test_a_huge_row_group_goes_through_in_parts(compression, tmp_path, uri, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 4000)
    pq.write_table(table(range(40)), tmp_path / "a.parquet", compression=compression, use_dictionary=False)
    for source in (tmp_path, uri(tmp_path)):
        assert sorted(checked_labels(Loader(source, batch_size=16, shuffle=True, cache_bytes=5000))) == list(range(40))


@pytest.mark.parametrize("is_counted", [False, True])
@pytest.mark.parametrize(
    ("other", "message"),
    [
        (table([9]).drop_columns("label"), "lacks the column 'label'"),
        (table([9]).append_column("more", [[1]]), "also has a column 'more'"),
        (table([9]).set_column(1, "label", [["cat"]]), "'label' is string, not int64"),
    ],
)
def test_another_schema_is_an_error(other, message, is_counted, tmp_path, request):
    if not is_counted:
        request.getfixturevalue("many")
    pq.write_table(other, shards("parquet", tmp_path, [2, 2]) / "002.parquet")
    with pytest.raises(DatasetError, match=rf"002.parquet has another schema than .*000.parquet: .*{message}"):
        column(Loader(tmp_path, batch_size=2, on_error="skip"))


def test_what_writers_differ_in_is_no_other_schema(tmp_path):
    wide = pa.struct({"bytes": pa.large_binary(), "path": pa.large_string()})
    pq.write_table(table([0]).append_column("note", [[None]]), tmp_path / "0.parquet")
    other = table([1]).cast(pa.schema({"image": wide, "label": pa.int64()})).append_column("note", [["a"]])
    pq.write_table(other.select([2, 1, 0]), tmp_path / "1.parquet")
    assert column(Loader(tmp_path, batch_size=2), "note") == [None, "a"]


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_cut_or_damaged_file_is_an_error(is_remote, tmp_path, uri):
    cut, damaged = (shards("parquet", tmp_path / name, [3, 3]) / "001.parquet" for name in ("cut", "damaged"))
    cut_in_half(cut)
    damaged.write_bytes(b"PAR1" + b"\xff" * 60 + damaged.read_bytes()[64:])
    for folder in (cut.parent, damaged.parent):
        with pytest.raises(DatasetError, match=r"001.parquet is cut off, damaged"):
            column(Loader(uri(folder) if is_remote else folder, batch_size=2, on_error="skip"))


def test_a_source_opens_while_another_thread_imports_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", ModuleType("pandas"))
    assert not TableSource.accepts([])
