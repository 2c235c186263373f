"""WebDataset and Hugging Face files through Ray's own readers, and targets in a Ray Dataset."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.data
from PIL import Image
from torchvision.transforms import v2

from preprocessors import Boxes, Mask, TorchVisionPreprocessor, pack, read_packed
from preprocessors.ray_train.origins import as_dataset
from preprocessors.ray_train.recipe import Recipe
from tensor_extension import to_arrow
from tests.storage.annotated import TARGETS, assert_target_rows, coco_file, coco_images, target_rows
from tests.storage.drawn import decoded, encoded, open_source, picture, read_all

pytestmark = pytest.mark.usefixtures("ray_cluster")

FILES = [encoded(picture(i, 24, 30 + i), "PNG" if i == 3 else "JPEG") for i in range(6)]


def assert_cropped(dataset, column, order):
    cropped = TorchVisionPreprocessor([column], v2.CenterCrop((24, 20))).transform(dataset).take_all()
    assert len(cropped) == len(FILES)
    for row, file in zip(sorted(cropped, key=lambda row: row[order]), FILES, strict=True):
        expected = v2.CenterCrop((24, 20))(v2.functional.to_image(decoded(file).copy()))
        np.testing.assert_array_equal(row[column], expected)


def keep_images_encoded(sample):
    return sample | {"cls": int(sample["cls"])}


@pytest.mark.parametrize("decoder", [keep_images_encoded, True])
def test_webdataset(tmp_path, decoder):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for i in range(3 * shard, 3 * shard + 3):
                for extension, data in {"jpg": FILES[i], "cls": b"%d" % i, "json": b'{"n": %d}' % i}.items():
                    member = tarfile.TarInfo(f"part/{i:04}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    dataset = ray.data.read_webdataset([str(tmp_path / f"{shard}.tar") for shard in range(2)], decoder=decoder)
    assert_cropped(dataset, "jpg", "cls")

    pack(dataset.rename_columns({"jpg": "image", "cls": "label"}), tmp_path / "out")
    rows = read_all(tmp_path / "out")
    assert rows.columns["label"].tolist() == list(range(6)) and rows.columns["__key__"][4] == "part/0004"
    for stored, file in zip(rows.images["image"].files, FILES, strict=True):
        np.testing.assert_array_equal(decoded(stored), decoded(file))
        assert decoder is True or bytes(stored) == file


def test_hugging_face_parquet(tmp_path):
    (tmp_path / "5.jpg").write_bytes(FILES[5])
    cells = [{"bytes": file, "path": None if i % 2 else f"{i}.jpg"} for i, file in enumerate(FILES[:5])]
    cells.append({"bytes": None, "path": str(tmp_path / "5.jpg")})
    features = {"image": {"_type": "Image"}, "label": {"names": list("uvwxyz"), "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": range(6)}, metadata=metadata)
    (tmp_path / "data").mkdir()
    for shard in range(2):
        pq.write_table(table[3 * shard : 3 * shard + 3], tmp_path / f"data/train-0000{shard}-of-00002.parquet")
    dataset = ray.data.read_parquet(str(tmp_path / "data"))
    assert_cropped(dataset, "image", "label")

    assert pack(dataset, tmp_path / "out", classes=list("uvwxyz"))["classes"] == list("uvwxyz")
    rows = read_all(tmp_path / "out")
    assert [bytes(file) for file in rows.images["image"].files] == FILES
    assert rows.columns["label"].tolist() == list(range(6))


def test_targets_in_blocks_with_and_without_instances(tmp_path):
    def block(row):
        columns = {name: to_arrow([row[name]], ragged=True) for name in ("masks", "depth")}
        return pa.table({name: columns.get(name) or [value] for name, value in row.items()})

    pack(ray.data.from_arrow(list(map(block, target_rows()))), tmp_path / "out", targets=TARGETS)
    assert_target_rows(tmp_path / "out")
    dataset = read_packed(tmp_path / "out", override_num_blocks=4)
    rows = sorted(dataset.take_all(), key=lambda row: row["row_id"])
    assert [rows[0][name].shape for name in ("boxes", "labels", "joints")] == [(0, 4), (0,), (0, 2, 3)]
    assert rows[0]["names"] == [] and rows[0]["labels"].dtype == np.int64
    pack(dataset, tmp_path / "again")
    assert open_source(tmp_path / "again").targets == TARGETS
    assert_target_rows(tmp_path / "again")


def test_a_shard_of_jpegs_and_pngs(tmp_path):
    with tarfile.open(tmp_path / "0.tar", "w") as tar:
        for name, data in {"a.jpg": FILES[0], "a.cls": b"0", "b.png": FILES[3], "b.cls": b"1"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))

    def packed(*suffixes):
        def to_row(sample):
            return {"image": next(filter(None, map(sample.get, suffixes)), None), "label": int(sample["cls"])}

        return pack(ray.data.read_webdataset(str(tmp_path / "0.tar"), decoder=to_row), tmp_path / "out")

    with pytest.raises(Exception, match="holds no image"):
        packed("jpg")
    packed("jpg", "png")
    assert [bytes(file) for file in read_all(tmp_path / "out").images["image"].files] == [FILES[0], FILES[3]]


def as_the_trainer_streams(source, transform, **options):
    preprocessor = TorchVisionPreprocessor(["image"], transform, **options)
    rows = preprocessor.transform(as_dataset("train", source, Recipe.of(preprocessor))).take_all()
    return sorted(rows, key=lambda row: row["row_id"])


def test_a_manifests_targets_follow_on_the_trainers_ray_data_route(tmp_path):
    (tmp_path / "a.jpg").write_bytes(FILES[0])
    (tmp_path / "a.png").write_bytes(encoded(mask := picture(0, 24, 30)[..., 0], "PNG"))
    (tmp_path / "a.csv").write_text('path,boxes,mask\na.jpg,"[[1,2,3,4]]",a.png\na.jpg,[[1,a.png\na.jpg,[],a.png\n')
    targets = {"boxes": Boxes("XYXY"), "mask": Mask()}
    rows = as_the_trainer_streams(tmp_path / "a.csv", v2.RandomHorizontalFlip(1), targets=targets, on_error="skip")
    assert [row["boxes"].tolist() for row in rows] == [[[27, 2, 29, 4]], []]
    assert rows[0]["path"] == str(tmp_path / "a.jpg")
    np.testing.assert_array_equal(rows[0]["mask"].squeeze(), mask[:, ::-1])


def test_that_route_keeps_a_colour_image_among_grey_ones_if_the_mode_says_so():
    pictures = [Image.fromarray(picture(i) if i == 1 else picture(i)[..., 0]) for i in range(40)]
    rows = as_the_trainer_streams(pictures, v2.ToImage(), mode="RGB")
    np.testing.assert_array_equal(rows[1]["image"].transpose(1, 2, 0), picture(1))


def test_that_route_skips_no_row_for_a_coco_folder_that_a_task_cannot_see(tmp_path):
    file = coco_file(coco_images(tmp_path / "coco") / "all.json")
    preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), targets={}, on_error="skip")
    dataset = as_dataset("train", file, Recipe.of(preprocessor))
    file.parent.rename(tmp_path / "elsewhere")
    with pytest.raises(Exception, match="is missing, empty or closed on"):
        dataset.materialize()
