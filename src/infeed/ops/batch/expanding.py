"""Turning each row of an input into any number of rows.

The state is the input's state before the row that is being given out, that row's number, and how many of
its parts have gone.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Column
from infeed.block.origins import KEY, SUB, rekeyed
from infeed.block.positions import LazyState, Positions, State
from infeed.block.stacking import BadRow
from infeed.block.structure import Structure
from infeed.ops.batch.grouping import with_errors
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.stream import Reader, Stream

Parts = tuple[Structure, Sequence[Column], Indices]
# Gets good rows and the first one's number. Returns all their parts, and how many each row has.
Split = Callable[[Block, int], Parts]


def split_rows(
    context: Context, reader: Reader, split: Split, number: int = 0
) -> Iterator[tuple[Block, Parts | None, LazyState, int]]:
    """Yield runs of rows with their parts, and single error rows without; each with its mark and number."""
    limit = None
    while rows := reader.peek(limit):
        rows, before, parts = rows.first_run(), reader.mark, None
        if rows.row_errors is None:
            try:
                parts = split(rows := rows.uniform(), number)
            except BadRow as bad:
                if len(rows) > 1:
                    limit = max(bad.index, 1)
                    continue
                rows = with_errors(context, rows, bad.error, marks_lost_rows=True)
        reader.advance(len(rows))
        yield rows, parts, before, number
        number, limit = number + len(rows), limit and limit * 2


def expanded(context: Context, source: Node, state: State, split: Split) -> Stream:
    """Yield the parts that `split` makes of each row of `source`, from `state` on."""
    input_state, first, gone = state or (None, 0, 0)
    with context._replace(replayed=True).open(source, input_state, drops=True) as reader:
        for rows, parts, before, number in split_rows(context, reader, split, first):
            ends = np.ones(1, np.int64) if parts is None else parts[2].cumsum()
            positions = _positions(rows.positions, before, number, ends)
            if parts is None:
                yield rows.at(positions)
                continue
            structure, columns, counts = parts
            for start in range(gone, int(ends[-1]), 8 * sizing.BLOCK_ROWS):
                stop = min(start + 8 * sizing.BLOCK_ROWS, int(ends[-1]))
                owners = np.arange(len(rows)).repeat(np.diff(ends.clip(start, stop), prepend=start))
                subs = np.arange(start, stop) - (ends - counts)[owners]
                origins = rekeyed(rows.origins, 0).take(owners, axis=0)
                origins[:, SUB] = subs
                origins[:, KEY] += subs
                pieces = [column.slice(start, stop) for column in columns]
                yield Block(structure, pieces, origins, positions.slice(start, stop))
            gone = 0


def _positions(inner: Positions, before: LazyState, number: int, ends: Indices) -> Positions:
    def state_after(part: int) -> State:
        row = int(ends.searchsorted(part, "right"))
        if part + 1 == ends[row]:
            return [inner.after(row), number + row + 1, 0]
        if row == 0:
            return [before(), number, part + 1]
        return [inner.after(row - 1), number + row, part + 1 - int(ends[row - 1])]

    return Positions.of(state_after, int(ends[-1]))
