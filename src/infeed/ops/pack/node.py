"""Inputs go into a row, in order, until the next one does not fit or the row is full.

An error row goes out alone, ahead of the row that it would have been in. The state is the input's state
before the next row's first input, how much of each of that input's fields is gone, and the number of error
rows that have gone ahead.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Column, join
from infeed.block.origins import rekeyed
from infeed.block.positions import LazyState, Positions, State, StateAfter, fixed
from infeed.block.spec import Spec, TensorSpec
from infeed.block.stacking import padding_item
from infeed.block.structure import LEAF
from infeed.ops.batch.expanding import Parts, split_rows
from infeed.ops.pack import fields
from infeed.ops.pack.filling import Filler
from infeed.plan.context import Context
from infeed.plan.node import (
    INFINITE_CARDINALITY,
    Operator,
    Properties,
    SpecOf,
    zero_or_endless,
)
from infeed.plan.stream import Stream


class Pack(Operator):
    """Packs its inputs in order. `padding` is a value for all the fields, or a dict; None is zero."""

    kind = "pack"

    length: fields.Length
    split: bool
    drop_remainder: bool
    padding: Any = None

    def arguments(self) -> dict[str, Any]:
        return {
            "length": fields.in_order(self.length),
            "split": self.split or None,
            "drop_remainder": self.drop_remainder or None,
            "padding_values": fields.in_order(self.padding),
        }

    def properties(self) -> Properties:
        rows = self.input.cardinality
        # As with batches, the parts share out the same input rows in other groups.
        return Properties(zero_or_endless(rows), None, not self.drop_remainder or rows == INFINITE_CARDINALITY)

    def spec(self, of: SpecOf) -> Spec:
        structure, leaves = fields.sequence_specs(of(self.input), self.length)
        limits, packed = fields.limits_of(structure, self.length), []
        paddings = fields.per_field(structure, self.padding, "padding_values")
        for field, leaf, limit, padding in zip(structure.fields(), leaves, limits, paddings, strict=True):
            padding_item(padding, leaf.dtype, field)
            counter = TensorSpec((limit,), fields.COUNTER_DTYPE)
            packed += [TensorSpec((limit,), leaf.dtype), counter, counter]
        return fields.packed_structure(structure.keys).build(packed)

    def stream(self, context: Context, state: State) -> Stream:
        return _Packing(self, context).stream(state)


class _Packing:
    def __init__(self, node: Pack, context: Context) -> None:
        self._node, self._context = node, context
        self._filler = Filler(context, node.length, node.padding)
        # The fields in sorted order, as states list them, and in the order that the inputs have.
        self._structure = self._shown = LEAF
        self._limits: Indices = np.empty(0, np.int64)
        # The row that is not closed yet: its pieces by field, and its origin.
        self._open: Sequence[Column] = ()
        self._origin: Indices = np.empty((0, 4), np.int64)
        # The input's state where that row begins, and how much is gone of the input row there.
        self._start: LazyState = fixed([None, []])
        self._raised = self._already_raised = 0

    def stream(self, state: State) -> Stream:
        input_state, taken, self._already_raised = state or (None, [], 0)
        with self._context._replace(replayed=True).open(
            self._node.input, input_state, drops=True, numpy=True
        ) as reader:
            self._start = partial(_start_state, reader.mark, taken)
            for rows, parts, before, _ in split_rows(self._context, reader, self._checked):
                if parts is not None:
                    yield from self._add(rows, parts, before, taken)
                    taken = []
                    continue
                self._raised += 1
                if self._raised > self._already_raised:
                    yield rows.at(_error_row_position(self._start, self._raised))
            end = reader.mark
        if self._open and not self._node.drop_remainder:
            positions = Positions.of(lambda _: [end(), [], 0], 1)
            yield from self._rows(self._open, np.array([len(self._open[0])]), self._origin, positions)

    def _checked(self, rows: Block, _first: int) -> Parts:
        others = self._structure if self._open else None
        return fields.measured(rows, self._node.length, must_fit=not self._node.split, others=others)

    def _add(self, rows: Block, parts: Parts, before: LazyState, taken: list[int]) -> Stream:
        from infeed.ops.pack import kernels

        self._shown, (self._structure, columns, lengths) = rows.structure, parts
        self._limits = np.array(fields.limits_of(self._structure, self._node.length))
        origins, held = rows.origins, len(self._open[0]) if self._open else 0
        if held:
            lengths = np.concatenate(
                [np.stack([fields.lengths_of(c, "") for c in self._open], axis=1), lengths]
            )
            columns = [join(pair) for pair in zip(self._open, columns, strict=True)]
            origins = np.concatenate([self._origin.repeat(held, axis=0), origins])
        columns = [fields.by_address(column) for column in columns]
        befores = Positions.joined([Positions.of(lambda _: before(), 1), rows.positions])
        cursor = np.array([0, *(np.minimum(taken, lengths[0]) if taken else [0] * len(columns))])
        while cursor[0] < len(lengths):
            wanted = self._filler.wanted
            most = len(lengths) - cursor[0] + wanted
            owners, (starts, sizes) = np.empty(most, np.int64), np.empty((2, most, len(columns)), np.int64)
            ends, cursors = np.empty(wanted, np.int64), np.empty((wanted, len(cursor)), int)
            count, closed = kernels.arrange(
                lengths, self._limits, self._node.split, cursor, owners, starts, sizes, ends, cursors
            )
            pieces = [
                cutting.cut(column, owners[:count], starts[:count, field], sizes[:count, field])
                for field, column in enumerate(columns)
            ]
            firsts = np.append(0, ends[:closed])
            done, firsts = int(firsts[-1]), firsts[firsts < count]
            packed = rekeyed(origins[owners[firsts]], starts[firsts].sum(axis=1))
            if self._open:
                packed[:1] = self._origin
            self._open = [piece.slice(done, count).copied() for piece in pieces] if done < count else ()
            self._origin = packed[closed:].copy()
            if closed:
                start_of = partial(_start_at, befores, held, cursors[:closed].copy())
                self._start, self._raised, self._already_raised = partial(start_of, closed - 1), 0, 0
                yield from self._rows(pieces, ends[:closed], packed[:closed], _positions(start_of, closed))

    def _rows(self, pieces: Sequence[Column], ends: Indices, origins: Indices, positions: Positions) -> Stream:
        shown = [pieces[self._structure.keys.index(key)] for key in self._shown.keys]
        return self._filler.rows(self._shown, shown, ends, origins, positions)


def _start_at(befores: Positions, held: int, cursors: Indices, row: int) -> State:
    index, *taken = cursors[row].tolist()
    return [befores.after(index - held), taken if any(taken) else []]


def _positions(start_of: StateAfter, count: int) -> Positions:
    return Positions.of(lambda row: [*start_of(row), 0], count)


def _start_state(mark: LazyState, taken: list[int]) -> State:
    return [mark(), taken]


def _error_row_position(start: LazyState, raised: int) -> Positions:
    return Positions.of(lambda _: [*start(), raised], 1)
