"""Batching: `batch` and `padded_batch` differ only in how they collate."""

from dataclasses import dataclass
from typing import Any

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec
from infeed.ops.batch.collate import Stack
from infeed.ops.batch.grouping import Grouping
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Node, SpecOf
from infeed.plan.stream import Stream


def group_count(rows: int, size: int, drop_remainder: bool) -> int:
    if rows < 0:
        return rows
    return rows // size if drop_remainder else -(-rows // size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Batch(Node):
    kind = "batch"

    size: int
    drop_remainder: bool
    collate: Stack

    def arguments(self) -> dict[str, Any]:
        return {
            "batch_size": self.size,
            "drop_remainder": self.drop_remainder or None,
            **self.collate.arguments(),
        }

    def cardinality(self) -> int:
        return group_count(self.input.cardinality(), self.size, self.drop_remainder)

    def spec(self, of: SpecOf) -> Spec:
        return self.collate.spec(of(self.input), self.size if self.drop_remainder else None)

    @property
    def is_shardable(self) -> bool:
        return not self.drop_remainder or self.input.cardinality() == INFINITE_CARDINALITY

    @property
    def batch_size(self) -> int:
        return self.size

    def stream(self, context: Context, state: State) -> Stream:
        def emit(rows: Block, sizes: Indices, positions: Positions) -> Block:
            return self.collate(context, rows, sizes).at(positions)

        return Grouping(context, [self.size], self.drop_remainder, emit, state).stream(self.input)


@dataclass(frozen=True, eq=False, kw_only=True)
class PaddedBatch(Batch):
    kind = "padded_batch"
