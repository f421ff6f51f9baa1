"""The input is read in buffers. Each is sorted by length and cut into batches, which go out in a random order.

An error row goes out as soon as it is read. A row that turns out not to fit its batch goes out as an error just
before that batch. The state is the input's state before the buffer, the buffer's number, how many of its
batches have gone, and the places in it of those two kinds of error rows that have gone.
"""

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, counting, starts_of
from infeed.block.block import Block
from infeed.block.hashing import hash_ints
from infeed.block.positions import LazyState, Positions, State
from infeed.block.spec import Spec
from infeed.block.stacking import BadRow
from infeed.ops.batch.collate import Pad
from infeed.ops.batch.grouping import with_errors
from infeed.ops.bucket.waiting import integer_runs
from infeed.ops.map.in_order import InOrder
from infeed.ops.shuffle.sliding import random_order
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, SpecOf, function_name, zero_or_endless
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Reader, Stream

# Without a `buffer_size`, a buffer grows by this many rows until it would fill this many batches.
_STEP_ROWS, _BATCHES, _MOST_ROWS = 1000, 64, 1_000_000
# If it still needs this share of padding, and has this many rows, its batches are split.
_MOST_PADDING, _LEAST_ROWS = 0.06, 100


class BatchBySize(Operator):
    """Makes batches whose rows times their padded length is at most `max_size`. `function` gives a length."""

    kind = "batch_by_size"

    function: Callable[..., Any]
    max_size: int
    buffer_size: int | None
    size_multiple: int
    seed: int | AutoSeed
    collate: Pad

    def arguments(self) -> dict[str, Any]:
        return {
            "max_size": self.max_size,
            "length_fn": function_name(self.function),
            "buffer_size": self.buffer_size,
            "batch_size_multiple": None if self.size_multiple == 1 else self.size_multiple,
            "seed": self.seed,
            **self.collate.arguments(),
        }

    def properties(self) -> Properties:
        return Properties(zero_or_endless(self.input.cardinality), is_shardable=True)

    def spec(self, of: SpecOf) -> Spec:
        return self.collate.spec(of(self.input), None)

    def stream(self, context: Context, state: State) -> Stream:
        return _Batching(self, context, state).stream()

    def padded_length(self, length: Any) -> int:
        """Return what a row of this length counts for, at least 1; ValueError if no batch can hold it."""
        padded: int = math.ceil(length) or 1
        padded += -padded % self.collate.multiple
        if length < 0:
            raise ValueError(f"length_fn gave {length}, but a length must be at least 0")
        if padded > self.max_size:
            raise ValueError(
                f"the row has a padded length of {padded}, above max_size, {self.max_size}: "
                "truncate it or filter it out"
            )
        return padded

    def batch_sizes(self, lengths: Indices) -> Indices:
        """Return the sizes of the batches of rows whose `lengths` descend."""
        sizes, done = [], 0
        while done < len(lengths):
            size = min(self.max_size // int(lengths[done]), len(lengths) - done)
            sizes.append(size - size % self.size_multiple or size)
            done += sizes[-1]
        if self.buffer_size or len(lengths) < _LEAST_ROWS:
            return np.array(sizes)
        return _split(lengths, np.array(sizes), self.size_multiple)

    def is_full(self, rows: int, total_length: float) -> bool:
        """Return whether a buffer ends after these rows."""
        return bool(self.buffer_size) or rows >= _MOST_ROWS or total_length >= _BATCHES * self.max_size


def _split(lengths: Indices, sizes: Indices, multiple: int) -> Indices:
    """Split batches where that saves the most padding, until little is left. Return the new sizes."""
    starts, spans = starts_of(sizes), list[tuple[float, int, int, int]]()
    excess = (lengths[starts] * sizes).sum(dtype=float) - lengths.sum(dtype=float) / (1 - _MOST_PADDING)
    edges = [*starts.tolist(), len(lengths)]
    new = list(pairwise(edges))
    while excess > 0:
        for start, stop in new:
            if len(cuts := np.arange(start + multiple, stop, multiple)):
                saved = (lengths[start] - lengths[cuts]) * (stop - cuts)
                heapq.heappush(spans, (-int(saved.max()), start, int(cuts[saved.argmax()]), stop))
        if not spans or not spans[0][0]:
            break
        change, start, cut, stop = heapq.heappop(spans)
        excess, new = excess + change, [(start, cut), (cut, stop)]
        edges.append(cut)
    return np.diff(sorted(edges))


class _Batching:
    def __init__(self, node: BatchBySize, context: Context, state: State) -> None:
        self._node, self._context, self._key = node, context, context.random_key(node.seed, node.kind)
        saved: list[Any] = state or [None, 0, 0, [], []]
        self._input_state, self._number, self._gone, failed, misfits = saved
        # Positions refer to the starts of these lists, so they only grow until the next buffer replaces them.
        self._failed: list[int] = list(failed)
        self._misfits: list[int] = list(misfits)
        self._calls = InOrder(context, node, node.padded_length)
        # Of the good rows in the buffer so far.
        self._total_length = 0.0
        # Counts batches, not rows.
        self._sizer = context.sizer()

    def stream(self) -> Stream:
        with self._context._replace(replayed=True).open(self._node.input, self._input_state) as reader:
            while reader.peek(1):
                before, held, read, self._total_length = reader.mark, [], 0, 0.0
                # What went out before a restore stays out, even if it does not fail this time.
                delivered = np.array(self._failed, np.int64)
                for rows, lengths in integer_runs(self._calls.results(self._buffer(reader))):
                    places, read = np.arange(read, read + len(rows)), read + len(rows)
                    if lengths is not None:
                        if len(delivered):
                            kept = np.flatnonzero(~np.isin(places, delivered))
                            rows, lengths, places = rows.take(kept), lengths[kept], places[kept]
                        held += [(rows, lengths, places)] if len(rows) else []
                        self._total_length += lengths.sum(dtype=float)
                    elif places[0] not in delivered:
                        if self._gone or self._misfits:
                            # Without it, the buffer would make other batches than those that have gone.
                            raise rows.error_map()[0].release()
                        self._failed.append(read - 1)
                        yield rows.at(self._positions(before, 0, 1))
                if held:
                    yield from self._batches(held, before, reader.mark)
                self._number, self._gone, self._failed, self._misfits = self._number + 1, 0, [], []

    def _buffer(self, reader: Reader) -> Iterator[Block]:
        step, rows = self._node.buffer_size or _STEP_ROWS, 0
        while block := reader.read(step - rows % step):
            rows += len(block)
            yield block
            if rows % step == 0 and self._node.is_full(rows, self._total_length):
                return

    def _batches(
        self, held: list[tuple[Block, Indices, Indices]], before: LazyState, after: LazyState
    ) -> Stream:
        """Yield the batches of a buffer, given runs of its good rows with their lengths and places."""
        blocks, *columns = zip(*held, strict=True)
        rows, (lengths, places) = Block.join(blocks), map(np.concatenate, columns)
        by_length = (-lengths).argsort(kind="stable")
        sizes = self._node.batch_sizes(lengths[by_length])
        shuffled = random_order(hash_ints(self._key, self._number), len(sizes))
        starts, sizes = starts_of(sizes)[shuffled], sizes[shuffled]
        following = Positions.of(lambda number: [after(), number, 0, [], []], 1, self._number + 1)
        while self._gone < len(sizes):
            some = slice(self._gone, self._gone + (1 if self._misfits else self._sizer.rows))
            counts = sizes[some]
            picks = by_length[starts[some].repeat(counts) + counting(counts)]
            if self._misfits:
                picks = picks[~np.isin(places[picks], self._misfits)]
                counts = np.array([len(picks)])
                if not len(picks):
                    self._gone += 1
                    continue
            try:
                block = self._node.collate(self._context, rows.take(picks), counts)
            except BadRow as bad:
                self._sizer.rows = 1
                if len(counts) == 1:
                    self._misfits.append(int(places[pick := picks[bad.index]]))
                    failed = with_errors(self._context, rows.slice(pick, pick + 1), bad.error)
                    yield failed.at(self._positions(before, self._gone, 1))
                continue
            self._sizer.update(len(block), block.nbytes)
            first, self._gone = self._gone + 1, self._gone + len(block)
            # After the last batch, a restore need not read this buffer again.
            last = self._gone == len(sizes)
            positions = self._positions(before, first, len(block) - last)
            yield block.at(Positions.joined([positions, following]) if last else positions)

    def _positions(self, before: LazyState, gone: int, count: int) -> Positions:
        number, lists = self._number, [(each, len(each)) for each in (self._failed, self._misfits)]
        return Positions.of(
            lambda gone: [before(), number, gone, *(each[:end] for each, end in lists)], count, gone
        )
