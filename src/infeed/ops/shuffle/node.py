"""Shuffling: a permutation of an indexable input, or a sliding buffer over any other."""

from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.origins import RECORD
from infeed.block.positions import State
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.shuffle.mixing import GROUPS, MixPieces
from infeed.ops.shuffle.sliding import SlidingShuffle, random_order
from infeed.ops.sources.range import Range, only_picks_indices
from infeed.options import AUTOTUNE
from infeed.plan.context import Context, Scope
from infeed.plan.node import Fetch, Node, Operator, Properties, by_index
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream
from infeed.runtime.budget import default_cpu_budget

# A Feistel network over fewer rows than this is visibly not uniform.
_SMALLEST_FEISTEL = 1 << 12
_LONGEST_KEPT_ORDER = 1 << 28
# A fetch ends with its slowest call, so each call gets several rows.
_ROWS_PER_CALL = 16


def permutation(key: int, length: int) -> Callable[[Indices], Indices]:
    """Return a function that maps the indices below `length` to their places in a random order."""
    if length < _SMALLEST_FEISTEL:
        order = random_order(key, length)
        return lambda indices: order[indices]
    from infeed.ops.shuffle import kernels

    def permuted(indices: Indices) -> Indices:
        out = np.empty(len(indices), np.int64)
        kernels.permute(key, length, np.ascontiguousarray(indices), out)
        return out

    return permuted


class Shuffle(Operator):
    """Reorders rows at random: within a buffer of `buffer_size` rows, or all of them if that is None."""

    kind = "shuffle"
    ignores_values = True

    buffer_size: int | None
    seed: int | AutoSeed
    reshuffle: bool = True
    # Whether it is a permutation of the indices, rather than a sliding buffer.
    permutes: bool = False
    # Set by `lower`: how many parallel calls a fetch must keep busy, or 0 if it does no work at all.
    calls: int = 0

    def arguments(self) -> dict[str, Any]:
        reshuffle = None if self.reshuffle else False
        return {"buffer_size": self.buffer_size, "seed": self.seed, "reshuffle_each_iteration": reshuffle}

    @property
    def remark(self) -> str:
        """Which kind of shuffle it is, for `explain`."""
        if self.permutes:
            lists_files = self.input.kind == "list_files"
            return (
                "the order of the files" if lists_files else f"a true permutation of {self.cardinality:,} rows"
            )
        if isinstance(self.input, MixPieces):
            return f"the files have no index, so up to {GROUPS} pieces are read at once and mixed in a buffer"
        return "a sliding buffer"

    def choices(self) -> dict[str, Any]:
        source = self.input
        if self.buffer_size is None or not source.indexable or source.cardinality > self.buffer_size:
            return {"permutes": self.buffer_size is None}
        # A buffer that holds the whole input permutes it too. Seeded orders depend on this very condition.
        return {"permutes": all(node.seekable and not isinstance(node, Concatenate) for node in source.walk())}

    def properties(self) -> Properties:
        source, permutes = self.input, self.permutes
        # By index, a sliding shuffle keeps its whole order in memory.
        indexable = permutes or (source.indexable and source.cardinality <= _LONGEST_KEPT_ORDER)
        return self.like_input(is_shardable=not permutes, indexable=indexable, seekable=permutes)

    def lower(self) -> Node:
        if not self.permutes or only_picks_indices(self):
            return self
        wanted = [getattr(node, "parallelism", None) or 1 for node in self.input.walk()]
        return self.replace(calls=max(default_cpu_budget() if each == AUTOTUNE else each for each in wanted))

    def _key(self, context: Context) -> int:
        return context.random_key(self.seed, self.kind, self.reshuffle)

    def index(self, context: Context) -> Fetch:
        fetch, length = self.input.index(context), self.cardinality
        if self.permutes:
            permuted = permutation(self._key(context), length)
            return lambda indices: fetch(permuted(indices))
        blocks = self._sliding(context, Range(values=range(length)), None)
        order = np.concatenate([np.empty(0, np.int64), *(block.origins[:, RECORD].copy() for block in blocks)])
        return lambda indices: fetch(order[indices])

    def state_at(self, row: int) -> State:
        return row

    def _sliding(self, context: Context, source: Node, state: State) -> Stream:
        assert self.buffer_size is not None
        return SlidingShuffle(self.buffer_size, self._key(context), state).stream(context, source)

    def stream(self, context: Context, state: State) -> Stream:
        if not self.permutes:
            yield from self._sliding(context, self.input, state)
            return
        sizer = context.sizer() if self.calls else None
        if sizer and self.calls > 1:
            sizer.rows, sizer.least = self.calls, _ROWS_PER_CALL * self.calls
        with Scope() as scope:
            fetch = self.index(context._replace(scope=scope))
            yield from by_index(fetch, state or 0, self.cardinality, int, sizer or context.block_rows)
