"""Preparing the inputs of `pack`: truncating them, ending them with `eos`, and cutting the long ones.

It is a stage of its own, so that a restore finds the same prepared rows when it reads them again.
"""

from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices, address_of, counting
from infeed.block.block import Block
from infeed.block.columns import Column, Objects, Ragged
from infeed.block.memory import HOST
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.stacking import padding_item
from infeed.block.structure import Structure
from infeed.ops.batch.expanding import Parts, expanded, split_rows
from infeed.ops.pack import fields
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, SpecOf, zero_or_endless
from infeed.plan.stream import Stream


class PackInputs(Operator):
    """Gives the inputs that are not empty. With `split`, one above `length` becomes several.

    `eos` is None, a value for the only field, or a dict with a value or None for each field.
    """

    kind = "pack_inputs"

    length: fields.Length
    eos: Any
    truncate: bool
    split: bool

    def arguments(self) -> dict[str, Any]:
        return {
            "length": fields.in_order(self.length),
            "eos": fields.in_order(self.eos),
            "truncate": self.truncate or None,
            "split": self.split or None,
        }

    def properties(self) -> Properties:
        return Properties(zero_or_endless(self.input.cardinality), is_shardable=True)

    def spec(self, of: SpecOf) -> Spec:
        structure, leaves = fields.sequence_specs(of(self.input), self.length)
        for field, leaf, eos in zip(structure.fields(), leaves, self._endings(structure), strict=True):
            padding_item(eos, leaf.dtype, field, "eos")
        return structure.build([TensorSpec((None,), leaf.dtype) for leaf in leaves])

    def stream(self, context: Context, state: State) -> Stream:
        if self.split:
            yield from expanded(context, self.input, state, self._pieces)
            return
        with context.open(self.input, state, drops=True, numpy=True) as reader:
            for rows, parts, _, _ in split_rows(context, reader, self._whole):
                yield rows if parts is None else rows.with_values(*parts[:2]).select(parts[2].max(axis=1) > 0)

    def _endings(self, structure: Structure) -> list[Any]:
        named = len(self.eos) if isinstance(self.eos, dict) else 1
        endings = fields.per_field(structure, self.eos, "eos")
        # A token is no right ending for a mask, and a field without one would fall out of step with the others.
        if self.eos is not None and named < len(endings):
            raise ValueError(
                f"the element has {structure}, so eos must be a dict with a last value, or None, for each field"
            )
        return endings

    def _whole(self, rows: Block, _first: int) -> Parts:
        """Return the fields after truncating and `eos`, and a line with their lengths for each row."""
        structure, columns = rows.structure, []
        ordered, _, lengths = fields.measured(rows, self.length, must_fit=False)
        lengths = lengths[:, [ordered.keys.index(key) for key in structure.keys]]
        limits, endings = fields.limits_of(structure, self.length), self._endings(structure)
        for column, own, limit, eos, field in zip(
            rows.columns, lengths.T, limits, endings, structure.fields(), strict=True
        ):
            column, room = fields.by_address(column), limit - (eos is not None)
            if self.truncate and own.max() > room:
                np.minimum(own, room, out=own)
                column = cutting.cut(column, np.arange(len(own)), np.zeros_like(own), own)
            if eos is not None:
                column = _ended(column, eos, field)
                own += 1
            columns.append(column)
        return structure, columns, lengths

    def _pieces(self, rows: Block, first: int) -> Parts:
        structure, columns, lengths = self._whole(rows, first)
        limits = np.array(fields.limits_of(structure, self.length))
        counts: Indices = (-(-lengths // limits)).max(axis=1)
        owners = np.arange(len(rows)).repeat(counts)
        starts = np.minimum(counting(counts)[:, None] * limits, lengths[owners])
        sizes = np.minimum(lengths[owners] - starts, limits)
        spans = zip(columns, starts.T, sizes.T, strict=True)
        return structure, [cutting.cut(column, owners, *span) for column, *span in spans], counts


def _ended(column: Column, eos: Any, field: str) -> Column:
    from infeed.ops.pack import kernels

    if not isinstance(column, Ragged):
        return Objects([np.append(row, padding_item(eos, row.dtype, field, "eos")) for row in column.rows()])
    sources, sizes = np.ascontiguousarray(column.addresses), np.ascontiguousarray(column.shapes[:, 0])
    flat = HOST.empty(int(sizes.sum()) + len(sizes), column.dtype)
    kernels.append(sources, sizes, address_of(flat), fields.item_bytes(eos, column.dtype, field, "eos"))
    return Ragged.packed(flat, column.shapes + 1)
