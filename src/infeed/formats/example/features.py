"""What to read from an Example."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.spec import TensorSpec, cast_exactly, dtype_of, shape_of

# In the order of their field numbers, from 1.
KIND_NAMES = ("bytes", "float32", "int64")


def _feature_dtype(dtype: Any) -> Any:
    resolved = dtype_of(dtype)
    if getattr(resolved, "__name__", str(resolved)) not in KIND_NAMES:
        raise ValueError(f"an Example holds int64, float32 or bytes, not {dtype!r}: convert in a later map")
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
    """Return the protocol buffer's field number for a feature's dtype."""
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
