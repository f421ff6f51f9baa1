"""From batches to rows, or to smaller batches, as views."""

import numpy as np

from infeed.block.arrays import Indices, counting
from infeed.block.block import Block
from infeed.block.capturing import capture_as_numpy
from infeed.block.columns import Column, Dense, Objects, Ragged, join
from infeed.block.stacking import BadRow
from infeed.block.structure import MIXED
from infeed.block.values import column_of


def lengths(column: Column, field: str) -> Indices:
    """The number of rows in each batch of a column; -1 for None, which stands for any number of Nones."""
    if isinstance(column, Dense) and column.array.ndim > 1:
        return np.full(len(column), column.array.shape[1])
    if isinstance(column, Ragged) and column.shapes.shape[1] and not column.is_bytes:
        return column.shapes[:, 0]
    values = column.rows()
    for row, value in enumerate(values):
        if not isinstance(value, list | np.ndarray | None):
            message = f"{field} is a single {type(value).__name__}, so it has no rows to split"
            raise BadRow(row, ValueError(message))
    return np.array([-1 if value is None else len(value) for value in values], np.int64)


def batch_lengths(block: Block) -> Indices:
    """The number of rows in each batch of a fault-free block, on which its fields must agree."""
    if block.structure == MIXED:
        raise BadRow(0, ValueError("the batches nest differently"))
    fields = block.structure.fields()
    if not fields:
        raise BadRow(0, ValueError("the element has no fields, so it has no rows to split"))
    each = np.array(list(map(lengths, block.columns, fields)))
    # The first field that is not None decides.
    deciding = (each >= 0).argmax(axis=0)
    sizes: Indices = each[deciding, np.arange(len(block))]
    if (sizes < 0).any():
        raise BadRow(
            int(sizes.argmin()), ValueError("the element is None throughout, so it has no rows to split")
        )
    for field, own in zip(fields, each, strict=True):
        if (differs := (own >= 0) & (own != sizes)).any():
            row = int(differs.argmax())
            raise BadRow(
                row, ValueError(f"{fields[deciding[row]]} has {sizes[row]} rows, but {field} has {own[row]}")
            )
    return sizes


def _row_bytes(column: Ragged) -> Indices:
    nbytes: Indices = column.shapes[:, 1:].prod(axis=1) * column.dtype.itemsize
    return nbytes


def cut(column: Column, batches: Indices, starts: Indices, sizes: Indices) -> Column:
    """Piece i is rows `starts[i]:starts[i] + sizes[i]` of batch `batches[i]`. Pieces must not overlap."""
    if isinstance(column, Objects):
        pieces = zip(column.array[batches], starts.tolist(), (starts + sizes).tolist(), strict=True)
        return Objects([np.full(b - a, None) if batch is None else batch[a:b] for batch, a, b in pieces])
    whole = (column.ragged() if isinstance(column, Dense) else column).take(batches)
    shapes = whole.shapes.copy()
    shapes[:, 0] = sizes
    return whole.viewed(whole.addresses + starts * _row_bytes(whole), shapes)


def unstack(column: Column, sizes: Indices) -> Column:
    """The rows of all the batches, of which there is at least one; `sizes` are their lengths."""
    if isinstance(column, Dense):
        return Dense(column.array.reshape(int(sizes.sum()), *column.array.shape[2:]))
    if isinstance(column, Ragged):
        if column.shapes.shape[1] == 1:
            return Dense(column.gathered())
        addresses = column.addresses.repeat(sizes) + counting(sizes) * _row_bytes(column).repeat(sizes)
        return column.viewed(addresses, column.shapes[:, 1:].repeat(sizes, axis=0))
    parts = [
        Dense(batch)
        if isinstance(batch, np.ndarray) and batch.dtype != object
        else column_of([capture_as_numpy(row) for row in ([None] * size if batch is None else batch)])
        for batch, size in zip(column.array, sizes.tolist(), strict=True)
        if size
    ]
    return join(parts)
