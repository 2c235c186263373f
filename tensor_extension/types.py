"""The tensor types, recognised by extension name so that reading needs no Ray."""

import functools
import importlib
import json
from types import ModuleType

import pyarrow as pa

_FIXED = {"arrow.fixed_shape_tensor", "ray.data.arrow_tensor", "ray.data.arrow_tensor_v2"}
_RAGGED = "ray.data.arrow_variable_shaped_tensor"


def is_tensor_type(arrow_type: pa.DataType) -> bool:
    """Whether `arrow_type` holds an array in each row."""
    return getattr(arrow_type, "extension_name", None) in _FIXED or is_ragged_type(arrow_type)


def is_ragged_type(arrow_type: pa.DataType) -> bool:
    """Whether `arrow_type` is the variable-shaped tensor type."""
    return getattr(arrow_type, "extension_name", None) == _RAGGED


def fixed_type(element: pa.DataType, shape: tuple[int, ...]) -> pa.DataType:
    ray = _ray_types()
    return ray.fixed_type(element, shape) if ray else pa.fixed_shape_tensor(element, shape)


def ragged_type(element: pa.DataType, ndim: int) -> pa.DataType:
    ray = _ray_types()
    return ray.ragged_type(element, ndim) if ray else _RaggedType(element, ndim)


@functools.cache
def _ray_types() -> ModuleType | None:
    try:
        return importlib.import_module("tensor_extension.ray_types")
    except ImportError:
        return None


class _RaggedType(pa.ExtensionType):
    """Stands in for Ray's ragged type, with its name, storage and metadata, so that Ray can read our files."""

    def __init__(self, element: pa.DataType, ndim: int) -> None:
        self.ndim = ndim
        super().__init__(pa.struct([("data", pa.large_list(element)), ("shape", pa.list_(pa.int64()))]), _RAGGED)

    def __arrow_ext_serialize__(self) -> bytes:
        return json.dumps(self.ndim).encode()

    @classmethod
    def __arrow_ext_deserialize__(cls, storage_type: pa.DataType, serialized: bytes) -> "_RaggedType":
        return cls(storage_type["data"].type.value_type, json.loads(serialized))
