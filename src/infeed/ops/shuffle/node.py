"""Shuffling: a permutation of an indexable input, or a sliding buffer over any other."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.hashing import hash_ints, hash_text
from infeed.block.origins import RECORD
from infeed.block.positions import State
from infeed.ops.shuffle.sliding import SlidingShuffle, random_order
from infeed.ops.sources.range import Range, counted
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import AutoSeed, Fetch, Node
from infeed.plan.stream import Stream

# A Feistel network over fewer rows than this is visibly not uniform.
_SMALLEST_FEISTEL = 1 << 12
_LONGEST_KEPT_ORDER = 1 << 28


def permutation(key: int, length: int) -> Callable[[Indices], Indices]:
    if length < _SMALLEST_FEISTEL:
        order = random_order(key, length)
        return lambda indices: order[indices]
    from infeed.ops.shuffle import kernels

    def permuted(indices: Indices) -> Indices:
        out = np.empty(len(indices), np.int64)
        kernels.permute(key, length, np.ascontiguousarray(indices), out)
        return out

    return permuted


@dataclass(frozen=True, eq=False, kw_only=True)
class Shuffle(Node):
    kind = "shuffle"
    ignores_values = True

    buffer_size: int | None
    seed: int | AutoSeed
    reshuffle: bool = True

    def arguments(self) -> dict[str, Any]:
        reshuffle = None if self.reshuffle else False
        return {"buffer_size": self.buffer_size, "seed": self.seed, "reshuffle_each_iteration": reshuffle}

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_shardable(self) -> bool:
        # A permutation needs to know its input's length.
        return not self.permutes

    @property
    def indexable(self) -> bool:
        # By index, a sliding shuffle keeps its whole order in memory.
        return self.permutes or (self.input.indexable and self.cardinality() <= _LONGEST_KEPT_ORDER)

    @cached_property
    def permutes(self) -> bool:
        """A buffer that holds the whole input is a permutation too, where going by index costs nothing."""
        if self.buffer_size is None:
            return True
        by_index = all(node.is_pure_map or node.state_at(0) is not None for node in self.input.walk())
        return by_index and self.input.indexable and self.cardinality() <= self.buffer_size

    def _key(self, context: Context) -> int:
        if self.reshuffle:
            return context.random_key(self.seed, self.kind)
        return hash_ints(context.seed(self.seed), hash_text(self.kind))

    def index(self, context: Context) -> Fetch:
        fetch, length = self.input.index(context), self.cardinality()
        if self.permutes:
            permuted = permutation(self._key(context), length)
            return lambda indices: fetch(permuted(indices))
        blocks = self._sliding(context, Range(values=range(length)), None)
        order = np.concatenate([np.empty(0, np.int64), *(block.origins[:, RECORD].copy() for block in blocks)])
        return lambda indices: fetch(order[indices])

    def state_at(self, row: int) -> State:
        return row if self.permutes else None

    def _sliding(self, context: Context, source: Node, state: State) -> Stream:
        assert self.buffer_size is not None
        return SlidingShuffle(self.buffer_size, self._key(context), state).stream(context, source)

    def stream(self, context: Context, state: State) -> Stream:
        if not self.permutes:
            yield from self._sliding(context, self.input, state)
            return
        fetch, start, length, sizer = self.index(context), state or 0, self.cardinality(), context.sizer()
        if all(node.ignores_values or isinstance(node, Range) for node in self.walk()):
            sizer.rows = sizing.BLOCK_ROWS
        while start < length:
            began = perf_counter()
            block = fetch(np.arange(start, min(start + sizer.rows, length)))
            sizer.update(len(block), block.nbytes, (perf_counter() - began) / 4)
            yield counted(block, start)
            start += len(block)
