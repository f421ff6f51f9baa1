"""The sliding shuffle.

With B slots, step t gives the row in a slot picked by hashing t, and refills it with input row B + t. When
the input ends, the rows left come in a random order. So the rows in the buffer are a function of the step,
and the state needs none of them: it has the step, and the input's state before the oldest.
"""

from functools import partial
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.hashing import hash_counters
from infeed.block.positions import Positions, State, fixed
from infeed.block.store import RowStore
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.position_history import PositionHistory
from infeed.plan.stream import Reader, Stream

_REPLAY_STEPS = 1 << 16


def random_order(key: int, length: int) -> Indices:
    """Return a permutation that has nothing to do with the picks made under the same key."""
    return hash_counters(~key, np.arange(length)).argsort()


class SlidingShuffle:
    """Runs one pass of a shuffle with a buffer of `size` rows, from `state` on."""

    def __init__(self, size: int, key: int, state: State) -> None:
        self._size, self._key = size, key
        # `drained` counts the rows given since the input ended.
        saved: list[Any] = state or [None, 0, 0, 0]
        self._input_state, self._oldest, self._step, self._drained = saved
        self._history = PositionHistory(self._oldest, fixed(self._input_state))
        self._store = RowStore(size)
        self._numbers: Indices = np.empty(0, np.int64)
        self._row_bytes = 0

    def stream(self, context: Context, source: Node) -> Stream:
        with context._replace(replayed=True).open(source, self._input_state) as reader:
            self._history = PositionHistory(self._oldest, reader.mark)
            if self._step:
                self._refill(reader)
            else:
                self._fill(reader)
            if len(self._numbers) == self._size and not self._drained:
                yield from map(self._slide, reader)
            else:
                # After a restore too, a user's iterable must reach its end, where it rewinds itself.
                reader.peek()
        yield from self._drain(context.block_bytes)

    def _note(self, block: Block) -> None:
        self._history = self._history.since(self._oldest)
        self._history.append(block)
        self._row_bytes = max(block.nbytes // len(block), self._row_bytes // 2)

    def _fill(self, reader: Reader) -> None:
        while (count := self._history.end) < self._size and (block := reader.read(self._size - count)):
            self._note(block)
            self._store.put(block, np.arange(count, count + len(block)))
        self._numbers = np.arange(self._history.end)

    def _picks(self, step: int, count: int) -> tuple[Indices, Indices]:
        from infeed.ops.shuffle import kernels

        slots, rewinds = np.empty((2, count), np.int64)
        kernels.slide(self._key, step, self._numbers, self._oldest, slots, rewinds)
        return slots, rewinds

    def _refill(self, reader: Reader) -> None:
        """Work out which rows the buffer held, and read the input again for those."""
        self._numbers = np.arange(self._size)
        for step in range(max(self._oldest - self._size, 0), self._step, _REPLAY_STEPS):
            self._picks(step, min(_REPLAY_STEPS, self._step - step))
        slots = self._numbers.argsort()
        live, end = self._numbers[slots], self._size + self._step
        while (first := self._history.end) < end:
            block = reader.replay(end - first)
            self._note(block)
            low, high = live.searchsorted([first, first + len(block)])
            if low < high:
                self._store.put(block.take(live[low:high] - first), slots[low:high])

    def _slide(self, block: Block) -> Block:
        self._note(block)
        slots, rewinds = self._picks(self._step, len(block))
        rows = self._store.exchange(block, slots)
        positions = _sliding_positions(self._history, rewinds, self._step)
        self._step, self._oldest = self._step + len(block), int(rewinds[-1])
        return rows.at(positions)

    def _drain(self, block_bytes: int) -> Stream:
        rows_left, self._numbers = len(self._numbers), self._numbers[:0].copy()
        order = random_order(self._key, rows_left)
        before, oldest, step = partial(self._history.state_before, self._oldest), self._oldest, self._step
        count = max(1, min(sizing.BLOCK_ROWS, block_bytes // max(self._row_bytes, 1)))
        for start in range(self._drained, len(order), count):
            rows = self._store.take(order[start : start + count])
            yield rows.at(Positions.of(lambda n: [before(), oldest, step, n], len(rows), start + 1))


def _sliding_positions(history: PositionHistory, rewinds: Indices, step: int) -> Positions:
    # Stored by change, since a downstream shuffle keeps these positions for long.
    changes = (
        np.flatnonzero(rewinds[1:] != rewinds[:-1]) + 1 if rewinds[0] != rewinds[-1] else rewinds[:0].copy()
    )
    values = rewinds[np.append(0, changes)]

    def state_after(row: int) -> State:
        oldest = int(values[changes.searchsorted(row, "right")])
        return [history.state_before(oldest), oldest, step + row + 1, 0]

    return Positions.of(state_after, len(rewinds))
