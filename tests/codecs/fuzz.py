"""Feed the codecs mutated JPEGs, indexes and PNGs. Each JPEG, index and work space lies against a page that faults.

[NUMBA_BOUNDSCHECK=1] python -m tests.codecs.fuzz CASES [SEED]
"""

import collections
import ctypes
import faulthandler
import functools
import random
import signal
import sys
import warnings
import zlib
from typing import NamedTuple

import numba
import numpy as np
import simplejpeg
from torchvision.transforms import v2

from preprocessors import Pipeline
from preprocessors.codecs import BatchDecoder, Decoding, build_index, decode_region, memory, png, read_header
from preprocessors.errors import BadImage
from preprocessors.images import Encoded
from tests.codecs.fenced import Fenced
from tests.codecs.pictures import crop, draw, inside, reference, save

SIZE = 67, 75
MOST_FILES = 4  # in one call
PATIENCE = 600  # seconds for one case, the compiler's included; after that it counts as a hang


class Case(NamedTuple):
    data: np.ndarray
    index: np.ndarray | None
    trusted: bool  # whether the index, if any, is this file's own


def originals():
    image = draw(*SIZE)
    for options in [
        {"subsampling": "4:4:4", "quality": 98, "optimize": True},
        {"subsampling": "4:2:2", "restart_marker_blocks": 3},
        {"subsampling": "4:2:0", "quality": 20, "orientation": 6},
        {"xmp": b'<a tiff:Orientation="3"/>', "restart_marker_rows": 1, "optimize": True},
    ]:
        yield save(image, **options)
    yield save(image.convert("L"))


def mutate(rng, original, head):
    """Spoil a few places, half of them within the first `head` bytes."""
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        at = rng.randrange(min(len(data), rng.choice([head, len(data)])) or 1)
        kind = rng.randrange(10)
        if kind < 4 and data:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 7:
            data[at : at + 1] = [rng.choice([0, 1, 0x11, 0x7F, 0xFF, rng.randrange(256)])]
        elif kind == 7:
            data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        elif kind == 8:
            data[at : at + 2] = [0xFF, rng.choice([0, 0xC0, 0xC4, 0xD0, 0xD1, 0xD9, 0xDA, 0xDB, 0xDD, 0xE1])]
        else:
            del data[at:]
    return bytes(data)


def random_box(rng, height, width):
    top, left = rng.randrange(height), rng.randrange(width)
    return top, left, rng.randint(1, height - top), rng.randint(1, width - left)


def random_options(rng):
    return Decoding(rng.choice(["RGB", "RGB", "L", "RGBA"]), exif=rng.random() < 0.2, max_pixels=1_000_000)


def compare(case, options, box, pixels):
    """Pixels must be libjpeg's whenever it reads the file without a warning."""
    if not case.trusted or options.exif or options.mode != "RGB":
        return "decoded"
    try:
        expected = simplejpeg.decode_jpeg(case.data)
    except ValueError:
        return "decoded"
    assert np.array_equal(pixels, crop(expected, box))
    return "compared"


def one_file(rng, cases):
    (case,), options, shrink = cases, random_options(rng), rng.choice([1, 1, 1, 1, 2, 4, 8])
    try:
        height, width, orientation = read_header(case.data, options)
        box = random_box(rng, *((width, height) if options.exif and orientation >= 5 else (height, width)))
        pixels = inside(decode_region(case.data, options, box, case.index, shrink), box)
    except BadImage:
        return ["refused"]
    return ["decoded" if shrink > 1 else compare(case, options, box, pixels)]


def several_files(rng, cases):
    """The boxes fit the files as they were before the damage. No file may spoil the pixels of another."""
    options, boxes = random_options(rng), np.array([random_box(rng, *SIZE) for _ in cases])
    runs = BatchDecoder([case.data for case in cases], [case.index for case in cases], boxes, options)
    addresses, outcomes = np.zeros(len(cases), np.int64), []
    while (start := len(outcomes)) < len(cases):
        for row in range(start, runs.decode(start, len(cases), addresses)):
            shape = *boxes[row, 2:], options.channels
            pixels = np.frombuffer(ctypes.string_at(int(addresses[row]), int(np.prod(shape))), np.uint8)
            outcomes.append(compare(cases[row], options, boxes[row], pixels.reshape(shape)))
        if len(outcomes) == start:
            outcomes.append("declined")
    return outcomes


def one_png(rng, _):
    """Random lines under random filters, which mutations of a compressed file would hardly ever reach."""
    height, width, channels = rng.randint(1, 12), rng.randint(1, rng.choice([4, 150])), rng.randint(1, 4)
    lines = np.frombuffer(bytearray(rng.randbytes(height * (1 + width * channels))), np.uint8).reshape(height, -1)
    lines &= rng.choice([255, 255, 3])  # small values make ties
    lines[:, 0] = [rng.randrange(5) if rng.random() < 0.99 else 5 for _ in lines]
    data = written = png.assemble(lines, width + (rng.random() < 0.1) * rng.choice([-1, 1]), 8, channels)
    data, options = mutate(rng, data, 41) if rng.random() < 0.3 else data, random_options(rng)
    try:
        box = random_box(rng, *read_header(data, options)[:2])
        pixels = inside(decode_region(data, options, box), box)
    except BadImage:
        return ["refused"]
    if data[: len(written)] == written:  # With right checksums, the lines below the box are not looked at.
        header = data[12:20] + min(max(box[0] + box[2], max(box[0], 0) + 1), height).to_bytes(4) + data[24:29]
        data = data[:12] + header + zlib.crc32(header).to_bytes(4) + data[33:]
    assert np.array_equal(pixels, crop(reference(data, options.mode), box))
    return ["compared"]


def whole_pipeline(rng, cases):
    """With the headers of the undamaged files, as a shard that lies would give them."""
    headers = np.array([(*SIZE, rng.choice([1, 1, 6])) for _ in cases])
    images = Encoded([case.data for case in cases], headers, [case.index for case in cases])
    pipe = pipeline(draft=rng.random() < 0.2)
    result = pipe.run(images, pipe.keys([rng.randrange(1 << 30) for _ in cases], 0), str)
    return ["refused"] * len(result.bad) + ["decoded"] * len(result.kept)


@functools.cache
def pipeline(draft):
    return Pipeline(v2.RandomResizedCrop(16), seed=0, threads=1, draft=draft, max_pixels=1_000_000, on_error="skip")


def damaged(rng, files, fences):
    data, index = rng.choice(files)
    kind = rng.choice(["no index", "own index", "stale index", "damaged index", "another file's index"])
    if kind == "damaged index":
        index = mutate(rng, index, 8)
    elif kind == "another file's index":  # with a preamble that passes for this one's
        other = rng.choice(files)[1]
        index = index[:8] + (other[8:] * len(index))[: len(index) - 8]
    else:
        data = mutate(rng, data, data.index(b"\xff\xda") + 14)
    data, trusted = fences[0].holding(data), kind in ("no index", "own index")
    if trusted:
        index = build_index(data, share=0.1) if kind == "own index" else None
    return Case(data, None if index is None else fences[1].holding(index), trusted)


def main(count, seed=0):
    warnings.simplefilter("ignore")
    spaces = collections.defaultdict(Fenced)
    memory.Scratch.take = lambda self, size: spaces[self].take(size, self.buffer.dtype)
    files = [(data, build_index(data, share=0.1)) for data in originals()]
    fences = [(Fenced(), Fenced()) for _ in range(MOST_FILES)]
    # The pipeline's kernels follow raw addresses, so bounds checks would add nothing but their compile time.
    checks = [one_file] * 4 + [several_files, one_png] + [whole_pipeline] * (not numba.config.BOUNDSCHECK)
    outcomes, done = collections.Counter(), 0
    while done < count:
        rng = random.Random(f"{seed} {done}")
        check, Fenced.at_start = rng.choice(checks), rng.random() < 0.25
        signal.alarm(PATIENCE)
        try:
            needed = {one_png: 0, one_file: 1}.get(check, MOST_FILES)
            results = check(rng, [damaged(rng, files, pair) for pair in fences[:needed]])
        except Exception as error:
            error.add_note(f"seed {seed}, case {done}: {check.__name__}")
            raise
        outcomes.update(f"{check.__name__} {result}" for result in results)
        done += len(results)
    signal.alarm(0)
    print(f"{done} cases:", dict(sorted(outcomes.items())))


if __name__ == "__main__":
    faulthandler.enable()
    main(*map(int, sys.argv[1:]))
