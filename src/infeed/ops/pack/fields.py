"""The fields of packing: what its inputs must be, and how pieces of them become rows."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, address_of
from infeed.block.columns import Column, Dense, Objects, Ragged, join
from infeed.block.memory import HOST, Memory
from infeed.block.stacking import BadRow, Padding, Stacker
from infeed.block.structure import LEAF, Structure, dict_of

Length = int | Mapping[Any, int]
COUNTER_DTYPE = np.dtype(np.int32)


def packed_structure(keys: Sequence[Any]) -> Structure:
    return dict_of([name for key in keys for name in (key, f"{key}_segment_ids", f"{key}_positions")])


def limits_of(structure: Structure, length: Length) -> list[int]:
    """The packed length of each field; ValueError if such elements cannot be packed."""
    if structure.kind is not dict or set(structure.children) != {LEAF}:
        raise ValueError(f"pack needs a flat dict of 1-D fields, but the element has {structure}")
    names = packed_structure(structure.keys).keys
    if len(set(names)) < len(names):
        clash = next(name for name in names if names.count(name) > 1)
        raise ValueError(f"pack adds a field {clash!r}, which the element has already")
    if isinstance(length, int):
        return [length] * len(structure.keys)
    if length.keys() != set(structure.keys):
        raise ValueError(f"pack has lengths for {list(length)}, but the element has {structure}")
    return [length[key] for key in structure.keys]


def not_a_sequence(field: str, found: object) -> ValueError:
    return ValueError(f"pack needs 1-D arrays of numbers, but {field} is {found}: drop or reshape it first")


def lengths_of(column: Column, field: str) -> Indices:
    """Raises `BadRow` for the first row that is no sequence of numbers."""
    if isinstance(column, Dense) and column.array.ndim == 2:
        return np.full(len(column), column.array.shape[1])
    if isinstance(column, Ragged) and column.shapes.shape[1] == 1 and not column.is_bytes:
        return column.shapes[:, 0]
    values = column.rows() if isinstance(column, Objects) else column.slice(0, 1).rows()
    for row, value in enumerate(values):
        if not isinstance(value, np.ndarray | np.generic):
            raise BadRow(row, not_a_sequence(field, f"a {type(value).__name__}"))
        if value.ndim != 1 or value.dtype.hasobject:
            raise BadRow(row, not_a_sequence(field, f"{value.dtype} of shape {value.shape}"))
    return np.array([len(value) for value in values], np.int64)


def by_address(column: Column) -> Ragged | Objects:
    """Checked sequences as a ragged column, unless their dtypes differ."""
    if isinstance(column, Objects) and len({value.dtype for value in column.array}) == 1:
        return Ragged.of_arrays(column.array.tolist())
    return column.ragged() if isinstance(column, Dense) else column


def filled(pieces: Column, ends: Indices, width: int, field: str, memory: Memory) -> Sequence[Column]:
    """The values, segment ids and positions of rows that end before the pieces `ends`.

    Raises `BadRow` for the first of these rows in which no dtype holds all the values.
    """
    from infeed.ops.pack import kernels

    pieces = by_address(pieces)
    if isinstance(pieces, Objects):
        rows = []
        for row, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            alike = _promoted(pieces.slice(start, stop), field, row)
            rows.append(filled(alike, np.array([stop - start]), width, field, memory))
        return [join(columns) for columns in zip(*rows, strict=True)]
    values, ids, positions = (
        memory.empty(len(ends) * width, dtype).reshape(-1, width)
        for dtype in (pieces.dtype, COUNTER_DTYPE, COUNTER_DTYPE)
    )
    sources, sizes = np.ascontiguousarray(pieces.addresses), np.ascontiguousarray(pieces.shapes[:, 0])
    kernels.fill(sources, sizes, ends, address_of(values), values.itemsize, ids, positions)
    return [Dense(values), Dense(ids), Dense(positions)]


def _promoted(pieces: Objects, field: str, row: int) -> Ragged:
    """The pieces of one row, in the dtype that a batch of them would have."""
    try:
        (stacked,) = Stacker(field, Padding(), HOST)(pieces, np.array([len(pieces)])).rows()
    except BadRow:
        dtypes = " and ".join(sorted({str(piece.dtype) for piece in pieces.array}))
        error = TypeError(f"{field} has {dtypes} values in one packed row, and no dtype holds them all")
        raise BadRow(row, error) from None
    whole = Dense(stacked).ragged()
    return whole.viewed(whole.addresses, lengths_of(pieces, field)[:, None])
