"""Keeping one shard's part of a source: a piece of a file, or else every so-manyth row.

Under an endless repeat, the parts go round from pass to pass. A shard that kept a part with few rows would
serve those too often.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from infeed.block.positions import State
from infeed.ops.select.counting import Shard
from infeed.ops.sources.range import only_picks_indices
from infeed.plan.context import Context, Scope
from infeed.plan.node import File, Node, Properties, Source, by_index
from infeed.plan.stream import Stream

# Pieces may differ this much from their mean size.
_UNEVEN = 1.1
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)


class ShardStride(Shard):
    """Keeps every `shards`-th row of an input that all the shards read alike."""

    kind = "stride"

    rotates: bool = False

    @property
    def share(self) -> tuple[int, ...]:
        return self.shard, self.shards, -1

    def properties(self) -> Properties:
        known = super().properties()
        return Properties(batch_size=known.batch_size) if self.rotates or self.input.endless else known

    def _shared(self, context: Context) -> Context:
        return context._replace(requires_determinism=True, shard_key=0)

    def lower(self) -> Node:
        return self.replace(fetches=self.input.indexable and self.input.seekable and not self.input.endless)

    def stream(self, context: Context, state: State) -> Stream:
        own = (
            self.replace(shard=(self.shard + context.pass_key) % self.shards, rotates=False)
            if self.rotates
            else self
        )
        if self.input.endless:
            # A fixed stride could keep time with a repeat, and give a shard the same few rows for ever.
            for block, numbers in self.numbered(self._shared(context), state):
                offsets = (numbers // self.shards).astype(np.uint64) * _GOLDEN_RATIO >> np.uint64(32)
                yield block.select((numbers + offsets.astype(np.int64)) % self.shards == self.shard)
            return
        if not own.fetches:
            yield from Shard.stream(own, context, state)
            return
        first = len(range(own.shard, state[1], own.shards)) if state else 0
        with Scope() as scope:
            size = context.block_rows if only_picks_indices(own) else context.sizer()
            yield from by_index(
                own.index(context._replace(scope=scope)), first, own.cardinality, own.state_at, size
            )


class ShardPieces(Source):
    """Reads one of a file's `pieces`. If they are fewer than the shards, several shards stride through each."""

    kind = "piece"

    pieces: Sequence[Node]
    shards: int
    shard: int
    rotates: bool

    @property
    def label(self) -> str:
        return self.pieces[0].label

    @property
    def share(self) -> tuple[int, ...]:
        return self.shard, self.shards, -2

    @property
    def files(self) -> tuple[File, ...]:
        return self.pieces[0].files

    def arguments(self) -> dict[str, Any]:
        return {"piece": self.shard, "pieces": self.shards}

    def stream(self, context: Context, state: State) -> Stream:
        sharing = self.shards // len(self.pieces)
        number, index = divmod((self.shard + context.pass_key * self.rotates) % self.shards, sharing)
        piece = self.pieces[number]
        return (ShardStride(inputs=(piece,), shards=sharing, shard=index) if sharing > 1 else piece).stream(
            context, state
        )


def even_pieces(source: Any, shards: int) -> Sequence[Node]:
    """Cut a file into as many equal pieces as it allows, in a number that divides `shards`."""
    count = shards
    while count > 1:
        pieces = source.pieces(count)
        sizes = [piece.nbytes for piece in pieces]
        if len(pieces) == count and max(sizes) <= _UNEVEN * sum(sizes) / count + 1:
            return cast(Sequence[Node], pieces)
        count = next(each for each in range(min(count - 1, len(pieces)), 0, -1) if shards % each == 0)
    return [source]
