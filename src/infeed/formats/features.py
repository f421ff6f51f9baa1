"""What to read from an Example, and how to write one."""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.spec import TensorSpec, cast_exactly, dtype_of, shape_of
from infeed.block.values import as_array

# In the order of their field numbers, from 1.
KIND_NAMES = ("bytes", "float32", "int64")


def _feature_dtype(dtype: Any) -> Any:
    resolved = dtype_of(dtype)
    if getattr(resolved, "__name__", str(resolved)) not in KIND_NAMES:
        raise ValueError(
            f"an Example holds int64, float32 or bytes, not {dtype!r}: convert with a map afterwards"
        )
    return resolved


def _known_shape(shape: Iterable[int] | int, owner: str) -> tuple[int, ...]:
    sizes = shape_of(shape)
    known = tuple(size for size in sizes if size is not None)
    if known != sizes:
        raise ValueError(f"a {owner} needs known sizes, not {shape}: use VarLenFeature")
    return known


@dataclass(frozen=True, init=False, eq=False)
class FixedLenFeature:
    """A feature with exactly this shape. Without `default_value`, a record that lacks it is an error."""

    shape: tuple[int, ...]
    dtype: Any
    default_value: Array | None

    def __init__(self, shape: Iterable[int] | int, dtype: Any, default_value: Any = None) -> None:
        known, resolved = _known_shape(shape, "FixedLenFeature"), _feature_dtype(dtype)
        default = None if default_value is None else _default(default_value, known, resolved)
        vars(self).update(shape=known, dtype=resolved, default_value=default)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)


@dataclass(frozen=True, init=False)
class VarLenFeature:
    """A feature with any number of values, read as a 1-D array. A record that lacks it gives an empty one."""

    dtype: Any

    def __init__(self, dtype: Any) -> None:
        vars(self).update(dtype=_feature_dtype(dtype))

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((None,), self.dtype)


@dataclass(frozen=True, init=False)
class FixedLenSequenceFeature:
    """Any number of steps of this shape. With `allow_missing`, a record that lacks it has no steps.

    In `tf.io`, `default_value` pads a batch. Here `padded_batch` does, so only its own default is accepted.
    """

    shape: tuple[int, ...]
    dtype: Any
    allow_missing: bool

    def __init__(
        self, shape: Iterable[int] | int, dtype: Any, allow_missing: bool = False, default_value: Any = None
    ) -> None:
        known = _known_shape(shape, "FixedLenSequenceFeature")
        if 0 in known:
            raise ValueError(f"a step must hold at least one value, but its shape is {known}")
        if default_value not in (None, 0, b"", ""):
            raise ValueError(f"pass {default_value!r} to padded_batch as padding_values, not as default_value")
        vars(self).update(shape=known, dtype=_feature_dtype(dtype), allow_missing=bool(allow_missing))

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec((None, *self.shape), self.dtype)


Feature = FixedLenFeature | VarLenFeature | FixedLenSequenceFeature


def kind_number(feature: Feature) -> int:
    return KIND_NAMES.index(getattr(feature.dtype, "__name__", str(feature.dtype))) + 1


def _default(value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    array: Array | None
    if dtype is bytes:
        items = [item.encode() if isinstance(item, str) else item for item in np.array(value, object).flat]
        array = np.array(items, object) if all(isinstance(item, bytes) for item in items) else None
    else:
        array = cast_exactly(np.array(value), dtype, round_floats=True)
    if array is None:
        raise TypeError(f"default_value {value!r} does not fit the feature's dtype")
    if array.size not in (1, np.prod(shape)):
        raise ValueError(f"default_value has {array.size} values, but the feature's shape is {shape}")
    return np.array(np.broadcast_to(array.reshape(shape if array.size != 1 else ()), shape), order="C")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def _field(number: int, payload: bytes) -> bytes:
    return struct.pack("B", number << 3 | 2) + _varint(len(payload)) + payload


_SHIFTS = np.arange(0, 64, 7, dtype=np.uint64)


def _varints(values: Array) -> bytes:
    if len(values) < 12:
        return b"".join([_varint(value % 2**64) for value in values.tolist()])
    groups = values.view(np.uint64)[:, None] >> _SHIFTS
    needed = groups != 0
    needed[:, 0] = True
    encoded: Array = (groups & 127).astype(np.uint8) | (groups > 127).view(np.uint8) << 7
    return bytes(encoded[needed])


def _encode_feature(key: str, value: Any) -> bytes:
    array = as_array(value)
    if array is None or array.dtype.kind in "OSUT":
        items = list(np.array(value, object).flat)
        if array is None and not items:
            return b""
        if all(isinstance(item, str | bytes) for item in items):
            return _field(
                1, b"".join([_field(1, item.encode() if isinstance(item, str) else item) for item in items])
            )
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
    entries = [
        _field(1, key.encode()) + _field(2, _encode_feature(key, value)) for key, value in features.items()
    ]
    return _field(1, b"".join([_field(1, entry) for entry in entries]))
