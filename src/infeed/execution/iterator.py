"""The iterator of a dataset."""

import threading
from collections.abc import Generator, Iterator, Mapping
from functools import partial
from operator import length_hint
from typing import Any, Self

from infeed.block.block import Block
from infeed.block.positions import NO_POSITIONS, LazyState, Positions, State, fixed
from infeed.block.row_errors import RowError
from infeed.errors import OutOfRangeError
from infeed.execution.execution import Cursor, split_at_errors
from infeed.execution.pipeline import Pipeline
from infeed.plan.context import Context
from infeed.planner.analysis import Analysis
from infeed.planner.physical import for_iterator
from infeed.runtime.metrics.stats import Stats


def _blocks(analysis: Analysis, state: State, numpy: bool, context: Context) -> Generator[Block, None, None]:
    with context.open(for_iterator(analysis), state, numpy=numpy) as reader:
        for block in reader:
            yield from split_at_errors(block.uniform() if numpy else block.with_numpy_numbers())


class DatasetIterator(Iterator[Any]):
    """One epoch of a dataset. After a row's error has been raised, iteration can go on with the next row."""

    def __init__(self, pipeline: Pipeline, epoch: int | None = None, numpy: bool = False) -> None:
        self._numpy = numpy
        self._cursor = Cursor[Block](pipeline, "dataset iterator")
        self._cursor.begin_epoch(epoch)
        self._lock = threading.RLock()
        self._gives_batches = pipeline.plan.batch_size is not None or pipeline.plan.kind == "rebatch"
        self._start(None)

    def _start(self, state: State, again: bool = False) -> None:
        """Nothing runs until the first row is asked for."""
        self._mark: LazyState = fixed(state)
        self._rows: Iterator[Any] = iter(())
        self._positions: Positions = NO_POSITIONS
        self._count = 0
        self._cursor.open(partial(_blocks, self._cursor.analysis, state, self._numpy), state is not None, again)

    def __next__(self) -> Any:
        for row in self._rows:
            return row
        with self._lock:
            row = next(self._rows, _NO_ROW)
            row = self._next_block() if row is _NO_ROW else row
        if type(row) is RowError:
            # Someone may keep the error, whose traceback must not keep this iterator's threads.
            del self
            raise row.release()
        return row

    def get_next(self) -> Any:
        """As `next`, but raises `OutOfRangeError` at the end."""
        for row in self:
            return row
        raise OutOfRangeError("the dataset has no more elements")

    def _next_block(self) -> Any:
        self._mark, self._count = self._delivered(), 0
        try:
            block = self._cursor.execution.next()
            rows = None if block is None else block.rows() if self._gives_batches else block.separate_rows()
        except BaseException:
            # An interrupt has ended the streams. Asking again must go on from here, not look like the end.
            self._start(self._mark(), again=True)
            raise
        if block is None or rows is None:
            raise StopIteration
        remaining = iter(rows)
        first = next(remaining)
        self._rows, self._positions, self._count = remaining, block.positions, len(rows)
        return first

    def _delivered(self) -> LazyState:
        return self._positions.mark(self._count - length_hint(self._rows) - 1) if self._count else self._mark

    def state_dict(self) -> dict[str, str]:
        """The position after the last row delivered, as a dict with one JSON string."""
        return self._cursor.save(position=self._delivered()())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. The dataset's later epochs follow the saved one."""
        self._start(self._cursor.load(state)["position"])

    def stats(self) -> Stats:
        """What each stage has done so far, and which limits the rate."""
        return self._cursor.execution.stats()

    def close(self) -> None:
        """End the threads and the worker processes. The state can still be saved."""
        self._mark, self._count, self._rows = self._delivered(), 0, iter(())
        self._cursor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_NO_ROW = object()
