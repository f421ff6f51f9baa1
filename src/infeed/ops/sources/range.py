"""Counting. It is also the source under every indexable dataset, whose rows are looked up late."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.origins import new_origins
from infeed.block.positions import Positions, State, StateAfter
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, SpecOf
from infeed.plan.stream import Stream


@dataclass(frozen=True, eq=False, kw_only=True)
class Range(Node):
    kind = "range"

    values: range
    dtype: Any = np.int64
    # What origins call it.
    source: str = "range"

    def arguments(self) -> dict[str, Any]:
        values, dtype = self.values, np.dtype(self.dtype).name
        return {
            "start": values.start or None,
            "stop": values.stop,
            "step": None if values.step == 1 else values.step,
            "output_type": None if dtype == "int64" else dtype,
        }

    def cardinality(self) -> int:
        return len(self.values)

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), self.dtype)

    @property
    def indexable(self) -> bool:
        return True

    def index(self, context: Context) -> Fetch:
        label, start, step = context.label(self.source), self.values.start, self.values.step

        def fetch(indices: Indices) -> Block:
            values = (indices * step + start if start or step != 1 else indices).astype(self.dtype)
            return Block(LEAF, [Dense(values)], new_origins(label, indices, context.pass_key))

        return fetch

    def state_at(self, row: int) -> State:
        return row

    def stream(self, context: Context, state: State) -> Stream:
        return by_index(self.index(context), state or 0, len(self.values), int)


def by_index(fetch: Fetch, first: int, end: int, state_before: StateAfter) -> Stream:
    """The rows `first:end` of a plan whose rows cost nothing to fetch."""
    for start in range(first, end, sizing.BLOCK_ROWS):
        block = fetch(np.arange(start, min(start + sizing.BLOCK_ROWS, end)))
        yield block.at(Positions.of(state_before, len(block), start + 1))


def counted(block: Block, start: int) -> Block:
    """The block, with the number of rows so far as the state."""
    return block.at(Positions.of(int, len(block), start + 1))
