"""Pictures and datasets for the storage tests."""

import ctypes
import io

import numpy as np
from PIL import Image

from preprocessors import packing, sources


def picture(seed, height=24, width=32):
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (4, 4, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BILINEAR))
    return smooth // 8 * 7 + rng.integers(0, 8, smooth.shape, np.uint8)


def encoded(pixels, format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def decoded(data):
    return np.asarray(Image.open(io.BytesIO(bytes(data))).convert("RGB"))


def class_folder(root, count=12, height=24, width=32):
    """Returns the files in the order of their rows."""
    paths = [root / ("ant" if i < count // 2 else "bee") / f"{i:03}.jpg" for i in range(count)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encoded(picture(i, height, width + i), quality=95))
    return paths


def pack(source, path, **options):
    packing.pack(source, path, progress=False, **options)
    return path


def open_source(location, filesystem=None, **options):
    return sources.open_source(location, sources.SourceOptions(**options), filesystem)


def read_all(path, **options):
    source = open_source(path, **options)
    return source.read(np.arange(len(source)))


def raw_images(pixels):
    """Follow `Pixels.views` as a kernel would."""
    images = []
    for address, height, width, *strides in pixels.views.tolist():
        assert strides == [width * pixels.channels, pixels.channels, 1]
        data = ctypes.string_at(address, height * width * pixels.channels)
        images.append(np.frombuffer(data, np.uint8).reshape(height, width, -1))
    return images


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def shards(folder):
    return sorted(folder.glob("*.arrow"))


def flip_byte_of(folder, needle):
    """Damage the middle of `needle` in whichever shard holds it."""
    for shard in shards(folder):
        data = bytearray(shard.read_bytes())
        if (at := data.find(needle)) >= 0:
            data[at + len(needle) // 2] ^= 1
            shard.write_bytes(data)
            return shard
    raise AssertionError("not in any shard")


def mixed_rows(count=7):
    """Every kind of column. Some are null, or empty, in all of the first rows."""
    return [
        {
            "image": encoded(picture(i, 8, 10 + i), "PNG"),
            "label": i % 3,
            "weight": np.float32(i / 4),
            "flag": i % 2 == 0,
            "text": "é" * i,
            "blob": b"\0ab" * i,
            "vector": np.arange(6, dtype=np.int16).reshape(2, 3) + i,
            "bits": np.arange(3) == i % 3,
            "scalar": np.array(i, np.float16),
            "boxes": np.full((i % 3, 4), i, np.float32),
            "score": None if i < 3 else i / 2,
            "late": None if i < 5 else np.array([i, i]),
            "tags": ["a", "bc"][: max(0, i - 3)],
            "meta": {"id": i, "note": None if i < 4 else "n"},
        }
        for i in range(count)
    ]


def assert_mixed(columns, rows):
    """`columns` are those that a Source gives for `rows` of `mixed_rows`."""
    assert list(columns) == list(rows[0])[1:]
    for name, values in columns.items():
        expected = [row[name] for row in rows]
        if name in ("label", "weight", "flag", "vector", "bits", "scalar"):
            np.testing.assert_array_equal(values.numpy(), np.array(expected), strict=True)
        elif name in ("boxes", "late"):
            for value, wanted in zip(values, expected, strict=True):
                np.testing.assert_array_equal(None if value is None else value.numpy(), wanted, strict=True)
        else:
            assert values == expected
