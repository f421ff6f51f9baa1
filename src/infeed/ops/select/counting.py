"""Operators that go by a row's number: take, skip, shard and enumerate.

The state of each is its input's state and the number of input rows before it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF, MIXED, tuple_of
from infeed.ops.sources.range import only_picks_indices
from infeed.plan.context import Context
from infeed.plan.node import (
    INFINITE_CARDINALITY,
    UNKNOWN_CARDINALITY,
    Fetch,
    Node,
    Operator,
    Properties,
    SpecOf,
    by_index,
)
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream


def _positions(inner: Positions, first: int, count: int) -> Positions:
    return Positions.of(lambda row: [inner.after(row), first + row + 1], count)


class Counting(Operator):
    def length(self, rows: int) -> int:
        """Return the cardinality, given the input's."""
        return rows

    def properties(self) -> Properties:
        size = self.input.batch_size if self.ignores_values else None
        length = self.length(self.input.cardinality)
        return self.like_input(cardinality=length, batch_size=size, is_shardable=False)

    def input_row(self, row: Any) -> Any:
        """The number of the input row behind each output row."""
        return row

    def index(self, context: Context) -> Fetch:
        fetch = self.input.index(context)
        return lambda indices: fetch(self.input_row(indices))

    def state_at(self, row: int) -> State:
        return [self.input.state_at(self.input_row(row)), self.input_row(row)]

    def numbered(self, context: Context, state: State, stop: int = 1 << 62) -> Iterator[tuple[Block, Indices]]:
        """The input's rows up to `stop`, and their numbers."""
        input_state, seen = state or (self.state_at(0) if self.seekable else (None, 0))
        with context.open(self.input, input_state) as reader:
            while seen < stop and (block := reader.read(stop - seen)):
                numbers = np.arange(seen, seen + len(block))
                yield block.at(_positions(block.positions, seen, len(block))), numbers
                seen += len(block)


class Take(Counting):
    kind = "take"
    forwards_blocks = True
    ignores_values = True

    count: int

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def length(self, rows: int) -> int:
        if self.count == 0 or rows == INFINITE_CARDINALITY:
            return self.count
        return rows if rows == UNKNOWN_CARDINALITY else min(rows, self.count)

    def stream(self, context: Context, state: State) -> Stream:
        yield from (block for block, _ in self.numbered(context, state, self.count))


class Skip(Counting):
    kind = "skip"
    forwards_blocks = True
    ignores_values = is_mergeable = True

    count: int

    def arguments(self) -> dict[str, Any]:
        return {"count": self.count}

    def length(self, rows: int) -> int:
        return rows if rows < 0 else max(rows - self.count, 0)

    def input_row(self, row: Any) -> Any:
        return row + self.count

    def stream(self, context: Context, state: State) -> Stream:
        for block, numbers in self.numbered(context, state):
            yield block if numbers[0] >= self.count else block.select(numbers >= self.count)


class Shard(Counting):
    """Keeps the rows whose number is `shard` modulo `shards`."""

    kind = "shard"
    forwards_blocks = True
    ignores_values = True

    shards: int
    shard: int
    # Set by `lower`: fetching by index costs nothing for the other shards' rows.
    fetches: bool = False

    def arguments(self) -> dict[str, Any]:
        return {"num_shards": self.shards, "index": self.shard}

    def length(self, rows: int) -> int:
        return rows if rows < 0 else len(range(self.shard, rows, self.shards))

    def input_row(self, row: Any) -> Any:
        return row * self.shards + self.shard

    def _shared(self, context: Context) -> Context:
        return context._replace(requires_determinism=True, unshared_seeds=True) if self.shards > 1 else context

    def index(self, context: Context) -> Fetch:
        return super().index(self._shared(context))

    def lower(self) -> Node:
        return self.replace(fetches=self.indexable and self.seekable and only_picks_indices(self))

    def stream(self, context: Context, state: State) -> Stream:
        if self.fetches:
            first = len(range(self.shard, state[1], self.shards)) if state else 0
            yield from by_index(self.index(context), first, self.cardinality, self.state_at, context.block_rows)
            return
        for block, numbers in self.numbered(self._shared(context), state):
            yield block.select(numbers % self.shards == self.shard)


def unseeded_order(plan: Node) -> Node | None:
    """Return an unseeded operator that decides which row is where. Those in an interleave get fixed seeds."""
    stack = [(plan, False)]
    while stack:
        node, values_matter = stack.pop()
        if isinstance(node.arguments().get("seed"), AutoSeed) and (values_matter or not node.is_pure_map):
            return node
        values_matter = values_matter or not (node.is_pure_map or node.ignores_values)
        stack += [(each, values_matter) for each in reversed(node.inputs)]
    return None


def paired(numbers: Indices, block: Block) -> Block:
    """Return a pair of a number and a row for each row."""
    structure = LEAF if block.structure == MIXED else block.structure
    pairs = block.with_values(tuple_of([LEAF, structure]), [Dense(numbers), *block.columns])
    return Block.of_rows(pairs.rows(), block.origins, block.positions) if block.structure == MIXED else pairs


class Enumerate(Counting):
    kind = "enumerate"

    start: int

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start}

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), np.int64), of(self.input)

    def index(self, context: Context) -> Fetch:
        fetch = self.input.index(context)
        return lambda indices: paired(indices + self.start, fetch(indices))

    def stream(self, context: Context, state: State) -> Stream:
        yield from (paired(numbers + self.start, block) for block, numbers in self.numbered(context, state))
