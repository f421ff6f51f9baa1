"""Making many `bytes` objects in one call, which is several times as quick as a loop in Python."""

from typing import Any

from numba.core import cgutils, types

from infeed.block.arrays import Indices
from infeed.block.jit import brief_kernel, native, prefetch_row

_ROWS_AHEAD = 6


@native
def _set_bytes(_: Any, values: Any, index: Any, address: Any, nbytes: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python, (values, index, address, nbytes) = context.get_python_api(builder), arguments
        value = python.bytes_from_string_and_size(builder.inttoptr(address, python.cstring), nbytes)
        with builder.if_else(is_made := cgutils.is_not_null(builder, value)) as (made, failed):
            with made:
                python.list_setitem(builder.inttoptr(values, python.pyobj), index, value)
            with failed:
                python.err_clear()
        return is_made

    return types.boolean(types.int64, types.int64, types.int64, types.int64), build


@brief_kernel
def _fill(values: int, addresses: Indices, sizes: Indices) -> bool:
    """Put the rows in the list whose address is `values`. False says that memory ran out."""
    for row in range(len(addresses)):
        if row + _ROWS_AHEAD < len(addresses):
            prefetch_row(addresses[row + _ROWS_AHEAD], sizes[row + _ROWS_AHEAD])
        if not _set_bytes(values, row, addresses[row], sizes[row]):
            return False
    return True


def bytes_rows(addresses: Indices, sizes: Indices) -> list[bytes]:
    """Return a copy of `sizes[i]` bytes at each address. Both arrays must be contiguous."""
    values = [b""] * len(addresses)
    if not _fill(id(values), addresses, sizes):
        raise MemoryError
    return values
