"""What Numba kernels are built from: the decorator, and access to memory by address.

Importing this module imports Numba, so kernel modules are imported where they are first needed.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

Kernel = Callable[..., Any]
_BYTE_POINTER = ir.IntType(8).as_pointer()


def kernel(function: Kernel) -> Kernel:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    compiled: Kernel
    try:
        compiled = numba.njit(function, nogil=True, cache=True, error_model="numpy")
    except RuntimeError:  # Numba found no writable folder for its cache.
        compiled = numba.njit(function, nogil=True, error_model="numpy")
    return compiled


def native(definition: Kernel) -> Kernel:
    """`numba.extending.intrinsic`, with a type."""
    result: Kernel = intrinsic(definition)
    return result


@native
def pointer(_: Any, address: Any) -> Any:
    """An int64 address as a byte pointer, for `numba.carray`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], _BYTE_POINTER)

    return types.CPointer(types.uint8)(types.int64), build


@native
def memcpy(_: Any, target: Any, source: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to, origin = (builder.inttoptr(address, _BYTE_POINTER) for address in arguments[:2])
        cgutils.raw_memcpy(builder, to, origin, arguments[2], 1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.int64), build


@native
def memset(_: Any, target: Any, byte: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cgutils.memset(builder, builder.inttoptr(arguments[0], _BYTE_POINTER), arguments[2], arguments[1])
        return context.get_dummy_value()

    return types.void(types.int64, types.uint8, types.int64), build
