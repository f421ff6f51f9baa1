"""Windows that slide over consecutive rows.

An error row takes no place in a window: it goes out alone, as soon as it is read. The state is the input's
state before the rows that later windows need, how many good rows to pass over from there, and how many error
rows since then have gone out.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.block import Block, rows_from
from infeed.block.positions import LazyState, Positions, State
from infeed.block.spec import DatasetSpec, Spec, map_spec
from infeed.ops.batch.batch import group_count, numbered
from infeed.ops.batch.collate import Stack
from infeed.ops.batch.in_place import collated, copies, fetched, spread
from infeed.ops.map.calling import IN_FUNCTIONS
from infeed.ops.window.windows import Windows, WindowStream, Wrap
from infeed.plan.context import Context, Scope
from infeed.plan.node import Fetch, Operator, Properties, SpecOf
from infeed.plan.stream import Stream

# A row in a window costs an index and an origin, besides its values.
_ROW_OVERHEAD = 40


class Sliding(Operator):
    """A window begins every `shift` rows, and has up to `size` rows that are `stride` apart."""

    size: int
    shift: int
    stride: int = 1
    drop_remainder: bool = False

    def arguments(self) -> dict[str, Any]:
        return {
            "size": self.size,
            "shift": self.shift,
            "stride": None if self.stride == 1 else self.stride,
            "drop_remainder": self.drop_remainder or None,
        }

    @property
    def span(self) -> int:
        """The number of input rows from a full window's first to its last."""
        return (self.size - 1) * self.stride + 1

    def count(self, rows: int, full: bool) -> int:
        """Return the number of windows, or of full ones, in this many rows."""
        return group_count(max(rows - self.span + 1, 0) if full and rows >= 0 else rows, self.shift, False)

    def sizes(self, starts: Indices, rows: int) -> Indices:
        return np.minimum(-((starts - rows) // self.stride), self.size)

    def properties(self) -> Properties:
        source = self.input
        return Properties(self.count(source.cardinality, self.drop_remainder), indexable=source.indexable)

    def row_maker(self, context: Context) -> Callable[[Windows], Block]:
        """Return a function that makes a row of each window."""
        raise NotImplementedError

    def windows(self, context: Context, state: State, drops: bool = False) -> WindowStream:
        return _Slide(self, context).stream(state, drops)

    def stream(self, context: Context, state: State) -> Stream:
        with Scope() as scope, closing(self.windows(context, state)) as items:
            rows_of = self.row_maker(context._replace(scope=scope))
            for item in items:
                yield item if isinstance(item, Block) else rows_of(item).at(item.positions)

    def index(self, context: Context) -> Fetch:
        fetch_rows, rows_of = self.input.index(context._replace(numpy=False)), self.row_maker(context)

        def make(rows: Block, sizes: Indices) -> Block:
            return rows_of(Windows(rows, starts_of(sizes), sizes))

        def fetch(numbers: Indices) -> Block:
            sizes = self.sizes(starts := numbers * self.shift, self.input.cardinality)
            return fetched(fetch_rows, spread(starts, sizes, self.stride), sizes, make, overlap=True)

        return fetch


class Window(Sliding):
    kind = "window"

    wrap: Wrap
    # The input's spec, if the plan tells it.
    static: Spec | None

    def spec(self, of: SpecOf) -> Spec:
        return map_spec(DatasetSpec, of(self.input))

    def row_maker(self, context: Context) -> Callable[[Windows], Block]:
        return lambda windows: Block.join(
            [each.datasets(self.wrap, self.static, [], by_field=True) for each in windows.alike()]
        )


class SlidingBatch(Sliding):
    kind = "batch"

    collate: Stack

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **self.collate.arguments()}

    @property
    def user_function(self) -> Any:
        return getattr(self.collate, "function", None)

    def properties(self) -> Properties:
        return super().properties()._replace(batch_size=self.size)

    def spec(self, of: SpecOf) -> Spec:
        return self.collate.spec(of(self.input), self.size if self.drop_remainder else None)

    def row_maker(self, context: Context) -> Callable[[Windows], Block]:
        collate = numbered(self.collate, self.draw_number)
        return lambda windows: collated(context, collate, copies(windows.rows, windows.indices), windows.sizes)


class _Slide:
    def __init__(self, node: Sliding, context: Context) -> None:
        self._node, self._context = node, context
        self._sizer = context.sizer()
        # The good rows since `_mark`. The next window begins after `_gap` of them.
        self._held: list[Block] = []
        self._count = self._gap = 0
        self._mark: LazyState = lambda: None
        # For each error row since `_mark`, the number of held rows before it.
        self._errors: list[int] = []

    def stream(self, state: State, drops: bool) -> WindowStream:
        node = self._node
        input_state, self._gap, delivered = state or (None, 0, 0)
        context = self._context._replace(replayed=True, order_log=None)
        with context.open(node.input, input_state, drops=drops) as reader:
            self._mark = reader.mark
            while block := reader.peek():
                reader.advance(len(block := block.first_run()))
                if block.row_errors is None:
                    self._hold(block)
                    yield from self._windows(full=True)
                    continue
                self._errors.append(self._count)
                if delivered:
                    delivered -= 1
                else:
                    yield block.at(_error_position(self._mark, self._gap, len(self._errors)))
        yield from self._windows(node.drop_remainder)

    def _hold(self, block: Block) -> None:
        self._held.append(block)
        self._count += len(block)
        if passed := min(self._gap, self._count):
            self._drop(passed, Block.join(self._held).positions)
            self._gap -= passed

    def _drop(self, count: int, positions: Positions) -> None:
        self._mark, self._held = positions.mark(count - 1), rows_from(self._held, count)
        self._count -= count
        self._errors = [place - count for place in self._errors if place >= count]

    def _windows(self, full: bool) -> Iterator[Windows]:
        node = self._node
        while count := min(node.count(self._count, full), self._sizer.rows):
            rows, starts = Block.join(self._held), np.arange(count) * node.shift
            sizes = node.sizes(starts, len(rows))
            # A position stays within its window, since error rows beyond it have not gone out.
            ends = np.minimum(starts + min(node.shift, node.span), len(rows))
            positions = _positions(rows.positions, ends, starts + node.shift - ends, np.array(self._errors))
            seconds = IN_FUNCTIONS.seconds
            yield Windows(rows, starts, sizes, node.stride, positions)
            nbytes = int(sizes.sum()) * (rows.nbytes // len(rows) + _ROW_OVERHEAD)
            self._sizer.update(count, nbytes, IN_FUNCTIONS.seconds - seconds)
            passed = min(count * node.shift, len(rows))
            self._drop(passed, rows.positions)
            self._gap = count * node.shift - passed


def _positions(inner: Positions, ends: Indices, gaps: Indices, errors: Indices) -> Positions:
    def state_after(window: int) -> State:
        end = int(ends[window])
        return [inner.after(end - 1), int(gaps[window]), int((errors >= end).sum())]

    return Positions.of(state_after, len(ends))


def _error_position(mark: LazyState, gap: int, errors: int) -> Positions:
    return Positions.of(lambda _: [mark(), gap, errors], 1)
