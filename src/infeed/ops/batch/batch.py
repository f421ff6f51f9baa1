"""Batching: `batch` and `padded_batch` differ only in how they collate."""

import dataclasses
from functools import partial
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec
from infeed.ops.batch.collate import ByFunction, Stack
from infeed.ops.batch.grouping import GroupingNode
from infeed.ops.batch.in_place import collated, fetched, spread
from infeed.plan.context import Context, Scope
from infeed.plan.node import INFINITE_CARDINALITY, Fetch, Properties, SpecOf
from infeed.plan.stream import Stream


def group_count(rows: int, size: int, drop_remainder: bool) -> int:
    """Return the number of batches that `rows` make, or `rows` itself if it is unknown or infinite."""
    if rows < 0:
        return rows
    return rows // size if drop_remainder else -(-rows // size)


def numbered(collate: Stack, draw_number: int) -> Stack:
    """Return `collate` with the number that keys its function's draws, if it has a function."""
    return dataclasses.replace(collate, draw_number=draw_number) if isinstance(collate, ByFunction) else collate


class Batch(GroupingNode):
    """Makes an element of every `size` rows, with `collate`."""

    kind = "batch"

    size: int
    collate: Stack

    def arguments(self) -> dict[str, Any]:
        return {
            "batch_size": self.size,
            "drop_remainder": self.drop_remainder or None,
            **self.collate.arguments(),
        }

    @property
    def user_function(self) -> Any:
        return getattr(self.collate, "function", None)

    @property
    def takes_numpy(self) -> bool:
        return self.user_function is None

    def properties(self) -> Properties:
        rows = self.input.cardinality
        shardable = not self.drop_remainder or rows == INFINITE_CARDINALITY
        count = group_count(rows, self.size, self.drop_remainder)
        # It must not be seekable: that would turn a later `shuffle(B)` into a permutation, with another order.
        return Properties(count, self.size, shardable, indexable=self.input.indexable)

    def spec(self, of: SpecOf) -> Spec:
        return self.collate.spec(of(self.input), self.size if self.drop_remainder else None)

    def index(self, context: Context) -> Fetch:
        fetch_rows = self.input.index(context._replace(numpy=self.takes_numpy))
        make = partial(collated, context, self.numbered_collate)

        def fetch(numbers: Indices) -> Block:
            sizes = np.minimum(self.input.cardinality - (starts := numbers * self.size), self.size)
            return fetched(fetch_rows, spread(starts, sizes), sizes, make, overlap=False)

        return fetch

    @property
    def numbered_collate(self) -> Stack:
        return numbered(self.collate, self.draw_number)

    def stream(self, context: Context, state: State) -> Stream:
        with Scope() as scope:
            collate = partial(self.numbered_collate, context._replace(scope=scope))

            def emit(rows: Block, sizes: Indices, positions: Positions) -> Block:
                return collate(rows, sizes).at(positions)

            yield from self.grouped(context, state, self.input, [self.size], emit)


class PaddedBatch(Batch):
    kind = "padded_batch"
