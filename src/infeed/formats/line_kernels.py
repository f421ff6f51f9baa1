"""Searching text, many bytes at a time. Parts of kernels take addresses, and the end that they may reach."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.jit import inline, kernel, native
from infeed.formats.wire import check, load_8

LF, CR, SPACE, TAB, QUOTE, BACKSLASH = b'\n\r \t"\\'
_LANES = 32


@native
def _first_lane(_: Any, address: Any, a: Any, b: Any, c: Any, least: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.IntType(8), _LANES)
        data = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1)
        zeros, hits = ir.Constant(ir.VectorType(ir.IntType(32), _LANES), None), ir.IntType(_LANES)(0)
        for operator, byte in zip(("==", "==", "==", "<"), arguments[1:], strict=True):
            one = builder.insert_element(ir.Constant(vector, None), byte, ir.IntType(32)(0))
            found = builder.icmp_unsigned(operator, data, builder.shuffle_vector(one, one, zeros))
            hits = builder.or_(hits, builder.bitcast(found, hits.type))
        return builder.zext(builder.cttz(hits, ir.IntType(1)(0)), ir.IntType(64))

    return types.int64(types.int64, *[types.uint8] * 4), build


@inline
def find(at: int, end: int, a: int, b: int, c: int, least: int) -> int:
    """The first byte that is `a`, `b`, `c` or below `least`; else `end`."""
    while at + _LANES <= end:
        check(at + _LANES, end)
        lane: int = _first_lane(at, a, b, c, least)
        if lane < _LANES:
            return at + lane
        at += _LANES
    while at < end:
        byte = load_8(at, end)
        if (byte == a) | (byte == b) | (byte == c) | (byte < least):
            break
        at += 1
    return at


@inline
def bounds(data: Any) -> tuple[Any, Any]:
    start = np.int64(data.ctypes.data)
    return start, start + len(data)


@inline
def peek(at: int, end: int) -> Any:
    """The byte, or -1 from the end on."""
    return load_8(at, end) if at < end else -1


@inline
def after_blanks(at: int, end: int) -> int:
    while peek(at, end) == SPACE or peek(at, end) == TAB:
        at += 1
    return at


@inline
def line_end(at: int, end: int) -> int:
    found: int = find(at, end, LF, CR, CR, 0)
    return found


@inline
def next_line(at: int, end: int) -> int:
    """From the end of one line to the start of the next."""
    return min(at + (2 if peek(at, end) == CR and peek(at + 1, end) == LF else 1), end)


@kernel
def count_lines(data: Any) -> tuple[int, int]:
    """The number of LFs, CRLFs and CRs, and the number of bytes up to the last."""
    base, end = bounds(data)
    count, start = 0, base
    at = line_end(start, end)
    while at < end:
        count, start = count + 1, next_line(at, end)
        at = line_end(start, end)
    return count, start - base
