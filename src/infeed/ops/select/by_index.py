"""Operators that pick rows of an indexable input by number. The state is the number of rows that have gone."""

import copy
import hashlib
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.hashing import hash_counters
from infeed.block.origins import rekeyed
from infeed.block.positions import State
from infeed.ops.sources.range import only_picks_indices
from infeed.plan.context import Context, Scope
from infeed.plan.node import Fetch, Operator, Properties, by_index
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream


class PickRows(Operator):
    """A subclass provides `length` and `index`."""

    def length(self) -> int:
        raise NotImplementedError

    def properties(self) -> Properties:
        return Properties(self.length(), self.input.batch_size, indexable=True, seekable=True)

    def state_at(self, row: int) -> State:
        return row

    def stream(self, context: Context, state: State) -> Stream:
        size = context.block_rows if only_picks_indices(self.input) else context.sizer()
        with Scope() as scope:
            fetch = self.index(context._replace(scope=scope))
            yield from by_index(fetch, state or 0, self.cardinality, int, size)


class Slice(PickRows):
    kind = "slice"
    ignores_values = True

    rows: range

    def arguments(self) -> dict[str, Any]:
        return {"start": self.rows.start, "stop": self.rows.stop, "step": self.rows.step}

    def length(self) -> int:
        return len(self.rows)

    def index(self, context: Context) -> Fetch:
        fetch = self.input.index(context)
        return lambda indices: fetch(self.rows.start + self.rows.step * indices)


class Draw(PickRows):
    """Draws with replacement. Draw t hashes t, and gives its row a key of its own."""

    kind = "sample"

    # The running sum of the weights, up to the last that is above 0.
    sums: Array
    count: int
    seed: int | AutoSeed
    digest: str = ""

    def choices(self) -> dict[str, Any]:
        return {"digest": hashlib.blake2b(self.sums.data, digest_size=4).hexdigest()}

    def arguments(self) -> dict[str, Any]:
        return {"weights": self.digest, "count": self.count, "seed": self.seed}

    def length(self) -> int:
        return self.count

    def index(self, context: Context) -> Fetch:
        fetch, key = self.input.index(context), context.random_key(self.seed, self.kind)

        def drawn(steps: Indices) -> Block:
            shares = (hash_counters(key, steps).view(np.uint64) >> np.uint64(11)) / 2.0**53
            rows = self.sums[:-1].searchsorted(shares * self.sums[-1], "right")
            distinct, places = np.unique(rows, return_inverse=True)
            block = fetch(distinct).take(places)
            # A row that is drawn twice must share nothing with its twin.
            columns = [column.copied() for column in block.columns]
            errors = block.row_errors and [copy.copy(each) for each in block.row_errors]
            return Block(block.structure, columns, rekeyed(block.origins, steps), row_errors=errors)

        return drawn
