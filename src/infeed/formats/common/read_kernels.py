"""Reading many records by offset in one call, so that the GIL is released once."""

import os
from typing import Any

from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Indices
from infeed.block.jit import kernel, native, prefetch
from infeed.formats.common.wire import call_function, load_64

_INT, _LONG = ir.IntType(32), ir.IntType(64)
_POINTER = ir.IntType(8).as_pointer()
_ROWS_AHEAD = 16
_FLAGS = os.O_RDONLY | os.O_CLOEXEC
# The columns of the table of files: the addresses of the path and of the offsets, and the sizes of the file and
# of the offsets.
PATH, OFFSETS, FILE_BYTES, OFFSET_BYTES = range(4)


@native
def _open(_: Any, path: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_function(builder, "open", _INT, builder.inttoptr(arguments[0], _POINTER), _INT(_FLAGS))

    return types.int32(types.int64), build


@native
def _close(_: Any, descriptor: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_function(builder, "close", _INT, *arguments)

    return types.int32(types.int32), build


@native
def _size_of(_: Any, descriptor: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return call_function(builder, "lseek", _LONG, arguments[0], _LONG(0), _INT(os.SEEK_END))

    return types.int64(types.int32), build


@native
def _pread(_: Any, descriptor: Any, target: Any, nbytes: Any, offset: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        descriptor, target, *rest = arguments
        return call_function(builder, "pread", _LONG, descriptor, builder.inttoptr(target, _POINTER), *rest)

    return types.int64(types.int32, types.int64, types.int64, types.int64), build


@kernel
def look_up(table: Indices, files: Indices, records: Indices, starts: Indices, edges: Indices) -> None:
    """Fill in where each record begins in its file, and the `edges` of the records when they lie end to end."""
    edges[0] = 0
    for row in range(len(files)):
        ahead = min(row + _ROWS_AHEAD, len(files) - 1)
        prefetch(table[files[ahead], OFFSETS] + 8 * records[ahead])
        offsets = table[files[row], OFFSETS]
        at, end = offsets + 8 * records[row], offsets + table[files[row], OFFSET_BYTES]
        starts[row] = load_64(at, end)
        edges[row + 1] = edges[row] + max(load_64(at + 8, end) - starts[row], 0)


@kernel
def read(table: Indices, files: Indices, starts: Indices, edges: Indices, order: Indices, target: int) -> int:
    """Read the rows in this order, each to its place after the address `target`. Neighbours share a read.

    Returns how many were read before a file failed, or had another size than the table's.
    """
    done, failed = 0, False
    while done < len(order) and not failed:
        file = files[order[done]]
        descriptor = _open(table[file, PATH])
        if descriptor < 0:
            break
        failed = _size_of(descriptor) != table[file, FILE_BYTES]
        while done < len(order) and files[order[done]] == file and not failed:
            row, count = order[done], 1
            while (
                done + count < len(order)
                and order[done + count] == row + count
                and files[row + count] == file
                and starts[row + count] - starts[row] == edges[row + count] - edges[row]
            ):
                count += 1
            at, end = edges[row], edges[row + count]
            while at < end and not failed:
                got = _pread(descriptor, target + at, end - at, starts[row] + at - edges[row])
                at, failed = at + got, got <= 0
            done += 0 if failed else count
        _close(descriptor)
    return done
