"""Feed the shard reader mutated shards and manifests, with bounds checks on.

NUMBA_BOUNDSCHECK=1 python -m tests.storage.fuzz CASES [SEED]

A damaged shard must give an error or the right values. A forged one, whose checksums were made to fit, and a damaged
manifest must give an error or values that lie within the shard.
"""

import collections
import ctypes
import decimal
import json
import mmap
import random
import sys
import tempfile
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import torch

from preprocessors.images import Pixels
from preprocessors.storage import DatasetError
from preprocessors.storage.format import kernels, shards
from preprocessors.storage.format.native import HASH
from preprocessors.storage.reading import mapping
from tests.storage.drawn import encoded, mixed_rows, open_source, pack, picture, raw_images

KINDS = {"rows": 45, "forged rows": 25, "metadata": 18, "forged metadata": 7, "manifest": 5}
EDGES = [0, 1, -1, 2, 8, 255, 1 << 30, (1 << 31) - 1, 1 << 31, 1 << 32, 1 << 60, (1 << 63) - 1, -(1 << 63)]
JSON_VALUES = [*EDGES, None, True, 0.5, float("inf"), "", "image", "array", "encoded", "../x", [], [[]], [None] * 3, {}]
FENCE = 1 << 33  # beyond any 32-bit offset


def originals():
    yield mixed_rows(6)[2:], {}
    yield [{"image": encoded(picture(i, 96, 160), quality=98), "label": i} for i in range(2)], {}
    yield [{"image": picture(i, 5, 5 + i), "label": i, "text": "é" * i} for i in range(3)], {"raw": True}
    nested = {
        "pairs": pa.scalar([("k", [1, 2]), ("l", None)], pa.map_(pa.string(), pa.list_(pa.int32()))),
        "fixed": pa.scalar([["a", "bc"], ["", None]], pa.list_(pa.list_(pa.string(), 2))),
        "price": decimal.Decimal("1.50"),
    }
    yield [{"image": picture(i, 5, 5), "label": i, **nested} for i in range(2)], {"raw": True}


class Fenced:
    """Memory between pages that cannot be read. numba's checks do not see the kernels' reads by address."""

    def __init__(self, size=1 << 16):
        self.map, self.size = mmap.mmap(-1, 2 * FENCE + size, mmap.MAP_PRIVATE, prot=0), size
        whole = pa.py_buffer(self.map)
        self.address = whole.address + FENCE
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(size), 3)
        self.bytes = np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(self.address))

    def put(self, data, at_end):
        start = (self.size - len(data)) // 8 * 8 if at_end else 0
        self.data = self.bytes[start : start + len(data)]
        self.data[:] = data

    def open(self, *_):
        return pa.BufferReader(pa.py_buffer(self.data))

    def holds(self, address, size):
        return 0 <= address - self.data.ctypes.data <= len(self.data) - size


def mutate(rng, data, regions):
    for _ in range(rng.choice([1, 1, 1, 2, 6])):
        start, stop = rng.choice(regions)
        at, kind = rng.randrange(start, stop), rng.randrange(8)
        if kind < 3:
            data[at] ^= 1 << rng.randrange(8)
        elif kind < 7:  # a length, an offset or a size
            width = rng.choice([4, 8])
            at = min(at, len(data) - width) // width * width
            near = int.from_bytes(data[at : at + width].tobytes(), "little") + rng.choice([-8, -1, 1, 8, 64])
            value = rng.choice([near, rng.choice(EDGES)]) % (1 << 8 * width)
            data[at : at + width] = list(value.to_bytes(width, "little"))
        else:  # lost or misplaced bytes
            count = rng.randint(1, stop - at)
            origin = rng.randrange(len(data) - count + 1)
            data[at : at + count] = rng.choice([0, 255, data[origin : origin + count].copy()])


def mutate_manifest(rng, text):
    if rng.random() < 0.5:
        data = np.frombuffer(text, np.uint8).copy()
        data[rng.randrange(len(data))] = rng.choice([*b'AQgw019-",[{', rng.randrange(256)])
        return data.tobytes()
    value = fields = json.loads(text)
    while value and isinstance(value, dict | list) and (value is fields or rng.random() < 0.9):
        holder, key = value, rng.choice([*value] if isinstance(value, dict) else range(len(value)))
        value = holder[key]
    holder[key] = rng.choice(JSON_VALUES)
    return json.dumps(fields).encode()


class Subject:
    """A dataset of one shard, which the reader finds in `memory`."""

    def __init__(self, folder, memory):
        self.folder, self.memory = folder, memory
        self.whole = np.fromfile(next(folder.glob("*.arrow")), np.uint8)
        fields = json.loads((folder / "tvprep.json").read_bytes())
        del fields["checksum"]  # as a forger would
        self.manifest = json.dumps(fields, indent=1).encode()
        memory.put(self.whole, False)
        self.source = open_source(folder)
        self.unmapped = self.source._mapper.current
        self.expected, self.labels = self.read(self.source), self.source.column("label").tolist()
        self.mapped = self.source._mapper.current
        buffers = [b for array in self.mapped.shards[0].arrays.values() for b in array.buffers() if b]
        self.body = [(b.address - memory.address, b.address - memory.address + b.size) for b in buffers]
        self.metadata = [(0, min(self.body)[0]), (max(self.body)[1], len(self.whole))]

    def read(self, source):
        """Every byte of each good row, by its number."""
        rows = source.read(np.arange(len(source)))
        images = rows.images["image"]
        if isinstance(images, Pixels):
            assert all(self.memory.holds(at, h * w * images.channels) for at, h, w, *_ in images.views.tolist())
            parts = [raw_images(images)]
        elif isinstance(images, list):  # With another shape in the manifest, they are arrays of any bands.
            parts = [images]
        else:
            parts = [map(bytes, images.files), [bytes(i or b"") for i in images.indexes], images.headers.tolist()]
        assert len(rows.kept) + len(rows.bad) == len(source)
        values = zip(*map(plain, [*parts, *rows.columns.values()]), strict=True)
        return dict(zip(rows.kept.tolist(), values, strict=True))

    def forge(self):
        shard = self.source._mapper.including([0]).shards[0]
        count = len(self.source)
        forged = kernels.checksums(self.source._layout.steps, np.full(count, shard.address), np.arange(count), HASH)
        at = int(shard._table[-1, kernels.CHECKSUMS])
        assert self.memory.holds(at, forged.nbytes)
        ctypes.memmove(at, forged.ctypes.data, forged.nbytes)

    def run(self, rng, kind):
        """Returns what became of the case."""
        source, in_rows = self.source, kind.endswith("rows")
        # Parsing takes most of the time, so damage to rows is mostly done under a shard that is already open.
        reopens = not in_rows or rng.random() < 0.1
        self.memory.put(self.whole, reopens and rng.random() < 0.5)
        source._mapper.current = self.unmapped if reopens else self.mapped
        self.mapped.shards[0]._verified[:] = 0
        try:
            if kind == "manifest":
                (self.folder / "tvprep.json").write_bytes(mutate_manifest(rng, self.manifest))
                source = open_source(self.folder)
            else:
                mutate(rng, self.memory.data, self.body if in_rows else self.metadata)
            if kind.startswith("forged"):
                self.forge()
            rows = self.read(source)
            if kind in ("rows", "metadata"):
                assert all(values == self.expected[row] for row, values in rows.items())
                assert not reopens or source.column("label").tolist() == self.labels
        except DatasetError:
            return "refused"
        except ValueError as error:
            if kind == "manifest" and "has no image column" in str(error):
                return "refused"
            raise
        return "read" if len(rows) == len(source) else "bad rows"


def plain(values):
    if isinstance(values, torch.Tensor):
        return values.tolist()
    return [(v.shape, v.dtype, v.tolist()) if isinstance(v, torch.Tensor | np.ndarray) else v for v in values]


def main(work, cases, seed=0):
    assert numba.config.BOUNDSCHECK, "set NUMBA_BOUNDSCHECK=1"
    folders = [pack(rows, work / str(i), **options) for i, (rows, options) in enumerate(originals())]
    memory = Fenced()
    mapping.open_file = shards.open_file = memory.open
    subjects, outcomes = [Subject(folder, memory) for folder in folders], collections.Counter()
    assert subjects[1].expected[0][1], "the JPEG has no seek index"
    for case in range(cases):
        rng = random.Random(f"{seed} {case}")
        (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
        try:
            outcomes[kind, rng.choice(subjects).run(rng, kind)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}, case {case}: {kind}")
            raise
    for (kind, outcome), count in sorted(outcomes.items()):
        print(f"{kind}: {outcome} {count}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        main(Path(work), *map(int, sys.argv[1:]))
