"""Descriptions of leaves, and checking values against them."""

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array, object_array
from infeed.block.capturing import as_array, capture, capture_as_numpy
from infeed.block.structure import flatten, map_leaves

# A tree of TensorSpec that nests as the elements do.
Spec = Any
Shape = tuple[int | None, ...]
_OBJECT_DTYPES = {"bytes": bytes, "string": bytes, "str": str, "object": object}


def dtype_of(dtype: Any) -> Any:
    """A NumPy dtype, or one of the types bytes, str and object."""
    if isinstance(dtype, str) and dtype in _OBJECT_DTYPES:
        return _OBJECT_DTYPES[dtype]
    resolved = np.dtype(dtype)
    return {"S": bytes, "U": str, "T": str, "O": object}.get(resolved.kind, resolved)


def shape_of(shape: Iterable[int | None] | int) -> Shape:
    """Sizes as a tuple, with None for both spellings of an unknown one."""
    sizes = shape if isinstance(shape, Iterable) else (shape,)
    result = tuple(None if size is None or size == -1 else operator.index(size) for size in sizes)
    if any(size is not None and size < 0 for size in result):
        raise ValueError(f"a size must be None, -1 or at least 0, but the shape is {shape}")
    return result


@dataclass(frozen=True, init=False, repr=False, eq=False)
class TensorSpec:
    """The shape and dtype of a leaf. An unknown size is None; `dtype` may also be bytes, str or object.

    >>> TensorSpec((None, 3), "float32")
    TensorSpec(shape=(None, 3), dtype=float32)
    """

    shape: Shape
    dtype: Any

    def __init__(
        self, shape: Iterable[int | None] | int, dtype: Any = np.float32, name: str | None = None
    ) -> None:
        if shape is None:
            raise ValueError("a TensorSpec needs a rank: give a shape such as () or (None, None)")
        object.__setattr__(self, "shape", shape_of(shape))
        object.__setattr__(self, "dtype", dtype_of(dtype))

    def __repr__(self) -> str:
        return f"TensorSpec(shape={self.shape}, dtype={getattr(self.dtype, '__name__', self.dtype)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorSpec) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


class DatasetSpec(TensorSpec):
    """The spec of a leaf that is a dataset, as `window` gives. `element_spec` describes that dataset's rows."""

    element_spec: Spec

    def __init__(self, element_spec: Spec) -> None:
        super().__init__((), object)
        object.__setattr__(self, "element_spec", element_spec)

    def __repr__(self) -> str:
        return f"DatasetSpec({self.element_spec!r})"


def map_spec(change: Callable[[TensorSpec], TensorSpec], spec: Spec) -> Spec:
    return map_leaves(change, spec)


def batched_spec(spec: Spec, size: int | None) -> Spec:
    return map_spec(lambda leaf: TensorSpec((size, *leaf.shape), leaf.dtype), spec)


def unbatched_spec(spec: Spec) -> Spec:
    structure, leaves = flatten(spec)
    for field, leaf in zip(structure.fields(), leaves, strict=True):
        if not leaf.shape and leaf.dtype is not object:
            raise ValueError(f"{field} is a scalar, so it has no rows to split: batch the dataset first")
    return map_spec(lambda leaf: TensorSpec(leaf.shape[1:], leaf.dtype), spec)


def common_spec(first: Spec, second: Spec) -> Spec:
    """The spec that covers both; TypeError if they differ in more than sizes."""
    structure, leaves = flatten(first)
    try:
        others = structure.leaves(second)
    except ValueError as error:
        raise TypeError(f"the datasets' elements nest differently: {error}") from None
    merged = []
    for field, a, b in zip(structure.fields(), leaves, others, strict=True):
        if TensorSpec((), a.dtype) != TensorSpec((), b.dtype) or len(a.shape) != len(b.shape):
            raise TypeError(f"the datasets differ in {field}: {a} and {b}")
        merged.append(
            TensorSpec([m if m == n else None for m, n in zip(a.shape, b.shape, strict=True)], a.dtype)
        )
    return structure.build(merged)


def leaf_spec(value: Any) -> TensorSpec:
    """The exact shape and dtype of a value."""
    if not isinstance(value, np.ndarray | np.generic):
        return TensorSpec((), type(value) if type(value) in (bytes, str) else object)
    kinds = set(map(type, value.flat)) if value.dtype == object else set()
    return TensorSpec(value.shape, kinds.pop() if kinds in ({bytes}, {str}) else value.dtype)


def observed_spec(element: Any) -> Spec:
    """What one row tells about all: ranks and dtypes, but no sizes."""
    structure, leaves = flatten(element)
    return structure.build(TensorSpec([None] * len(spec.shape), spec.dtype) for spec in map(leaf_spec, leaves))


def cast_exactly(array: Array, dtype: np.dtype[Any], *, round_floats: bool) -> Array | None:
    """`array` as `dtype`, or None if a value would change. `round_floats` lets floats lose precision."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "OSUT" or (array.dtype.kind == "c" and dtype.kind != "c"):
        return None if array.size else array.astype(dtype)
    if array.dtype.kind in "mM" or dtype.kind in "mM":
        if array.dtype.kind != dtype.kind:
            return None if array.size else array.astype(dtype)
        return array.astype(dtype) if np.array_equal(array.astype(dtype), array, equal_nan=True) else None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        if round_floats and array.dtype.kind in "fc" and dtype.kind in "fcV":
            return cast if np.array_equal(np.isinf(cast), np.isinf(array)) else None
        back = cast.real if dtype.kind == "c" and array.dtype.kind != "c" else cast
        same = (back.astype(array.dtype) == array) & ((back < 0) == (array < 0))
        return cast if np.all(same | ((array != array) & (cast != cast))) else None


class Signature:
    """An `output_signature`: captures a function's result as the declared types, or raises."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self._structure, self._leaves = flatten(spec)
        self._fields = self._structure.fields()
        if not all(isinstance(leaf, TensorSpec) for leaf in self._leaves):
            raise TypeError(f"output_signature must be TensorSpec values in tuples and dicts, not {spec!r}")

    def leaf(self, value: Any, spec: TensorSpec, field: str) -> Any:
        return conformed(value, spec, field)

    def __call__(self, element: Any) -> Any:
        try:
            if isinstance(element, list) and self._structure.kind not in (None, dict):
                element = tuple(element)
            values = self._structure.leaves(
                element if isinstance(element, tuple | dict) else capture_as_numpy(element)
            )
        except ValueError as error:
            raise TypeError(f"the result does not match output_signature: {error}") from None
        return self._structure.build(map(self.leaf, values, self._leaves, self._fields))


def conformed(value: Any, spec: TensorSpec, field: str) -> Any:
    if spec.dtype is object and not spec.shape:
        return capture(value)
    array: Array | None
    if isinstance(spec.dtype, np.dtype):
        given = as_array(value)
        given = np.array(value if given is None else given)
        array = cast_exactly(given, spec.dtype, round_floats=True)
    else:
        array = given = np.array(capture_as_numpy(value), object)
        if spec.dtype is bytes:
            array.reshape(-1)[:] = object_array(
                [item.encode() if isinstance(item, str) else item for item in array.flat]
            )
        for item in array.flat:
            if not isinstance(item, spec.dtype):
                raise TypeError(f"{field} holds a {type(item).__name__}, but output_signature says {spec}")
    if array is None:
        raise TypeError(f"{field} has {given.dtype} values that output_signature's {spec} cannot hold")
    sizes = zip(spec.shape, array.shape, strict=False)
    if array.ndim != len(spec.shape) or any(want not in (None, size) for want, size in sizes):
        raise ValueError(f"{field} has shape {array.shape}, but output_signature says {spec.shape}")
    return array if array.ndim else array[()]
