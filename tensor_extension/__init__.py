"""Arrow tensor columns to and from NumPy and torch, without copies, on Ray's and Arrow's own types."""

from tensor_extension.reading import to_numpy, to_torch
from tensor_extension.types import is_ragged_type, is_tensor_type
from tensor_extension.writing import to_arrow

__all__ = ["is_ragged_type", "is_tensor_type", "to_arrow", "to_numpy", "to_torch"]
