"""Several passes over an input. The state is the pass and the input's state in it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, inverse
from infeed.block.block import Block
from infeed.block.hashing import hash_counters
from infeed.block.origins import KEY
from infeed.block.positions import State
from infeed.ops.sources.range import Range, by_index
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Fetch, Node
from infeed.plan.stream import Stream

# An endless repeat of a random input gives up after this many passes in a row without a row.
_EMPTY_PASSES = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class Repeat(Node):
    kind = "repeat"
    ignores_values = True

    count: int | None

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> int:
        length = self.input.cardinality()
        if length == 0 or self.count == 0:
            return 0
        if self.count is None:
            return INFINITE_CARDINALITY
        return length if length < 0 else length * self.count

    @property
    def is_shardable(self) -> bool:
        return True

    @property
    def indexable(self) -> bool:
        return self.count is not None and self.input.indexable

    def _pass_keys(self, passes: Indices) -> Indices:
        """0 for the first pass. The depth keeps nested repeats from swapping their passes."""
        depth = sum(isinstance(node, Repeat) for node in self.input.walk())
        return hash_counters(depth, passes) - hash_counters(depth, np.zeros(1, np.int64))

    def _in(self, context: Context, number: int) -> Context:
        return context.with_pass_key(int(self._pass_keys(np.array([number]))[0]))

    def index(self, context: Context) -> Fetch:
        length = self.input.cardinality()
        fetch_in = functools.lru_cache(64)(lambda number: self.input.index(self._in(context, number)))

        def fetch(indices: Indices) -> Block:
            passes, rows = np.divmod(indices, length)
            if isinstance(self.input, Range):
                # The same rows in each pass, so any number of passes can be fetched at once.
                block = fetch_in(0)(rows)
                block.origins[:, KEY] += self._pass_keys(passes)
                return block
            order = passes.argsort(kind="stable")
            groups = np.split(order, np.flatnonzero(np.diff(passes[order])) + 1)
            return Block.join([fetch_in(int(passes[g[0]]))(rows[g]) for g in groups]).take(inverse(order))

        return fetch

    def state_at(self, row: int) -> State:
        length = self.input.cardinality()
        if length <= 0:
            return None
        number, rest = divmod(row, length)
        state = self.input.state_at(rest)
        return None if state is None else [number, state]

    def stream(self, context: Context, state: State) -> Stream:
        number, input_state = state or (0, None)
        length = self.input.cardinality()
        if length == 0:
            return
        if isinstance(self.input, Range):
            first, end = (
                number * length + (input_state or 0),
                length * self.count if self.count is not None else 2**62,
            )
            yield from by_index(
                self.index(context), first, end, lambda n: [(n - 1) // length, (n - 1) % length + 1]
            )
            return
        random = length == UNKNOWN_CARDINALITY and any(hasattr(node, "seed") for node in self.input.walk())
        patience, empty_passes = (self.count or _EMPTY_PASSES) if random else 1, 0
        while (self.count is None or number < self.count) and empty_passes < patience:
            empty_passes += input_state is None
            with self._in(context, number).open(self.input, input_state) as reader:
                for block in reader:
                    empty_passes = 0
                    yield context.in_turn(number, block)
            number, input_state = number + 1, None
