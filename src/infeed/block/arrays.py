"""Small helpers for index arrays."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Indices = NDArray[np.int64]
# Not worth loading a kernel for.
_FEW = 4096


def address_of(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def bytes_at(address: int, count: int) -> Array:
    """A read-only view of memory, which the caller must keep alive."""
    layout = {"data": (address, True), "shape": (count,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout))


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


def places_in_groups(groups: Array, sizes: Indices) -> Indices:
    """The indices that take rows, which lie group after group, into the order that `groups` gives."""
    if len(groups) < _FEW:
        return inverse(groups.argsort(kind="stable"))
    from infeed.block import kernels

    places = np.empty(len(groups), np.int64)
    kernels.places_in_groups(groups.astype(np.int32, copy=False), starts_of(sizes), places)
    return places


def object_array(values: Sequence[Any]) -> Array:
    """A 1-D array of exactly these objects; `np.array` would look inside them."""
    return np.fromiter(values, object, len(values))
