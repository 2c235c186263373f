"""A task's output is whole blocks, with the pixels that each row has alone."""

import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import ray
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from preprocessors import Encode, TorchVisionPreprocessor, pack, read_packed
from preprocessors.pipeline.backends.buffers import BufferPool
from preprocessors.ray_data import chunking, fetching, internals, overlap
from preprocessors.ray_data.blocks import BlockWriter
from preprocessors.ray_data.datasource import ranges
from preprocessors.sources.shared.pack_lookup import Packs
from tensor_extension import to_arrow, to_numpy
from tests.pictures import encoded, evaluation, noise, train
from tests.ray_data.support import column

FILES = [encoded(noise(96, 128, seed=i), "JPEG") for i in range(7)]


def rows_of(tables, name="image"):
    return [None if row is None else np.array(row) for table in tables for row in to_numpy(table[name])]


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([(2, 3), (2, 3), (3, 2), (4, 3)]), st.booleans()), max_size=9
    ),
    st.sampled_from([None, 1, 300, 1000]),
)
def test_any_chunks_come_out_unchanged_and_in_order(chunks, size):
    writer = BlockWriter(BufferPool(), ["image"], sum(count for count, _, _ in chunks), size, in_place=True)
    expected, blocks = [], []
    for count, shape, has_null in chunks:
        images = writer.take(count * 4 * int(np.prod(shape))).view(np.float32).reshape(count, *shape)
        images[:] = np.arange(images.size).reshape(images.shape) + 1000 * len(expected)
        cells = to_arrow([None, *images[1:]] if has_null and count > 1 else images)
        table = pa.table({"image": cells, "n": np.arange(count) + len(expected)})
        expected += rows_of([table])
        blocks += writer.add(table)
    blocks += writer.flush()
    assert [n for block in blocks for n in block["n"].to_pylist()] == list(range(len(expected)))
    assert all(map(np.array_equal, rows_of(blocks), expected))


@pytest.mark.parametrize(
    "transform", [train(64), v2.Compose([train(64), lambda image: image]), {"image": train(64), "b": train(8)}]
)
def test_blocks_are_one_array_of_a_round_number_of_rows(transform, monkeypatch):
    monkeypatch.setattr(ray.data.DataContext.get_current(), "target_max_block_size", 64 * 3 * 64 * 64 * 4)
    table = pa.table({"image": [*FILES * 20, b"junk", *FILES * 3], "row_id": range(162)})
    preprocessor = TorchVisionPreprocessor(["image"], transform, seed=0, on_error="skip")
    blocks = list(chunking.in_blocks(preprocessor.stages.feeder, table, None, lambda done, _: done.merged()))
    assert [(len(block), block["image"].num_chunks) for block in blocks] == [(64, 1), (64, 1), (33, 1)]
    assert pa.concat_tables(blocks).equals(preprocessor.transform_batch(table))


@given(st.integers(0, 100_000), st.integers(1, 50))
def test_ranges_have_every_row_once(count, pieces):
    found = ranges(count, pieces)
    assert len(found) == min(count, pieces)
    assert [0, *(each.stop for each in found)] == [*(each.start for each in found), count]
    assert count < 512 * pieces or not any(len(each) % 256 for each in found[:-1])


def test_downloads_run_ahead_and_arrive_in_order(monkeypatch):
    together = threading.Barrier(16, timeout=60)

    def read_file(path):
        if int(path.rpartition("/")[2]) < 8:  # of two columns
            together.wait()
        return path.encode()

    monkeypatch.setattr(fetching, "read_file", read_file)
    columns = {name: [f"s3://{name}/{i}" for i in range(600)] for name in "ab"}
    fetcher, got = fetching.Fetcher(pa.table(columns), "aab", None), {"a": [], "b": []}
    while len(got["a"]) < 600:
        for name, cells in fetcher.read(len(got["a"]), 5, most_bytes=50).items():
            got[name] += [cell.decode() for cell in cells]
    assert got == columns


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    path, classes = tmp_path_factory.mktemp("packed"), [f"{i:0120}" for i in range(10_000)]
    rows = [{"image": file, "label": 1} for file in FILES * 4]
    pack(rows, path, classes=classes, shard_bytes=50_000, progress=False)
    return path


def test_indexes_are_found_after_any_operation(ray_cluster, packed):
    def indexed(image):
        """A fused stage runs in the process that `spy` has just changed."""
        return image + Packs.found

    def spy(rows):
        def counting(self, *arguments):
            found = real(self, *arguments)
            Packs.found, Packs.encoded = found is not None and all(found.indexes), real
            return found

        real, Packs.encoded = Packs.encoded, counting
        return rows

    read = read_packed(packed)
    plain = TorchVisionPreprocessor(["image"], evaluation()).transform_batch({"image": FILES})["image"]
    preprocessor = TorchVisionPreprocessor(["image"], v2.Compose([evaluation(), indexed]), batch_size=99)
    for dataset in (read.filter(lambda row: row["row_id"] % 3), read.random_shuffle().materialize()):
        rows = preprocessor.transform(dataset.map_batches(spy, batch_size=None, batch_format="pyarrow")).take_all()
        assert len(rows) > 17 and all(np.array_equal(row["image"], plain[row["row_id"] % 7] + 1) for row in rows)


def test_a_projection_leaves_the_blocks_as_they_are(ray_cluster):
    dataset = ray.data.from_arrow(pa.table({"image": FILES * 20, "n": range(140)}))
    dataset.context.target_max_block_size = 64 * 3 * 64 * 64 * 4
    projected = TorchVisionPreprocessor(["image"], train(64)).transform(dataset).select_columns(["image"])
    assert [len(block) for block in projected.iter_batches(batch_size=None, batch_format="pyarrow")] == [64, 64, 12]


def test_the_next_batch_is_prepared_while_the_model_runs():
    second_is_ready = threading.Event()

    def chunks():
        yield [1]
        second_is_ready.set()
        yield [2, 3]

    def model(chunk, device):
        assert second_is_ready.wait(60)
        return chunk

    assert list(overlap.overlapped(TorchVisionPreprocessor(["image"], train()).stages.feeder, chunks(), model)) == [
        1,
        2,
        3,
    ]


def test_a_parquet_file_of_paths_is_shared_among_tasks(ray_cluster, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(noise(8, 8)))
    pyarrow.parquet.write_table(pa.table({"image": [str(tmp_path / "a.png")] * 2100}), tmp_path / "paths.parquet")
    dataset = ray.data.read_parquet(str(tmp_path / "paths.parquet"))
    blocks = TorchVisionPreprocessor(["image"], train(4)).transform(dataset).iter_batches(batch_size=None)
    sizes = [len(block["image"]) for block in blocks]
    assert sum(sizes) == 2100 and max(sizes) <= 1024


def test_a_parquet_file_of_paths_draws_the_same_in_every_run(ray_cluster, tmp_path):
    (tmp_path / "a.png").write_bytes(encoded(noise(8, 8)))
    table = pa.table({"image": [str(tmp_path / "a.png")] * 1100, "n": range(1100)})
    pyarrow.parquet.write_table(table, tmp_path / "paths.parquet")

    if not internals.reads_by_size(ray.data.read_parquet(str(tmp_path / "paths.parquet"))):
        pytest.skip("This Ray splits the file itself, and always alike")

    def transformed(**options):
        dataset = ray.data.read_parquet(str(tmp_path / "paths.parquet"))
        return TorchVisionPreprocessor(["image"], train(4), epoch=0, **options).transform(dataset)

    one_task = TorchVisionPreprocessor(["image"], train(4), epoch=0, seed=0).transform(ray.data.from_arrow(table))
    assert np.array_equal(column(transformed(seed=0), by="n"), column(one_task, by="n"))
    assert all(transformed(seed=seed).context.execution_options.preserve_order for seed in (0, None))
    assert not transformed(seed=0, id_column="n").context.execution_options.preserve_order


def test_small_files_of_large_images_are_made_a_few_at_a_time():
    transform = v2.Compose([v2.Resize((64, 64)), Encode("JPEG")])
    table = pa.table({"image": [encoded(np.zeros((2, 2), np.uint8))] * 300})
    chunks = chunking.in_chunks(TorchVisionPreprocessor(["image"], transform).stages.feeder, table, None)
    assert max(len(chunk.rows) for chunk in chunks) == 64


def test_crops_that_are_made_together_keep_their_rows():
    table = pa.table({"image": FILES * 4})
    preprocessor = TorchVisionPreprocessor(["image"], v2.Compose([evaluation(256), v2.FiveCrop(224)]))
    groups = list(chunking.in_groups(preprocessor.stages.feeder, table, None))
    assert max(map(len, groups)) > 1
    merged = pa.concat_tables(chunk.merged() for group in groups for chunk in group)
    assert merged.equals(preprocessor.transform_batch(table))


def test_batches_that_are_made_together_keep_their_rows_and_their_size():
    table = pa.table({"image": [*FILES * 10, b"junk", *FILES * 10], "row_id": range(141)})
    preprocessor = TorchVisionPreprocessor(["image"], train(224), seed=0, on_error="skip")
    groups = list(chunking.in_groups(preprocessor.stages.feeder, table, None))
    chunks = [chunk for group in groups for chunk in group]
    assert len(chunks) > len(groups) and max(len(chunk.rows) for chunk in chunks) <= 28
    assert pa.concat_tables(chunk.merged() for chunk in chunks).equals(preprocessor.transform_batch(table))
    assert all(chunk.name(1).startswith(f"Row {chunk.rows['row_id'][1]},") for chunk in chunks)
