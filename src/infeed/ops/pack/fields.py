"""The fields of packing: what its inputs must be, and the arguments that have a value for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Objects, Ragged
from infeed.block.spec import Spec, TensorSpec
from infeed.block.stacking import BadRow, padding_item
from infeed.block.structure import LEAF, Structure, dict_of, flatten
from infeed.ops.batch.expanding import Parts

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


def measured(rows: Block, length: Length, *, must_fit: bool, others: Structure | None = None) -> Parts:
    """Return the fields in sorted order, and a line with their lengths for each row.

    Raises `BadRow` for the first row that cannot be packed, or not with rows that have the structure `others`.
    """
    structure = rows.structure
    try:
        if others is not None and set(structure.paths()) != set(others.paths()):
            raise ValueError(f"the row has {structure}, but those packed with it have {others}")
        limits_of(structure, length)
    except ValueError as error:
        raise BadRow(0, error) from None
    by_key = dict(zip(structure.keys, rows.columns, strict=True))
    keys = sorted(by_key, key=repr)
    structure = structure._replace(keys=tuple(keys))
    columns = [by_key[key] for key in keys]
    lengths = np.stack(list(map(lengths_of, columns, structure.fields())), axis=1)
    limits = np.array(limits_of(structure, length))
    if must_fit and (lengths > limits).any():
        row, field = np.argwhere(lengths > limits)[0]
        message = (
            f"{structure.fields()[field]} has length {lengths[row, field]}, above the packed length "
            f"{limits[field]}: pass truncate=True or split=True"
        )
        raise BadRow(row, ValueError(message))
    return structure, columns, lengths


def sequence_specs(spec: Spec, length: Length) -> tuple[Structure, list[TensorSpec]]:
    """Return the structure and the leaves of the inputs' spec; ValueError if such inputs cannot be packed."""
    structure, leaves = flatten(spec)
    limits_of(structure, length)
    for field, leaf in zip(structure.fields(), leaves, strict=True):
        if len(leaf.shape) != 1 or not isinstance(leaf.dtype, np.dtype):
            raise not_a_sequence(field, leaf)
    return structure, leaves


def per_field(structure: Structure, given: Any, argument: str) -> list[Any]:
    """Return a value for each field, from one for all or from a dict. A field that it leaves out gets None."""
    if not isinstance(given, dict):
        return [given] * len(structure.keys)
    if not given.keys() <= set(structure.keys):
        raise ValueError(f"pack has {argument} for {list(given)}, but the element has {structure}")
    return [given.get(key) for key in structure.keys]


def item_bytes(value: Any, dtype: np.dtype[Any], field: str, what: str = "padding value") -> Array:
    """Return the bytes of `value`, or of zero for None, as an item of the field."""
    return np.frombuffer(padding_item(value, dtype, field, what).tobytes(), np.uint8)


def in_order(given: Any) -> Any:
    """Return an argument as states show it: a dict is sorted."""
    return dict(sorted(given.items(), key=repr)) if isinstance(given, Mapping) else given
