"""Memory access by address, and xxHash, for compiled code."""

import ctypes
from typing import Any

import xxhash
from llvmlite import ir

from preprocessors.simd.intrinsics import Int, intrinsic
from preprocessors.simd.lanes import I8, I32, I64, Lanes, emit
from preprocessors.simd.memory import pointer, read, write


@intrinsic
def load_uint8(address: Int) -> Int:
    return read(address, I8).to(I64)


@intrinsic
def load_int32(address: Int) -> Int:
    return read(address, I32).to(I64, signed=True)


@intrinsic
def load_int64(address: Int) -> Int:
    return read(address, I64)


@intrinsic
def set_flag(address: Int) -> None:
    write(address, Lanes(I8(1)))


@intrinsic
def call_hash(function: Int, address: Int, size: Int, seed: Int) -> Int:
    """Call `HASH`. It comes as an argument because an address compiled in could not be cached."""
    prototype = ir.FunctionType(I64, [I8.as_pointer(), I64, I64])
    return emit("call", pointer(function, prototype), [pointer(address, I8), size.value, seed.value])


@ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_uint64)
def _hash_through_python(address: int, size: int, seed: int) -> int:
    return xxhash.xxh3_64_intdigest((ctypes.c_char * size).from_address(address), seed)


def _find_hash() -> int:
    """XXH3 in the xxhash package's own C library, which needs no GIL; the slow way if a build hides it."""
    function: Any = _hash_through_python
    if path := getattr(getattr(xxhash, "_xxhash", None), "__file__", None):
        library = ctypes.CDLL(path)
        for name in ("XXH3_64bits_withSeed", "XXH3_64bits_withSeed_dispatch"):  # the second picks AVX2 or AVX-512
            function = getattr(library, name, function)
    return ctypes.cast(function, ctypes.c_void_p).value or 0


HASH = _find_hash()
