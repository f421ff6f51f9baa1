"""Making packed rows out of their pieces."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, address_of
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Objects, Ragged, join
from infeed.block.memory import HOST
from infeed.block.positions import Positions
from infeed.block.stacking import BadRow, Padding, Stacker
from infeed.block.structure import LEAF, Structure
from infeed.ops.batch.grouping import with_errors
from infeed.ops.pack import fields
from infeed.plan.context import Context
from infeed.plan.stream import Stream


class Filler:
    """Copies pieces into packed rows, pads those, and numbers their segments."""

    def __init__(self, context: Context, length: fields.Length, padding: Any) -> None:
        self._context, self._length, self._padding = context, length, padding
        self._sizer, self._made = context.sizer(), 0

    @property
    def wanted(self) -> int:
        """How many rows to make next, so that the batches of them need no copy."""
        return self._sizer.whole_groups(self._made, self._context.group_rows)

    def rows(
        self, structure: Structure, pieces: Sequence[Column], ends: Indices, origins: Indices, at: Positions
    ) -> Stream:
        """Yield the rows that end before the pieces `ends`. One whose values no dtype holds is an error row."""
        limits = fields.limits_of(structure, self._length)
        paddings = fields.per_field(structure, self._padding, "padding_values")
        columns: list[Column] = []
        try:
            for own, limit, padding, field in zip(pieces, limits, paddings, structure.fields(), strict=True):
                columns += self._filled(own.slice(0, int(ends[-1])), ends, limit, padding, field)
        except BadRow as bad:
            if len(ends) == 1:
                yield with_errors(self._context, Block(LEAF, [], origins, at), bad.error)
                return
            for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
                alone, end = [piece.slice(start, stop) for piece in pieces], np.array([stop - start])
                yield from self.rows(structure, alone, end, origins[row : row + 1], at.slice(row, row + 1))
            return
        block = Block(fields.packed_structure(structure.keys), columns, origins, at)
        self._sizer.update(len(block), block.nbytes)
        self._made += len(block)
        yield block

    def _filled(self, pieces: Column, ends: Indices, width: int, padding: Any, field: str) -> Sequence[Column]:
        """Return one field's values, segment ids and positions."""
        from infeed.ops.pack import kernels

        pieces = fields.by_address(pieces)
        if isinstance(pieces, Objects):
            rows = []
            for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
                alike = _promoted(pieces.slice(start, stop), field, row)
                rows.append(self._filled(alike, np.array([stop - start]), width, padding, field))
            return [join(columns) for columns in zip(*rows, strict=True)]
        memory = self._context.run.memory
        values, ids, positions = (
            memory.empty(len(ends) * width, dtype).reshape(-1, width)
            for dtype in (pieces.dtype, fields.COUNTER_DTYPE, fields.COUNTER_DTYPE)
        )
        sources, sizes = np.ascontiguousarray(pieces.addresses), np.ascontiguousarray(pieces.shapes[:, 0])
        item = fields.item_bytes(padding, pieces.dtype, field)
        fill = partial(kernels.fill, sources, sizes, ends, address_of(values), item, ids, positions)
        memory.copy(fill, len(ends), values.nbytes + ids.nbytes + positions.nbytes, None)
        return [Dense(values), Dense(ids), Dense(positions)]


def _promoted(pieces: Objects, field: str, row: int) -> Ragged:
    """Return the pieces of one row, in the dtype that a batch of them would have."""
    try:
        (stacked,) = Stacker(field, Padding(), HOST)(pieces, np.array([len(pieces)])).rows()
    except BadRow:
        dtypes = " and ".join(sorted({str(piece.dtype) for piece in pieces.array}))
        error = TypeError(f"{field} has {dtypes} values in one packed row, and no dtype holds them all")
        raise BadRow(row, error) from None
    whole = Dense(stacked).ragged()
    return whole.viewed(whole.addresses, fields.lengths_of(pieces, field)[:, None])
