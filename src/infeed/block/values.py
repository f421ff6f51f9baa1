"""From users' Python values to columns.

Each row's type is decided by that row alone, so that neither block boundaries nor sharding can show.
"""

import copy
import sys
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Objects, Ragged
from infeed.block.structure import LEAF, MIXED, Structure, keys_of, kind_of
from infeed.errors import import_extra

_PYTHON_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
_NUMPY_NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
_IMMUTABLE = frozenset({str, bytes, type(None), *_PYTHON_NUMBERS, *_NUMPY_NUMBERS})


def capture(value: Any) -> Any:
    """A snapshot of what a user's function returned, which may reuse its buffers on the next call."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is np.ndarray:
        return _capture_array(value)
    if kind is dict:
        return {key: capture(item) for key, item in value.items()}
    if kind is tuple:
        return tuple([capture(item) for item in value])
    if isinstance(value, list):
        numbers = numbers_in(value)
        return [_capture_item(item) for item in value] if numbers is None else numbers
    if isinstance(value, tuple):
        items = map(capture, value)
        return kind._make(items) if hasattr(kind, "_fields") else tuple(items)
    if isinstance(value, Mapping):
        return capture(dict(value))
    if isinstance(value, np.str_ | np.bytes_):
        return value.item()
    if isinstance(value, bytearray | set):
        return copy.copy(value)
    if isinstance(value, memoryview):
        return value.tobytes()
    array = as_array(value)
    return value if array is None else _capture_array(array)


def _capture_item(item: Any) -> Any:
    """Inside a list that is not an array, containers are copied and nothing is converted."""
    if type(item) in (list, tuple):
        return type(item)(map(_capture_item, item))
    if type(item) is dict:
        return {key: _capture_item(value) for key, value in item.items()}
    return item.copy() if isinstance(item, np.ndarray) else item


def _capture_array(array: Array) -> Any:
    if array.ndim == 0:
        return capture(array[()])
    return array.astype(object) if array.dtype.kind in "SUT" else array.copy()


def as_array(value: Any) -> Array | None:
    """A NumPy view of an array or a CPU tensor, else None."""
    if isinstance(value, np.ma.MaskedArray):
        return None
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    # Another thread may be halfway through importing either.
    if torch and isinstance(value, getattr(torch, "Tensor", ())):
        return _tensor_as_array(value, torch)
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
    try:
        array = np.array(values, dtype)
    except (ValueError, TypeError):
        return None
    if array.dtype.kind in "OSUT":
        return None
    if array.dtype.kind == "f" and type(first) is int and not np.all(np.abs(array) < 2**53):
        # NumPy turns a mix of int64 and uint64 values into floats, which would round them.
        exact = np.array(values, object)
        if all(type(item) is int for item in exact.flat):
            return exact.astype(np.uint64) if exact.min() >= 0 else None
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
    first = arrays[0]
    if first.dtype.hasobject or len({(array.dtype, array.ndim) for array in arrays}) > 1:
        return Objects(list(arrays))
    if sum([array.nbytes for array in arrays]) >= LARGE_ROW_BYTES * len(arrays):
        return Objects(list(arrays))
    shapes = [array.shape for array in arrays]
    if shapes.count(first.shape) == len(shapes):
        return Dense(np.array(arrays))
    flat = np.concatenate(arrays, axis=0 if first.ndim == 1 else None)
    return Ragged.packed(flat, np.array(shapes, np.int64))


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
