"""Mixing inputs so that the weights are shares of the rows' sizes, such as their numbers of tokens.

Each input has a clock, which each of its rows advances by its size over the input's weight. A row is due at a
random time within its own span, and rows go out in the order in which they are due. So the clocks, and with
them the shares, never differ by more than a row or two. The state has, for each input, its state, its number of
rows so far, and its clock.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices, starts_of
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.hashing import hash_counters, hash_ints
from infeed.block.origins import rekeyed
from infeed.block.positions import LazyState, Positions, State
from infeed.block.structure import LEAF
from infeed.ops.combine.sample import Sample
from infeed.ops.map.in_order import InOrder
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import function_name
from infeed.plan.stream import Reader, Stream


class SampleBySize(Sample):
    """Mixes its inputs by fixed `weights`, which are shares of the sizes that `function` gives."""

    function: Callable[..., Any]

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "size_fn": function_name(self.function)}

    def stream(self, context: Context, state: State) -> Stream:
        assert self.weights
        key = context.random_key(self.seed, self.kind, self.rerandomize)
        calls = InOrder(context, self, _size)
        with ExitStack() as stack:
            inputs = []
            for slot, (input_state, *counts) in enumerate(state or [(None, 0, 0.0)] * len(self.inputs)):
                reader = stack.enter_context(context.open(self.inputs[slot], input_state, slot))
                weight = self.weights[slot] / max(self.weights)
                inputs.append(_Input(reader, calls, weight, hash_ints(key, slot), *counts))
            while True:
                live = [each for each in inputs if each.has_rows()]
                if len(live) < (len(inputs) if self.stop_on_empty else 1):
                    return
                block = _merged(inputs, min(live, key=lambda each: each.held.due[-1]))
                for start in range(0, len(block), sizing.BLOCK_ROWS):
                    yield block.slice(start, start + sizing.BLOCK_ROWS)


def _size(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"size_fn gave {value}, but a size must be finite and at least 0")
    # Empty rows must move the clock too, or an input that has no others would be the only one read.
    return float(value) or 1.0


class _Held(NamedTuple):
    """Rows whose positions are their input's part of the state, and when each is due."""

    rows: Block
    due: Array


class _Input:
    """Holds an input's rows that are read and not given out. `mark` is its part of the state before them."""

    def __init__(
        self, reader: Reader, calls: InOrder, weight: float, key: int, count: int, clock: float
    ) -> None:
        start = reader.mark
        self.mark: LazyState = lambda: [start(), count, clock]
        self._blocks = _timed(calls.results(reader), weight, key, count, clock)
        self.held = _Held(Block(LEAF, [], np.empty((0, 4), np.int64)), np.empty(0))

    def has_rows(self) -> bool:
        if not len(self.held.due):
            self.held = next(self._blocks, self.held)
        return bool(len(self.held.due))

    def give(self, count: int) -> _Held:
        rows, due = self.held
        self.held, self.mark = _Held(rows.slice(count, len(rows)), due[count:]), rows.positions.mark(count - 1)
        return _Held(rows.slice(0, count), due[:count])


def _timed(
    pairs: Iterator[tuple[Block, Block]], weight: float, key: int, count: int, clock: float
) -> Iterator[_Held]:
    for rows, results in pairs:
        failed, sizes = results.error_rows(), np.ones(len(rows))
        if len(failed) < len(rows):
            (column,) = results.columns
            assert isinstance(column, Dense)
            sizes = column.array
            sizes[failed] = 1
        spans = sizes / weight
        # Added up from the clock on, so that the rounding does not depend on where blocks begin.
        clocks = np.append(clock, spans).cumsum()
        fractions = (hash_counters(key, np.arange(count, count + len(rows))).view(np.uint64) >> 12) * 2.0**-52
        positions = _positions(rows.positions, count, clocks)
        yield _Held(
            Block(*rows.values, rows.origins, positions, results.row_errors), clocks[:-1] + fractions * spans
        )
        count, clock = count + len(rows), clocks[-1]


def _positions(inner: Positions, count: int, clocks: Array) -> Positions:
    return Positions.of(
        lambda row: [inner.after(row), count + row + 1, float(clocks[row + 1])], len(clocks) - 1
    )


def _merged(inputs: list[_Input], first: _Input) -> Block:
    """Return the rows that are due up to the last that `first` holds. A tie goes to the earlier input."""
    marks, end, last = [each.mark for each in inputs], first.held.due[-1], inputs.index(first)
    counts: Indices = np.array(
        [
            each.held.due.searchsorted(end, "right" if slot <= last else "left")
            for slot, each in enumerate(inputs)
        ]
    )
    blocks, due = zip(
        *[each.give(count) for each, count in zip(inputs, counts.tolist(), strict=True) if count], strict=True
    )
    order, rows = np.concatenate(due).argsort(kind="stable"), Block.join(blocks)
    owners = np.arange(len(inputs)).repeat(counts)[order]
    inner, small = rows.positions, owners.astype(np.min_scalar_type(len(inputs)))

    def state_after(row: int) -> State:
        given = np.bincount(small[: row + 1], minlength=len(marks))
        lasts = zip(given.tolist(), (starts_of(counts) + given - 1).tolist(), marks, strict=True)
        return [inner.after(place) if count else mark() for count, place, mark in lasts]

    rows = rows.take(order)
    return rows.with_origins(rekeyed(rows.origins, owners)).at(Positions.of(state_after, len(rows)))
