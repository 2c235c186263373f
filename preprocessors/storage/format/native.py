"""Memory access by address, and xxHash, for compiled code."""

import ctypes
from typing import Any

import xxhash
from llvmlite import ir
from numba import types

from preprocessors.jit import intrinsic, pointer_at

_BYTE, _WORD = ir.IntType(8), ir.IntType(64)


def _loader(bits: int, signed: bool) -> Any:
    @intrinsic
    def load(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            value = builder.load(pointer_at(builder, args[0], ir.IntType(bits)), align=1)
            return (builder.sext if signed else builder.zext)(value, _WORD)

        return types.int64(types.int64), generate

    return load


load_uint8, load_int32, load_int64 = _loader(8, False), _loader(32, True), _loader(64, True)


@intrinsic
def set_flag(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(_BYTE(1), pointer_at(builder, args[0], _BYTE))

    return types.void(types.int64), generate


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = [pointer_at(builder, address, _BYTE) for address in args[:2]]
        memcpy = builder.module.declare_intrinsic("llvm.memcpy", [_BYTE.as_pointer(), _BYTE.as_pointer(), _WORD])
        builder.call(memcpy, [*pointers, args[2], ir.IntType(1)(0)])

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def call_hash(_: Any, function: Any, address: Any, size: Any, seed: Any) -> Any:
    """Call `HASH`. It comes as an argument because an address compiled in could not be cached."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        prototype = ir.FunctionType(_WORD, [_BYTE.as_pointer(), _WORD, _WORD])
        data = pointer_at(builder, args[1], _BYTE)
        return builder.call(pointer_at(builder, args[0], prototype), [data, *args[2:]])

    return types.int64(types.int64, types.int64, types.int64, types.int64), generate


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
