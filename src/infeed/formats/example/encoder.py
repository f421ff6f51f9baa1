"""Writing an Example."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.capturing import as_array
from infeed.block.spec import cast_exactly

_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(number: int, payload: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(payload)) + payload


def _varints(values: Array) -> bytes:
    if len(values) < 12:
        return b"".join([_varint(value % 2**64) for value in values.tolist()])
    groups = values.view(np.uint64)[:, None] >> _SHIFTS
    needed = groups != 0
    needed[:, 0] = True
    encoded: Array = (groups & 127).astype(np.uint8) | (groups > 127).view(np.uint8) << 7
    return bytes(encoded[needed])


def _feature(key: str, value: Any) -> bytes:
    array = as_array(value)
    if array is None or array.dtype.kind in "OSUT":
        items = list(np.array(value, object).flat)
        if array is None and not items:
            return b""
        if all(isinstance(item, str | bytes) for item in items):
            values = [item.encode() if isinstance(item, str) else item for item in items]
            return _field(1, b"".join([_field(1, value) for value in values]))
        all_ints = all(isinstance(item, int | np.integer | np.bool_) for item in items)
        if all_ints and not all(-(2**63) <= item < 2**63 for item in items):
            raise ValueError(f"feature {key!r} has an integer that int64 cannot hold")
        array = np.array(items, np.int64 if all_ints else None)
    is_integer = array.dtype.kind in "biu"
    if not is_integer and array.dtype.kind != "f" and array.dtype.name != "bfloat16":
        raise TypeError(f"feature {key!r} must be integers, floats, bytes or str, not {array.dtype} values")
    numbers = cast_exactly(array.ravel(), np.dtype("<i8" if is_integer else "<f4"), round_floats=True)
    if numbers is None:
        raise ValueError(f"feature {key!r} has a value that {'int64' if is_integer else 'float32'} cannot hold")
    payload = _varints(numbers) if is_integer else numbers.tobytes()
    return _field(3 if is_integer else 2, _field(1, payload) if payload else b"")


def encode_example(features: Mapping[str, Any]) -> bytes:
    """Serialise a dict as an Example. Integers become int64, floats float32, and `str` UTF-8 bytes.

    Arrays are flattened. An empty list, having no type, reads back as a missing feature.

    >>> len(encode_example({"tokens": [1, 2, 3], "text": "abc"}))
    38
    """
    entries = [_field(1, key.encode()) + _field(2, _feature(key, value)) for key, value in features.items()]
    return _field(1, b"".join([_field(1, entry) for entry in entries]))
