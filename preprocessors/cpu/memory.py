"""Addresses, as kernels get them."""

import numpy as np

from preprocessors.jit import helper


@helper
def resolve(address: int, scratch: int) -> int:
    """A view's address of zero or less counts from the thread's scratch memory."""
    return address if address > 0 else scratch - address


@helper
def keep(array: np.ndarray) -> None:
    """numba frees an array after its last use, and its address does not count as one."""
