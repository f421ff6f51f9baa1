"""How large blocks are. No output depends on these values, and the tests vary them to prove it."""

BLOCK_ROWS = 14 << 10
BLOCK_BYTES = 12 << 20
BLOCK_SECONDS = 0.01
# How much a reader takes from a file at a time.
READ_BYTES = 1 << 20
_GROWTH = 8


class Sizer:
    """The number of rows for the next block: one at first, then as many as fit in the time and the bytes."""

    def __init__(self) -> None:
        self.rows = 1
        self.seconds, self.most = BLOCK_SECONDS, BLOCK_ROWS

    def update(self, rows: int, nbytes: int, seconds: float = 0.0) -> None:
        """Learn from a block that was just made."""
        by_bytes = rows * BLOCK_BYTES // max(nbytes, 1)
        by_time = int(rows * self.seconds / max(seconds, 1e-9))
        self.rows = max(1, min(self.rows * _GROWTH, by_bytes, by_time, self.most, BLOCK_ROWS))
