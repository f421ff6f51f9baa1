"""One input after another. The state is the input's number and its state."""

from collections.abc import Sequence
from functools import reduce

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.block import Block, rows_by_owner
from infeed.block.origins import rekeyed
from infeed.block.positions import State
from infeed.block.spec import Spec, common_spec
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Fetch, Node, Operator, Properties, SpecOf
from infeed.plan.stream import Stream


def _from_input(number: int, block: Block) -> Block:
    return block.with_origins(rekeyed(block.origins, number))


def total_cardinality(inputs: Sequence[Node]) -> int:
    """Return the sum of the inputs' cardinalities, which may be infinite or unknown."""
    lengths = [each.cardinality for each in inputs]
    if INFINITE_CARDINALITY in lengths:
        return INFINITE_CARDINALITY
    return min(lengths) if min(lengths) < 0 else sum(lengths)


def common_batch_size(inputs: Sequence[Node]) -> int | None:
    """Return the batch size that all the inputs have, or None."""
    sizes = {each.batch_size for each in inputs}
    return sizes.pop() if len(sizes) == 1 else None


class Concatenate(Operator):
    kind = "concatenate"
    forwards_blocks = True
    is_mergeable = True

    def properties(self) -> Properties:
        length, indexable = total_cardinality(self.inputs), all(each.indexable for each in self.inputs)
        seekable = length >= 0 and all(each.seekable for each in self.inputs)
        return Properties(length, common_batch_size(self.inputs), True, indexable, seekable)

    def spec(self, of: SpecOf) -> Spec:
        return reduce(common_spec, map(of, self.inputs))

    def _starts(self) -> Indices:
        return starts_of(np.array([each.cardinality for each in self.inputs]))

    def state_at(self, row: int) -> State:
        starts = self._starts()
        number = int(starts.searchsorted(row, "right")) - 1
        return [number, self.inputs[number].state_at(row - int(starts[number]))]

    def index(self, context: Context) -> Fetch:
        fetches, starts = [each.index(context) for each in self.inputs], self._starts()

        def fetch(indices: Indices) -> Block:
            owners = starts.searchsorted(indices, "right") - 1
            return rows_by_owner(owners, indices, lambda n, own: _from_input(n, fetches[n](own - starts[n])))

        return fetch

    def stream(self, context: Context, state: State) -> Stream:
        first, input_state = state or (0, None)
        for number in range(first, len(self.inputs)):
            with context.open(self.inputs[number], input_state if number == first else None, number) as reader:
                for block in reader:
                    yield context.in_turn(number, _from_input(number, block))
