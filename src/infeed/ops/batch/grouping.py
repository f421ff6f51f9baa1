"""Cutting an input into consecutive groups of rows.

An error row takes no place in a group: it goes out alone, ahead of the group that it would have been in,
so that no good row is lost with it. The state is the input's state before the next group, that group's
turn in the cycle of sizes, and the error rows that have gone ahead of it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block, rows_from
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.block.row_errors import RowError
from infeed.block.stacking import BadRow
from infeed.ops.batch.collate import affordable, worth_a_view
from infeed.ops.batch.delivered_errors import DeliveredErrors
from infeed.ops.map.calling import IN_FUNCTIONS
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator
from infeed.plan.stream import Reader, Stream

# Gets good rows, the sizes of their groups, and the position after each group. May raise `BadRow`.
Emit = Callable[[Block, Indices, Positions], Block]


def with_errors(context: Context, row: Block, error: Exception, *, marks_lost_rows: bool = False) -> Block:
    """Return a one-row block, failed with one of infeed's own errors."""
    row_error = RowError(error, context.metrics.name, marks_lost_rows=marks_lost_rows, internal=True)
    row_error.locate(row.origins[0], context.run.labels)
    return Block.of_rows([row_error], row.origins, row.positions)


class GroupingNode(Operator):
    """An operator that cuts its input's rows into consecutive groups."""

    drop_remainder: bool = False
    # Set by `lower`: the values of `Options.deterministic` under which error rows are known by their keys.
    keyed_under: tuple[bool, ...] = ()

    @property
    def takes_numpy(self) -> bool:
        """Whether it turns the rows into arrays, so that nobody sees their own types."""
        return False

    def lower(self) -> Node:
        return self.replace(keyed_under=tuple(filter(partial(_known_by_key, self.input), (False, True))))

    def grouped(self, context: Context, state: State, source: Node, sizes: Sequence[int], emit: Emit) -> Stream:
        """Yield what `emit` makes of the groups of `source`, whose `sizes` form a cycle."""
        return _Grouping(self, context, sizes, emit, state).stream(source)


class _Grouping:
    def __init__(self, node: GroupingNode, context: Context, sizes: Sequence[int], emit: Emit, state: State):
        self._context, self._sizes, self._smallest = context, np.array(sizes), min(sizes)
        self._drop_remainder, self._numpy, self._emit = node.drop_remainder, node.takes_numpy, emit
        must_repeat = context.replayed or context.requires_determinism
        saved: list[Any] = state or [None, 0, 0]
        self._input_state, self._turn, delivered = saved
        self._mark: LazyState = fixed(self._input_state)
        self._errors = DeliveredErrors(delivered, must_repeat or context.deterministic not in node.keyed_under)
        self._held: list[Block] = []
        self._count = 0
        # Counts groups, not rows.
        self._sizer = context.sizer()

    def stream(self, source: Node) -> Stream:
        context, size = self._context, self._smallest * (len(self._sizes) == 1)
        context = context._replace(replayed=context.replayed or self._errors.counts)
        with context.open(source, self._input_state, group_rows=size, numpy=self._numpy) as reader:
            self._mark = reader.mark
            while True:
                failed = self._gather(reader)
                if failed is None:
                    ended = self._count < self._sizes[self._turn]
                    if ended and (self._drop_remainder or not self._count):
                        return
                    block, is_error_row = self._groups(reader.mark)
                    if not is_error_row:
                        yield block
                        continue
                    failed = block
                if self._errors.is_new(failed):
                    yield failed.at(_error_row_position(self._mark, self._turn, self._errors.mark()))

    def _next_sizes(self, count: int) -> Indices:
        if len(self._sizes) == 1:
            return self._sizes.repeat(count)
        return np.resize(np.roll(self._sizes, -self._turn), count)

    def _gather(self, reader: Reader) -> Block | None:
        """Hold enough rows for a group, or all that are left; or stop at an error row and return it."""
        size = int(self._sizes[self._turn])
        wanted = size * self._sizer.rows
        while self._count < size and (block := reader.peek(wanted - self._count)):
            if self._held and worth_a_view(block):
                block = block.slice(0, size - self._count)
            block = block.first_run()
            reader.advance(len(block))
            if block.row_errors is not None:
                return block
            self._held.append(block)
            self._count += len(block)
        return None

    def _groups(self, read_so_far: LazyState) -> tuple[Block, bool]:
        """The groups that the held rows make, or a row of the first group that turns out to be failed."""
        rows = Block.join(self._held)
        sizes = self._next_sizes(min(self._sizer.rows, self._count // self._smallest))
        sizes = sizes[: sizes.cumsum().searchsorted(self._count, "right")]
        short = not len(sizes)
        if short:
            sizes = np.array([self._count])
        sizes = sizes[: affordable(rows, sizes)]
        while True:
            ends = sizes.cumsum()
            inner = Positions.of(lambda _: read_so_far(), 1) if short else rows.positions.take(ends - 1)
            positions = _group_positions(inner, len(sizes), self._turn, len(self._sizes), self._errors.later())
            seconds = IN_FUNCTIONS.seconds
            try:
                block = self._emit(rows.slice(0, int(ends[-1])), sizes, positions)
                break
            except BadRow as bad:
                self._sizer.rows = 1
                if bad.index < sizes[0]:
                    self._hold(rows.slice(0, bad.index), rows.slice(bad.index + 1, len(rows)))
                    return with_errors(self._context, rows.slice(bad.index, bad.index + 1), bad.error), True
                sizes = sizes[: ends.searchsorted(bad.index, "right")]
        self._sizer.update(len(sizes), block.nbytes, IN_FUNCTIONS.seconds - seconds)
        self._hold(*rows_from(self._held, int(ends[-1])))
        self._mark, self._turn = inner.mark(len(sizes) - 1), (self._turn + len(sizes)) % len(self._sizes)
        self._errors.begin_group()
        return block, False

    def _hold(self, *blocks: Block) -> None:
        self._held = [block for block in blocks if len(block)]
        self._count = sum(map(len, blocks))


def _known_by_key(plan: Node, deterministic: bool) -> bool:
    """Whether rows may be reordered, and none is then made from its neighbours or by its place."""
    reordered: set[Node] = set()
    for node in plan.walk():
        own = getattr(node, "deterministic", None)
        unordered = getattr(node, "parallelism", None) and not (deterministic if own is None else own)
        if unordered or not reordered.isdisjoint(node.inputs):
            reordered.add(node)
    return bool(reordered) and all(node.is_shardable and node.batch_size is None for node in reordered)


def _group_positions(inner: Positions, count: int, turn: int, cycle: int, raised: State) -> Positions:
    return Positions.of(lambda group: [inner.after(group), (turn + group + 1) % cycle, raised], count)


def _error_row_position(mark: LazyState, turn: int, raised: LazyState) -> Positions:
    return Positions.of(lambda _: [mark(), turn, raised()], 1)
