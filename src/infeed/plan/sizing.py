"""How large blocks are. No output depends on these values, and the tests vary them to prove it."""

BLOCK_ROWS = 14 << 10
BLOCK_BYTES = 12 << 20
# Blocks are smaller where the memory budget would not hold this many for each open stream.
BLOCKS_IN_BUDGET = 8
LEAST_BLOCK_BYTES = 1 << 12
BLOCK_SECONDS = 0.01
# How much a reader takes from a file at a time.
READ_BYTES = 1 << 20
# A block may be this many times too large, so as to hold a whole batch.
STRETCH = 3
# A batch that someone keeps holds on to the buffer that it is a view of.
BATCHES_IN_BUFFER = 8
_GROWTH = 8


class Sizer:
    """The number of rows for the next block: one at first, then as many as fit in the time and the bytes."""

    def __init__(self, nbytes: int) -> None:
        self.rows, self.nbytes = 1, nbytes
        self.seconds, self.least, self.most = BLOCK_SECONDS, 1, BLOCK_ROWS

    def update(self, rows: int, nbytes: int, seconds: float = 0.0) -> None:
        """Learn from a block that was just made."""
        by_bytes = rows * self.nbytes // max(nbytes, 1)
        by_time = max(int(rows * self.seconds / max(seconds, 1e-9)), self.least)
        self.rows = max(1, min(self.rows * _GROWTH, by_bytes, by_time, self.most, BLOCK_ROWS))

    def whole_groups(self, start: int, size: int) -> int:
        """Return about `rows`, so that a block from `start` on ends with a whole batch, which can be a view."""
        if not size or STRETCH * self.rows < size or self.most < size:
            return self.rows
        return max(self.rows - (start + self.rows) % size, size - start % size)
