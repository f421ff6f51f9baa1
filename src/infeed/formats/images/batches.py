"""Memory for whole batches, so that tasks smaller than a batch can write their images straight into it."""

import threading
import weakref
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.memory import HOST


class BatchMemory:
    """The buffers of the batches that are being made, where a batch has `rows` rows and at most `most_bytes`.

    A copy in another process has none, since its rows are copied on their way back.
    """

    def __init__(self, rows: int = 0, most_bytes: int = 0) -> None:
        self.rows, self._most_bytes, self._lock = rows, most_bytes, threading.Lock()
        self._buffers: dict[Any, tuple[weakref.ref[Array], Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchMemory, ()

    def claim(self, field: int, start: int, count: int, row_items: int, dtype: np.dtype[Any]) -> Array | None:
        """Return the flat buffer of the batch with these rows of the stream, if their places are free."""
        if not count < self.rows or self.rows * row_items * dtype.itemsize > self._most_bytes:
            return None
        number, first = divmod(start, self.rows)
        with self._lock:
            self._buffers = {key: each for key, each in self._buffers.items() if each[0]() is not None}
            known = self._buffers.get(key := (field, number, row_items, dtype))
            if known is None or (buffer := known[0]()) is None:
                buffer = HOST.empty(self.rows * row_items, dtype)
                known = self._buffers[key] = weakref.ref(buffer), np.ones(self.rows, bool)
            # Rows can be asked for twice, as when they are read by index.
            is_free = known[1][first : first + count]
            if is_free.sum() < count:
                return None
            is_free[:] = False
        return buffer
