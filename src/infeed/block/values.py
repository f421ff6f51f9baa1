"""From users' Python values to columns.

Each row's type is decided by that row alone, so that neither block boundaries nor sharding can show.
"""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np

from infeed.block.arrays import Array, address_of
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Objects, Ragged, copy_of
from infeed.block.memory import HOST
from infeed.block.structure import LEAF, MIXED, Structure, keys_of, kind_of
from infeed.errors import import_extra

_PYTHON_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_NUMPY_NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
_PLAIN_DTYPES = frozenset(map(np.dtype, _NUMPY_NUMBERS))
_DTYPE_AND_SHAPE = attrgetter("dtype", "shape")
IMMUTABLE = frozenset({str, bytes, type(None), *_PYTHON_NUMBERS, *_NUMPY_NUMBERS})


def is_small_array(value: Any) -> bool:
    plain = type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES and value.ndim > 0
    return plain and value.nbytes < LARGE_ROW_BYTES


def new_like(array: Array) -> Array:
    return HOST.empty(array.size, array.dtype).reshape(array.shape)


def capture(value: Any, room: Callable[[Array], Array] = new_like) -> Any:
    """A snapshot of what a user's function returned, which may reuse its buffers on the next call.

    `room` says where the copy of a large array goes.
    """
    kind = type(value)
    if kind in IMMUTABLE:
        return value
    if kind is np.ndarray:
        return value.copy() if is_small_array(value) else _capture_array(value, room)
    if kind is dict:
        return {key: item if type(item) in IMMUTABLE else capture(item, room) for key, item in value.items()}
    if kind is tuple:
        return tuple([item if type(item) in IMMUTABLE else capture(item, room) for item in value])
    if isinstance(value, list):
        numbers = numbers_in(value)
        return _snapshot(value, convert=True) if numbers is None else numbers
    if isinstance(value, tuple):
        items = map(capture, value)
        return kind._make(items) if hasattr(kind, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return capture(dict(value))
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, bytearray | set | np.void):
        return copy.copy(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        snapshot = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(snapshot, field.name, _snapshot(getattr(value, field.name, None)))
        return snapshot
    if isinstance(value, memoryview):
        return value.tobytes()
    array = as_array(value)
    return value if array is None else _capture_array(array, room)


def _snapshot(item: Any, convert: bool = False) -> Any:
    """A copy of containers and arrays, in which numbers stay as they are. `convert` makes arrays of tensors."""
    if type(item) in IMMUTABLE:
        return item
    if isinstance(item, list) or type(item) is tuple:
        return (list if isinstance(item, list) else tuple)([_snapshot(each, convert) for each in item])
    if type(item) is dict:
        return {key: _snapshot(each, convert) for key, each in item.items()}
    return item.clone() if not convert and _is_tensor(item) else capture(item)


def _capture_array(array: Array, room: Callable[[Array], Array]) -> Any:
    if array.ndim == 0:
        return capture(array[()])
    if array.dtype.kind in "SUT":
        return array.astype(object)
    if not array.dtype.isnative:
        return array.astype(array.dtype.newbyteorder("="), order="C")
    if array.dtype.hasobject or array.nbytes < LARGE_ROW_BYTES:
        return array.copy()
    copied = room(array)
    copied[...] = array
    return copied


def _is_tensor(value: Any) -> bool:
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def fields_as_tuple(element: Any) -> Any:
    """torch's `default_collate` gives a tuple's fields in a list, which is not meant as one array."""
    if type(element) is not list or not any(_is_tensor(item) and item.ndim for item in element):
        return element
    return tuple(map(fields_as_tuple, element))


def with_own_objects(columns: Sequence[Column]) -> Sequence[Column]:
    """Copies the objects that someone else holds too, such as the list that a source reads.

    The caller must have let go of the rows. An object made for its row, such as an open image, is spared.
    """
    for column in columns:
        if isinstance(column, Objects) and not column.text:
            alone = sys.getrefcount(Objects([object()]).array.item(0)) + 1
            for index in range(len(column)):
                if sys.getrefcount(column.array.item(index)) > alone:
                    column.array[index] = copy_of(column.array[index])
    return columns


def as_array(value: Any) -> Array | None:
    """A NumPy view of an array or a CPU tensor, else None."""
    if isinstance(value, np.ma.MaskedArray):
        return None
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if _is_tensor(value):
        return _tensor_as_array(value, sys.modules["torch"])
    jax = sys.modules.get("jax")
    return np.asarray(value) if jax and isinstance(value, getattr(jax, "Array", ())) else None


def _tensor_as_array(tensor: Any, torch: Any) -> Array | None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return None
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().view(torch.int16).numpy()
        return np.asarray(bits.view(import_extra("ml_dtypes", "torch").bfloat16))
    return np.asarray(tensor.numpy(force=True))


def numbers_in(values: Sequence[Any]) -> Array | None:
    """A new array for a rectangular list of numbers, else None."""
    first: Any = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, list | tuple):
        # With no item to go by, take the dtype of token lists; a batch adopts the other rows' dtype.
        dtype: type | None = np.int64 if not any(values) else None
    elif (
        type(first) in _PYTHON_NUMBERS or isinstance(first, np.number | np.bool_) or as_array(first) is not None
    ):
        dtype = None
    else:
        return None
    if getattr(first, "ndim", 0) and len({getattr(each, "dtype", None) for each in values}) > 1:
        return None
    try:
        array = np.array(values, dtype)
    except (ValueError, TypeError):
        return None
    if array.dtype.kind in "OSUT":
        return None
    if array.dtype.kind == "f" and isinstance(first, int | np.integer) and not np.all(np.abs(array) < 2**53):
        # NumPy turns a mix of int64 and uint64 values into floats, which would round them.
        exact = np.array(values, object)
        if all(isinstance(item, int | np.integer) for item in exact.flat):
            return exact.astype(np.uint64) if min(map(int, exact.flat)) >= 0 else None
    return array


def _scalar(value: Any) -> Any:
    return np.array(value)[()] if type(value) in _PYTHON_NUMBERS else value


def _completed(element: Any) -> Any:
    """Turn the Python numbers that `capture` leaves alone into NumPy's."""
    keys = keys_of(element)
    if keys is None:
        return _scalar(element)
    return Structure(kind_of(element), keys, (LEAF,) * len(keys)).build(_completed(element[k]) for k in keys)


def column_of(values: Sequence[Any]) -> Column:
    """The most compact column for these captured leaves."""
    kinds = set(map(type, values))
    if kinds <= {str, bytes}:
        return Objects(values, text=True)
    if len(kinds) == 1:
        (kind,) = kinds
        if kind is np.ndarray:
            return _column_of_arrays(values)
        if kind in _PYTHON_NUMBERS or kind in _NUMPY_NUMBERS:
            try:
                return Dense(np.array(values, _PYTHON_NUMBERS.get(kind, kind)))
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
    if not any(issubclass(kind, dict | tuple) for kind in kinds):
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


def columns_of(elements: Sequence[Any]) -> tuple[Structure, list[Column]]:
    """Store captured elements by column."""
    leaves: list[Sequence[Any]] = []
    structure = _transposed(elements, leaves)
    if structure is None:
        return MIXED, [Objects([_completed(element) for element in elements])]
    return structure, [column_of(values) for values in leaves]
