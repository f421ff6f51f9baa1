"""The types of JSON values, as Arrow types, and the rows that Python's values make under them.

`row_of` gives what Arrow's reader gives for a value that fits its type, and keeps any other as it is.
"""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from infeed.formats.common.arrow_columns import numpy_dtype, unwrapped

# Stands for values that have no one type. JSON has no bytes, so it stands for nothing else.
ANY = pa.binary()
DEEPEST = 100
_DEEPEST_TYPE = 16
# Objects that between them have more keys than this, and far more than any one has, are maps, not records.
_MOST_SPARSE_FIELDS = 256
_SIMPLE = {bool: pa.bool_(), str: pa.string(), float: pa.float64()}


def integer_type(least: int, most: int) -> Any:
    """int64, or uint64 if only that holds the range."""
    return pa.uint64() if least >= 0 and 2**63 <= most < 2**64 else pa.int64()


def type_of(values: Sequence[Any], depth: int = 0) -> Any:
    """The Arrow type that holds all these values, or `ANY`."""
    kinds = set(map(type, values))
    if type(None) in kinds:
        return type_of([value for value in values if value is not None], depth)
    if not kinds:
        return pa.null()
    if kinds == {int, float}:
        return pa.float64()
    if len(kinds) > 1 or depth > _DEEPEST_TYPE:
        return ANY
    if kinds == {int}:
        return integer_type(min(values), max(values))
    if kinds == {list}:
        item = type_of(list(chain.from_iterable(values)), depth + 1)
        return pa.list_(pa.int64() if types.is_null(item) else item)
    if kinds == {dict}:
        keys = dict.fromkeys(chain.from_iterable(values))
        if len(keys) > max(_MOST_SPARSE_FIELDS, 2 * max(map(len, values))) or not all(map(_is_name, keys)):
            return ANY
        return pa.struct([(key, type_of([value.get(key) for value in values], depth + 1)) for key in keys])
    return _SIMPLE[kinds.pop()]


def _is_name(key: str) -> bool:
    """Arrow's names cannot hold half of a surrogate pair, which JSON's can."""
    return key.encode(errors="ignore").decode() == key


def parts_of(kind: Any) -> list[Any]:
    """The type and all that it nests."""
    return [kind, *(part for index in range(kind.num_fields) for part in parts_of(kind.field(index).type))]


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = [each for each in level if type(each) in (dict, list)]
        if not containers:
            return False
        level = [item for each in containers for item in (each.values() if type(each) is dict else each)]
    return True


def _is_exact_float(value: int | float) -> bool:
    return type(value) is float or (abs(value) < 2**1023 and float(value) == value)


class Shape:
    """An Arrow type, taken apart once for use on many values."""

    def __init__(self, kind: Any) -> None:
        self.fields = {field.name: Shape(field.type) for field in kind} if types.is_struct(kind) else {}
        self.item = Shape(kind.value_type) if types.is_list(kind) else None
        sizes, item = unwrapped(kind)
        self.rank, self.dtype = len(sizes), numpy_dtype(item)
        self.is_float, self.is_unsigned = types.is_floating(kind), types.is_unsigned_integer(item)

    def completed(self, value: Any) -> Any:
        """The value with None for each absent field, and floats where its field has floats."""
        kind = type(value)
        if kind is dict and self.fields:
            known = {name: shape.completed(value.get(name)) for name, shape in self.fields.items()}
            return known if value.keys() <= known.keys() else known | value | known
        if kind is list and (item := self.item) and (item.fields or item.item or item.is_float):
            return list(map(item.completed, value))
        return float(value) if kind is int and self.is_float and _is_exact_float(value) else value

    def _arrays(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return {key: self.fields.get(key, _UNKNOWN)._arrays(item) for key, item in value.items()}
        if kind is list:
            return self._array(value)
        return np.uint64(value) if kind is int and self.is_unsigned and 0 <= value < 2**64 else value

    def _array(self, value: list[Any]) -> Any:
        """An array if the list is rectangular and one dtype holds it exactly; else the list."""
        shape, items, kinds = [len(value)], value, set(map(type, value))
        while kinds == {list} and len(set(map(len, items))) == 1 and len(shape) <= _DEEPEST_TYPE:
            shape.append(len(items[0]))
            items = list(chain.from_iterable(items))
            kinds = set(map(type, items))
        dtype: Any
        if not kinds:
            if self.rank and self.dtype is None:
                return value
            dtype = self.dtype if self.rank else np.int64
            shape += [0] * (self.rank - len(shape))
        elif kinds == {int}:
            least, most = min(items), max(items)
            dtype = np.uint64 if least >= 0 and (self.is_unsigned or most >= 2**63) else np.int64
        elif kinds in ({bool}, {float}) or (kinds == {int, float} and all(map(_is_exact_float, items))):
            dtype = bool if bool in kinds else float
        else:
            return value
        try:
            return np.array(items, dtype).reshape(shape)
        except OverflowError:
            return value

    def row_of(self, value: Any) -> Any:
        return self._arrays(self.completed(value))


_UNKNOWN = Shape(ANY)
