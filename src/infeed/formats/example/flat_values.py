"""From the values of many rows, end to end in one array, to a column. Bytes values are objects."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from infeed.block.arrays import Array, Indices, object_array
from infeed.block.columns import Column, Dense, Objects, Ragged
from infeed.block.spec import Shape


class BadRows(Exception):
    """These rows of a block cannot be parsed, for these reasons."""

    def __init__(self, reasons: dict[int, str]) -> None:
        self.reasons = reasons


def refuse(bad: Array, reason: Callable[[int], str], counts: Indices | None = None) -> None:
    """Raise `BadRows` if `bad` marks a row; or, with `counts`, one of a row's `counts[row]` items."""
    if bad.any():
        items = np.flatnonzero(bad)
        rows = items if counts is None else counts.cumsum().searchsorted(items, "right")
        rows, firsts = np.unique(rows, return_index=True)
        raise BadRows(dict(zip(rows.tolist(), map(reason, items[firsts].tolist()), strict=True)))


def sums(values: Indices, counts: Indices) -> Indices:
    """Return the sum of each run of `counts[i]` values."""
    totals = np.concatenate([[0], values.cumsum()])
    result: Indices = np.diff(totals[counts.cumsum()], prepend=0)
    return result


def grouped(items: Array, counts: Indices) -> Array:
    """Return an object array with a view of each run of `counts[i]` items."""
    return object_array([items[start:stop] for start, stop in pairwise([0, *counts.cumsum().tolist()])])


def shapes_of(shape: Shape, sizes: Indices) -> Indices:
    """Return the shape of each row, with its entry of `sizes` for the unknown size."""
    shapes = np.empty((len(sizes), len(shape)), np.int64)
    for axis, size in enumerate(shape):
        shapes[:, axis] = sizes if size is None else size
    return shapes


def arrays_of(flat: Array, shapes: Indices) -> Array:
    """Return an object array with a view of each row."""
    runs = grouped(flat, shapes.prod(axis=1))
    return runs if shapes.shape[1] == 1 else object_array(list(map(np.reshape, runs, shapes.tolist())))


def varying(flat: Array, shapes: Indices) -> Column:
    """Return a column of rows of rank 1 or more, each with its own shape."""
    return Objects(arrays_of(flat, shapes)) if flat.dtype.hasobject else Ragged.packed(flat, shapes)


def uniform(flat: Array, count: int, shape: tuple[int, ...]) -> Column:
    """Return a column of rows of one shape."""
    rows = flat.reshape(count, *shape)
    if not flat.dtype.hasobject:
        return Dense(rows)
    return Objects(list(rows)) if shape else Objects(rows, text=True)


def flattened(column: Column) -> tuple[Array, Indices]:
    """Return the values of a variable-length feature's column, and the number in each row."""
    if isinstance(column, Ragged):
        return column.gathered(), column.items
    return np.concatenate(list(column.array)), np.fromiter(map(len, column.array), np.int64)
