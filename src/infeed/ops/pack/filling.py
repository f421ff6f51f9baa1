"""Making packed rows out of their pieces."""

from collections.abc import Callable, Sequence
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
        """Yield the rows that end before the pieces `ends`. One whose values no dtype holds is an error row.

        Other threads may fill them from this call on, before the stream is read.
        """
        limits = fields.limits_of(structure, self._length)
        paddings = fields.per_field(structure, self._padding, "padding_values")
        try:
            filled = [
                self._filled(own.slice(0, int(ends[-1])), ends, limit, padding, field)
                for own, limit, padding, field in zip(pieces, limits, paddings, structure.fields(), strict=True)
            ]
        except BadRow as bad:
            return self._one_by_one(structure, pieces, ends, origins, at, bad.error)
        columns = [column for own, _ in filled for column in own]
        block = Block(fields.packed_structure(structure.keys), columns, origins, at)
        self._sizer.update(len(block), block.nbytes)
        self._made += len(block)
        return _finished(block, [finish for _, finish in filled])

    def _one_by_one(
        self,
        structure: Structure,
        pieces: Sequence[Column],
        ends: Indices,
        origins: Indices,
        at: Positions,
        error: Exception,
    ) -> Stream:
        if len(ends) == 1:
            yield with_errors(self._context, Block(LEAF, [], origins, at), error)
            return
        for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            alone, end = [piece.slice(start, stop) for piece in pieces], np.array([stop - start])
            yield from self.rows(structure, alone, end, origins[row : row + 1], at.slice(row, row + 1))

    def _filled(
        self, column: Column, ends: Indices, width: int, padding: Any, field: str
    ) -> tuple[Sequence[Column], Callable[[], None]]:
        """Return one field's values, segment ids and positions, and the function that completes them."""
        from infeed.ops.pack import kernels

        pieces = fields.by_address(column)
        if isinstance(pieces, Objects):
            rows = []
            for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
                alike = _promoted(pieces.slice(start, stop), field, row)
                own, finish = self._filled(alike, np.array([stop - start]), width, padding, field)
                finish()
                rows.append(own)
            return [join(columns) for columns in zip(*rows, strict=True)], lambda: None
        memory = self._context.run.memory
        values, ids, positions = (
            memory.empty(len(ends) * width, dtype).reshape(-1, width)
            for dtype in (pieces.dtype, fields.COUNTER_DTYPE, fields.COUNTER_DTYPE)
        )
        item = fields.item_bytes(padding, pieces.dtype, field)

        # It refers to the pieces and the values, which so outlive a stream that is closed meanwhile.
        def fill(start: int, stop: int) -> None:
            sources, sizes = np.ascontiguousarray(pieces.addresses), np.ascontiguousarray(pieces.shapes[:, 0])
            kernels.fill(sources, sizes, ends, address_of(values), item, ids, positions, start, stop)

        finish = memory.start_copy(fill, len(ends), values.nbytes + ids.nbytes + positions.nbytes)
        return [Dense(values), Dense(ids), Dense(positions)], finish


def _finished(block: Block, finishers: list[Callable[[], None]]) -> Stream:
    while finishers:
        finishers.pop(0)()
    yield block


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
