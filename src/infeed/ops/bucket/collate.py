"""Padding each batch to the size of its bucket."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, counting, inverse, starts_of
from infeed.block.block import Block
from infeed.block.columns import as_objects
from infeed.block.stacking import BadRow
from infeed.block.structure import flatten
from infeed.ops.batch.collate import Pad
from infeed.plan.context import Context


@dataclass(frozen=True, eq=False)
class _Filling(Pad):
    def filled(self, row: Any, size: int) -> Pad:
        """A `Pad` for rows like this one, in which each unknown size is `size`."""
        structure, leaves = flatten(row)
        shapes = []
        for leaf, padding in zip(leaves, self._paddings(structure), strict=True):
            rank = np.array(leaf, object).ndim if isinstance(leaf, list) else getattr(leaf, "ndim", 0)
            shape = (None,) * rank if padding.shape is None else padding.shape
            shapes.append([size + -size % self.multiple if each is None else each for each in shape])
        return replace(self, shapes=structure.build(shapes))


def padded_to(context: Context, pad: Pad, rows: Block, sizes: Indices, widths: Sequence[int]) -> Block:
    """Return padded batches: batch b has the next `sizes[b]` rows, with unknown sizes padded to `widths[b]`."""
    filling, starts = _Filling(pad.shapes, pad.values, pad.multiple, pad.left, pad.static), starts_of(sizes)
    parts, order = [], []
    for width in dict.fromkeys(widths):
        batches = np.flatnonzero(np.equal(widths, width))
        places = starts[batches].repeat(sizes[batches]) + counting(sizes[batches])
        own = rows.take(places).uniform()
        try:
            part = filling.filled(own.slice(0, 1).rows()[0], width)(context, own, sizes[batches])
        except BadRow as bad:
            raise BadRow(places[bad.index], bad.error) from None
        # As objects, the batches stay where they are when they are joined and put in order.
        parts.append(part.with_values(part.structure, [as_objects(column) for column in part.columns]))
        order.append(batches)
    return Block.join(parts).take(inverse(np.concatenate(order)))
