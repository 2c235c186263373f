"""`Loader(prefetch_bytes=)` bounds how many huge files are decoded at once."""

import multiprocessing
import os
import time

import pytest
from PIL import Image
from torchvision.transforms import v2

from preprocessors import Loader
from preprocessors.codecs import decoding, png
from preprocessors.codecs.jpeg import files
from tests.codecs.pictures import save

SIDE, ROWS = 2000, 8
ROOM_FOR_ONE = 10 * SIDE**2  # decoding takes 6 bytes a pixel or more

# How to save each kind of file, and the function that then decodes it.
KINDS = {
    "baseline": ({"format": "JPEG"}, files, "paint"),
    "progressive": ({"format": "JPEG", "progressive": True}, decoding, "_libjpeg"),
    "png": ({"format": "PNG"}, png, "decode_corner"),
}
hosts = pytest.mark.parametrize("processes", [False, True], ids=["threads", "processes"])


def most_at_once(kind, processes, prefetch_bytes, folder, monkeypatch):
    options, module, name = KINDS[kind]
    data = save(Image.new("RGB", (SIDE, SIDE), "teal"), **options)
    (folder / "class").mkdir()
    for row in range(ROWS):
        (folder / "class" / f"{row}.{options['format']}").write_bytes(data)
    decode, parent = getattr(module, name), os.getpid()
    now, most, in_workers = (multiprocessing.get_context("fork").Value("i", 0) for _ in range(3))

    def counted(*arguments):
        with now:
            now.value += 1
            most.value = max(most.value, now.value)
            in_workers.value += os.getpid() != parent
        time.sleep(0.1)  # lets other decoders start, if they may
        result = decode(*arguments)
        with now:
            now.value -= 1
        return result

    monkeypatch.setattr(module, name, counted)
    steps = [v2.Resize(8), lambda image: image] if processes else [v2.Resize(8)]  # only user code gets processes
    transform = v2.Compose([*steps, v2.ToImage()])
    loader = Loader(folder, transform, batch_size=1, threads=4, processes=processes, prefetch_bytes=prefetch_bytes)
    assert len(list(loader)) == ROWS and bool(in_workers.value) == processes
    return most.value


@hosts
@pytest.mark.parametrize("kind", KINDS)
def test_huge_files_take_turns(kind, processes, tmp_path, monkeypatch):
    assert most_at_once(kind, processes, ROOM_FOR_ONE, tmp_path, monkeypatch) == 1


@hosts
def test_as_many_as_fit_are_decoded_together(processes, tmp_path, monkeypatch):
    assert most_at_once("progressive", processes, 2 * ROOM_FOR_ONE, tmp_path, monkeypatch) == 2


@hosts
def test_a_file_larger_than_the_bound_is_decoded_alone(processes, tmp_path, monkeypatch):
    assert most_at_once("progressive", processes, 1, tmp_path, monkeypatch) == 1
