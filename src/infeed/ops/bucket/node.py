"""A batch goes out as soon as its bucket is full. At the end, the rest go in the order of their buckets.

An error row takes no place in a bucket. A row that turns out not to fit its batch goes out as an error too, and
the batch waits for another.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec
from infeed.block.stacking import BadRow
from infeed.ops.batch.collate import Pad, Stack
from infeed.ops.batch.grouping import with_errors
from infeed.ops.bucket.collate import padded_to
from infeed.ops.bucket.waiting import WaitingRows, integer_runs, long_gap, ready_groups, runs_around
from infeed.ops.map.in_order import InOrder
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Operator, Properties, SpecOf, function_name, zero_or_endless
from infeed.plan.stream import Reader, Stream


class Bucket(Operator):
    """Batches rows of similar lengths together. `function` gives a row's length."""

    kind = "bucket_by_sequence_length"

    function: Callable[..., Any]
    boundaries: tuple[int, ...]
    sizes: tuple[int, ...]
    collate: Stack
    to_boundary: bool
    drop_remainder: bool
    long_gap: float = 0

    def arguments(self) -> dict[str, Any]:
        return {
            "function": function_name(self.function),
            "bucket_boundaries": list(self.boundaries),
            "bucket_batch_sizes": list(self.sizes),
            "pad_to_bucket_boundary": self.to_boundary or None,
            "no_padding": not isinstance(self.collate, Pad) or None,
            "drop_remainder": self.drop_remainder or None,
            **self.collate.arguments(),
        }

    def properties(self) -> Properties:
        rows, sizes = self.input.cardinality, set(self.sizes[:-1] if self.to_boundary else self.sizes)
        shardable = not self.drop_remainder or rows == INFINITE_CARDINALITY
        return Properties(zero_or_endless(rows), sizes.pop() if len(sizes) == 1 else None, shardable)

    def choices(self) -> dict[str, Any]:
        return {"long_gap": long_gap(self.input)}

    def spec(self, of: SpecOf) -> Spec:
        return self.collate.spec(of(self.input), self.batch_size if self.drop_remainder else None)

    def stream(self, context: Context, state: State) -> Stream:
        return _Bucketing(self, context).stream(state)


class _Bucketing:
    def __init__(self, node: Bucket, context: Context) -> None:
        self._node, self._context = node, context
        self._sizes = np.array(node.sizes)
        self._waiting = WaitingRows(node.input, node.long_gap)
        # Counts batches, not rows.
        self._sizer = context.sizer()

    def stream(self, state: State) -> Stream:
        waiting = self._waiting
        with waiting.opened(self._context, state) as reader:
            for rows, buckets in self._sorted(reader):
                if buckets is None:
                    yield waiting.passed(rows)
                    continue
                waiting.add(rows, buckets)
                while block := self._next_batches(rows.positions, waiting.read - len(rows)):
                    yield block
                waiting.tidy()
        while not self._node.drop_remainder and (block := self._next_batches(None, 0)):
            yield block

    def _sorted(self, reader: Reader) -> Iterator[tuple[Block, Indices | None]]:
        """Runs of good rows with their buckets, and single error rows without."""
        node = self._node
        for rows, lengths in integer_runs(InOrder(self._context, node, math.floor).results(reader)):
            if lengths is None:
                yield rows, None
                continue
            buckets = np.searchsorted(node.boundaries, lengths, "right")
            beyond = np.flatnonzero(buckets == len(node.boundaries)) if node.to_boundary else buckets[:0]
            for start, stop in runs_around(beyond, len(rows)):
                if start not in beyond:
                    yield rows.slice(start, stop), buckets[start:stop]
                    continue
                message = (
                    f"the row has length {lengths[start]}, but with pad_to_bucket_boundary every length "
                    f"must be below the last boundary, {node.boundaries[-1]}"
                )
                yield with_errors(self._context, rows.slice(start, stop), ValueError(message)), None

    def _next_batches(self, latest: Positions | None, first: int) -> Block | None:
        """Some batches, or an error row. `latest` is of the input's rows from `first` on; None at its end."""
        waiting = self._waiting
        places, sizes = ready_groups(waiting.buckets, None if latest is None else self._sizes, self._sizer.rows)
        if not len(sizes):
            return None
        rows, ends = waiting.rows(places), sizes.cumsum()
        while True:
            try:
                block = self._collated(rows.slice(0, int(ends[-1])), sizes, waiting.buckets[places[ends - 1]])
                self._sizer.update(len(block), block.nbytes)
                gone, counts = places[: ends[-1]], ends
                break
            except BadRow as bad:
                self._sizer.rows, fit = 1, int(ends.searchsorted(bad.index, "right"))
                sizes, ends = sizes[: fit or 1], ends[: fit or 1]
                if not fit:
                    block = with_errors(self._context, rows.slice(bad.index, bad.index + 1), bad.error)
                    gone, counts = places[bad.index : bad.index + 1], np.ones(1, np.int64)
                    break
        positions = waiting.positions(gone, counts, places[ends - 1], latest, first)
        waiting.remove(gone)
        return block.at(positions)

    def _collated(self, rows: Block, sizes: Indices, buckets: Indices) -> Block:
        node = self._node
        if node.to_boundary and isinstance(node.collate, Pad):
            widths = [node.boundaries[bucket] - 1 for bucket in buckets.tolist()]
            return padded_to(self._context, node.collate, rows, sizes, widths)
        return node.collate(self._context, rows, sizes)
