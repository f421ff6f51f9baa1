"""Keeping one worker's rows of each step, before the work of making them into batches."""

from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices, counting, starts_of
from infeed.block.block import Block
from infeed.block.hashing import hash_counters
from infeed.block.origins import KEY
from infeed.block.positions import Positions, State
from infeed.ops.batch.batch import group_count
from infeed.ops.batch.expanding import Parts, expanded, split_rows
from infeed.ops.batch.grouping import GroupingNode
from infeed.ops.batch.rebatch import may_make_empty_batches
from infeed.ops.batch.unbatch import unbatched
from infeed.ops.sharding.layout import COUNT, DIGEST, ROWS, STEP_COLUMNS, Layout
from infeed.plan.context import Context
from infeed.plan.node import (
    UNKNOWN_CARDINALITY,
    Operator,
    Properties,
    zero_or_endless,
)
from infeed.plan.stream import Stream

_ORIGIN = np.dtype("V32")


def _widened(origins: Indices) -> Indices:
    wide = np.zeros((len(origins), STEP_COLUMNS), np.int64)
    # As one item, a row's origin is copied several times faster than as four.
    wide.view(_ORIGIN)[:, 0] = np.ascontiguousarray(origins).view(_ORIGIN)[:, 0]
    return wide


def _own_rows(layout: Layout, rows: Block, counts: Indices, positions: Positions) -> Block:
    """A worker with no row in a step borrows the last, to have something to pad with."""
    own = np.maximum(layout.sizes(counts).sum(axis=1), 1)
    starts, firsts = starts_of(counts), starts_of(own)
    digests: Indices | int = 0
    if layout.workers > 1:
        hashes = hash_counters(0, rows.origins[:, KEY] + (counting(counts) << 32))
        digests = np.add.reduceat(hashes, starts)
        rows = rows.take((starts + np.minimum(layout.starts(counts), counts - 1)).repeat(own) + counting(own))
    origins = _widened(rows.origins)
    origins[firsts, COUNT], origins[firsts, ROWS], origins[firsts, DIGEST] = counts, own, digests
    # Only a step's last row has a position that anyone asks for.
    at_rows = Positions.of(lambda row: positions.after(int(firsts.searchsorted(row, "right")) - 1), len(rows))
    return Block(*rows.values, origins, at_rows)


def _failed_step(failed: Block) -> Block:
    origins = _widened(failed.origins)
    origins[:, ROWS] = 1
    return failed.with_origins(origins)


class ShardRows(GroupingNode):
    """Takes rows, and cuts steps by the cycle `sizes`. Its length and `state_at` count steps, not rows."""

    kind = "deal"
    ignores_values = True

    layout: Layout
    sizes: tuple[int, ...]

    def arguments(self) -> dict[str, Any]:
        return {"worker": self.layout.worker, "workers": self.layout.workers, "rows": list(self.sizes)}

    def properties(self) -> Properties:
        rows, cycles = self.input.cardinality, len(self.sizes) > 1
        steps = (
            UNKNOWN_CARDINALITY
            if cycles and rows > 0
            else group_count(rows, self.sizes[0], self.drop_remainder)
        )
        return Properties(steps, self.input.batch_size, seekable=self.input.seekable)

    def state_at(self, row: int) -> State:
        laps, turn = divmod(row, len(self.sizes))
        return [self.input.state_at(laps * sum(self.sizes) + sum(self.sizes[:turn])), turn, 0]

    def stream(self, context: Context, state: State) -> Stream:
        def emit(rows: Block, counts: Indices, positions: Positions) -> Block:
            return _own_rows(self.layout, rows, counts, positions)

        for block in self.grouped(context, state, self.input, self.sizes, emit):
            yield block if block.row_errors is None else _failed_step(block)


class ShardBatches(Operator):
    """Takes finished batches, each of which is a step. One with no rows is none."""

    kind = "deal"

    layout: Layout

    def arguments(self) -> dict[str, Any]:
        return {"worker": self.layout.worker, "workers": self.layout.workers}

    def properties(self) -> Properties:
        batches = self.input.cardinality
        return Properties(zero_or_endless(batches) if may_make_empty_batches(self.input) else batches)

    def stream(self, context: Context, state: State) -> Stream:
        with context.open(self.input, state, drops=True) as reader:
            for batches, parts, _, _ in split_rows(context, reader, unbatched):
                if parts is None:
                    yield _failed_step(batches)
                elif (counts := parts[2]).any():
                    rows, filled = (
                        Block(*parts[:2], batches.origins.repeat(counts, axis=0)),
                        counts.nonzero()[0],
                    )
                    yield _own_rows(self.layout, rows, counts[filled], batches.positions.take(filled))


class RebatchForWorker(Operator):
    """For a worker that reads batches of its own: serves each over as many steps as there are workers."""

    kind = "portion"
    forwards_blocks = True

    layout: Layout

    def properties(self) -> Properties:
        return Properties(zero_or_endless(self.input.cardinality))

    def stream(self, context: Context, state: State) -> Stream:
        return expanded(context, self.input, state, self._portions)

    def _portions(self, batches: Block, _first: int) -> Parts:
        layout, lengths = self.layout, cutting.batch_lengths(batches)
        full = np.maximum(lengths, self.input.batch_size or 0)
        turns = [(layout.worker + turn) % layout.workers for turn in range(layout.workers)]
        quotas = np.stack([layout.sizes(full, worker).sum(axis=1) for worker in turns], axis=1)
        ends = np.minimum(quotas.cumsum(axis=1), lengths[:, None])
        sizes = np.diff(ends, prepend=0)
        owners, turn = sizes.nonzero()
        spans = (ends - sizes)[owners, turn], sizes[owners, turn]
        columns = [cutting.cut(column, owners, *spans) for column in batches.columns]
        return batches.structure, columns, (sizes > 0).sum(axis=1)
