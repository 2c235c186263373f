"""Compile with numba, through a disk cache that many processes can share."""

import functools
import gc
import importlib
from collections.abc import Callable, Iterable
from typing import Any

import numba
from llvmlite import ir
from numba import extending, types
from numba.core.compiler_lock import global_compiler_lock
from numba.np.arrayobj import populate_array

from preprocessors.kernel_cache import KernelCache

_intrinsic: Any = extending.intrinsic  # its annotations count the typing context as an argument
_njit: Any = numba.njit
_config: Any = numba.config
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_kernels: dict[tuple[str, str], Any] = {}  # by module and name


def kernel(function: Callable[..., Any], releases_gil: bool = True) -> Any:
    """A compiled function that Python calls. It releases the GIL and is cached on disk."""
    dispatcher = _njit(**_OPTIONS | {"nogil": releases_gil})(function)
    if not _config.DISABLE_JIT:
        dispatcher._cache = KernelCache(function, dispatcher.targetctx.codegen)
        dispatcher.compile = functools.partial(_compile_in_turn, dispatcher.compile, dispatcher._cache)
    _kernels[function.__module__, function.__qualname__] = dispatcher
    return dispatcher


def loaded() -> set[tuple[str, str, Any]]:
    """The kernels that this process has used, with their types, for another to `load`."""
    return {(*name, signature) for name, each in _kernels.items() for signature in getattr(each, "overloads", ())}


def load(kernels: Iterable[tuple[str, str, Any]]) -> None:
    for module, name, signature in kernels:
        importlib.import_module(module)
        _kernels[module, name].compile(signature)


def brief_kernel(function: Callable[..., Any]) -> Any:
    """A `kernel` that takes a few microseconds for a batch. Handing the GIL over and back would take longer."""
    return kernel(function, releases_gil=False)


def helper(function: Callable[..., Any]) -> Any:
    """A compiled function that only kernels call. It is cached as part of them."""
    return _njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function)


def subroutine(function: Callable[..., Any]) -> Any:
    """A `helper` that is too large to inline."""
    return _njit(no_cpython_wrapper=True, **_OPTIONS)(function)


def pointer_at(builder: Any, address: Any, kind: Any) -> Any:
    """For an intrinsic: an integer address as a pointer to the LLVM type `kind`."""
    # LLVM's code generator rewrites such a pointer as an offset from null, and numba optimises that result
    # again when it inlines a helper. Without this attribute, which llvmlite does not list, the access is dropped.
    set.add(builder.function.attributes, "null_pointer_is_valid")
    return builder.inttoptr(address, kind.as_pointer())


@_intrinsic
def bytes_at(_: Any, address: Any, length: Any) -> Any:
    """A read-only array over memory that the caller keeps alive."""
    kind = types.Array(types.uint8, 1, "C", readonly=True)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, one = context.make_array(kind)(context, builder), ir.IntType(64)(1)
        populate_array(array, pointer_at(builder, args[0], ir.IntType(8)), [args[1]], [one], one, None)
        return array._getvalue()

    return kind(types.int64, types.int64), generate


def _compile_in_turn(compile_or_load: Callable[[Any], Any], cache: KernelCache, signature: Any) -> Any:
    with global_compiler_lock, cache.turn(signature):
        collects = gc.isenabled()
        gc.disable()  # numba makes so many objects that collections took a large share of its time
        try:
            return compile_or_load(signature)
        finally:
            if collects:
                gc.enable()
