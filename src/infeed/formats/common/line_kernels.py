"""Quick passes over the lines of a chunk."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.jit import kernel, native
from infeed.formats.common.wire import call_function

LF, CR = b"\n\r"
_BYTE_SUM, _STRIDE = 128, 1 << 10


@native
def _memchr(_: Any, address: Any, byte: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        found = call_function(builder, "memchr", pointer.type, pointer, *arguments[1:])
        return builder.ptrtoint(found, ir.IntType(64))

    return types.int64(types.int64, types.int32, types.int64), build


@kernel
def find(data: Any, byte: int, start: int) -> int:
    """Where the byte next comes, or the length of `data`."""
    base = np.int64(data.ctypes.data)
    found = _memchr(base + start, byte, len(data) - start)
    return found - base if found else len(data)


@kernel
def count_lines(data: Any) -> int:
    """The number of LFs, CRLFs and CRs."""
    count = 1 if len(data) and (data[-1] == LF) | (data[-1] == CR) else 0
    # Sums that fit a byte and no branch, so that the loop is vectorised.
    for start in range(0, len(data) - 1, _BYTE_SUM):
        following = data[start + 1 : start + 1 + _BYTE_SUM]
        here, part = data[start:], np.uint8(0)
        for index in range(len(following)):
            part = np.uint8(part + ((here[index] == LF) | ((here[index] == CR) & (following[index] != LF))))
        count += int(part)
    return count


@kernel
def after_last_line(data: Any) -> int:
    """The offset after the last line end, or 0."""
    end = len(data)
    # `find` is far quicker along a long line, but only goes forwards.
    while (
        end > _STRIDE and min(find(data[:end], LF, end - _STRIDE), find(data[:end], CR, end - _STRIDE)) == end
    ):
        end -= _STRIDE
    while end and data[end - 1] != LF and data[end - 1] != CR:
        end -= 1
    return end
