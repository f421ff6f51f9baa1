"""A user's function on each row, with a random generator that belongs to that row and epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from operator import add
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.hashing import hash_ints, hash_text
from infeed.block.origins import KEY
from infeed.ops.map.calling import EachRow, arguments_of
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.map import Map
from infeed.plan.context import Context
from infeed.plan.retained import AutoSeed


class RandomMap(Map):
    kind = "random_map"

    seed: int | AutoSeed

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), "seed": self.seed}

    def step(self, context: Context) -> BlockFunction:
        key = row_stream_key(context, self.seed, self.kind)
        return _EachRowWithGenerator.within(context, self.function, self.signature, self.label, key=key)


def row_stream_key(context: Context, seed: int | AutoSeed, kind: str) -> int:
    """Passes and outer rows are in the origins, not in this key, so that the stage can move past a repeat."""
    return hash_ints(context.seed(seed), hash_text(kind), context.epoch)


def row_generators(key: int, block: Block) -> Iterator[np.random.Generator]:
    """A generator for each row, good until the next: re-keying one is ten times cheaper than building one."""
    from infeed.ops.map.row_seeds import RowSeeds

    seeds: Any = RowSeeds()
    bits = np.random.Philox(seeds)
    generator = np.random.Generator(bits)
    seeds.key = words = [key % 2**64, 0]
    # NumPy reads a state's items one by one, which is several times as fast from lists.
    state: Any = {**bits.state, "state": {"counter": [0] * 4, "key": words}, "buffer": [0] * 4}
    for words[1] in block.origins[:, KEY].view(np.uint64).tolist():
        bits.state, seeds.spawned = state, 0
        yield generator


@dataclass(frozen=True, kw_only=True)
class _EachRowWithGenerator(EachRow):
    key: int

    def __call__(self, block: Block) -> Block:
        generators = zip(row_generators(self.key, block))
        return self.on(map(add, arguments_of(block), generators), block)
