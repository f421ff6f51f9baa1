"""Packing by best fit: each input goes into the fullest open row, or *bin*, that has room for it.

An input closes at most one bin: its own if that is now full; else the oldest if that is overdue; else the
fullest if too many are open. At the end, the rest go out, oldest first. An error row goes out alone, as soon as
it is read. The state is that of the inputs that wait in the open bins.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.origins import rekeyed
from infeed.block.positions import Positions, State
from infeed.block.structure import LEAF
from infeed.ops.batch.expanding import Parts, split_rows
from infeed.ops.bucket.waiting import WaitingRows, long_gap, ready_groups
from infeed.ops.pack import fields
from infeed.ops.pack.filling import Filler
from infeed.ops.pack.node import Pack
from infeed.plan.context import Context
from infeed.plan.stream import Stream

# The rows made of an input block of this size take long enough to fill for the next to be read meanwhile.
_LARGE_BYTES = 1 << 20


class BestFitPack(Pack):
    """Packs over `bins` open rows. Its input is a `PackInputs`, so none is empty and none needs splitting."""

    bins: int
    long_gap: float = 0

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "bins": self.bins}

    def choices(self) -> dict[str, Any]:
        return {"long_gap": long_gap(self.input)}

    def stream(self, context: Context, state: State) -> Stream:
        return _BestFit(self, context).stream(state)


class _BestFit:
    def __init__(self, node: BestFitPack, context: Context) -> None:
        self._node, self._context = node, context
        self._waiting = WaitingRows(node.input, node.long_gap, runs=True)
        self._filler = Filler(context, node.length, node.padding)
        # The waiting inputs' fields in sorted order, and a line with their lengths for each input.
        self._structure = LEAF
        self._lengths: Indices = np.empty((0, 0), np.int64)
        # The latest packed rows. Other threads fill them while those before are read and the next are chosen.
        self._latest: Iterable[Block] = ()

    def stream(self, state: State) -> Stream:
        try:
            yield from self._pack(state)
        except Exception:
            yield from self._latest
            raise
        yield from self._latest

    def _pack(self, state: State) -> Stream:
        # Any other input might keep the latest rows waiting for ever.
        waiting, on_demand = self._waiting, all(each.indexable for each in self._node.input.inputs)
        with waiting.opened(self._context, state) as reader:
            if count := len(waiting.numbers):
                self._structure, _, self._lengths = self._checked(waiting.rows(np.arange(count)).uniform())
            for rows, parts, _, _ in split_rows(self._context, reader, self._checked):
                if parts is not None:
                    yield from self._add(rows, parts)
                if parts is None or not on_demand or rows.nbytes < _LARGE_BYTES:
                    yield from self._latest
                if parts is None:
                    yield waiting.passed(rows)
        if len(waiting.numbers) and not self._node.drop_remainder:
            _, firsts, bins = np.unique(waiting.buckets, return_index=True, return_inverse=True)
            gone, sizes = ready_groups(firsts[bins], None, len(firsts))
            ends = sizes.cumsum()
            yield from self._rows(gone, ends, waiting.positions(gone, ends, ends[:0], None, 0))

    def _checked(self, rows: Block, _first: int = 0) -> Parts:
        others = self._structure if len(self._lengths) else None
        return fields.measured(rows, self._node.length, must_fit=True, others=others)

    def _add(self, rows: Block, parts: Parts) -> Stream:
        from infeed.ops.pack import kernels

        waiting, held, (self._structure, _, lengths) = self._waiting, len(self._lengths), parts
        lengths = np.concatenate([self._lengths, lengths]) if held else lengths
        limits = np.array(fields.limits_of(self._structure, self._node.length))
        waiting.add(rows, np.empty(len(rows), np.int64))
        gone, ends, closers = np.empty((3, len(lengths)), np.int64)
        closed = kernels.best_fit(
            lengths, waiting.numbers, limits, self._node.bins, held, waiting.buckets, gone, ends, closers
        )
        if closed:
            gone, ends = gone[: ends[closed - 1]], ends[:closed].copy()
            first = waiting.read - len(rows)
            yield from self._rows(
                gone, ends, waiting.positions(gone, ends, closers[:closed], rows.positions, first)
            )
            lengths = lengths[waiting.remove(gone)]
        self._lengths = lengths
        # Nearly all the inputs that wait now leave with the next block.
        waiting.tidy(spare_last=True)

    def _rows(self, gone: Indices, ends: Indices, positions: Positions) -> Stream:
        """Make rows, and yield all but the latest. Row r has the inputs `gone[ends[r - 1] : ends[r]]`."""
        inputs, starts, row = self._waiting.rows(gone).uniform(), np.append(0, ends), 0
        origins = rekeyed(inputs.origins[starts[:-1]], 0)
        while row < len(ends):
            # A few last rows are not worth a block of their own.
            wanted = self._filler.wanted
            stop = row + wanted if len(ends) - row > wanted + wanted // 4 else len(ends)
            pieces = inputs.slice(starts[row], starts[stop]).values
            at = positions.slice(row, stop)
            following = self._filler.rows(*pieces, ends[row:stop] - starts[row], origins[row:stop], at)
            yield from self._latest
            self._latest, row = following, stop
