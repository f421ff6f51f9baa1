"""Loads, stores and bit tricks for the kernels that read files.

Every load names the end of the bytes that it may touch. With NUMBA_BOUNDSCHECK=1, that is checked.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types

from infeed.block.jit import Kernel, inline, native

_CHECKED = bool(numba.config.BOUNDSCHECK)


def call_function(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    """Emit a call of an LLVM intrinsic or a C function that returns the type `result`."""
    kind = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _loader(bits: int) -> Kernel:
    @native
    def load(_: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            kind = ir.IntType(bits)
            value = builder.load(builder.inttoptr(arguments[0], kind.as_pointer()), align=1)
            return builder.zext(value, ir.IntType(64))

        return types.int64(types.int64), build

    return load


_load_8, _load_32, _load_64 = _loader(8), _loader(32), _loader(64)


@native
def _store_64(_: Any, address: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], ir.IntType(64).as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), build


@native
def lowest_bit(_: Any, value: Any) -> Any:
    """The index of the lowest set bit, or 64."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.Constant(ir.IntType(1), 0))

    return types.int64(types.int64), build


@native
def bit_count(_: Any, value: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.int64), build


@inline
def check(stop: int, end: int) -> None:
    """Under NUMBA_BOUNDSCHECK=1, raise if an access that ends at `stop` passes `end`."""
    if _CHECKED and stop > end:
        raise IndexError("a kernel went past the end of its bytes")


@inline
def load_8(address: int, end: int) -> Any:
    check(address + 1, end)
    return _load_8(address)


@inline
def load_32(address: int, end: int) -> Any:
    check(address + 4, end)
    return _load_32(address)


@inline
def load_64(address: int, end: int) -> Any:
    check(address + 8, end)
    return _load_64(address)


@inline
def store_64(address: int, value: int, end: int) -> None:
    check(address + 8, end)
    _store_64(address, value)
