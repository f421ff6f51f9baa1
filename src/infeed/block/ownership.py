"""Finding the large arrays that nobody else can reach, and that therefore need no copy."""

import sys
import weakref
from collections.abc import Collection
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.columns import LARGE_ROW_BYTES
from infeed.block.memory import keep_freed_arrays

# The count, taken in this way, of an item that only its container holds.
(_ALONE,) = map(sys.getrefcount, [object()])


def _is_large_and_plain(value: Any) -> bool:
    is_large = type(value) is np.ndarray and value.nbytes >= LARGE_ROW_BYTES
    return is_large and value.flags.c_contiguous and value.flags.writeable and not value.dtype.hasobject


def _has_own_memory(array: Array) -> bool:
    """Whether its bytes can be reached only through it, or through a base of its size that only it holds."""
    if weakref.getweakrefcount(array):
        return False
    if array.base is None:
        return array.flags.owndata
    if type(array.base) is not np.ndarray or array.base.nbytes != array.nbytes:
        return False
    # The list holds it too.
    (count,) = map(sys.getrefcount, [array.base])
    return count == _ALONE + 1 and _has_own_memory(array.base)


def unshared_arrays(items: Collection[Any]) -> set[int]:
    """Return the ids of the large arrays that only `items` holds, itself or through plain dicts and tuples.

    The caller must have no other reference to any item.
    """
    found = set()
    for count, item in zip(list(map(sys.getrefcount, items)), items, strict=True):
        if count == _ALONE and type(item) in (dict, tuple):
            found |= unshared_arrays(item.values() if type(item) is dict else item)
        elif count == _ALONE and _is_large_and_plain(item) and _has_own_memory(item):
            keep_freed_arrays()
            found.add(id(item))
    return found
