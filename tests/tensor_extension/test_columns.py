import gc
import pickle
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from ray.data import DataContext
from ray.data.extensions import (
    ArrowTensorArray,
    ArrowTensorType,
    ArrowTensorTypeV2,
    ArrowVariableShapedTensorArray,
    ArrowVariableShapedTensorType,
)

from tensor_extension import is_tensor_type, to_arrow, to_numpy, to_torch
from tests.ray_data.support import RAY, needs_nulls

BLOCK = np.arange(6 * 24, dtype=np.int32).reshape(6, 2, 3, 4)
TYPES = {"V1": ArrowTensorType, "V2": ArrowTensorTypeV2, "ARROW_NATIVE": pa.FixedShapeTensorType}


@pytest.fixture(params=TYPES)
def fixed_type(request, monkeypatch):
    context = DataContext.get_current()
    if setting := getattr(context, "arrow_fixed_shape_tensor_format", None):
        monkeypatch.setattr(context, "arrow_fixed_shape_tensor_format", type(setting)[request.param])
    elif request.param == "ARROW_NATIVE":
        pytest.skip("Ray has this format since 2.55")
    else:
        monkeypatch.setattr(context, "use_arrow_tensor_v2", request.param == "V2")
    return TYPES[request.param]


def assert_rows(got, expected):
    for row, wanted in zip(got, expected, strict=True):
        if wanted is None:
            assert row is None
        else:
            np.testing.assert_array_equal(np.asarray(row), wanted, strict=True)


def test_fixed_columns_share_memory_both_ways(fixed_type):
    column = to_arrow(BLOCK)
    assert isinstance(column.type, fixed_type) and is_tensor_type(column.type)
    assert column.equals(ArrowTensorArray.from_numpy(BLOCK))
    part = pa.chunked_array([column[:0], column[2:5]])
    assert_rows(to_numpy(part), BLOCK[2:5])
    assert to_numpy(part).ctypes.data == to_torch(part).data_ptr() == BLOCK[2].ctypes.data


def test_chunks_become_one_array(fixed_type):
    column = to_arrow(BLOCK)
    np.testing.assert_array_equal(to_numpy(pa.chunked_array([column[4:], column[1:3]])), BLOCK[[4, 5, 1, 2]])
    assert to_numpy(pa.chunked_array([], column.type)).shape == to_torch(column[:0]).shape == (0, 2, 3, 4)


@pytest.mark.parametrize("build", [to_arrow, pytest.param(ArrowTensorArray.from_numpy, marks=needs_nulls)])
def test_null_rows(fixed_type, build):
    rows = [BLOCK[0], None, BLOCK[2], BLOCK[3], None]
    column = build(rows)
    column.validate(full=True)
    assert_rows(to_numpy(pa.chunked_array([column[1:], column])), rows[1:] + rows)
    assert_rows(to_torch(column), rows)
    np.testing.assert_array_equal(to_numpy(column[2:4]), BLOCK[2:4], strict=True)


def test_null_elements_under_a_null_row_keep_the_dtype():
    kind = pa.fixed_shape_tensor(pa.int8(), [2])
    column = pa.ExtensionArray.from_storage(kind, pa.array([[1, 2], None], kind.storage_type))
    assert_rows(to_numpy(column), [np.int8([1, 2]), None])


def test_permutation_gives_the_logical_order():
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(BLOCK.ravel(), 24))
    logical = BLOCK.transpose(0, 3, 1, 2)
    assert_rows(to_numpy(column), logical)
    assert_rows(to_numpy(column.take([1, None])), [logical[1], None])


@pytest.mark.parametrize(
    "build", [to_arrow, pytest.param(ArrowVariableShapedTensorArray.from_numpy, marks=needs_nulls)]
)
def test_ragged_shapes_survive_any_split(build):
    rng = np.random.default_rng(0)
    rows = [rng.random((3, 4, 5)), None, rng.random((3, 6, 7)), rng.random((0, 4, 1)), rng.random((3, 4, 5))]
    column = build(rows)
    assert column.type == ArrowVariableShapedTensorType(pa.float64(), 3)
    for cut in range(6):
        assert_rows(to_numpy(pa.chunked_array([column[:cut], column[cut:]])), rows)
    if RAY >= (2, 61):
        assert_rows(column.to_numpy(), rows)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_adjacent_rows_are_not_copied(wrap):
    buffer = wrap(np.arange(20, dtype=np.float32))
    address = np.asarray(buffer).ctypes.data
    column = to_arrow([buffer[:8].reshape(2, 4), None, buffer[:0].reshape(0, 4), buffer[8:].reshape(3, 4)])
    del buffer
    gc.collect()
    rows = to_numpy(column)
    assert rows[3].ctypes.data == address + 32
    np.testing.assert_array_equal(rows[3].ravel(), np.arange(8, 20))


def test_rows_out_of_order_or_strided_are_copied():
    rows = [BLOCK[3], BLOCK[1, ::-1], BLOCK[0].astype(">i4")]
    assert_rows(to_numpy(to_arrow(rows)), np.stack(rows).astype(np.int32))
    assert_rows(to_numpy(to_arrow(BLOCK.transpose(0, 3, 1, 2))), BLOCK.transpose(0, 3, 1, 2))


@pytest.mark.parametrize("ragged", [None, True])
def test_a_block_of_empty_boxes_keeps_shape_and_type(fixed_type, ragged):
    empty = np.zeros((3, 0, 4), np.float32)
    for values in (empty, list(empty)):
        assert_rows(to_numpy(to_arrow(values, ragged=ragged)), empty)
        assert_rows(to_torch(to_arrow(values, ragged=ragged)), empty)


def test_ragged_blocks_have_one_type_whatever_their_shapes():
    empty, boxes = np.zeros((2, 0, 4), np.float32), np.ones((1, 3, 4), np.float32)
    column = pa.chunked_array([to_arrow(empty, ragged=True), to_arrow(boxes, ragged=True)])
    assert_rows(to_numpy(column), [*empty, *boxes])
    assert_rows(pa.table({"boxes": column}).to_pandas()["boxes"], [*empty, *boxes])


@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16", "int64", "float16", "float64"])
@pytest.mark.parametrize("ragged", [False, True])
def test_dtypes(dtype, ragged):
    block = (BLOCK[:, :1, :, :3] % 3).astype(dtype)
    assert_rows(to_torch(to_arrow(torch.from_numpy(block), ragged=ragged)[1:]), block[1:])


def test_rows_without_axes_and_columns_without_values():
    assert_rows(to_numpy(to_arrow([np.array(2.5), None])), [np.array(2.5), None])
    assert to_numpy(to_arrow([None, None])) == [None, None]
    assert to_numpy(to_arrow([])) == []


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (torch.zeros(2, 3, dtype=torch.bfloat16), {}, "bfloat16"),
        ([np.zeros(2), np.zeros(2, np.uint8)], {}, r"Row 1 is uint8 \(2,\).*float64"),
        ([np.zeros(2), np.zeros((2, 2))], {}, "number of axes"),
        ([np.zeros(2), np.zeros(3)], {"ragged": False}, "ragged=True"),
        (np.zeros((2, 2), complex), {}, "complex128"),
    ],
)
def test_refusals(values, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        to_arrow(values, **options)


def test_other_columns_are_refused():
    assert not is_tensor_type(pa.list_(pa.int8()))
    with pytest.raises(TypeError, match="holds no tensors"):
        to_numpy(pa.array([1, 2]))


def test_works_without_ray_and_ray_reads_the_result():
    program = """
import pickle, sys
import numpy as np, pyarrow as pa
from tensor_extension import to_arrow, to_numpy
assert "ray" not in sys.modules
sys.modules["ray"] = None
table = pa.table({"fixed": to_arrow(np.ones((2, 3))), "ragged": to_arrow([np.ones(1), np.ones(2)])})
assert to_numpy(table["fixed"]).shape == (2, 3)
assert [len(row) for row in to_numpy(pickle.loads(pickle.dumps(table))["ragged"])] == [1, 2]
with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as writer:
    writer.write(table)
"""
    output = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=True).stdout
    table = pickle.loads(pickle.dumps(pa.ipc.open_stream(output).read_all()))
    assert table["ragged"].type == ArrowVariableShapedTensorType(pa.float64(), 1)
