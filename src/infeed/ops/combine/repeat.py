"""Several passes over an input. The state is the pass and the input's state in it."""

import functools
from time import perf_counter
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block, rows_by_owner
from infeed.block.hashing import hash_counters
from infeed.block.origins import KEY
from infeed.block.positions import State
from infeed.ops.sources.range import Range
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Fetch, Operator, Properties, by_index
from infeed.plan.stream import Stream

# A repeat gives up after this many passes in a row without a row, and an endless one also after this long.
_MOST_EMPTY_PASSES, _MOST_EMPTY_SECONDS = 10_000, 30.0


class Repeat(Operator):
    """Reads its input `count` times, or for ever if that is None."""

    kind = "repeat"
    forwards_blocks = True
    ignores_values = True

    count: int | None
    # The number of repeats in its input, which keeps nested repeats from swapping their passes.
    nesting: int = 0
    # Whether its input has a random operator.
    is_random: bool = False

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def choices(self) -> dict[str, Any]:
        nodes = self.input.walk()
        nesting = sum([isinstance(node, Repeat) for node in nodes])
        return {"nesting": nesting, "is_random": any(hasattr(node, "seed") for node in nodes)}

    def properties(self) -> Properties:
        source, count = self.input, self.count
        if source.cardinality == 0 or count == 0:
            length = 0
        elif count is None:
            length = INFINITE_CARDINALITY
        else:
            length = source.cardinality * (1 if source.cardinality < 0 else count)
        seekable = source.seekable and source.cardinality > 0
        return Properties(length, source.batch_size, True, source.indexable and count is not None, seekable)

    def _pass_keys(self, passes: Indices) -> Indices:
        """0 for the first pass."""
        return hash_counters(self.nesting, passes) - hash_counters(self.nesting, np.zeros(1, np.int64))

    def _in(self, context: Context, number: int) -> Context:
        return context.with_pass_key(int(self._pass_keys(np.array([number]))[0]))

    def index(self, context: Context) -> Fetch:
        length = self.input.cardinality
        fetch_in = functools.lru_cache(64)(lambda number: self.input.index(self._in(context, number)))

        def fetch(indices: Indices) -> Block:
            passes, rows = np.divmod(indices, length)
            if isinstance(self.input, Range):
                # The same rows in each pass, so any number of passes can be fetched at once.
                block = fetch_in(0)(rows)
                block.origins[:, KEY] += self._pass_keys(passes)
                return block
            return rows_by_owner(passes, rows, lambda number, own: fetch_in(number)(own))

        return fetch

    def state_at(self, row: int) -> State:
        number, rest = divmod(row, self.input.cardinality)
        return [number, self.input.state_at(rest)]

    def stream(self, context: Context, state: State) -> Stream:
        number, input_state = state or (0, None)
        length = self.input.cardinality
        passes = {} if context.passes is None or self.count is not None else context.passes
        if length == 0:
            return
        if isinstance(self.input, Range):
            first, end = number * length + (input_state or 0), 2**62 if self.count is None else self.cardinality
            fetch, done = self.index(context), first

            def state_before(row: int) -> State:
                return [(row - 1) // length, (row - 1) % length + 1]

            for block in by_index(fetch, first, end, state_before, context.block_rows):
                passes[self], done = done // length, done + len(block)
                yield block
            return
        empty, since = 0, perf_counter()
        while self.count is None or number < self.count:
            passes[self], empty = number, empty + (input_state is None)
            with self._in(context, number).open(self.input, input_state) as reader:
                for block in reader:
                    yield context.in_turn(number, block)
                    empty, since = 0, perf_counter()
            number, input_state = number + 1, None
            if self.count is None:
                if empty >= _MOST_EMPTY_PASSES or (empty > 1 and perf_counter() - since > _MOST_EMPTY_SECONDS):
                    raise ValueError(f"an endless {self.label} has had no row for {empty} passes in a row")
            elif empty >= _MOST_EMPTY_PASSES and not self.is_random:
                return
