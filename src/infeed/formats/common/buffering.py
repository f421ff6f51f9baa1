"""Reading a file in growing pieces, for formats whose records may span two reads."""

import io

import numpy as np

from infeed.block.arrays import Array
from infeed.io.opening import fill


class ReadBuffer:
    """Fills one new buffer after another, each starting with the bytes `left` unused in the last.

    `offset` is where those lie in the file. `read_size`, the advised number of new bytes, grows with each read.
    """

    def __init__(self, source: io.RawIOBase, offset: int, first_read: int, largest_read: int) -> None:
        self._source, self._largest_read = source, largest_read
        self.offset, self.read_size = offset, min(first_read, largest_read)
        self.left: Array = np.empty(0, np.uint8)

    def believed(self, needed: int, file_size: int | None) -> int:
        """Limit a length that the file states to what it can hold, or without a size to twice what has come."""
        # More than the listed size comes of an object that is stored with a `Content-Encoding`.
        rest = -1 if file_size is None else file_size - self.offset
        return min(needed, rest if rest >= len(self.left) else 2 * len(self.left))

    def read_into(self, buffer: Array) -> tuple[Array, Exception | None]:
        """Return the part of the buffer that could be filled, and the error that came after it."""
        kept = len(self.left)
        buffer[:kept] = self.left
        count, error = fill(self._source, buffer.data[kept:])
        self.left, self.read_size = buffer[: kept + count], min(4 * self.read_size, self._largest_read)
        return self.left, error

    def consume(self, count: int) -> None:
        self.left, self.offset = self.left[count:], self.offset + count
