"""Copies of users' objects."""

import copy
import sys
from collections import UserDict
from typing import Any

from infeed.block.structure import map_values

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def is_tensor(value: Any) -> bool:
    # Another thread may be halfway through importing torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def copy_of_tensor(tensor: Any) -> Any:
    """Return a copy with the same class and attributes. `deepcopy` refuses most subclasses."""
    result = tensor.detach().clone()
    vars(result).update(vars(tensor))
    return result


def copy_of(value: Any) -> Any:
    """Return a deep copy, except of a handle such as a lock or an open file, which has none."""
    kind = type(value)
    if kind in _ATOMS:
        return value
    if kind is list:
        return value.copy() if _ATOMS.issuperset(map(type, value)) else list(map(copy_of, value))
    if kind is tuple or isinstance(value, dict | UserDict):
        return map_values(copy_of, value)
    try:
        return copy_of_tensor(value) if is_tensor(value) else copy.deepcopy(value)
    except TypeError:
        return value
