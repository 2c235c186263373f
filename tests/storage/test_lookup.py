"""Files that have left their pack find their seek indexes again, and never another file's."""

import shutil

import numpy as np
import pytest

from preprocessors import codecs, pack
from preprocessors.sources import SourceOptions
from preprocessors.sources.packed import PackedSource
from preprocessors.sources.shared.pack_lookup import Packs
from tests.pictures import encoded, noise

FILES = [encoded(noise(96, 128, seed=i), "JPEG") for i in range(9)]
DECODING = codecs.Decoding()


def packed(path, files, **options):
    pack([{"image": file, "label": 1} for file in files], path, shard_bytes=30_000, progress=False, **options)
    source = PackedSource(path, SourceOptions())
    assert len(source.manifest.shards) > 1
    return source, (source.directory.path, source.fingerprint)


def test_rows_in_any_order_get_what_a_loader_reads(tmp_path):
    source, known = packed(tmp_path, FILES)
    rows = np.array([8, 0, 3, 3, 7])
    found, read = Packs((known,)).encoded([FILES[i] for i in rows], rows, DECODING), source.read(rows).images["image"]
    assert (found.headers == read.headers).all() and found.indexes == list(map(bytes, read.indexes))


def test_an_id_alone_proves_nothing(tmp_path):
    _, known = packed(tmp_path, FILES)
    edited = bytearray(FILES[1])
    edited[len(edited) // 2] ^= 1
    other = encoded(noise(70, 80), "JPEG")
    cells = [FILES[0], bytes(edited), other, FILES[4], FILES[5], FILES[6]]
    found = Packs((known,)).encoded(cells, [0, 1, 2, 3, -1, 9], DECODING)
    assert found.indexes == [codecs.build_index(FILES[0]), *[None] * 5]
    assert found.headers.tolist() == [list(codecs.read_header(cell, DECODING)) for cell in cells]


def test_each_row_of_a_union_finds_its_own_pack(tmp_path):
    known = tuple(packed(tmp_path / name, files)[1] for name, files in (("a", FILES), ("b", FILES[::-1])))
    found = Packs(known).encoded([FILES[0], FILES[8]], [0, 0], DECODING)
    assert found.indexes == [codecs.build_index(FILES[0]), codecs.build_index(FILES[8])]


@pytest.mark.parametrize("cell, ids", [(b"junk", [0, 1]), (None, [0, 1]), ("a.jpg", [0, 1]), (FILES[1], ["a", None])])
def test_anything_odd_is_left_to_the_pipeline(tmp_path, cell, ids):
    packs = Packs((packed(tmp_path, FILES)[1],))
    assert packs.encoded([FILES[0], cell], ids, DECODING) is None
    assert packs.encoded(FILES[:1], [0], codecs.Decoding(max_pixels=100)) is None


def test_a_damaged_index_and_a_missing_pack_are_not_used(tmp_path):
    source, known = packed(tmp_path / "a", FILES)
    shard, index = tmp_path / "a" / source.manifest.shards[0].file, codecs.build_index(FILES[0])
    shard.write_bytes(shard.read_bytes().replace(index, index[:20] + bytes([index[20] ^ 1]) + index[21:]))
    assert Packs((known,)).encoded(FILES[:2], [0, 1], DECODING).indexes == [None, codecs.build_index(FILES[1])]
    _, gone = packed(tmp_path / "b", FILES[1:])
    shutil.rmtree(tmp_path / "b")
    assert Packs((gone,)).encoded(FILES[1:2], [0], DECODING) is None
