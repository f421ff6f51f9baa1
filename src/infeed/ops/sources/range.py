"""Counting. It is also the source under every indexable dataset, whose rows are looked up late."""

from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.origins import new_origins
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, Properties, Source, SpecOf, by_index
from infeed.plan.stream import Stream


class Range(Source):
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

    def properties(self) -> Properties:
        return Properties(len(self.values), None, False, True, True)

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), self.dtype)

    def index(self, context: Context) -> Fetch:
        label, start, step = context.label(self.source), self.values.start, self.values.step

        def fetch(indices: Indices) -> Block:
            values = (indices * step + start if start or step != 1 else indices).astype(self.dtype)
            return Block(LEAF, [Dense(values)], new_origins(label, indices, context.pass_key))

        return fetch

    def stream(self, context: Context, state: State) -> Stream:
        return by_index(self.index(context), state or 0, len(self.values), int, context.block_rows)


def only_picks_indices(plan: Node) -> bool:
    """Whether the plan does nothing but pick, repeat and reorder the numbers of a range."""
    return all(node.ignores_values or isinstance(node, Range) for node in plan.walk())
