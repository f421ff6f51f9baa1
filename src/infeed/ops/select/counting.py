"""Operators that go by a row's number: take, skip, shard and enumerate.

The state of each is its input's state and the number of input rows before it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF, MIXED, tuple_of
from infeed.ops.sources.range import by_index
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, AutoSeed, Fetch, Node, SpecOf
from infeed.plan.stream import Stream


def _positions(inner: Positions, first: int, count: int) -> Positions:
    return Positions.of(lambda row: [inner.after(row), first + row + 1], count)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Counting(Node):
    @property
    def indexable(self) -> bool:
        return self.input.indexable

    def input_row(self, row: Any) -> Any:
        """The number of the input row behind each output row."""
        return row

    def index(self, context: Context) -> Fetch:
        fetch = self.input.index(context)
        return lambda indices: fetch(self.input_row(indices))

    def state_at(self, row: int) -> State:
        state = self.input.state_at(self.input_row(row))
        return None if state is None else [state, self.input_row(row)]

    def numbered(
        self, context: Context, state: State, stop: int | None = None
    ) -> Iterator[tuple[Block, Indices]]:
        """The input's rows up to `stop`, and their numbers."""
        input_state, seen = state or self.state_at(0) or (None, 0)
        with context.open(self.input, input_state) as reader:
            while stop is None or seen < stop:
                block = reader.read(None if stop is None else stop - seen)
                if block is None:
                    return
                yield (
                    block.at(_positions(block.positions, seen, len(block))),
                    np.arange(seen, seen + len(block)),
                )
                seen += len(block)


@dataclass(frozen=True, eq=False, kw_only=True)
class Take(_Counting):
    kind = "take"
    ignores_values = True

    count: int

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> int:
        length = self.input.cardinality()
        if self.count == 0 or length == INFINITE_CARDINALITY:
            return self.count
        return length if length == UNKNOWN_CARDINALITY else min(length, self.count)

    def stream(self, context: Context, state: State) -> Stream:
        yield from (block for block, _ in self.numbered(context, state, self.count))


@dataclass(frozen=True, eq=False, kw_only=True)
class Skip(_Counting):
    kind = "skip"
    ignores_values = True

    count: int

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def cardinality(self) -> int:
        length = self.input.cardinality()
        return length if length < 0 else max(length - self.count, 0)

    def input_row(self, row: Any) -> Any:
        return row + self.count

    def stream(self, context: Context, state: State) -> Stream:
        for block, numbers in self.numbered(context, state):
            yield block if numbers[0] >= self.count else block.select(numbers >= self.count)


@dataclass(frozen=True, eq=False, kw_only=True)
class Shard(_Counting):
    kind = "shard"
    ignores_values = True

    shards: int
    shard: int

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.shards, "index": self.shard}

    def cardinality(self) -> int:
        length = self.input.cardinality()
        return length if length < 0 else len(range(self.shard, length, self.shards))

    def input_row(self, row: Any) -> Any:
        return row * self.shards + self.shard

    def _shared(self, context: Context) -> Context:
        return context._replace(requires_determinism=True, unshared_seeds=True) if self.shards > 1 else context

    def index(self, context: Context) -> Fetch:
        return super().index(self._shared(context))

    def stream(self, context: Context, state: State) -> Stream:
        if (
            self.indexable
            and all(node.ignores_values or not node.inputs for node in self.walk())
            and self.state_at(0)
        ):
            # This costs nothing for the other shards' rows.
            first = len(range(self.shard, state[1], self.shards)) if state else 0
            yield from by_index(self.index(context), first, self.cardinality(), self.state_at)
            return
        for block, numbers in self.numbered(self._shared(context), state):
            yield block.select(numbers % self.shards == self.shard)


def unseeded_order(node: Node, values_matter: bool = False) -> Node | None:
    """An unseeded operator that decides which row is where. Those inside an interleave get fixed seeds."""
    if isinstance(node.arguments().get("seed"), AutoSeed) and (values_matter or not node.is_pure_map):
        return node
    values_matter = values_matter or not (node.is_pure_map or node.ignores_values)
    return next(filter(None, (unseeded_order(each, values_matter) for each in node.inputs)), None)


@dataclass(frozen=True, eq=False, kw_only=True)
class Enumerate(_Counting):
    kind = "enumerate"

    start: int

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start}

    def cardinality(self) -> int:
        return self.input.cardinality()

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), np.int64), of(self.input)

    def _paired(self, block: Block, numbers: Indices) -> Block:
        structure = LEAF if block.structure == MIXED else block.structure
        paired = block.with_values(tuple_of([LEAF, structure]), [Dense(numbers + self.start), *block.columns])
        if block.structure == MIXED:
            return Block.of_rows(paired.rows(), block.origins, block.positions)
        return paired

    def index(self, context: Context) -> Fetch:
        fetch = self.input.index(context)
        return lambda indices: self._paired(fetch(indices), indices)

    def stream(self, context: Context, state: State) -> Stream:
        yield from (self._paired(*each) for each in self.numbered(context, state))
