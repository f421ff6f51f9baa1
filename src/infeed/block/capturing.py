"""Taking a snapshot of a value that users' code gives, since that code may reuse its buffers."""

import copy
import dataclasses
import datetime
import decimal
import enum
import pathlib
import sys
from collections import UserDict
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.columns import LARGE_ROW_BYTES
from infeed.block.copying import copy_of, copy_of_tensor, is_tensor
from infeed.block.memory import HOST
from infeed.block.structure import Fields, map_values
from infeed.errors import import_extra

PYTHON_NUMBERS = {int: np.int64, float: np.float64, bool: np.bool_, complex: np.complex128}
NUMPY_NUMBERS = {np.dtype(code).type for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"}
IMMUTABLE = frozenset({str, bytes, type(None), *PYTHON_NUMBERS, *NUMPY_NUMBERS})
_PLAIN_DTYPES = frozenset(map(np.dtype, NUMPY_NUMBERS))
_NEVER_CHANGED = (np.generic, enum.Enum, pathlib.PurePath, decimal.Decimal, datetime.date, datetime.time, type)


def is_small_array(value: Any) -> bool:
    plain = type(value) is np.ndarray and value.dtype in _PLAIN_DTYPES and value.ndim > 0
    return plain and value.nbytes < LARGE_ROW_BYTES


def new_like(array: Array) -> Array:
    return HOST.empty(array.size, array.dtype).reshape(array.shape)


class Capture:
    """Makes snapshots. A value keeps its type, unless `numpy` asks for the form in which built-ins batch it.

    `room` says where the copy of a large array goes; None leaves arrays where they are. An object of an
    unknown class is not copied, and is noted in `objects`, if that is a list.
    """

    __slots__ = ("numpy", "objects", "room", "unshared")

    def __init__(
        self, numpy: bool, room: Callable[[Array], Array] | None = new_like, objects: list[Any] | None = None
    ) -> None:
        self.numpy, self.room, self.objects = numpy, room, objects
        # The ids of the next value's arrays that need no copy.
        self.unshared: Container[int] = ()

    def take(self, value: Any) -> Any:
        kind, take = type(value), self.take
        if kind in IMMUTABLE:
            return value
        if kind is np.ndarray:
            return value.copy() if self.room and is_small_array(value) else self._array(value)
        if kind is dict:
            return {key: item if type(item) in IMMUTABLE else take(item) for key, item in value.items()}
        if kind is tuple:
            return tuple([item if type(item) in IMMUTABLE else take(item) for item in value])
        if isinstance(value, list) and kind is not Fields:
            return self._list(value)
        if isinstance(value, tuple | Fields):
            return kind._make(map(take, value)) if hasattr(kind, "_make") else tuple(map(take, value))
        if is_tensor(value) and not self.numpy:
            return copy_of_tensor(value) if value.device.type == "cpu" else value
        return self._mapping(value) if isinstance(value, Mapping) else self._other(value)

    def _list(self, values: list[Any]) -> Any:
        if self.numpy:
            if values and type(values[0]) not in IMMUTABLE and has_tensors(values):
                return Fields(map(self.take, values))
            numbers = numbers_in(values)
            return self._nested(values) if numbers is None else numbers
        if type(values) is not list:
            (result := copy.copy(values))[:] = map(self.take, values)
            return result
        return values.copy() if IMMUTABLE.issuperset(map(type, values)) else list(map(self.take, values))

    def _nested(self, item: Any) -> Any:
        """Inside a list that is no array, lists stay lists."""
        if isinstance(item, list) or type(item) is tuple:
            return (list if isinstance(item, list) else tuple)(map(self._nested, item))
        if type(item) is dict:
            return {key: self._nested(each) for key, each in item.items()}
        return self.take(item)

    def _mapping(self, value: Mapping[Any, Any]) -> Any:
        if self.numpy:
            return self.take(dict(value))
        if not isinstance(value, dict | UserDict):
            return self.take(dict(value)) if (result := copy_of(value)) is value else result
        result = copy.copy(value)
        for key, item in value.items():
            if type(item) not in IMMUTABLE:
                result[key] = self.take(item)
        return result

    def _other(self, value: Any) -> Any:
        if isinstance(value, np.str_ | np.bytes_):
            return value.item()
        if isinstance(value, bytearray | set | np.void):
            return copy.copy(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            snapshot, take = copy.copy(value), Capture(False, self.room and new_like, self.objects).take
            for field in dataclasses.fields(value):
                object.__setattr__(snapshot, field.name, take(getattr(value, field.name, None)))
            return snapshot
        if isinstance(value, memoryview):
            return value.tobytes()
        if (array := as_array(value)) is not None:
            return self._array(array)
        if self.objects is not None and not isinstance(value, _NEVER_CHANGED) and type(value) is not object:
            self.objects.append(value)
        return value

    def _array(self, array: Array) -> Any:
        if array.ndim == 0:
            return self.take(array[()])
        if array.dtype.kind in "SUT":
            return array.astype(object)
        if not array.dtype.isnative:
            return array.astype(array.dtype.newbyteorder("="), order="C")
        if self.room is None or id(array) in self.unshared:
            return array
        if array.dtype.hasobject or array.nbytes < LARGE_ROW_BYTES:
            return array.copy()
        copied = self.room(array)
        copied[...] = array
        return copied


# A snapshot as it was made; one in NumPy's form; and NumPy's form of a value that nobody else holds.
capture, capture_as_numpy, as_numpy = Capture(False).take, Capture(True).take, Capture(True, None).take


def with_own_objects(row: Any, objects: list[Any], owned: Container[int]) -> Any:
    """Copy those of a captured row's `objects` that someone else holds too, and empty that list.

    The caller must have let go of the value that it captured. An object made for its row, such as an open
    image, is spared, and so is one whose id is in `owned`.
    """
    # The last is held by nothing but this list; the others are held by the row too.
    objects.append(object())
    *counts, alone = map(sys.getrefcount, objects)
    copies = {id(each): each for each, count in zip(objects, counts, strict=False) if count > alone + 1}
    copies = {key: copy_of(each) for key, each in copies.items() if key not in owned}
    objects.clear()

    def own(value: Any) -> Any:
        for name, item in (
            vars(value).items() if dataclasses.is_dataclass(value) and hasattr(value, "__dict__") else ()
        ):
            if not isinstance(value, type):
                object.__setattr__(value, name, map_values(own, item))
        return copies.get(id(value), value)

    return map_values(own, row) if copies else row


def has_tensors(values: list[Any]) -> bool:
    return any(is_tensor(item) and item.ndim for item in values)


def fields_as_tuple(element: Any) -> Any:
    """A DataLoader gives a tuple's fields in a list. As a tuple, they become a function's arguments."""
    if type(element) is not list or not has_tensors(element):
        return element
    return tuple(map(fields_as_tuple, element))


def as_array(value: Any) -> Array | None:
    """Return a NumPy view of an array or of any framework's tensor on the host, or else None."""
    if isinstance(value, np.ndarray):
        return None if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    if is_tensor(value):
        return _tensor_as_array(value, sys.modules["torch"])
    kind = type(value)
    if not (hasattr(kind, "__dlpack__") or hasattr(kind, "__tf_tensor__")) or "pyarrow" in kind.__module__:
        return None
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError):  # It lies on a device.
        return None


def _tensor_as_array(tensor: Any, torch: Any) -> Array | None:
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        return None
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().view(torch.int16).numpy()
        return np.asarray(bits.view(import_extra("ml_dtypes", "torch").bfloat16))
    return np.asarray(tensor.numpy(force=True))


def as_tensor(array: Array | np.generic) -> Any:
    """Return a torch tensor that shares the array's memory where it can."""
    torch, array = sys.modules.get("torch") or import_extra("torch", "torch"), np.asarray(array)
    if not array.dtype.isnative or not array.flags.writeable:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype.kind in "biufc" and array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))


def numbers_in(values: Sequence[Any]) -> Array | None:
    """A new array for a rectangular list of numbers, else None."""
    first: Any = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, list | tuple):
        # With no item to go by, take the dtype of token lists; a batch adopts the other rows' dtype.
        dtype: type | None = np.int64 if not any(values) else None
    elif (
        type(first) in PYTHON_NUMBERS or isinstance(first, np.number | np.bool_) or as_array(first) is not None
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
