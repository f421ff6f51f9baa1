"""A seekable file over ranges that are fetched ahead and in parallel.

Reads that follow on from one another form a sequential read, which has a queue of adjoining ranges. Any other
read starts a new one, and fetches only what it asks for; its window then grows with the bytes read along it.
So a reader that jumps wastes little, and one that takes turns between places, as Parquet's does between
columns, is served ahead at each. All the open files of a process share one allowance of memory.
"""

import functools
import io
import weakref
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from infeed.io import fetching
from infeed.runtime.budget import default_ram_budget
from infeed.runtime.owner import OWNER

LARGEST_RANGE = 4 << 20
SMALLEST_RANGE = 64 << 10
# It is small, so that the first rows come soon. A file of up to this size takes one request.
FIRST_RANGE = 1 << 20
FIRST_WINDOW = 8 << 20
LARGEST_WINDOW = 64 << 20
_MOST_READS = 32
_OPEN_FILES: "weakref.WeakSet[ReadAhead]" = weakref.WeakSet()


class Ranges(Protocol):
    """Fetches parts of one object."""

    async def fetch(self, start: int, stop: int) -> bytes | memoryview:
        """Exactly these bytes."""

    def close(self) -> None: ...


class _Part(NamedTuple):
    start: int
    stop: int
    data: Future[bytes | memoryview]


class _SequentialRead:
    """It began at `origin`, and its parts reach from `start` to `end`."""

    def __init__(self, position: int, window: int) -> None:
        self.parts: deque[_Part] = deque()
        self.origin, self.end, self.window = position, position, window

    @property
    def start(self) -> int:
        return self.parts[0].start if self.parts else self.end

    def extend(self, ranges: Ranges, stop: int) -> None:
        self.parts.append(_Part(self.end, stop, fetching.start(ranges.fetch(self.end, stop))))
        self.end = stop

    def drop_before(self, position: int) -> None:
        while self.parts and self.parts[0].stop <= position:
            self.parts.popleft().data.cancel()


@functools.cache
def allowance() -> int:
    """The bytes that all files together may fetch ahead. Each may also hold the ranges that it is inside."""
    return min(default_ram_budget() // 4, 256 << 20)


def _share() -> int:
    return min(allowance() // max(len(_OPEN_FILES), 1), LARGEST_WINDOW)


class ReadAhead(io.RawIOBase):
    """A file of `size` bytes that prefetches from `ranges`. A read is short only at its end, or at `stop`."""

    def __init__(self, ranges: Ranges, size: int, stop: int | None = None) -> None:
        self._ranges, self._size, self._run = ranges, size if stop is None else stop, OWNER.run
        self._is_fetched_whole = size <= FIRST_RANGE and stop is None
        # The one read last is at the end.
        self._reads: list[_SequentialRead] = []
        self._position = 0
        _OPEN_FILES.add(self)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise ValueError(f"negative position {position}")
        self._position = position
        return position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        if self.closed:
            raise ValueError("read of a closed file")
        target = memoryview(buffer).cast("B")
        first = position = self._position
        stop = min(first + len(target), self._size)
        while position < stop:
            read = self._read_at(position)
            self._request(read, position, stop)
            part = read.parts[0]
            try:
                data = memoryview(fetching.result(part.data, self._run))
            except Exception:
                self._forget(len(self._reads))
                raise
            piece = data[position - part.start : stop - part.start]
            target[position - first : position - first + len(piece)] = piece
            position += len(piece)
            if position == stop:
                read.window += stop - first
            if not self._is_fetched_whole:
                read.drop_before(position)
        self._position = position
        return position - first

    def _held(self) -> int:
        return sum(read.end - read.start for read in self._reads)

    def _read_at(self, position: int) -> _SequentialRead:
        reads = self._reads
        near = [each for each in reads if each.start <= position <= each.end]
        read = max(near, key=lambda each: each.start, default=None)
        if read:
            reads.remove(read)
        else:
            read = _SequentialRead(0 if self._is_fetched_whole else position, 0 if reads else FIRST_WINDOW)
            while len(reads) >= _MOST_READS or self._held() > _share() // 2:
                self._forget(1)
        reads.append(read)
        read.drop_before(position)
        return read

    def _request(self, read: _SequentialRead, position: int, stop: int) -> None:
        """Ask for the bytes at `position`, and for as many after them as the window and the memory allow."""
        # What lies beyond the origin of another sequential read has been read already.
        bound = min([each.origin for each in self._reads if each.origin >= stop], default=self._size)
        wanted = min(stop + read.window, bound)
        if self._is_fetched_whole and not read.parts:
            read.extend(self._ranges, self._size)
        while read.end < wanted:
            length = max(wanted - read.end, read.window, SMALLEST_RANGE)
            length = min(length, LARGEST_RANGE, length if read.parts else max(stop - position, FIRST_RANGE))
            if read.parts and self._held() + length > _share():
                break
            read.extend(self._ranges, min(read.end + length, bound))

    def _forget(self, count: int) -> None:
        for _ in range(count):
            self._reads.pop(0).drop_before(self._size)

    def close(self) -> None:
        if not self.closed:
            super().close()
            _OPEN_FILES.discard(self)
            self._forget(len(self._reads))
            self._ranges.close()
