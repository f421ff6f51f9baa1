"""The types of JSON values, as Arrow types. They decide a table's spec and its parser, but no value."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import pyarrow as pa
from pyarrow import types

# Stands for values that have no one type. JSON has no bytes, so it stands for nothing else.
ANY = pa.binary()
DEEPEST = 100
_DEEPEST_TYPE = 16
# Lines that between them have more keys than this, and far more than any one has, are maps, not records.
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
        most = min(map(len, values)) if depth else max(_MOST_SPARSE_FIELDS, 2 * max(map(len, values)))
        if len(keys) > most or not all(map(_is_name, keys)):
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
