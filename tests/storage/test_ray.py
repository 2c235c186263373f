import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pytest
import ray.data
import torch
from torchvision.transforms import v2

from preprocessors import Loader, Mask, TorchVisionPreprocessor, packing, read_image_folder, storage
from preprocessors.codecs.masks import decode_mask
from preprocessors.ray_data.packed import read_packed
from tensor_extension import is_ragged_type, to_arrow, to_numpy
from tests.storage.drawn import (
    assert_mixed,
    class_folder,
    contents,
    encoded,
    flip_byte_of,
    mixed_rows,
    pack,
    picture,
    raw_images,
    read_all,
)

pytestmark = pytest.mark.usefixtures("ray_cluster")


def table_of(dataset):
    """Fails unless all blocks have one schema."""
    table = pa.concat_tables(ray.get(dataset.to_arrow_refs()))
    return table.take(np.argsort(table["row_id"]))


def test_every_column_goes_through_ray_and_back(tmp_path):
    rows = mixed_rows()
    dataset = read_packed(pack(rows, tmp_path / "first", shard_bytes=1500, classes=["a", "b", "c"]))
    table = table_of(dataset)
    assert table["row_id"].to_pylist() == list(range(7)) and dataset.count() == 7
    assert table["image"].to_pylist() == [row["image"] for row in rows]
    assert json.loads(table.schema.metadata[b"tvprep.classes"]) == ["a", "b", "c"]
    assert to_numpy(table["vector"]).shape == (7, 2, 3) and is_ragged_type(table["boxes"].type)
    for name in ("second", "third"):
        assert packing.pack(dataset, tmp_path / name)["classes"] == ["a", "b", "c"]
    assert_mixed(read_all(tmp_path / "second").columns, rows)
    assert contents(tmp_path / "second") == contents(tmp_path / "third")
    assert not dataset.context.execution_options.preserve_order


def test_arrow_types_and_nulls_stay_intact(tmp_path):
    columns = {
        "small": pa.array([1, None], pa.int8()),
        "when": pa.array([datetime.datetime(2020, 1, 2), None], pa.timestamp("ms", "UTC")),
        "price": pa.array([decimal.Decimal("1.50"), None]),
        "text": pa.array(["a", None]),
        "nested": pa.array([[{"a": [1, None]}], None]),
        "pairs": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int32())),
        "nothing": pa.nulls(2),
        "boxes": to_arrow(np.zeros((2, 0, 4), np.float32), ragged=True),
    }
    source = pa.table({"image": [encoded(picture(0))] * 2, "kind": pa.array(["x", "x"]).dictionary_encode(), **columns})
    packing.pack(ray.data.from_arrow(source), tmp_path)
    table = table_of(read_packed(tmp_path))
    assert table.select(list(columns)).equals(pa.table(columns))
    assert table["kind"].to_pylist() == ["x", "x"]


def test_image_cells_of_every_kind(tmp_path):
    (path,) = class_folder(tmp_path / "in", 1)
    pixels, png = picture(5), encoded(picture(5), "PNG")
    path.write_bytes(png)
    cells = [
        [str(path)],
        [png],
        to_arrow([pixels]),
        [{"bytes": None, "path": str(path)}],
        [{"bytes": png, "path": "x"}],
    ]
    blocks = [pa.table({"image": cell, "label": [i]}) for i, cell in enumerate(cells)]
    packing.pack(ray.data.from_arrow(blocks), tmp_path / "out", raw=True)
    rows = read_all(tmp_path / "out")
    assert rows.columns["label"].tolist() == list(range(5))
    np.testing.assert_array_equal(raw_images(rows.images["image"]), [pixels] * 5)
    np.testing.assert_array_equal(to_numpy(table_of(read_packed(tmp_path / "out"))["image"]), [pixels] * 5)


def test_failures_leave_no_dataset(tmp_path):
    good = encoded(picture(0))
    with pytest.raises(Exception, match=r"Row 1 of block 0.*empty"):
        packing.pack(ray.data.from_arrow(pa.table({"image": [good, b""]})), tmp_path / "out")
    blocks = [pa.table({"image": [good], "x": [value]}) for value in (1, "a")]
    with pytest.raises(TypeError, match=r"row 1.*'x' is string.*int64"):
        packing.pack(ray.data.from_arrow(blocks), tmp_path / "out")
    with pytest.raises(storage.DatasetError, match="did not finish"):
        read_packed(tmp_path / "out")


def test_damaged_rows_are_reported_or_skipped(tmp_path):
    pictures = [picture(i, 8, 8 + i) for i in range(6)]
    flip_byte_of(pack(pictures, tmp_path, raw=True), pictures[4].tobytes())
    with pytest.raises(Exception, match=r"Row 4 .*damaged"):
        read_packed(tmp_path).materialize()
    table = table_of(read_packed(tmp_path, on_error="skip", override_num_blocks=1))
    assert table["row_id"].to_pylist() == [0, 1, 2, 3, 5]
    np.testing.assert_array_equal(to_numpy(table["image"])[4], pictures[5])


def test_a_grey_pack_stays_grey_on_ray(tmp_path):
    def channels(dataset, **options):
        rows = TorchVisionPreprocessor(["image"], v2.ToImage(), **options).transform(dataset).take_all()
        return {len(row["image"]) for row in rows}

    grey = read_packed(pack([picture(i)[..., 0] for i in range(2)], tmp_path / "grey"))
    packing.pack(grey, tmp_path / "again")
    assert (
        channels(grey.map(lambda row: row))
        == channels(grey.materialize())
        == channels(read_packed(tmp_path / "again"))
        == {1}
    )
    colour = read_packed(pack([picture(0)], tmp_path / "colour"))
    assert channels(grey, mode="RGB") == channels(grey.union(colour)) == channels(colour) == {3}


def test_a_mask_is_not_left_behind_by_max_side(tmp_path):
    mask = np.arange(24 * 32, dtype=np.uint8).reshape(24, 32)
    for i, column in enumerate([to_arrow([mask]), [mask.tolist()], [encoded(mask, "PNG")]]):
        dataset = ray.data.from_arrow(pa.table({"image": [encoded(picture(0))], "mask": column}))
        with pytest.raises(Exception, match=r"'mask' has the size of the image.* targets="):
            packing.pack(dataset, tmp_path / str(i), max_side=16)
        packing.pack(dataset, tmp_path / str(i), max_side=16, targets={"mask": Mask()})
        np.testing.assert_array_equal(decode_mask(read_all(tmp_path / str(i)).columns["mask"][0]), mask[1::2, 1::2])


def test_a_row_id_is_kept_unless_a_reader_only_counted_it(tmp_path):
    class_folder(tmp_path / "in", 2)
    folder = read_image_folder(tmp_path / "in")
    assert "source_row_id" not in packing.pack(folder, tmp_path / "counted")["columns"]
    packing.pack(folder.map(lambda row: row | {"row_id": 70 + row["label"]}), tmp_path / "own")
    assert read_all(tmp_path / "own").columns["source_row_id"].tolist() == [70, 71]


@pytest.mark.parametrize("options", [{}, {"raw": True}])
def test_grey_arrays_keep_one_channel_as_those_of_a_torch_dataset_do(tmp_path, options):
    def images(source, name):
        packing.pack(source, tmp_path / name, progress=False, **options)
        return next(iter(Loader(tmp_path / name, batch_size=4)))["image"]

    def in_blocks(arrays):
        return ray.data.from_arrow([pa.table({"image": to_arrow(arrays[i : i + 2])}) for i in (0, 2)])

    grey = [picture(i)[..., 0] for i in range(4)]
    for name, arrays, channels in [("grey", grey, 1), ("mixed", [*grey[:2], picture(0), picture(1)], 3)]:
        ours = images(in_blocks(arrays), f"{name} on ray")
        assert ours.shape[1] == channels and torch.equal(ours, images(arrays, name))
