"""Endless sources whose row i is computed from i: `counter` and `random`."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.hashing import hash_counters, hash_ints, hash_text
from infeed.block.origins import new_origins
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Properties, Source, SpecOf, by_index
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream


class _Endless(Source):
    dtype: Any = np.int64

    def values(self, context: Context, numbers: Indices) -> Array:
        raise NotImplementedError

    def properties(self) -> Properties:
        return Properties(INFINITE_CARDINALITY, seekable=True)

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), self.dtype)

    def stream(self, context: Context, state: State) -> Stream:
        label = context.label(self.label)

        def fetch(numbers: Indices) -> Block:
            values = self.values(context, numbers).astype(self.dtype, copy=False)
            return Block(LEAF, [Dense(values)], new_origins(label, numbers, context.pass_key))

        return by_index(fetch, state or 0, 2**62, int, context.block_rows)


class Counter(_Endless):
    kind = "counter"

    start: int | float
    step: int | float

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start, "step": self.step, "dtype": np.dtype(self.dtype).name}

    def values(self, context: Context, numbers: Indices) -> Array:
        return numbers * self.step + self.start


class Random(_Endless):
    kind = "random"

    seed: int | AutoSeed
    rerandomize: bool

    def arguments(self) -> dict[str, Any]:
        return {"seed": self.seed, "rerandomize_each_iteration": self.rerandomize or None}

    def values(self, context: Context, numbers: Indices) -> Array:
        if self.rerandomize:
            key = context.random_key(self.seed, self.kind)
        else:
            key = hash_ints(context.seed(self.seed), hash_text(self.kind))
        return hash_counters(key, numbers) & 0xFFFFFFFF
