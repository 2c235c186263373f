"""Feed the codecs mutated JPEGs and indexes, with bounds checks on.

NUMBA_BOUNDSCHECK=1 python -m tests.codecs.fuzz CASES [SEED]
"""

import collections
import random
import sys
import warnings

import numba
import numpy as np
import simplejpeg

from preprocessors.codecs import Decoding, build_index, decode_region, read_header, scratch
from preprocessors.errors import BadImage
from tests.codecs.pictures import crop, draw, inside, save


def originals():
    image = draw(67, 75)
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


def check(rng, data, index, trusted):
    """Returns what became of the case. Pixels must be libjpeg's whenever it reads the file without a warning."""
    options = Decoding(rng.choice(["RGB", "RGB", "L", "RGBA"]), exif=rng.random() < 0.2, max_pixels=1_000_000)
    shrink = rng.choice([1, 1, 1, 1, 2, 4, 8])
    try:
        height, width, orientation = read_header(data, options)
        if options.exif and orientation >= 5:
            height, width = width, height
        top, left = rng.randrange(height), rng.randrange(width)
        box = top, left, rng.randint(1, height - top), rng.randint(1, width - left)
        pixels = inside(decode_region(data, options, box, index, shrink), box)
    except BadImage:
        return "refused"
    if not trusted or options.exif or options.mode != "RGB" or shrink > 1:
        return "decoded"
    try:
        expected = simplejpeg.decode_jpeg(data)
    except ValueError:
        return "decoded"
    assert np.array_equal(pixels, crop(expected, box))
    return "compared"


def main(cases, seed=0):
    assert numba.config.BOUNDSCHECK, "set NUMBA_BOUNDSCHECK=1"
    warnings.simplefilter("ignore")
    # Buffers of exactly the size asked for, so that no overrun hides in spare room.
    take = scratch.Scratch.take
    scratch.Scratch.take = lambda self, size: take(self, size)[:size]
    files = [(data, build_index(data, share=0.1)) for data in originals()]
    outcomes = collections.Counter()
    for case in range(cases):
        rng = random.Random(f"{seed} {case}")
        data, index = rng.choice(files)
        kind = rng.choice(["no index", "own index", "stale index", "damaged index"])
        if kind == "damaged index":
            index = mutate(rng, index, 8)
        else:
            data = mutate(rng, data, data.index(b"\xff\xda") + 14)
        try:
            if kind in ("no index", "own index"):
                index = build_index(data, share=0.1) if kind == "own index" else None
            outcomes[check(rng, data, index, kind in ("no index", "own index"))] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, case {case}: {kind}")
            raise
    print(dict(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
