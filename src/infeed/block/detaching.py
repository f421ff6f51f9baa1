"""Freeing rows from the larger buffers that they came in, for whoever keeps them for long."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Array, address_of, object_array
from infeed.block.columns import Column, Objects, Ragged, is_large

# A row of this size is a fair part of its block.
_KEPT_WHOLE = 1 << 18
# A row may keep a buffer this many times its size.
_SLACK = 1.25


def separate_rows(column: Column) -> Sequence[Any]:
    rows = column.rows()
    if (
        isinstance(column, Objects)
        or not isinstance(rows[0], np.ndarray)
        or column.nbytes > _KEPT_WHOLE * len(rows)
    ):
        return rows
    return [row.copy() for row in rows]


def detached(column: Column) -> Column:
    """The same values, holding on to no memory but their own."""
    if isinstance(column, Objects):
        return column if column.text else Objects(_each_alone(column.array))
    if not is_large(column):
        return column.copied()
    if not isinstance(column, Ragged):
        return Objects([row.copy() for row in column.array])
    if column.is_bytes:
        return _in_own_buffers(column) or Objects(column.rows(), text=True)
    return Objects(list(column.each_copy()))


def _held_bytes(array: Array) -> int:
    return array.base.nbytes if isinstance(array.base, np.ndarray) else array.nbytes


def _alone(value: Any) -> Any:
    if type(value) is not np.ndarray:
        return value
    array = value.copy() if _held_bytes(value) > _SLACK * value.nbytes else value
    return _each_alone(array) if array.dtype == object and array.ndim == 1 else array


def _each_alone(values: Array) -> Array:
    return object_array(list(map(_alone, values))) if np.ndarray in set(map(type, values)) else values


def _arrays_in(owners: object) -> list[Array]:
    if isinstance(owners, list | tuple):
        return [array for each in owners for array in _arrays_in(each)]
    return [owners] if isinstance(owners, np.ndarray) else []


def _in_own_buffers(column: Ragged) -> Ragged | None:
    """The same bytes without a copy, if each row all but fills a buffer, as a record of megabytes does."""
    buffers = {address_of(array): array for array in _arrays_in(column.owners)}
    starts, kept = sorted(buffers), []
    for address, size in zip(column.addresses.tolist(), column.items.tolist(), strict=True):
        if not (place := bisect_right(starts, address)):
            return None
        kept.append(buffer := buffers[start := starts[place - 1]])
        if address + size > start + buffer.nbytes or _held_bytes(buffer) > _SLACK * size:
            return None
    return Ragged(column.dtype, column.addresses.copy(), column.shapes.copy(), kept, is_bytes=True)
