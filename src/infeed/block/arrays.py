"""Small helpers for index arrays."""

import ctypes
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]
# In CPython, the contents follow the object's header, whose size counts their closing zero.
_BYTES_HEADER = bytes.__basicsize__ - 1
_NEW_BYTES = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def addresses_of_bytes(values: Sequence[bytes]) -> Indices:
    """Where the contents of `bytes` objects begin."""
    return np.fromiter(map(id, values), np.int64, len(values)) + _BYTES_HEADER


def blank_bytes(size: int) -> bytes:
    """A new object, which the caller must fill before anyone else sees it."""
    value: bytes = _NEW_BYTES(None, size)
    return value


def bytes_at(address: int, count: int, owner: object = None) -> Array:
    """A read-only view of memory, which `owner` or else the caller must keep alive."""
    layout = {"data": (address, True), "shape": (count,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=owner))


def starts_of(sizes: Indices) -> Indices:
    """Where each run begins when runs of these sizes lie end to end."""
    starts: Indices = sizes.cumsum() - sizes
    return starts


def counting(sizes: Indices) -> Indices:
    """0..size-1 for each size, joined: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(sizes.sum()) - starts_of(sizes).repeat(sizes)


def inverse(permutation: Indices) -> Indices:
    result = np.empty_like(permutation)
    result[permutation] = np.arange(len(permutation))
    return result


def object_array(values: Sequence[Any]) -> Array:
    """A 1-D array of exactly these objects; `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))
