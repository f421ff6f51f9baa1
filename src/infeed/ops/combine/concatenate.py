"""One input after another. The state is the input's number and its state."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from infeed.block.arrays import Indices, inverse
from infeed.block.block import Block
from infeed.block.origins import rekeyed
from infeed.block.positions import State
from infeed.block.spec import Spec, common_spec
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Fetch, Node, SpecOf
from infeed.plan.stream import Stream


def _from_input(number: int, block: Block) -> Block:
    return block.with_origins(rekeyed(block.origins, number))


@dataclass(frozen=True, eq=False, kw_only=True)
class Concatenate(Node):
    kind = "concatenate"
    combines = True

    def cardinality(self) -> int:
        lengths = [each.cardinality() for each in self.inputs]
        if INFINITE_CARDINALITY in lengths:
            return INFINITE_CARDINALITY
        return min(lengths) if min(lengths) < 0 else sum(lengths)

    def spec(self, of: SpecOf) -> Spec:
        return reduce(common_spec, map(of, self.inputs))

    @property
    def is_shardable(self) -> bool:
        return True

    @property
    def indexable(self) -> bool:
        return all(each.indexable for each in self.inputs)

    def index(self, context: Context) -> Fetch:
        fetches = [each.index(context) for each in self.inputs]
        starts = np.cumsum([0, *(each.cardinality() for each in self.inputs)])

        def fetch(indices: Indices) -> Block:
            owners = starts.searchsorted(indices, "right") - 1
            parts = [
                _from_input(n, fetches[n](indices[owners == n] - starts[n])) for n in np.unique(owners).tolist()
            ]
            return Block.join(parts).take(inverse(owners.argsort(kind="stable")))

        return fetch

    def stream(self, context: Context, state: State) -> Stream:
        first, input_state = state or (0, None)
        for number in range(first, len(self.inputs)):
            with context.open(self.inputs[number], input_state if number == first else None, number) as reader:
                yield from (context.in_turn(number, _from_input(number, block)) for block in reader)
