"""From captured values to columns, and back to the values that they were.

Each row's type is decided by that row alone, so that neither block boundaries nor sharding can show.
"""

import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any, cast

import numpy as np

from infeed.block.arrays import Array, address_of
from infeed.block.capturing import NUMPY_NUMBERS, PYTHON_NUMBERS, as_array, as_tensor
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Objects, Ragged
from infeed.block.copying import is_tensor
from infeed.block.structure import (
    LEAF,
    LIST_LEAF,
    MIXED,
    NUMBER_LEAF,
    OBJECT_LEAF,
    Fields,
    Structure,
    keys_of,
    kind_of,
    map_leaves,
)

_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")
_AS_STORED = {str, bytes, type(None), np.ndarray, np.datetime64, np.timedelta64, *NUMPY_NUMBERS}


def _scalar(value: Any) -> Any:
    return np.array(value)[()] if type(value) in PYTHON_NUMBERS else value


def with_numpy_numbers(element: Any) -> Any:
    """Turn the Python numbers that a capture leaves alone into NumPy's."""
    return (
        map_leaves(_scalar, element)
        if type(element) is dict or isinstance(element, tuple)
        else _scalar(element)
    )


def column_of(values: Sequence[Any], kinds: set[type] | None = None) -> Column:
    """The most compact column for these captured leaves, with numbers as NumPy's."""
    kinds = kinds or set(map(type, values))
    if kinds <= {str, bytes}:
        return Objects(values, text=True)
    if len(kinds) == 1:
        (kind,) = kinds
        if kind is np.ndarray:
            return _column_of_arrays(values)
        if kind in PYTHON_NUMBERS or kind in NUMPY_NUMBERS:
            try:
                return Dense(np.array(values, PYTHON_NUMBERS.get(kind, kind)))
            except OverflowError:
                pass
        elif issubclass(kind, np.generic) and len({value.dtype for value in values}) == 1:
            return Dense(np.array(values))
    return Objects([_scalar(value) for value in values])


def _column_of_arrays(arrays: Sequence[Array]) -> Column:
    first, layouts = arrays[0], list(map(_DTYPE_AND_SHAPE, arrays))
    if first.dtype.hasobject:
        return Objects(list(arrays))
    if layouts.count(layouts[0]) == len(layouts):
        return Dense(np.array(arrays)) if first.nbytes < LARGE_ROW_BYTES else _column_of_large(arrays)
    if len({(dtype, len(shape)) for dtype, shape in set(layouts)}) > 1:
        return Objects(list(arrays))
    shapes = np.fromiter(chain.from_iterable(map(itemgetter(1), layouts)), np.int64).reshape(len(arrays), -1)
    if shapes.prod(axis=1).sum() * first.itemsize >= LARGE_ROW_BYTES * len(arrays):
        return Objects(list(arrays))
    return Ragged.packed(np.concatenate(arrays, axis=0 if first.ndim == 1 else None), shapes)


def _column_of_large(arrays: Sequence[Array]) -> Column:
    """A view, if these like arrays lie end to end from the start of one buffer. They are not worth joining."""
    first, base = arrays[0], arrays[0].base
    if len(arrays) > 1 and type(base) is np.ndarray and base.dtype == np.uint8 and base.ndim == 1:
        starts = range(address_of(base), address_of(base) + base.nbytes, first.nbytes)[: len(arrays)]
        if [address_of(each) if each.flags.c_contiguous else 0 for each in arrays] == list(starts):
            return Dense(base[: len(arrays) * first.nbytes].view(first.dtype).reshape(-1, *first.shape))
    return Objects(list(arrays))


def _transposed(elements: Sequence[Any], leaves: list[Sequence[Any]]) -> Structure | None:
    """Append each leaf's values to `leaves`; None if the elements do not all nest alike."""
    kinds = set(map(type, elements))
    if not any(kind is dict or issubclass(kind, tuple | Fields) for kind in kinds):
        leaves.append(elements)
        return LEAF
    if len(kinds) > 1 or len(set(map(len, elements))) > 1:
        return None
    keys = keys_of(elements[0]) or ()
    try:
        children = [_transposed(list(map(itemgetter(key), elements)), leaves) for key in keys]
    except KeyError:
        return None
    found = tuple(child for child in children if child is not None)
    return Structure(kind_of(elements[0]), keys, found) if len(found) == len(keys) else None


def columns_of(elements: Sequence[Any], tagged: bool = False) -> tuple[Structure, list[Column]]:
    """Store captured elements by column. With `tagged`, the structure says how to give them back."""
    leaves: list[Sequence[Any]] = []
    structure = _transposed(elements, leaves)
    if structure is None:
        return MIXED, [Objects(elements if tagged else list(map(with_numpy_numbers, elements)))]
    if not tagged:
        return structure, [column_of(values) for values in leaves]
    pairs = list(map(tagged_column, leaves))
    return structure.grafted(leaf for leaf, _ in pairs), [column for _, column in pairs]


def tagged_column(values: Sequence[Any]) -> tuple[Structure, Column]:
    """Return the most compact column for these captured leaves, and the leaf that gives them back."""
    kinds = set(map(type, values))
    if kinds <= _AS_STORED:
        return LEAF, column_of(values, kinds)
    kind, column = next(iter(kinds)), None
    if len(kinds) == 1 and kind in PYTHON_NUMBERS:
        leaf, column = NUMBER_LEAF, column_of(values, kinds)
    elif kinds == {list}:
        leaf, column = LIST_LEAF, _column_of_lists(values)
    elif len(kinds) == 1 and is_tensor(values[0]) and not any(map(vars, values)):
        arrays: list[Any] = list(map(as_array, values))
        if not any(array is None for array in arrays):
            return Structure(None, (kind,)), column_of([array if array.ndim else array[()] for array in arrays])
    return (leaf, column) if isinstance(column, Dense | Ragged) else (OBJECT_LEAF, Objects(values))


def _column_of_lists(lists: Sequence[list[Any]]) -> Column | None:
    items = list(chain.from_iterable(lists))
    kinds, sizes = set(map(type, items)) or {int}, np.fromiter(map(len, lists), np.int64, len(lists))
    kind = kinds.pop()
    # An empty list is int64, whatever its neighbours are.
    if kinds or kind not in PYTHON_NUMBERS or (kind is not int and not sizes.all()):
        return None
    try:
        flat: Array = np.fromiter(items, PYTHON_NUMBERS[kind], len(items))
    except OverflowError:
        return None
    alike = (sizes == sizes[0]).all()
    return Dense(flat.reshape(len(lists), sizes[0])) if alike else Ragged.packed(flat, sizes[:, None])


def as_made(tag: Any, column: Column, rows: Callable[[Column], Iterable[Any]]) -> Iterable[Any]:
    """Return a column's values as users' code made them. `rows` gives the stored ones."""
    if tag in ("number", "list"):
        if isinstance(column, Dense):
            return cast(list[Any], column.array.tolist())
        return [row.tolist() for row in column.rows()]
    if not isinstance(tag, type):
        return rows(column)
    tensors = map(as_tensor, rows(column))
    return tensors if tag is sys.modules["torch"].Tensor else (tensor.as_subclass(tag) for tensor in tensors)
