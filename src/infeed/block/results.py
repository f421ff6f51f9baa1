"""Taking each value that a user's code gives, before that code runs again and perhaps reuses its buffers."""

from collections.abc import Callable, Iterable, Iterator
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Ragged
from infeed.block.memory import HOST
from infeed.block.row_errors import RowError
from infeed.block.structure import LEAF
from infeed.block.values import IMMUTABLE, capture, is_small_array, new_like

Take = Callable[[Any], Any]


class BatchCapacity(NamedTuple):
    """The most that may be set aside in one piece for rows that are going to be stacked."""

    rows: int = 0
    nbytes: int = 0


class _BatchBuffers:
    """Room for `rows` rows, in which each large field's values lie end to end, so that batches are views."""

    def __init__(self, rows: int, most_bytes: int) -> None:
        self._rows, self._most_bytes = rows, most_bytes
        self._buffers: list[Array] = []
        self._row, self._field = -1, 0

    def capture(self, value: Any) -> Any:
        self._row, self._field = self._row + 1, 0
        return capture(value, self._room)

    def _room(self, array: Array) -> Array:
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
    """

    def __init__(self, take: Take | None, stage: str, from_list: Take | None = None) -> None:
        self._take, self._stage, self._from_list = take or capture, stage, from_list
        self._captures = take is None
        self.rows: list[Any] = []
        # While all the values are small arrays like this one, only their bytes are kept: that is far quicker.
        self._like: Array | None = None
        self._bytes: list[bytes] = []

    def __len__(self) -> int:
        return len(self.rows) + len(self._bytes)

    def expect(self, rows: int, room: BatchCapacity) -> None:
        """There will be no more rows than this."""
        if self._captures and rows <= room.rows and rows * LARGE_ROW_BYTES <= room.nbytes:
            self._take = _BatchBuffers(rows, room.nbytes).capture

    def extend(self, values: Iterator[Any], deadline: float) -> bool:
        """Take values until the deadline, and say whether they ended first. Their exception passes through."""
        ended = self._extend_bytes(values, deadline) if self._captures and not self.rows else None
        return self._extend_rows(values, deadline) if ended is None else ended

    def _extend_rows(self, values: Iterable[Any], deadline: float) -> bool:
        self._spell_out()
        append, take, from_list, now = self.rows.append, self._take, self._from_list, perf_counter
        ready = IMMUTABLE if self._captures else ()
        for value in values:
            try:
                if type(value) is list and from_list:
                    value = from_list(value)
                append(value if type(value) in ready else take(value))
            except Exception as error:
                append(RowError(error, self._stage))
            # The next call can then have this memory, which is in the cache.
            del value
            if now() > deadline:
                return False
        return True

    def _extend_bytes(self, values: Iterator[Any], deadline: float) -> bool | None:
        """As `extend`, but None once a value has turned out to be of another kind."""
        append, now, array = self._bytes.append, perf_counter, np.ndarray
        dtype = shape = None
        for value in values:
            if not (
                type(value) is array
                and value.dtype is dtype
                and (value.shape == shape if shape else value.ndim == 1)
            ):
                if self._bytes or not is_small_array(value):
                    return None if self._extend_rows([value], deadline) else False
                self._like, dtype, shape = value.copy(), value.dtype, value.shape if value.ndim > 1 else None
            append(value.tobytes())
            if now() > deadline:
                return False
        return True

    def append(self, row: Any) -> None:
        self._spell_out()
        self.rows.append(row)

    def _spell_out(self) -> None:
        if self._bytes:
            self.rows, self._bytes = list(self._column().rows()), []

    def _column(self) -> Column:
        assert self._like is not None
        like, count = self._like, len(self._bytes)
        flat = np.frombuffer(bytearray().join(self._bytes), like.dtype)
        sizes = np.fromiter(map(len, self._bytes), np.int64, count) // like.itemsize
        if (sizes == like.size).all():
            return Dense(flat.reshape(count, *like.shape))
        return Ragged.packed(flat, sizes[:, None])

    def block(self, origins: Indices) -> Block:
        """The rows so far, of which this object lets go. There may be more origins than rows."""
        origins = origins[: len(self)]
        block = Block(LEAF, [self._column()], origins) if self._bytes else Block.of_rows(self.rows, origins)
        self.rows, self._bytes = [], []
        return block
