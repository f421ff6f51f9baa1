"""Groups whose rows are fixed by their numbers. A group with a bad row fails as a whole, in its place."""

import copy
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from infeed.block.arrays import Indices, counting
from infeed.block.block import Block
from infeed.block.columns import by_address, take_borrowed
from infeed.block.stacking import BadRow
from infeed.ops.batch.collate import Stack
from infeed.ops.batch.grouping import with_errors
from infeed.plan.context import Context
from infeed.plan.node import Fetch

# Gets fault-free rows and the sizes of their groups. Returns a row for each group.
MakeRows = Callable[[Block, Indices], Block]


def spread(starts: Indices, sizes: Indices, stride: int = 1) -> Indices:
    """Return `sizes[i]` numbers that are `stride` apart from each `starts[i]` on, one run after another."""
    if sizes.min() == sizes.max():
        return np.ravel(starts[:, None] + np.arange(sizes[0]) * stride)
    return starts.repeat(sizes) + counting(sizes) * stride


def copies(rows: Block, indices: Indices) -> Block:
    """Return these rows of a fault-free block. They may repeat, and their receiver may change them."""
    leaves = zip(rows.structure.tags(), rows.columns, strict=False)
    columns = [take_borrowed(column if tag else by_address(column), indices) for tag, column in leaves]
    return Block(rows.structure, columns, rows.origins.take(indices, axis=0))


def _one_by_one(rows: Block, sizes: Indices, make: Callable[[Block], Block]) -> Block:
    return Block.join([make(rows.slice(*span)) for span in pairwise([0, *sizes.cumsum().tolist()])])


def collated(context: Context, collate: Stack, rows: Block, sizes: Indices) -> Block:
    """Return a batch for each size, or an error row where the rows do not go together."""
    try:
        return collate(context, rows, sizes)
    except BadRow as bad:
        if len(sizes) == 1:
            return with_errors(context, rows.slice(bad.index, bad.index + 1), bad.error)
    return _one_by_one(rows, sizes, lambda own: collated(context, collate, own, np.array([len(own)])))


def fetched(fetch: Fetch, indices: Indices, sizes: Indices, make: MakeRows, *, overlap: bool) -> Block:
    """Return a row for each group of the rows at `indices`, which may repeat if the groups `overlap`."""
    if overlap:
        distinct, places = np.unique(indices, return_inverse=True)
        found = fetch(distinct)
        row_errors = found.row_errors and [copy.copy(found.row_errors[place]) for place in places.tolist()]
        rows = copies(found, places)
        rows = Block(*rows.values, rows.origins, row_errors=row_errors)
    else:
        rows = fetch(indices)
    if rows.row_errors is None:
        return make(rows, sizes)

    def group(own: Block) -> Block:
        return make(own, np.array([len(own)])) if own.row_errors is None else own.take(own.error_rows()[:1])

    return _one_by_one(rows, sizes, group)
