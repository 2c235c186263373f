"""The same files through each of Ray's readers and ours."""

import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pyarrow as pa
import pyarrow.parquet
import pytest
import ray
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor, pack, read_image_folder, read_packed
from tests.pictures import chw, encoded, noise
from tests.ray_data.support import column

pytestmark = pytest.mark.usefixtures("ray_cluster")


def turned(orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    return encoded(noise(16, 24), "JPEG", exif=exif)


GOOD = {
    "_png.JPEG": encoded(noise(9, 8)),
    "cmyk.jpg": encoded(noise(16, 17), "JPEG", "CMYK"),
    "gif.jpg": encoded(noise(8, 9), "GIF"),
    "grey.jpg": encoded(noise(19, 16), "JPEG", "L"),
    **{f"turned{orientation}.jpg": turned(orientation) for orientation in range(1, 9)},
    "nested/é.webp": encoded(noise(10, 9), "WEBP"),
}
BAD = {"x/cut.jpg": turned(1)[:-200], "x/empty.jpg": b"", "x/page.jpg": b"<html>404</html>"}
JUNK = {".DS_Store": b"x", "._gif.jpg": b"x", "Thumbs.db": b"x", "../.ipynb_checkpoints/a.jpg": turned(1)}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def assert_as_pillow(results, files):
    for result, data in zip(results, files, strict=True):
        expected = chw(np.asarray(PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).convert("RGB")))
        assert result.shape == expected.shape and np.abs(result.astype(int) - expected.numpy()).max() <= 2


def from_folder(root):
    write(root / "class", GOOD | BAD | JUNK)
    return read_image_folder(root)


def from_hugging_face(root):
    cells = [{"bytes": data, "path": name} for name, data in (GOOD | BAD).items()]
    table = pa.table({"image": cells, "row_id": range(len(cells))}, metadata={"huggingface": "{}"})
    pyarrow.parquet.write_table(table, root / "train.parquet")
    return ray.data.read_parquet(str(root))


def from_uris(root):
    uris = [(write(root, {name: data}) / name).as_uri() for name, data in (GOOD | BAD).items()]
    return ray.data.from_arrow(pa.table({"image": uris, "row_id": range(len(uris))}))


@pytest.mark.parametrize("read", [from_folder, from_hugging_face, from_uris])
def test_odd_files_decode_as_in_pillow_and_bad_ones_are_counted(tmp_path, read):
    preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), on_error="skip")
    result = preprocessor.transform(read(tmp_path)).materialize()
    assert_as_pillow(column(result), GOOD.values())
    assert preprocessor.skipped == len(BAD) and column(result, "row_id") == list(range(len(GOOD)))


@pytest.mark.parametrize("raw", [False, True])
def test_a_packed_dataset(tmp_path, raw):
    write(tmp_path / "photos" / "class", GOOD)
    pack(tmp_path / "photos", tmp_path / "packed", raw=raw, progress=False)
    result = TorchVisionPreprocessor(["image"], v2.ToImage()).transform(read_packed(tmp_path / "packed"))
    assert_as_pillow(column(result), GOOD.values())


def test_rays_readers_of_files(tmp_path):
    files = {name: GOOD[name] for name in ("cmyk.jpg", "grey.jpg", "turned1.jpg")}
    folder = str(write(tmp_path, files))
    for name, dataset in [
        ("image", ray.data.read_images(folder, mode="RGB", include_paths=True)),
        ("bytes", ray.data.read_binary_files(folder, include_paths=True)),
    ]:
        with pytest.raises(KeyError, match=rf"no column 'photo'. The data has \['{name}', 'path'\]"):
            TorchVisionPreprocessor(["photo"], v2.ToImage()).transform(dataset)
        result = TorchVisionPreprocessor([name], v2.ToImage()).transform(dataset)
        assert_as_pillow(column(result, name, "path"), files.values())
    write(tmp_path, {"page.jpg": BAD["x/page.jpg"]})
    with pytest.raises(Exception, match=r"column 'bytes' \(.*page.jpg\)"):
        dataset = ray.data.read_binary_files(folder, include_paths=True)
        TorchVisionPreprocessor(["bytes"], v2.ToImage()).transform(dataset).materialize()


def test_rows_skipped_in_the_users_own_stage_are_counted_too():
    preprocessor = TorchVisionPreprocessor(["image"], v2.ToImage(), on_error="skip")
    dataset = ray.data.from_arrow(pa.table({"image": [GOOD["grey.jpg"], b""]}))
    assert len(preprocessor.transform(dataset).take_all()) == 1
    assert len(dataset.map_batches(preprocessor.transform_batch, batch_size=None).take_all()) == 1
    assert preprocessor.skipped == 2
