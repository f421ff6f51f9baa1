"""Batches that keep rows of different sizes as they are."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from infeed.block.arrays import Indices, object_array
from infeed.block.columns import Column, Dense, Objects
from infeed.block.spec import Spec, TensorSpec, map_spec
from infeed.block.stacking import Stacker
from infeed.block.structure import flatten
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import Stack


@dataclass(frozen=True, eq=False)
class KeepRagged(Stack):
    """A field of arrays becomes an object array of them, unless `static`, the rows' spec, tells their shape."""

    static: Spec | None = None

    def spec(self, row: Spec, size: int | None) -> Spec:
        ragged = TensorSpec((), object)
        return super().spec(map_spec(lambda leaf: ragged if None in leaf.shape else leaf, row), size)

    def stacked(self, stacker: Stacker, column: Column, sizes: Indices) -> Column:
        structure, leaves = flatten(self.static or ())
        known = dict(zip(structure.fields(), leaves, strict=True)).get(stacker.field)
        if (known and None not in known.shape) or (isinstance(column, Dense) and column.array.ndim == 1):
            return stacker(column, sizes)
        rows = object_array(column.rows())
        batches = [rows[start:stop] for start, stop in pairwise([0, *sizes.cumsum().tolist()])]
        # Scalars are stacked, whichever rows share their block.
        return Objects(
            [
                batch
                if any(isinstance(row, np.ndarray) for row in batch)
                else stacker(Objects(batch), np.array([len(batch)])).rows()[0]
                for batch in batches
            ]
        )


class RaggedBatch(Batch):
    kind = "ragged_batch"
