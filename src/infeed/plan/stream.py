"""Streams of blocks, and the reader through which one stage pulls from another.

A stream is a generator of blocks. It starts from a state, gives every row the position from which the
next row would follow, reports a failed row as an error row, and frees what it holds when it is closed.
An exception that it raises ends the iteration.
"""

from collections.abc import Generator, Iterator
from time import perf_counter
from typing import Protocol, Self

from infeed.block.block import Block
from infeed.block.positions import LazyState
from infeed.plan.metrics import ACCOUNTED, RECORDERS, Metrics, Span, record

Stream = Generator[Block, None, None]


class Cancelled(BaseException):
    """Unwinds a thread whose iterator was closed. It is no Exception, so no stage takes it for an error."""


class Closable(Protocol):
    """Says whether the iterator has been closed, so that a reader can stop."""

    closed: bool


class Reader:
    """Hands out a stream's rows in pieces of the caller's choice, never empty, and times the stream.

    One thread at a time may use it. `mark` is the position after the last row handed out.
    """

    __slots__ = ("_block", "_offset", "_run", "_stream", "mark", "metrics")

    def __init__(self, stream: Stream, start: LazyState, metrics: Metrics, run: Closable) -> None:
        self._stream, self._run = stream, run
        self._block: Block | None = None
        self._offset = 0
        self.mark = start
        self.metrics = metrics

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Block]:
        while (block := self._current()) is not None:
            block = block.slice(self._offset, len(block))
            self.advance(len(block))
            yield block

    def close(self) -> None:
        self._block = None
        self._stream.close()

    def _current(self) -> Block | None:
        if self._run.closed:
            raise Cancelled
        if self._block is None:
            metrics, accounted, start = self.metrics, ACCOUNTED.seconds, perf_counter()
            self._block = block = next(filter(None, self._stream), None)
            self._offset = 0
            elapsed = perf_counter() - start
            metrics.elapsed += elapsed
            metrics.busy += elapsed + accounted - ACCOUNTED.seconds
            ACCOUNTED.seconds = accounted + elapsed
            if block is not None:
                metrics.rows += len(block.origins)
                metrics.nbytes += block.nbytes
            if RECORDERS:
                record(Span(metrics.name, "block", start, elapsed, len(block or ())))
        return self._block

    def peek(self, limit: int | None = None) -> Block | None:
        """Return what `read` would return, without consuming it."""
        block = self._current()
        if block is None:
            return None
        return block.slice(self._offset, len(block) if limit is None else self._offset + limit)

    def read(self, limit: int | None = None) -> Block | None:
        """Return the next rows, at most `limit` and at most what one block holds; None at the end."""
        rows = self.peek(limit)
        if rows is not None:
            self.advance(len(rows))
        return rows

    def advance(self, count: int) -> None:
        """Consume the first `count` rows, at least one, that `peek` showed."""
        assert self._block is not None
        self._offset += count
        self.mark = self._block.positions.mark(self._offset - 1)
        if self._offset == len(self._block):
            self._block = None

    def replay(self, limit: int) -> Block:
        """Read rows again that a saved state has read before."""
        block = self.read(limit)
        if block is None:
            raise ValueError(f"the state does not fit the data: {self.metrics.name} ends earlier than it did")
        for row_error in block.error_map().values():
            # It was not there the first time, so the rows after it would be the wrong ones.
            if row_error.transient:
                raise row_error.release()
        return block
