"""From Arrow arrays to columns. What a row becomes depends on that row and its type alone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from infeed.block.arrays import Array, object_array
from infeed.block.columns import Column, Dense, Objects, Ragged
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF, Structure
from infeed.block.values import columns_of
from infeed.errors import never_skipped

Values = tuple[Structure, Sequence[Column]]
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
_TEXT = {
    **dict.fromkeys([pa.string(), pa.large_string(), pa.string_view()], str),
    **dict.fromkeys([pa.binary(), pa.large_binary(), pa.binary_view()], bytes),
}
_PLAIN = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, np.typecodes["AllInteger"] + "efd")}


def numpy_dtype(kind: Any) -> np.dtype[Any] | None:
    """The dtype that holds an Arrow type's values, if there is one."""
    if types.is_timestamp(kind) or types.is_duration(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if types.is_integer(kind) or types.is_boolean(kind) else None


def unwrapped(kind: Any) -> tuple[list[int | None], Any]:
    """The sizes of the lists that a type nests, and the type of their items."""
    sizes: list[int | None] = []
    while isinstance(kind, _LISTS):
        sizes.append(getattr(kind, "list_size", None))
        kind = kind.value_type
    return sizes, kind


def _text_type(kind: Any) -> type | None:
    if types.is_fixed_size_binary(kind):
        return bytes
    return next((text for each, text in _TEXT.items() if each.id == kind.id), None)


def spec_of(kind: Any) -> Spec:
    """The spec of the values that are not null."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return spec_of(_nested(kind))
    if isinstance(kind, pa.BaseExtensionType):
        return spec_of(kind.storage_type)
    if types.is_dictionary(kind):
        return spec_of(kind.value_type)
    if types.is_struct(kind):
        return {field.name: spec_of(field.type) for field in kind}
    sizes, item = unwrapped(kind)
    dtype = numpy_dtype(item)
    return TensorSpec((), _text_type(kind) or object) if dtype is None else TensorSpec(sizes, dtype)


def _nested(tensor: Any) -> Any:
    kind = tensor.value_type
    for size in reversed(_places(tensor).shape):
        kind = pa.list_(kind, size)
    return kind


def _places(tensor: Any) -> Array:
    """Where each item of a tensor is stored. Its `shape` is as stored, before its axes are permuted."""
    return np.arange(np.prod(tensor.shape, dtype=int)).reshape(tensor.shape).transpose(tensor.permutation)


def _decoded(array: Any) -> Any:
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        items, places = array.storage.values, _places(kind)
        if not places.flags.c_contiguous:
            items = items.take(np.add.outer(np.arange(0, len(items), places.size), places.ravel()).ravel())
        for size in reversed(places.shape):
            items = pa.FixedSizeListArray.from_arrays(items, size)
        items = items.slice(array.offset, len(array))
        return pc.if_else(array.is_valid(), items, None) if array.null_count else items
    if isinstance(kind, pa.BaseExtensionType):
        return _decoded(array.storage)
    return _decoded(array.dictionary_decode()) if types.is_dictionary(kind) else array


def joined(column: Any) -> Any:
    """A table's column as one array. Text stays in pieces: it is copied anyway when it becomes Python's."""
    if column.num_chunks == 1:
        return column.chunk(0)
    return column if types.is_string(column.type) else column.combine_chunks()


def mask(booleans: Any) -> Array:
    result: Array = booleans.to_numpy(zero_copy_only=False)
    return result


def _scattered(chosen: Array, rows: Sequence[Any], others: Sequence[Any] | None = None) -> Objects:
    """`rows` where `chosen` is true, and `others` or None elsewhere."""
    merged = np.full(len(chosen), None, object)
    merged[chosen] = object_array(rows)
    if others is not None:
        merged[~chosen] = object_array(others)
    return Objects(merged)


def column_of_array(array: Any) -> Column:
    """Convert an Arrow array. A null is None, and a struct's rows are dicts, which `values_of` unnests."""
    if (dtype := _PLAIN.get(array.type.id)) is not None and len(array) and not array.null_count:
        values = np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)
        # A reader's new buffers are nobody else's, so one that Arrow lets be changed needs no copy.
        return Dense(values if values.flags.writeable else values.copy())
    if (decoded := _decoded(array)) is not array:
        return column_of_array(decoded)
    kind = array.type
    if array.null_count == len(array):
        return Objects([None] * len(array))
    if _text_type(kind):
        return Objects(array.to_numpy(zero_copy_only=False), text=not array.null_count)
    if array.null_count:
        return _scattered(mask(array.is_valid()), column_of_array(array.drop_null()).rows())
    if types.is_struct(kind):
        return Objects(_dicts([field.name for field in kind], array.flatten()) or [{}] * len(array))
    sizes, item = unwrapped(kind)
    if numpy_dtype(item) is None:
        return Objects(array.to_pylist())
    return _lists(array, len(sizes)) if sizes else Dense(array.to_numpy(zero_copy_only=False, writable=True))


def _dicts(names: Sequence[str], arrays: Sequence[Any]) -> list[dict[str, Any]]:
    fields = [column_of_array(array).rows() for array in arrays]
    return [dict(zip(names, row, strict=True)) for row in zip(*fields, strict=True)]


def _lists(array: Any, rank: int) -> Column:
    """Rectangular lists of numbers are arrays that borrow Arrow's memory. Any other stays a Python list."""
    count = len(array)
    shapes, odd = np.zeros((count, rank), np.int64), np.zeros(count, bool)
    items, owners = array, np.arange(count)
    for axis in range(rank):
        lengths = items.value_lengths()
        lengths = (lengths.fill_null(0) if lengths.null_count else lengths).to_numpy()
        shapes[owners, axis] = lengths
        if axis:
            odd[owners[lengths != shapes[owners, axis]]] = True
        items = items.flatten()
        if axis + 1 < rank or items.null_count:
            owners = owners.repeat(lengths)
        if items.null_count:
            odd[owners[mask(items.is_null())]] = True
    if odd.any():
        regular = column_of_array(array.filter(~odd)).rows()
        return _scattered(~odd, regular, array.filter(odd).to_pylist())
    for axis, size in enumerate(unwrapped(array.type)[0]):
        if size is not None:
            shapes[:, axis] = size
    return Ragged.packed(items.to_numpy(zero_copy_only=False), shapes)


def _nested_columns(names: Sequence[str], arrays: Sequence[Any], columns: list[Column]) -> Structure | None:
    """Append each leaf's column; None if a struct is null, so that the rows nest differently."""
    children = []
    for array in map(_decoded, arrays):
        child: Structure | None = LEAF
        if not types.is_struct(array.type):
            columns.append(column_of_array(array))
        elif array.null_count:
            return None
        else:
            child = _nested_columns([field.name for field in array.type], array.flatten(), columns)
        if child is None:
            return None
        children.append(child)
    return Structure(dict, tuple(names), tuple(children))


def values_of(names: Sequence[str], arrays: Sequence[Any], fills: Mapping[str, Any]) -> Values:
    """The rows of some columns, as dicts. `fills` has what stands for a null in some columns."""
    arrays = [filled(array, name, fills) for name, array in zip(names, arrays, strict=True)]
    columns: list[Column] = []
    if structure := _nested_columns(names, arrays, columns):
        return structure, columns
    return columns_of(_dicts(names, arrays))


def filler(value: Any, kind: Any, name: str) -> Any:
    """What `fill_nulls` gives for a column, as a scalar of the column's type."""
    try:
        given = pa.array([value])
        if types.is_null(kind):
            return given[0]
        if bool(_text_type(given.type)) == bool(_text_type(kind)):
            return given.cast(kind)[0]
    except (pa.ArrowException, OverflowError):
        pass
    problem = f"fill_nulls gives {value!r} for column {name!r}, which its type, {kind}, cannot hold"
    raise never_skipped(ValueError(problem))


def filled(array: Any, name: str, fills: Mapping[str, Any]) -> Any:
    """The array with its nulls replaced, if `fills` names its column."""
    if name not in fills:
        return array
    array = _decoded(array)
    value = filler(fills[name], array.type, name)
    return pa.repeat(value, len(array)) if types.is_null(array.type) else pc.coalesce(array, value)
