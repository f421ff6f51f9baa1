"""Making a worker's rows of each step into a batch for each of its replicas."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices, counting
from infeed.block.block import Block, rows_from
from infeed.block.positions import State
from infeed.block.stacking import BadRow
from infeed.block.structure import LEAF, MIXED, tuple_of
from infeed.ops.batch.collate import ByFunction, Pad, Stack, affordable, worth_a_view
from infeed.ops.batch.grouping import with_errors
from infeed.ops.combine.zip import side_by_side
from infeed.ops.map.calling import IN_FUNCTIONS
from infeed.ops.sharding.layout import COUNT, ROWS, Layout
from infeed.ops.sharding.rows import ShardRows
from infeed.plan.context import Context, Scope
from infeed.plan.node import Node, Operator, Properties
from infeed.plan.sizing import Sizer
from infeed.plan.stream import Reader, Stream


class CollateReplicas(Operator):
    """Each row is a step: a tuple with a batch for each replica, which has one row at least.

    Without `collate` it only counts steps, and its rows mean nothing.
    """

    kind = "batch"

    layout: Layout
    collate: Stack | None
    shown_as: str = "batch"
    # Set by `lower`: this worker's rows in a full step, if that is one number.
    usual_rows: int = 0

    @property
    def label(self) -> str:
        return self.shown_as

    def arguments(self) -> dict[str, Any]:
        return {"replicas": self.layout.replicas, **(self.collate.arguments() if self.collate else {})}

    def properties(self) -> Properties:
        return Properties(self.input.cardinality, seekable=self.input.seekable)

    def lower(self) -> Node:
        shard = next((node for node in self.input.walk() if isinstance(node, ShardRows)), None)
        if shard is None or len(shard.sizes) > 1:
            return self
        return self.replace(usual_rows=int(self.layout.sizes(np.array(shard.sizes)).sum()))

    def stream(self, context: Context, state: State) -> Stream:
        sizer = context.sizer()
        with (
            Scope() as scope,
            context._replace(replayed=True).open(
                self.input, state, group_rows=self.usual_rows, numpy=type(self.collate) in (Stack, Pad)
            ) as reader,
        ):
            context = context._replace(scope=scope)
            for rows, ends in _whole_steps(reader, sizer):
                seconds = IN_FUNCTIONS.seconds
                steps = self.steps(context, rows, ends)
                sizer.update(len(ends), steps.nbytes, IN_FUNCTIONS.seconds - seconds)
                yield steps

    def steps(self, context: Context, rows: Block, ends: Indices) -> Block:
        """Return a row for each step, given the rows of some steps and where each ends."""
        starts = np.concatenate(([0], ends[:-1]))
        origins, positions = rows.origins[starts], rows.positions.take(ends - 1)
        if self.collate is None:
            return Block(LEAF, [], origins, positions)
        if rows.row_errors is not None:
            failed = rows.slice(first := int(rows.error_rows()[0]), first + 1)
        else:
            try:
                return self._collated(context, rows, starts).with_origins(origins).at(positions)
            except BadRow as bad:
                failed = with_errors(context, rows.slice(bad.index, bad.index + 1), bad.error)
        if len(ends) == 1:
            return failed.with_origins(origins).at(positions)
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        return Block.join([self.steps(context, rows.slice(a, b), np.array([b - a])) for a, b in spans])

    def _collated(self, context: Context, rows: Block, starts: Indices) -> Block:
        assert self.collate is not None
        layout = self.layout
        reals, widths = layout.all_pieces(rows.origins[starts, COUNT].tolist())
        sizes, sources = np.maximum(widths, 1), None
        if reals != widths or not all(map(all, reals)):
            real = np.array(reals)
            # A replica pads with its own rows, or with the step's first if it has none.
            firsts = starts[:, None] + (real.cumsum(axis=1) - real) * (real > 0)
            flat = sizes.ravel()
            sources = firsts.ravel().repeat(flat) + counting(flat) % np.maximum(real, 1).ravel().repeat(flat)
            rows = rows.take(sources).shared()
        try:
            pieces = self._pieces(context, self.collate, rows, sizes)
        except BadRow as bad:
            raise bad if sources is None else BadRow(sources[bad.index], bad.error) from None
        return side_by_side(tuple_of([LEAF] * layout.replicas), pieces)

    def _pieces(self, context: Context, collate: Stack, rows: Block, sizes: Indices) -> list[Block]:
        steps, replicas = sizes.shape
        if replicas == 1:
            return [collate(context, rows, sizes.ravel())]
        if not isinstance(collate, ByFunction):
            # Padded together, so that the replicas' shapes agree, and then cut into views.
            whole = collate(context, rows, sizes.sum(axis=1))
            if whole.structure != MIXED:
                spans = zip((sizes.cumsum(axis=1) - sizes).T, sizes.T, strict=True)
                return [
                    whole.with_values(
                        whole.structure, [cutting.cut(c, np.arange(steps), *span) for c in whole.columns]
                    )
                    for span in spans
                ]
        each = collate(context, rows, sizes.ravel())
        return [each.take(np.arange(replica, len(each), replicas)) for replica in range(replicas)]


def _whole_steps(reader: Reader, sizer: Sizer) -> Iterator[tuple[Block, Indices]]:
    """Rows that make whole steps, and where each step ends."""
    held: list[Block] = []
    count = 0
    while block := reader.peek():
        if held and worth_a_view(block):
            block = block.slice(0, int(held[0].origins[0, ROWS]) - count)
        reader.advance(len(block))
        held.append(block)
        count += len(block)
        if count < held[0].origins[0, ROWS]:
            continue
        rows = Block.join(held)
        sizes = rows.origins[:, ROWS]
        steps = sizes[sizes > 0]
        ends = steps.cumsum()
        ends, done = ends[ends <= count], 0
        while len(ends):
            some = ends[: sizer.rows]
            part = rows.slice(done, int(some[-1]))
            fitting = affordable(part, steps[: len(some)])
            some, ends, steps = ends[:fitting], ends[fitting:], steps[fitting:]
            yield part.slice(0, int(some[-1]) - done), some - done
            done = int(some[-1])
        held, count = rows_from(held, done), count - done
