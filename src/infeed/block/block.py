"""The block: many rows, stored by column, with their origins, positions and faults."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from operator import not_
from typing import Any

import numpy as np

from infeed.block import columns as storage
from infeed.block import detaching
from infeed.block.arrays import Array, Indices, inverse, starts_of
from infeed.block.capturing import as_numpy
from infeed.block.columns import Column, Objects
from infeed.block.positions import NO_POSITIONS, Positions
from infeed.block.row_errors import RowError
from infeed.block.structure import LEAF, MIXED, Structure, map_leaves
from infeed.block.values import as_made, columns_of, with_numpy_numbers

# Not worth loading a kernel for.
_FEW = 4096
_NO_ROWS = np.empty(0, np.int64)


def _is_good(row_errors: list[Any]) -> Array:
    return np.fromiter(map(not_, row_errors), bool, len(row_errors))


def _with_dicts(element: Any) -> Any:
    return map_leaves(lambda leaf: _with_dicts(dict(leaf)) if isinstance(leaf, Mapping) else leaf, element)


class Block:
    """Many rows, stored by column, with their `origins` and `positions`. It never changes once it is made.

    `row_errors` is None, or a list with a `RowError` at each error row and None elsewhere. It is no array,
    since the garbage collector must see the cycles that tracebacks make. An error row's columns hold a filler.
    """

    __slots__ = ("_nbytes", "columns", "origins", "positions", "row_errors", "structure")

    def __init__(
        self,
        structure: Structure,
        columns: Sequence[Column],
        origins: Indices,
        positions: Positions = NO_POSITIONS,
        row_errors: list[Any] | None = None,
        nbytes: int = -1,
    ) -> None:
        self.structure, self.columns, self.origins, self.positions = structure, columns, origins, positions
        self.row_errors = row_errors if row_errors and any(row_errors) else None
        self._nbytes = nbytes

    @staticmethod
    def of_rows(rows: Sequence[Any], origins: Indices, positions: Positions = NO_POSITIONS) -> "Block":
        """A block of captured elements, in which a `RowError` stands for an error row."""
        if RowError not in set(map(type, rows)):
            return Block(*columns_of(rows, True), origins, positions)
        row_errors = {index: row for index, row in enumerate(rows) if type(row) is RowError}
        good = [row for row in rows if type(row) is not RowError]
        return Block.around_errors(columns_of(good, True) if good else None, row_errors, origins, positions)

    @staticmethod
    def around_errors(
        good: tuple[Structure, Sequence[Column]] | None,
        row_errors: Mapping[int, RowError],
        origins: Indices,
        positions: Positions = NO_POSITIONS,
    ) -> "Block":
        """A block with error rows at the keys of `row_errors`, and the rows of `good`, if any, between them."""
        marks = list(map(row_errors.get, range(len(origins))))
        if good is None:
            return Block(LEAF, [Objects([None] * len(origins))], origins, positions, marks)
        indices = np.maximum(_is_good(marks).cumsum() - 1, 0)
        return Block(good[0], [column.take(indices) for column in good[1]], origins, positions, marks)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        if len(blocks) == 1:
            return blocks[0]
        origins = np.concatenate([block.origins for block in blocks])
        positions = Positions.joined([block.positions for block in blocks])
        if any(block.row_errors is not None for block in blocks):
            marks = chain.from_iterable(block.row_errors or [None] * len(block) for block in blocks)
            good = [part for block in blocks if len(part := block.without_errors())]
            row_errors = {index: row_error for index, row_error in enumerate(marks) if row_error}
            return Block.around_errors(
                Block.join(good).values if good else None, row_errors, origins, positions
            )
        structure = blocks[0].structure
        if any(block.structure != structure for block in blocks):
            return Block.of_rows([row for block in blocks for row in block.rows()], origins, positions)
        by_leaf = zip(*[block.columns for block in blocks], strict=True)
        return Block(structure, [storage.join(parts) for parts in by_leaf], origins, positions)

    def __len__(self) -> int:
        return len(self.origins)

    @property
    def nbytes(self) -> int:
        if self._nbytes < 0:
            self._nbytes = sum([column.nbytes for column in self.columns])
        return self._nbytes

    @property
    def values(self) -> tuple[Structure, Sequence[Column]]:
        return self.structure, self.columns

    def rows(self) -> list[Any]:
        """Return the elements, which share this block's memory, with a `RowError` for each error row."""
        return self._elements(lambda column: column.rows())

    def each_row(self, rows: Callable[[Column], Iterable[Any]] = storage.each_row) -> Iterable[Any]:
        """Return the elements of a block without errors, for one pass."""
        leaves = [as_made(*leaf, rows) for leaf in zip(self.structure.tags(), self.columns, strict=False)]
        return self.structure.build_many(leaves, len(self))

    def separate_rows(self) -> list[Any]:
        """As `rows`, but a small row that someone keeps does not keep the whole block."""
        return self._elements(detaching.separate_rows)

    def _elements(self, stored: Callable[[Column], Iterable[Any]]) -> list[Any]:
        rows = list(self.each_row(stored))
        if self.row_errors is not None:
            for index in self.error_rows().tolist():
                rows[index] = self.row_errors[index]
        return rows

    def error_rows(self) -> Indices:
        return _NO_ROWS if self.row_errors is None else np.flatnonzero(~_is_good(self.row_errors))

    def good_rows(self) -> Indices:
        return np.arange(len(self)) if self.row_errors is None else np.flatnonzero(_is_good(self.row_errors))

    def first_run(self) -> "Block":
        """The good rows before the first error row; or that row alone, if it is the first."""
        if self.row_errors is None:
            return self
        return self.slice(0, next(index for index, row_error in enumerate(self.row_errors) if row_error) or 1)

    def error_map(self) -> dict[int, RowError]:
        row_errors = self.row_errors
        return {} if row_errors is None else {index: row_errors[index] for index in self.error_rows().tolist()}

    def without_errors(self) -> "Block":
        return self if self.row_errors is None else self.take(self.good_rows())

    def slice(self, start: int, stop: int) -> "Block":
        """A view of consecutive rows."""
        if start == 0 and stop >= len(self):
            return self
        return Block(
            self.structure,
            [column.slice(start, stop) for column in self.columns],
            self.origins[start:stop],
            self.positions.slice(start, stop),
            None if self.row_errors is None else self.row_errors[start:stop],
        )

    def take(self, indices: Indices) -> "Block":
        """These rows, each at most once. The positions hold only if `indices` ascend."""
        return Block(
            self.structure,
            [column.take(indices) for column in self.columns],
            self.origins.take(indices, axis=0),
            self.positions.take(indices),
            None if self.row_errors is None else [self.row_errors[index] for index in indices.tolist()],
        )

    def select(self, wanted: Array) -> "Block":
        """The rows that the boolean array marks, and every error row that stands for lost rows."""
        for index, row_error in self.error_map().items():
            wanted[index] |= row_error.marks_lost_rows
        indices = wanted.nonzero()[0]
        if len(indices) and indices[-1] - indices[0] + 1 == len(indices):
            return self.slice(int(indices[0]), int(indices[-1]) + 1)
        return self.take(indices)

    def at(self, positions: Positions) -> "Block":
        """Return the same rows with other positions."""
        return Block(self.structure, self.columns, self.origins, positions, self.row_errors, self._nbytes)

    def with_origins(self, origins: Indices) -> "Block":
        return Block(self.structure, self.columns, origins, self.positions, self.row_errors, self._nbytes)

    def with_values(self, structure: Structure, columns: Sequence[Column]) -> "Block":
        return Block(structure, columns, self.origins, self.positions, self.row_errors)

    def shared(self) -> "Block":
        """The same rows, for someone who may change them while this block is kept."""
        return self.with_values(self.structure, [storage.shared(column) for column in self.columns])

    def lent(self) -> "Block":
        """As `shared`, for someone who is done with them before this block is handed on."""
        return self.with_values(self.structure, [storage.lent(column) for column in self.columns])

    def detached(self) -> "Block":
        """The same rows without positions, holding on to no memory but their own."""
        columns = [detaching.detached(column) for column in self.columns]
        return Block(self.structure, columns, self.origins.copy(), NO_POSITIONS, self.row_errors)

    def uniform(self) -> "Block":
        """Return the rows in the form that built-in operators work on: NumPy values in tuples and dicts.

        The block is MIXED only if its rows nest differently.
        """
        tags = self.structure.tags()
        if not any(tags):
            return self
        if self.structure == MIXED:
            return self._restored(as_numpy, False)
        parts = [
            columns_of(list(map(as_numpy, column.rows()))) if tag == "object" else (LEAF, [column])
            for tag, column in zip(tags, self.columns, strict=True)
        ]
        if any(structure == MIXED for structure, _ in parts):
            return self._restored(as_numpy, False)
        structure = self.structure.grafted(structure for structure, _ in parts)
        return self.with_values(structure, [column for _, columns in parts for column in columns])

    def with_dicts(self) -> "Block":
        """Return the rows with each mapping as a plain dict, so that its fields have columns of their own."""
        tags = self.structure.tags()
        mapped = (c for tag, c in zip(tags, self.columns, strict=False) if tag == "object")
        if self.structure == MIXED or any(isinstance(row, Mapping) for c in mapped for row in c.rows()):
            return self._restored(_with_dicts, True)
        return self

    def _restored(self, change: Callable[[Any], Any], tagged: bool) -> "Block":
        return self.with_values(*columns_of(list(map(change, self.each_row())), tagged))

    def with_numpy_numbers(self) -> "Block":
        """Return the rows as an iterator gives them: as they were made, but with NumPy's numbers."""
        tags = self.structure.tags()
        if not any(tags):
            return self
        columns = [
            Objects(list(map(with_numpy_numbers, column.rows()))) if tag in ("object", "mixed") else column
            for tag, column in zip(tags, self.columns, strict=True)
        ]
        leaves = (LEAF if tag in (None, "number") else Structure(None, (tag,)) for tag in tags)
        return self.with_values(self.structure.grafted(leaves), columns)


def rows_from(blocks: Sequence[Block], start: int) -> list[Block]:
    """What is left of these blocks after `start` rows. A slice of their join would hold on to all of them."""
    left = []
    for block in blocks:
        if start < len(block):
            left.append(block.slice(max(start, 0), len(block)))
        start -= len(block)
    return left


def rows_by_owner(owners: Array, indices: Indices, fetch: Callable[[int, Indices], Block]) -> Block:
    """Return rows from several places: row i is the one that `fetch(owners[i], ...)` gives for `indices[i]`."""
    order = owners.argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
    parts = [fetch(int(owners[group[0]]), indices[group]) for group in groups]
    return parts[0] if len(parts) == 1 else Block.join(parts).take(inverse(order))


def places_in_groups(groups: Array, sizes: Indices) -> Indices:
    """The indices that take rows, which lie group after group, into the order that `groups` gives."""
    if len(groups) < _FEW:
        return inverse(groups.argsort(kind="stable"))
    from infeed.block import kernels

    places = np.empty(len(groups), np.int64)
    kernels.places_in_groups(groups.astype(np.int32, copy=False), starts_of(sizes), places)
    return places
