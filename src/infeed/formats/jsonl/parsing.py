"""Parsing a whole chunk of JSON lines at once. Each parser gives what `json` would, or else None."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec.json
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from infeed.block.arrays import Indices
from infeed.block.columns import Column, Dense, Objects, Ragged
from infeed.block.structure import LEAF, LIST_LEAF, NUMBER_LEAF, OBJECT_LEAF, Structure
from infeed.block.values import columns_of, tagged_column
from infeed.formats.common.arrow_columns import Values, column_of_array, filled, joined, unwrapped
from infeed.formats.common.chunks import Rows, as_cell, bytes_of, is_utf8, read_options
from infeed.formats.jsonl import kernels
from infeed.formats.jsonl.values import DEEPEST

# In a field that it passes over, Arrow takes any word that begins with "n" for null, and any escape in a key.
_PLAIN_WORDS = r'^(?:"(?:[^"\\]|\\["\\/bfnrt]|\\u[[:xdigit:]]{4})*"|null[\s,\]}]|[^"nN])*$'
_ARROW_ITEMS = (pa.int64(), pa.float64(), pa.bool_(), pa.string(), pa.null())
_DECODER = msgspec.json.Decoder()


def objects_by_msgspec(buffer: Any, count: int) -> list[dict[str, Any]] | None:
    """The objects of `count` lines that each lie between braces."""
    try:
        objects: list[dict[str, Any]] = _DECODER.decode_lines(buffer)
    except (ValueError, RecursionError):
        return None
    # It would also take two objects on one line.
    return objects if len(objects) == count and kernels.deepest(bytes_of(buffer)) <= DEEPEST else None


def arrow_options(wanted: Any, skips_others: bool) -> Any:
    """Options for a table with no objects in it. Arrow cannot tell an absent key from a null."""
    if not wanted.num_fields or any(unwrapped(field.type)[1] not in _ARROW_ITEMS for field in wanted):
        return None
    others = "ignore" if skips_others else "error"
    return pa.json.ParseOptions(pa.schema(wanted), unexpected_field_behavior=others)


def rows_by_arrow(
    buffer: Any, starts: Indices, longest: int, options: Any, fills: Mapping[str, Any]
) -> Rows | None:
    """The rows of the lines at `starts`, which each lie between braces. Arrow parses them without the GIL."""
    # Text that is wanted is checked as it is decoded.
    if options.unexpected_field_behavior == "ignore" and not (
        is_utf8(buffer)
        and pc.match_substring_regex(as_cell(buffer, pa.large_binary()), _PLAIN_WORDS).true_count
    ):
        return None
    try:
        table = pa.json.read_json(buffer, pa.json.ReadOptions(**read_options(longest)), options)
        if len(table) != len(starts):
            return None
        table.validate()
        names, arrays = table.schema.names, list(map(joined, table.columns))
        if not _are_floats_as_written(arrays, buffer, starts):
            return None
        leaves, columns = zip(
            *(_column(filled(array, name, fills)) for name, array in zip(names, arrays, strict=True)),
            strict=True,
        )
    except (pa.ArrowException, UnicodeError):
        return None
    return Rows(len(starts), (Structure(dict, tuple(names), leaves), columns))


def _items(array: Any) -> Any:
    return _items(array.flatten()) if types.is_list(array.type) else array


def _are_floats_as_written(arrays: Sequence[Any], buffer: Any, starts: Indices) -> bool:
    """Among floats, Arrow makes floats of integers too, and may take NaNs that `json` does not."""
    doubtful = np.zeros(len(starts), bool)
    for array in arrays:
        if types.is_floating((items := _items(array)).type):
            values = (items.fill_null(0.5) if items.null_count else items).to_numpy()
            if not np.isfinite(values).all():
                return False
            whole = np.floor(values) == values
            doubtful |= whole if items is array else whole.any()
    if not doubtful.any():
        return True
    rows = doubtful.nonzero()[0]
    expected = sum(_present(array, rows) for array in arrays if types.is_integer(unwrapped(array.type)[1]))
    return bool(kernels.count_integers(bytes_of(buffer), starts[rows]) == expected)


def _present(array: Any, rows: Indices) -> int:
    """The number of values in these rows that are not null."""
    if not (array.null_count or types.is_list(array.type)):
        return len(rows)
    items = _items(array.take(rows))
    return int(len(items) - items.null_count)


def _column(array: Any) -> tuple[Structure, Column]:
    """The column that Python's own values would make."""
    column = column_of_array(array)
    if isinstance(column, Dense):
        return NUMBER_LEAF, column
    if isinstance(column, Objects) and not types.is_list(array.type) and not types.is_primitive(array.type):
        return LEAF, column
    # An empty list has no type of its own, and counts as one of integers.
    if isinstance(column, Ragged) and (array.type == pa.list_(pa.int64()) or column.shapes.all()):
        return LIST_LEAF, column
    leaf, column = tagged_column(array.to_pylist())
    return _leaf(leaf, column), column


def values_of_rows(rows: Sequence[dict[str, Any]]) -> Values:
    structure, columns = columns_of(rows, True)
    leaves = (LEAF if tag is None else Structure(None, (tag,)) for tag in structure.tags())
    return structure.grafted(map(_leaf, leaves, columns)), columns


def _leaf(leaf: Structure, column: Column) -> Structure:
    """Lists of text or of objects have no NumPy form, so batching need not look through them."""
    if leaf == OBJECT_LEAF and all(
        row is None or (type(row) is list and row and type(row[0]) in (str, dict)) for row in column.rows()
    ):
        return LEAF
    return leaf
