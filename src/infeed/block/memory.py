"""Where the bytes of blocks come from.

Fresh pages cost more to touch than to fill, so large buffers are recycled. A buffer returns to its pool
only when the last array or tensor that views it is gone, so a batch is never overwritten.
"""

import contextlib
import functools
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Array

_SMALLEST_POOLED = 1 << 18
_HUGE_PAGE = 1 << 21
_IDLE_BYTES = 192 << 20
_IDLE_BUFFERS = 6
_BETWEEN_EPOCHS_BYTES = 128 << 20
# A buffer that has suited none of this many requests is of a size that has gone out of use.
_IDLE_REQUESTS = 300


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

    def start_copy(self, work: Callable[[int, int], None], rows: int, nbytes: int) -> Callable[[], None]:
        """As `copy`, but it is complete only after a call of the result. `work` must keep its memory alive."""
        return functools.partial(work, 0, rows)


def _mapped(nbytes: int) -> mmap.mmap:
    """Pages of its own: `malloc` would keep them, in a heap for each thread, when they are freed."""
    try:
        buffer = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(f"cannot allocate {nbytes} bytes") from error
    if nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # A kernel without huge pages.
            buffer.madvise(mmap.MADV_HUGEPAGE)
    return buffer


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        # Each with the number of the request before which it came back.
        self._idle: dict[mmap.mmap, int] = {}
        self._requests = 0
        self._idle_bytes = 0
        # Filled by finalisers, which can run anywhere and so must not take the lock.
        self._returned: deque[mmap.mmap] = deque(maxlen=128)

    def allocate(self, nbytes: int) -> Array:
        if nbytes < _SMALLEST_POOLED:
            return np.empty(nbytes, np.uint8)
        # Some slack lets the next, slightly larger block fit too.
        capacity = nbytes + nbytes // 8
        capacity += -capacity % _HUGE_PAGE if capacity >= _HUGE_PAGE else 0
        buffer = self._reuse(nbytes, 2 * capacity) or _mapped(capacity)
        # Every view of the lease keeps the lease alive, since the buffer is no array.
        lease = np.frombuffer(buffer, np.uint8, nbytes)
        weakref.finalize(lease, self._returned.append, buffer).atexit = False
        return lease

    def _reuse(self, least: int, most: int) -> mmap.mmap | None:
        with self._lock:
            self._requests += 1
            self.trim(_IDLE_BUFFERS, _IDLE_BYTES)
            # The newest first: it is the likeliest to be in the CPU's cache.
            for buffer in reversed(self._idle):
                if least <= len(buffer) <= most:
                    return self._remove(buffer)
            # The new buffer takes the place of one that has been outgrown.
            for buffer in self._idle:
                if least // 2 <= len(buffer) < least:
                    self._remove(buffer)
                    break
        return None

    def _remove(self, buffer: mmap.mmap) -> mmap.mmap:
        del self._idle[buffer]
        self._idle_bytes -= len(buffer)
        return buffer

    def trim(self, always_kept: int, most_bytes: int) -> None:
        with self._lock:
            while self._returned:
                self._idle[buffer := self._returned.popleft()] = self._requests
                self._idle_bytes += len(buffer)
            while len(self._idle) > always_kept:
                oldest, since = next(iter(self._idle.items()))
                if self._requests - since >= _IDLE_REQUESTS:
                    self._remove(oldest)
                elif self._idle_bytes > most_bytes:
                    # Huge pages are several times cheaper to get again.
                    self._remove(next((each for each in self._idle if len(each) >= _HUGE_PAGE), oldest))
                else:
                    break


# glibc hands freed memory back to the system, to be faulted in again, until it has seen a large block freed.
# That would make every index array several times as dear.
MALLOC_REUSES_BYTES = 1 << 21
np.empty(MALLOC_REUSES_BYTES, np.uint8)

_POOL = _Pool()
HOST = Memory()


@functools.cache
def keep_freed_arrays() -> None:
    """Make glibc do the same for a few blocks of users' own arrays. It heeds no more than 32 MiB."""
    np.empty(31 << 20, np.uint8)


def release_idle_buffers(more_epochs: bool) -> None:
    _POOL.trim(0, _BETWEEN_EPOCHS_BYTES if more_epochs else 0)
