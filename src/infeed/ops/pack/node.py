"""Inputs go into a row, in order, until the next one does not fit or the row is full.

An error row goes out alone, ahead of the row that it would have been in. The state is the input's state
before the next row's first input, how much of each of that input's fields is gone, and the number of error
rows that have gone ahead.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Column, join
from infeed.block.origins import rekeyed
from infeed.block.positions import LazyState, Positions, State, StateAfter, fixed
from infeed.block.spec import Spec, TensorSpec
from infeed.block.stacking import BadRow
from infeed.block.structure import LEAF, flatten
from infeed.ops.batch.expanding import Parts, split_rows
from infeed.ops.batch.grouping import with_errors
from infeed.ops.pack import fields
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
    kind = "pack"

    length: fields.Length
    split: bool
    drop_remainder: bool

    def arguments(self) -> dict[str, Any]:
        length = self.length if isinstance(self.length, int) else dict(sorted(self.length.items(), key=repr))
        return {"length": length, "split": self.split or None, "drop_remainder": self.drop_remainder or None}

    def properties(self) -> Properties:
        rows = self.input.cardinality
        # As with batches, the parts share out the same input rows in other groups.
        return Properties(zero_or_endless(rows), None, not self.drop_remainder or rows == INFINITE_CARDINALITY)

    def spec(self, of: SpecOf) -> Spec:
        structure, leaves = flatten(of(self.input))
        limits, packed = fields.limits_of(structure, self.length), []
        for field, leaf, limit in zip(structure.fields(), leaves, limits, strict=True):
            if len(leaf.shape) != 1 or not isinstance(leaf.dtype, np.dtype):
                raise fields.not_a_sequence(field, leaf)
            counter = TensorSpec((limit,), fields.COUNTER_DTYPE)
            packed += [TensorSpec((limit,), leaf.dtype), counter, counter]
        return fields.packed_structure(structure.keys).build(packed)

    def stream(self, context: Context, state: State) -> Stream:
        return _Packing(self, context).stream(state)


class _Packing:
    def __init__(self, node: Pack, context: Context) -> None:
        self._node, self._context, self._sizer = node, context, context.sizer()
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
        with self._context._replace(replayed=True).open(self._node.input, input_state, drops=True) as reader:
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
        """The fields in sorted order, and their lengths."""
        structure = rows.structure
        try:
            if self._open and set(structure.paths()) != set(self._structure.paths()):
                raise ValueError(f"the row has {structure}, but those packed with it have {self._structure}")
            fields.limits_of(structure, self._node.length)
        except ValueError as error:
            raise BadRow(0, error) from None
        by_key = dict(zip(structure.keys, rows.columns, strict=True))
        keys = sorted(by_key, key=repr)
        structure = structure._replace(keys=tuple(keys))
        columns = [by_key[key] for key in keys]
        lengths = np.stack(list(map(fields.lengths_of, columns, structure.fields())), axis=1)
        limits = np.array(fields.limits_of(structure, self._node.length))
        if not self._node.split and (lengths > limits).any():
            row, field = np.argwhere(lengths > limits)[0]
            message = (
                f"{structure.fields()[field]} has length {lengths[row, field]}, above the packed length "
                f"{limits[field]}: truncate it, or pass split=True"
            )
            raise BadRow(row, ValueError(message))
        return structure, columns, lengths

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
        cursor = np.array([0, *(taken or [0] * len(columns))])
        while cursor[0] < len(lengths):
            most = len(lengths) - cursor[0] + self._sizer.rows
            owners, (starts, sizes) = np.empty(most, np.int64), np.empty((2, most, len(columns)), np.int64)
            ends, cursors = np.empty(self._sizer.rows, np.int64), np.empty((self._sizer.rows, len(cursor)), int)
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
        try:
            block = self._filled([piece.slice(0, int(ends[-1])) for piece in pieces], ends, origins)
        except BadRow as bad:
            if len(ends) == 1:
                yield with_errors(self._context, Block(LEAF, [], origins, positions), bad.error)
                return
            for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
                own, end = [piece.slice(start, stop) for piece in pieces], np.array([stop - start])
                yield from self._rows(own, end, origins[row : row + 1], positions.slice(row, row + 1))
            return
        self._sizer.update(len(block), block.nbytes)
        yield block.at(positions)

    def _filled(self, pieces: Sequence[Column], ends: Indices, origins: Indices) -> Block:
        columns: list[Column] = []
        for key, field in zip(self._shown.keys, self._shown.fields(), strict=True):
            index = self._structure.keys.index(key)
            columns += fields.filled(
                pieces[index], ends, int(self._limits[index]), field, self._context.run.memory
            )
        return Block(fields.packed_structure(self._shown.keys), columns, origins)


def _start_at(befores: Positions, held: int, cursors: Indices, row: int) -> State:
    index, *taken = cursors[row].tolist()
    return [befores.after(index - held), taken if any(taken) else []]


def _positions(start_of: StateAfter, count: int) -> Positions:
    return Positions.of(lambda row: [*start_of(row), 0], count)


def _start_state(mark: LazyState, taken: list[int]) -> State:
    return [mark(), taken]


def _error_row_position(start: LazyState, raised: int) -> Positions:
    return Positions.of(lambda _: [*start(), raised], 1)
