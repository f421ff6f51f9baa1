"""What Numba kernels are built from: the decorator, and access to memory by address.

Importing this module imports Numba, so kernel modules are imported where they are first needed.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from infeed.block.compiler import PartCompiler, ignore_literals, pause_collector
from infeed.block.kernel_cache import KernelCache

Kernel = Callable[..., Any]
_BYTE_POINTER = ir.IntType(8).as_pointer()


def kernel(function: Kernel, nogil: bool = True) -> Kernel:
    """Compile on first call, release the GIL, and keep the machine code on disk."""
    compiled: Kernel = numba.njit(function, nogil=nogil, error_model="numpy", no_cfunc_wrapper=True)
    vars(compiled)["_cache"] = KernelCache(compiled)
    ignore_literals(compiled)
    pause_collector(compiled)
    return compiled


def brief_kernel(function: Kernel) -> Kernel:
    """A kernel that keeps the GIL, because getting it back would take longer than the work."""
    return kernel(function, nogil=False)


def subroutine(function: Kernel, forceinline: bool = False) -> Kernel:
    """A part of other kernels, which Python cannot call."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "pipeline_class": PartCompiler}
    compiled: Kernel = numba.njit(function, forceinline=forceinline, error_model="numpy", **options)
    ignore_literals(compiled)
    return compiled


def inline(function: Kernel) -> Kernel:
    """A subroutine that is copied into each caller."""
    return subroutine(function, forceinline=True)


def native(definition: Kernel) -> Kernel:
    """`numba.extending.intrinsic`, with a type."""
    result: Kernel = intrinsic(definition)
    return result


def cpu_has(context: Any, feature: str) -> bool:
    """Whether the CPU that a kernel is being compiled for has a feature. The cache is keyed by CPU."""
    return f"+{feature}" in context.codegen().magic_tuple()[2].split(",")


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


@native
def prefetch(_: Any, address: Any) -> Any:
    """Ask for a cache line. Any address is harmless."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(arguments[0], _BYTE_POINTER), flag(0), flag(3), flag(1)])
        return context.get_dummy_value()

    return types.void(types.int64), build


@inline
def prefetch_row(address: int, nbytes: int) -> None:
    """Shuffled rows lie anywhere, and the CPU cannot guess the next. It follows a long row by itself."""
    for line in range(address, address + min(nbytes, 1024) + 63, 64):
        prefetch(line)
