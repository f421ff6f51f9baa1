"""From rows to batches: stack them, or pad and stack them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, object_array, starts_of
from infeed.block.columns import Column, Dense, Objects, Ragged, as_objects, join
from infeed.block.memory import Memory
from infeed.block.spec import Shape, cast_exactly


class BadRow(Exception):
    """Row `index` cannot be part of its batch."""

    def __init__(self, index: int, error: Exception) -> None:
        self.index, self.error = int(index), error


@dataclass(frozen=True)
class Padding:
    """How to pad one field. None in `shape`, or as `shape`, means the largest size in the batch."""

    shape: Shape | None = None
    value: Any = None
    multiple: int = 1
    left: bool = False


def padding_item(value: Any, dtype: Any, field: str, what: str = "padding value") -> Any:
    """The padding value as one item of the field; TypeError if the field cannot hold it."""
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(dtype, np.dtype):
        given = np.zeros((), dtype) if value is None else np.asarray(value)
        item = cast_exactly(given, dtype, round_floats=type(value) is float)
        if item is not None and item.ndim == 0:
            return item
    elif value is None:
        return None if dtype is object else dtype()
    elif isinstance(value, dtype):
        return value
    elif dtype is bytes and isinstance(value, str):
        return value.encode()
    name = getattr(dtype, "__name__", dtype)
    raise TypeError(f"the {what} for {field} must be a scalar that {name} holds exactly, not {value!r}")


@dataclass(frozen=True)
class Stacker:
    """Turns one field's rows into batches."""

    field: str
    padding: Padding | None
    memory: Memory
    parallel: bool | None = None

    def __call__(self, column: Column, sizes: Indices) -> Column:
        """One row for each batch; batch b is the next `sizes[b]` rows, at least one."""
        if self.padding and not column.nbytes and not isinstance(column, Objects):
            column = _typed_by(self.padding.value, column)
        if isinstance(column, Dense) and column.array.dtype.hasobject:
            column = as_objects(column)
        if isinstance(column, Dense):
            shape = column.array.shape[1:]
            if self._is_padded(shape) and len(set(sizes.tolist())) == 1:
                return Dense(column.array.reshape(len(sizes), sizes[0], *shape))
            if self._is_padded(shape):
                shapes = np.array([(size, *shape) for size in sizes.tolist()], np.int64)
                return Ragged.packed(np.ascontiguousarray(column.array).reshape(-1), shapes)
            column = column.ragged()
        if isinstance(column, Ragged) and not column.is_bytes:
            return self._pad(column, sizes)
        objects = as_objects(column)
        spans = zip(starts_of(sizes).tolist(), sizes.cumsum().tolist(), strict=True)
        if objects.text and self._is_padded(()):
            return Objects([objects.array[start:stop] for start, stop in spans])
        batches: list[Column] = []
        for start, stop in spans:
            try:
                batches.append(self._stack_objects(objects.array[start:stop].tolist()))
            except BadRow as bad:
                raise BadRow(start + bad.index, bad.error) from None
        return join(batches) if len(batches) == 1 else Objects([batch.rows()[0] for batch in batches])

    def _is_padded(self, shape: tuple[int, ...]) -> bool:
        """Whether rows that all have this shape need no padding."""
        if self.padding is None:
            return True
        wanted = (None,) * len(shape) if self.padding.shape is None else self.padding.shape
        multiple = self.padding.multiple
        pairs = zip(wanted, shape, strict=False)
        return len(wanted) == len(shape) and all(
            size % multiple == 0 if want is None else want == size for want, size in pairs
        )

    def _measure(self, shapes: Indices, sizes: Indices) -> tuple[Indices, Indices]:
        """The shape of each batch, and the item at which each starts, followed by the total."""
        from infeed.block import kernels

        rank, wanted = shapes.shape[1], self.padding.shape if self.padding else None
        self._check_rank(0, rank, rank)
        limits = np.array([-1 if size is None else size for size in wanted or [None] * rank], np.int64)
        batches, starts = np.empty((len(sizes), rank + 1), np.int64), np.empty(len(sizes) + 1, np.int64)
        row = kernels.measure(
            shapes, sizes, limits, self.padding.multiple if self.padding else 0, batches, starts
        )
        if row >= 0 and self.padding:
            axis = ((limits >= 0) & (shapes[row] > limits)).argmax()
            problem = f"has size {shapes[row, axis]} on axis {axis}, above its padded size {limits[axis]}"
            raise BadRow(row, ValueError(f"{self.field} {problem}"))
        if row >= 0:
            got, before = (tuple(shape) for shape in shapes[[row, row - 1]].tolist())
            problem = (
                f"has shape {got}, but {before} in the rows before it in its batch: use padded_batch, or resize"
            )
            raise BadRow(row, ValueError(f"{self.field} {problem}"))
        if starts[-1] < 0:
            raise ValueError(
                f"{self.field} would be padded to {batches.max(axis=0).tolist()}, which is too large"
            )
        return batches, starts

    def _check_rank(self, row: int, rank: int, first: int) -> None:
        shape = self.padding.shape if self.padding else None
        if shape is not None and rank != len(shape):
            raise BadRow(
                row, ValueError(f"{self.field} has rank {rank}, but its padded shape is {list(shape)}")
            )
        if rank != first:
            raise BadRow(row, ValueError(f"{self.field} has rank {rank}, but {first} in the batch's first row"))

    def _pad(self, column: Ragged, sizes: Indices) -> Column:
        from infeed.block import kernels

        rows = np.ascontiguousarray(column.addresses), np.ascontiguousarray(column.shapes)
        shapes, starts = self._measure(rows[1], sizes)
        if self.padding is None and column.flat is not None and _lie_in_order(column, sizes):
            return column.viewed(column.addresses[starts_of(sizes)], shapes)
        padding = self.padding or Padding()
        value = np.zeros(column.dtype.itemsize, np.uint8)
        if padding.value is not None:
            value[:] = padding_item(padding.value, column.dtype, self.field).reshape(1).view(np.uint8)
        flat = self.memory.empty(int(starts[-1]), column.dtype)
        batches = Ragged.within(flat, starts[:-1], shapes)

        def copy(start: int, stop: int) -> None:
            kernels.pad(*rows, shapes, batches.addresses, value, padding.left, start, stop)

        self.memory.copy(copy, len(column), flat.nbytes, self.parallel)
        same = shapes.tobytes() == shapes[0].tobytes() * len(shapes)
        return Dense(flat.reshape(len(sizes), *shapes[0].tolist())) if same else batches

    def _stack_objects(self, values: list[Any]) -> Column:
        """One batch, of rows that may differ in type."""
        if self.padding:
            values = [_nested_array(value) if isinstance(value, list) else value for value in values]
        kinds = set(map(type, values))
        all_numpy = all(kind is np.ndarray or issubclass(kind, np.generic) for kind in kinds)
        if not self.padding and not all_numpy:
            # An empty list has become an empty array, which does not suit its list neighbours.
            if len(kinds) > 1 and any(issubclass(kind, list) for kind in kinds):
                values = [[] if getattr(value, "shape", None) == (0,) else value for value in values]
            return Objects([object_array(values)])
        if self.padding and (rank := max(getattr(value, "ndim", 0) for value in values)) > 1:
            # An empty list tells nothing of its rank.
            values = [
                each.reshape((0,) * rank) if getattr(each, "shape", 0) == (0,) else each for each in values
            ]
        ranks = [value.ndim if isinstance(value, np.ndarray) else 0 for value in values]
        for row, rank in enumerate(ranks):
            self._check_rank(row, rank, ranks[0])
        if not all_numpy:
            return Objects([object_array(values)])
        sizes = np.array([len(values)])
        if len(kinds) == 1 and not ranks[0] and values[0].dtype.kind in "biufc":
            return self(Dense(np.array(values)), sizes)
        if not any(value.dtype.hasobject for value in values):
            return self(Ragged.of_arrays(self._promoted(values)), sizes)
        shape = self._measure(np.array([value.shape for value in values]), sizes)[0][0, 1:].tolist()
        batch = np.empty((len(values), *shape), object)
        padding = self.padding or Padding()
        if self.padding:
            kind = next((type(value.flat[0]) for value in values if value.size), type(padding.value or b""))
            batch.fill(padding_item(padding.value, kind if kind in (bytes, str) else object, self.field))
        for row, value in zip(batch, values, strict=True):
            spans = zip(value.shape, shape, strict=True)
            row[tuple(slice(full - size, full) if padding.left else slice(size) for size, full in spans)] = (
                value
            )
        return Objects([batch])

    def _promoted(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """The arrays in one dtype that holds all their values. An empty one has no say."""
        dtypes = {array.dtype for array in arrays}
        if len(dtypes) == 1:
            return arrays
        voters = {array.dtype for array in arrays if array.size} or dtypes
        try:
            dtype = np.result_type(*voters)
        except TypeError:
            dtype = arrays[0].dtype
        if dtype.kind == "f" and all(voter.kind in "biu" for voter in voters):
            dtype = np.dtype(np.uint64)
        promoted = []
        for row, array in enumerate(arrays):
            cast = cast_exactly(np.asarray(array), dtype, round_floats=False)
            if cast is None:
                raise BadRow(
                    row,
                    TypeError(f"{self.field} has {array.dtype} values that its batch's {dtype} cannot hold"),
                )
            promoted.append(cast)
        return promoted


def _typed_by(value: Any, empty: Dense | Ragged) -> Column:
    """An empty list is int64 only for want of an item, so a padding value of another kind decides."""
    dtype = empty.array.dtype if isinstance(empty, Dense) else empty.dtype
    if (
        dtype != np.int64
        or not isinstance(value, str | bytes | float)
        or (isinstance(value, float) and value.is_integer())
    ):
        return empty
    return Objects([row.astype(float if isinstance(value, float) else object) for row in empty.rows()])


def _lie_in_order(column: Ragged, sizes: Indices) -> bool:
    """Whether each batch's rows lie end to end already."""
    follows = column.lies_end_to_end()
    follows[sizes.cumsum()[:-1] - 1] = True
    return bool(follows.all())


def _nested_array(values: list[Any]) -> Array:
    """A list of text or objects as an array, so that it can be padded."""
    if values and all(isinstance(item, list) and len(item) == len(values[0]) for item in values):
        parts = [_nested_array(item) for item in values]
        if len({part.shape for part in parts}) == 1:
            return np.stack(parts)
    return object_array(values)
