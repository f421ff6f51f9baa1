"""Values as JSON data and raw arrays, and back. Nothing that is read can name code to import or run."""

import base64
import datetime
import sys
import weakref
from collections import namedtuple
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.lib import format as npy

from infeed.block.arrays import Array, object_array
from infeed.block.capturing import as_array, as_tensor
from infeed.block.copying import is_tensor
from infeed.block.structure import LEAF, Fields, Structure
from infeed.errors import import_extra

_CONTAINERS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
# Parquet gives these for decimals and times, and for any date inside a list of structs or a map.
_MOMENTS: dict[str, Any] = {kind.__name__: kind for kind in (datetime.date, datetime.time, datetime.datetime)}
# A class that was made inside a function cannot be found by its name.
_CLASSES: "weakref.WeakValueDictionary[tuple[str, ...], type]" = weakref.WeakValueDictionary()


class Unstorable(Exception):
    """A value cannot be encoded. The message says what kind of value it is."""


def encode_dtype(dtype: np.dtype[Any]) -> Any:
    """Return a dtype as JSON data, or raise `Unstorable`."""
    if dtype.type.__module__ == "ml_dtypes":
        return {"ml_dtypes": dtype.name}
    if dtype.hasobject or dtype.isbuiltin == 2:
        raise Unstorable(f"values of dtype {dtype}")
    return {"npy": encode_value(npy.dtype_to_descr(dtype))}


def decode_dtype(data: Any) -> np.dtype[Any]:
    """Return the dtype that `encode_dtype` was given."""
    if "ml_dtypes" in data:
        import_extra("ml_dtypes", "torch")
    dtype = np.dtype(data.get("ml_dtypes") or npy.descr_to_dtype(decode_value(data["npy"])))
    if dtype.hasobject:
        raise ValueError("raw bytes cannot be objects")
    return dtype


def bytes_of(array: Array) -> Array:
    """Return an array's bytes as a flat array, without a copy if it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _encode_class(kind: Any) -> list[str]:
    name = kind.__module__, kind.__qualname__, *getattr(kind, "_fields", ())
    _CLASSES[name] = kind
    return list(name)


def _loaded(name: Sequence[str]) -> Any:
    found: Any = sys.modules.get(name[0])
    for part in name[1].split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found


def _tensor_class(name: Sequence[str]) -> Any:
    """The tensor's class if the program has it, and otherwise torch's own."""
    found, plain = _loaded(name) or _CLASSES.get(tuple(name)), import_extra("torch", "torch").Tensor
    return found if isinstance(found, type) and issubclass(found, plain) else plain


def _decode_class(name: Sequence[str]) -> Any:
    """The named tuple's class if the program has it, and otherwise one with the same name and fields."""
    found = _loaded(name)
    if isinstance(found, type) and issubclass(found, tuple) and getattr(found, "_fields", 0) == tuple(name[2:]):
        return found
    return _CLASSES.get(tuple(name)) or _stand_in(name[1].rpartition(".")[2], *name[2:])


@cache
def _stand_in(name: str, *fields: str) -> Any:
    return namedtuple(name, fields, rename=True)


def encode_value(value: Any, other: Callable[[Any], Any] | None = None) -> Any:
    """Return a value as JSON data, in which whatever JSON lacks is a list that begins with its type's name.

    `other` encodes the values that would otherwise be `Unstorable`.
    """
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (bytes, bytearray):
        return [kind.__name__, base64.b64encode(value).decode()]
    if kind is complex:
        return ["complex", value.real, value.imag]
    if kind is Decimal:
        return ["decimal", str(value)]
    if kind in _MOMENTS.values():
        zone = getattr(value, "tzinfo", None)
        if zone is None or isinstance(zone, datetime.timezone) or getattr(zone, "key", None):
            return [kind.__name__, value.isoformat(), getattr(zone, "key", None)]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind in _CONTAINERS.values():
        return [kind.__name__, *[encode_value(item, other) for item in value]]
    if kind is dict:
        return ["dict", *[encode_value(item, other) for item in value.items()]]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ["named", _encode_class(kind), *[encode_value(item, other) for item in value]]
    if kind is np.ndarray and value.dtype == object:
        return ["objects", value.shape, *[encode_value(item, other) for item in value.flat]]
    if kind is np.ndarray or isinstance(value, np.generic):
        dtype, data = encode_dtype(value.dtype), base64.b64encode(value.tobytes()).decode()
        return ["array" if kind is np.ndarray else "scalar", dtype, value.shape, data]
    if is_tensor(value) and not vars(value) and (array := as_array(value)) is not None:
        return ["tensor", encode_value(array), _encode_class(kind)]
    if other:
        return other(value)
    raise Unstorable(f"a {kind.__name__}")


def decode_value(data: Any) -> Any:
    """Return the value that `encode_value` was given."""
    if not isinstance(data, list):
        return data
    kind, *parts = data
    if kind in ("bytes", "bytearray"):
        return (bytes if kind == "bytes" else bytearray)(base64.b64decode(parts[0]))
    if kind in ("array", "scalar"):
        array = np.ndarray(parts[1], decode_dtype(parts[0]), bytearray(base64.b64decode(parts[2])))
        return array if kind == "array" else array[()]
    if kind == "tensor":
        return as_tensor(decode_value(parts[0])).as_subclass(_tensor_class(parts[1]))
    if kind == "complex":
        return complex(*parts)
    if kind == "decimal":
        return Decimal(parts[0])
    if kind in _MOMENTS:
        moment = _MOMENTS[kind].fromisoformat(parts[0])
        if not parts[1]:
            return moment
        zone = ZoneInfo(parts[1])
        return moment.astimezone(zone) if kind == "datetime" else moment.replace(tzinfo=zone)
    if kind == "timedelta":
        return datetime.timedelta(*parts)
    if kind == "named":
        return _decode_class(parts[0])._make(map(decode_value, parts[1:]))
    if kind == "objects":
        return object_array([decode_value(part) for part in parts[1:]]).reshape(parts[0])
    return (dict if kind == "dict" else _CONTAINERS[kind])(map(decode_value, parts))


def encode_structure(structure: Structure) -> Any:
    """Return the nesting of an element as JSON data."""
    if structure.kind is None:
        (tag,) = structure.tags()
        return {"tensor": _encode_class(tag)} if isinstance(tag, type) else tag or "leaf"
    kind = structure.kind.__name__ if structure.kind in (dict, tuple, Fields) else _encode_class(structure.kind)
    return [kind, encode_value(structure.keys), list(map(encode_structure, structure.children))]


def decode_structure(data: Any) -> Structure:
    """Return the structure that `encode_structure` was given."""
    if isinstance(data, str):
        return LEAF if data == "leaf" else Structure(None, (data,))
    if isinstance(data, dict):
        return Structure(None, (_tensor_class(data["tensor"]),))
    name, keys, children = data
    kind = (
        {"dict": dict, "tuple": tuple, "Fields": Fields}[name] if isinstance(name, str) else _decode_class(name)
    )
    return Structure(kind, decode_value(keys), tuple(map(decode_structure, children)))
