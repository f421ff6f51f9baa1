"""Taking each value that a user's code gives, before that code runs again and perhaps reuses its buffers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from operator import attrgetter, countOf
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.capturing import IMMUTABLE, Capture, is_small_array, new_like, with_own_objects
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Objects, Ragged
from infeed.block.memory import HOST
from infeed.block.ownership import unshared_arrays
from infeed.block.row_errors import RowError
from infeed.block.structure import LEAF

Take = Callable[[Any], Any]
# Reading the clock costs a quarter of a tiny row. Once this many rows have been in time, some go without.
_QUICK_ROWS, _UNCHECKED_ROWS = 512, 7


def _joined(like: Array, parts: Sequence[Any], length_of_item: int) -> Column:
    """The buffers of arrays like this one, as a column. Only vectors may differ from it in length."""
    flat = np.frombuffer(bytearray().join(parts), like.dtype)
    if like.ndim == 1:
        sizes = np.fromiter(map(len, parts), np.int64, len(parts)) // length_of_item
        if (sizes != like.size).any():
            return Ragged.packed(flat, sizes[:, None])
    return Dense(flat.reshape(len(parts), *like.shape))


def column_of_small_arrays(values: Sequence[Any]) -> Column | None:
    """Return a copy of values that all exist already, if they are small arrays of one kind."""
    if not is_small_array(like := values[0]) or set(map(type, values)) != {np.ndarray}:
        return None
    for name in ("dtype", "shape" if like.ndim > 1 else "ndim"):
        if countOf(map(attrgetter(name), values), getattr(like, name)) < len(values):
            return None
    try:
        return _joined(like, values, 1)
    except TypeError:  # One is not contiguous.
        return None


class BatchCapacity(NamedTuple):
    """The most that may be set aside in one piece for rows that are going to be stacked."""

    rows: int = 0
    nbytes: int = 0
    # They go straight to a built-in operator, so nobody would see their own types.
    numpy: bool = False


class _BatchBuffers:
    """Room for `rows` rows, in which each large field's values lie end to end, so that batches are views."""

    def __init__(self, rows: int, most_bytes: int) -> None:
        self._rows, self._most_bytes = rows, most_bytes
        self._buffers: list[Array] = []
        self._row, self._field = -1, 0

    def take_row(self, take: Take, value: Any) -> Any:
        self._row, self._field = self._row + 1, 0
        return take(value)

    def room(self, array: Array) -> Array:
        if self._row == 0 and self._rows * array.nbytes <= self._most_bytes:
            self._most_bytes -= self._rows * array.nbytes
            self._buffers.append(HOST.empty(self._rows * array.size, array.dtype).reshape(-1, *array.shape))
        field, self._field = self._field, self._field + 1
        if field < len(self._buffers):
            room: Array = self._buffers[field][self._row]
            if room.dtype == array.dtype and room.shape == array.shape:
                return room
        return new_like(array)


class Results:
    """Rows, and a `RowError` for each that failed.

    `take` makes a row of a value; None means `capture`. A list goes through `from_list` before that.
    `given` has the rows that the values were made from.
    """

    def __init__(
        self, take: Take | None, stage: str, from_list: Take | None = None, given: Block | None = None
    ) -> None:
        self._objects: list[Any] = []
        self._capture = Capture(False, objects=self._objects)
        self._take, self._stage, self._from_list = take or self._capture.take, stage, from_list
        self._captures, self._given = take is None, given
        # Whether to look for arrays that need no copy. It stops at the first value that has none.
        self._adopts = self._captures
        self.rows: list[Any] = []
        # While all the values are small arrays like this one, only their bytes are kept: that is far quicker.
        self._like: Array | None = None
        self._bytes: list[bytes] = []

    @cached_property
    def _given_objects(self) -> set[int]:
        """The ids of the objects in the rows that the function gets, which it may hand on."""
        columns = (
            [c for c in self._given.columns if isinstance(c, Objects) and not c.text] if self._given else []
        )
        return {id(value) for column in columns for value in column.array}

    def __len__(self) -> int:
        return len(self.rows) + len(self._bytes)

    def expect(self, rows: int, room: BatchCapacity) -> None:
        """Prepare for at most this many rows."""
        self._capture.numpy = room.numpy
        if self._captures and rows <= room.rows and rows * LARGE_ROW_BYTES <= room.nbytes:
            buffers, take = _BatchBuffers(rows, room.nbytes), self._take
            self._capture.room, self._take = buffers.room, partial(buffers.take_row, take)
            self._adopts = False

    def extend(self, values: Iterator[Any], deadline: float) -> bool:
        """Take values until the deadline, and say whether they ended first. Their exception passes through."""
        ended = self._extend_bytes(values, deadline) if self._captures and not self.rows else None
        return self._extend_rows(values, deadline) if ended is None else ended

    def _extend_rows(self, values: Iterable[Any], deadline: float) -> bool:
        self._spell_out()
        append, take, from_list, now = self.rows.append, self._take, self._from_list, perf_counter
        ready, objects = IMMUTABLE if self._captures else (), self._objects
        for value in values:
            if self._adopts:
                held = [value]
                del value
                self._capture.unshared = unshared = unshared_arrays(held)
                value, self._adopts = held.pop(), bool(unshared)
            try:
                if type(value) is list and from_list:
                    value = from_list(value)
                append(value if type(value) in ready else take(value))
            except Exception as error:
                append(RowError(error, self._stage))
            # The next call can then have this memory, which is in the cache.
            del value
            if objects:
                self.rows[-1] = with_own_objects(self.rows[-1], objects, self._given_objects)
            if now() > deadline:
                return False
        return True

    def _extend_bytes(self, values: Iterator[Any], deadline: float) -> bool | None:
        """As `extend`, but None once a value has turned out to be of another kind."""
        append, now, array = self._bytes.append, perf_counter, np.ndarray
        dtype = shape = None
        unchecked = 0
        for value in values:
            if not (
                type(value) is array
                and value.dtype is dtype
                and (value.shape == shape if shape else value.ndim == 1)
            ):
                if self._bytes or not is_small_array(value):
                    # Handed over without a reference left here, which would make it look shared.
                    held = [value]
                    del value
                    return None if self._extend_rows((held.pop() for _ in [0]), deadline) else False
                self._like, dtype, shape = value.copy(), value.dtype, value.shape if value.ndim > 1 else None
            append(value.tobytes())
            if unchecked:
                unchecked -= 1
            elif now() > deadline:
                return False
            elif len(self._bytes) > _QUICK_ROWS:
                unchecked = _UNCHECKED_ROWS
        return True

    def append(self, row: Any) -> None:
        self._spell_out()
        self.rows.append(row)

    def _spell_out(self) -> None:
        if self._bytes:
            self.rows, self._bytes = list(self._column().rows()), []

    def _column(self) -> Column:
        assert self._like is not None
        return _joined(self._like, self._bytes, self._like.itemsize)

    def block(self, origins: Indices) -> Block:
        """The rows so far, of which this object lets go. There may be more origins than rows."""
        origins = origins[: len(self)]
        block = Block(LEAF, [self._column()], origins) if self._bytes else Block.of_rows(self.rows, origins)
        self.rows, self._bytes = [], []
        return block
