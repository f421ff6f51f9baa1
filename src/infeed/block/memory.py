"""Where the bytes of blocks come from.

Fresh pages cost more to touch than to fill, so large buffers are recycled. A buffer returns to its pool
only when the last array or tensor that views it is gone, so a batch is never overwritten.
"""

import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Array, address_of

_SMALLEST_POOLED = 1 << 16
_ALIGNMENT = 64
_IDLE_BYTES = 64 << 20
_IDLE_BUFFERS = 6


class Memory:
    """Allocates buffers and runs copies. The runtime's subclass spreads large copies over threads."""

    def __init__(self, allocate: Callable[[int], Array] | None = None) -> None:
        self._allocate = allocate or _POOL.allocate

    def empty(self, count: int, dtype: np.dtype[Any] | type = np.uint8) -> Array:
        """An uninitialised 1-D array."""
        return self._allocate(count * np.dtype(dtype).itemsize).view(dtype)

    def copy(self, work: Callable[[int, int], None], rows: int, nbytes: int, parallel: bool | None) -> None:
        """Call `work(start, stop)` on ranges that cover `rows`; `parallel=None` decides by `nbytes`."""
        work(0, rows)


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._idle: list[Array] = []
        # Filled by finalisers, which can run anywhere and so must not take the lock.
        self._returned: deque[Array] = deque(maxlen=32)

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _SMALLEST_POOLED:
            return np.empty(nbytes, np.uint8)
        buffer = self._reuse(nbytes)
        if buffer is None:
            # Some slack lets the next, slightly larger block fit too.
            raw = np.empty(nbytes + nbytes // 8 + _ALIGNMENT, np.uint8)
            buffer = raw[-address_of(raw) % _ALIGNMENT :]
        # Through the memoryview, views of the lease keep the lease alive and not just the buffer.
        lease = np.frombuffer(buffer.data, np.uint8, nbytes)
        weakref.finalize(lease, self._returned.append, buffer).atexit = False
        return lease

    def _reuse(self, nbytes: int) -> Array | None:
        with self._lock:
            self.trim(_IDLE_BUFFERS)
            # The newest first: it is the likeliest to be in the CPU's cache.
            for index in reversed(range(len(self._idle))):
                if nbytes <= len(self._idle[index]) <= 2 * nbytes:
                    return self._idle.pop(index)
        return None

    def trim(self, always_kept: int) -> None:
        with self._lock:
            while self._returned:
                self._idle.append(self._returned.popleft())
            held = sum(map(len, self._idle))
            while held > _IDLE_BYTES and len(self._idle) > always_kept:
                held -= len(self._idle.pop(0))


_POOL = _Pool()
HOST = Memory()


def release_idle_buffers() -> None:
    _POOL.trim(0)
