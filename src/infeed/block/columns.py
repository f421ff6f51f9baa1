"""The three ways to store one leaf of many rows.

A column belongs to whoever receives it, and no two of its rows share mutable memory. The exception is a
`Ragged` column without `flat`, which borrows its bytes and copies them before anyone can write.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from infeed.block.arrays import (
    Array,
    Indices,
    address_of,
    addresses_of_bytes,
    blank_bytes,
    bytes_at,
    object_array,
    starts_of,
)
from infeed.block.copying import copy_of
from infeed.block.memory import HOST, MALLOC_REUSES_BYTES, Memory

# From this size on, a Python step for a row costs less than one more copy of it.
LARGE_ROW_BYTES = 1 << 15
# From this size on, an address is cheaper to move than the row.
BORROWED_ROW_BYTES = 1 << 8
# Fewer rows than this are not worth loading a kernel for.
_KERNEL_ROWS = 128
_BYTE = np.dtype(np.uint8)


class Dense:
    """Rows of one shape, on axis 0 of an array."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        return self.array.nbytes

    def take(self, indices: Indices) -> "Dense":
        return Dense(self.array.take(indices, axis=0))

    def slice(self, start: int, stop: int) -> "Dense":
        return Dense(self.array[start:stop])

    def copied(self) -> "Dense":
        return Dense(np.array(self.array, order="C"))

    def rows(self) -> Sequence[Any]:
        return list(self.array)

    def ragged(self) -> "Ragged":
        """The same rows, by address."""
        array = np.ascontiguousarray(self.array)
        column = Ragged.borrowing(array, np.arange(len(array)))
        column.flat = array.reshape(-1)
        return column


class Ragged:
    """Rows of one dtype and rank, each C-contiguous at its own address.

    Reordering and joining these columns moves addresses only. `owners` keeps the memory alive. `flat` is
    set when the rows lie in that one array and belong to this column alone. With `is_bytes`, each row is
    a `bytes` value.
    """

    __slots__ = ("addresses", "dtype", "flat", "is_bytes", "owners", "shapes")

    def __init__(
        self,
        dtype: np.dtype[Any],
        addresses: Indices,
        shapes: Indices,
        owners: object,
        *,
        flat: Array | None = None,
        is_bytes: bool = False,
    ) -> None:
        self.dtype, self.addresses, self.shapes, self.owners = dtype, addresses, shapes, owners
        self.flat, self.is_bytes = flat, is_bytes

    @classmethod
    def within(cls, flat: Array, starts: Indices, shapes: Indices, *, is_bytes: bool = False) -> Self:
        """Rows that begin at item `starts[i]` of the contiguous 1-D array `flat`, and do not overlap."""
        addresses = starts * flat.itemsize + address_of(flat)
        owned = flat if flat.flags.writeable else None
        return cls(flat.dtype, addresses, shapes, flat, flat=owned, is_bytes=is_bytes)

    @classmethod
    def packed(cls, flat: Array, shapes: Indices, *, is_bytes: bool = False) -> Self:
        """Rows that lie end to end in `flat`."""
        return cls.within(flat, starts_of(_items(shapes)), shapes, is_bytes=is_bytes)

    @classmethod
    def borrowing(cls, array: Array, indices: Indices) -> Self:
        """Rows `indices` of an array whose rows are C-contiguous."""
        shapes = np.empty((len(indices), array.ndim - 1), np.int64)
        shapes[:] = array.shape[1:]
        return cls(array.dtype, indices * array.strides[0] + address_of(array), shapes, array)

    @classmethod
    def of_arrays(cls, arrays: Sequence[Array]) -> Self:
        """Borrow arrays of one dtype and rank."""
        owners = [np.asarray(array, order="C") for array in arrays]
        addresses = np.array([address_of(array) for array in owners], np.int64)
        return cls(owners[0].dtype, addresses, np.array([array.shape for array in owners], np.int64), owners)

    @classmethod
    def of_bytes(cls, values: Sequence[bytes]) -> Self:
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        if lengths.sum() >= LARGE_ROW_BYTES * len(values):
            return cls(_BYTE, addresses_of_bytes(values), lengths[:, None], list(values), is_bytes=True)
        return cls.packed(np.frombuffer(b"".join(values), _BYTE), lengths[:, None], is_bytes=True)

    def __len__(self) -> int:
        return len(self.addresses)

    def __reduce__(self) -> tuple[Any, ...]:
        # Addresses mean nothing in another process.
        return _unpickle_ragged, (self.gathered(), self.shapes, self.is_bytes)

    @property
    def items(self) -> Indices:
        """The number of items in each row."""
        return _items(self.shapes)

    @property
    def nbytes(self) -> int:
        return int(self.items.sum()) * self.dtype.itemsize

    def viewed(self, addresses: Indices, shapes: Indices) -> "Ragged":
        """Other rows in the same memory."""
        return Ragged(self.dtype, addresses, shapes, self.owners, flat=self.flat, is_bytes=self.is_bytes)

    def take(self, indices: Indices) -> "Ragged":
        return self.viewed(self.addresses.take(indices), self.shapes.take(indices, axis=0))

    def slice(self, start: int, stop: int) -> "Ragged":
        return self.viewed(self.addresses[start:stop], self.shapes[start:stop])

    def gathered(self, memory: Memory = HOST) -> Array:
        """A new 1-D array with the rows end to end."""
        from infeed.block import kernels

        items = self.items
        flat = memory.empty(int(items.sum()), self.dtype)
        kernels.gather(np.ascontiguousarray(self.addresses), items * self.dtype.itemsize, address_of(flat))
        return flat

    def copied(self) -> "Ragged":
        return Ragged.packed(self.gathered(), self.shapes.copy(), is_bytes=self.is_bytes)

    def borrowed(self) -> "Ragged":
        """The same rows, to be copied by whoever wants to write to them."""
        return Ragged(self.dtype, self.addresses, self.shapes, self.owners, is_bytes=self.is_bytes)

    def lies_end_to_end(self) -> Array:
        """For each row but the last, whether the next begins where it ends."""
        follows: Array = (self.addresses + self.items * self.dtype.itemsize)[:-1] == self.addresses[1:]
        return follows

    def views(self) -> list[Array]:
        """The rows as read-only arrays, without a copy."""
        dtype, places = self.dtype, zip(self.addresses.tolist(), self.shapes.tolist(), strict=True)
        return [
            bytes_at(address, math.prod(shape) * dtype.itemsize, self.owners).view(dtype).reshape(shape)
            for address, shape in places
        ]

    def each_copy(self, pooled: bool = True) -> Iterator[Any]:
        """The rows, each copied when it is asked for. A row that is soon dropped is quicker not `pooled`."""
        for view in self.views():
            if self.is_bytes:
                yield view.tobytes()
            elif not pooled and view.nbytes < MALLOC_REUSES_BYTES:
                yield view.copy()
            else:
                row = HOST.empty(view.size, self.dtype).reshape(view.shape)
                row[...] = view
                yield row

    def _large_bytes(self) -> list[bytes]:
        """The rows, copied without the GIL."""
        from infeed.block import kernels

        sizes = np.ascontiguousarray(self.items)
        values = list(map(blank_bytes, sizes.tolist()))
        kernels.copy_each(np.ascontiguousarray(self.addresses), sizes, addresses_of_bytes(values))
        return values

    def rows(self) -> Sequence[Any]:
        flat = self.flat
        if self.is_bytes and is_large(self):
            return self._large_bytes()
        if self.is_bytes and len(self) >= _KERNEL_ROWS:
            from infeed.block.bytes_kernel import bytes_rows

            return bytes_rows(self.addresses.copy(), self.items.copy())
        if flat is None:
            return self.copied().rows()
        starts = (self.addresses - address_of(flat)) // self.dtype.itemsize
        spans = zip(starts.tolist(), (starts + self.items).tolist(), strict=True)
        if self.is_bytes:
            data = flat.data
            return [data[start:stop].tobytes() for start, stop in spans]
        rank = self.shapes.shape[1]
        if rank == 0:
            return list(flat[starts])
        if rank == 1:
            return [flat[start:stop] for start, stop in spans]
        return [flat[a:b].reshape(shape) for (a, b), shape in zip(spans, self.shapes.tolist(), strict=True)]


class Objects:
    """Any values, one for each row. `text` promises that all are `str` or `bytes`."""

    __slots__ = ("array", "text")

    def __init__(self, values: Array | Sequence[Any], *, text: bool = False) -> None:
        self.array: Array = values if isinstance(values, np.ndarray) else object_array(values)
        self.text = text

    def __len__(self) -> int:
        return len(self.array)

    @property
    def nbytes(self) -> int:
        """An estimate, from a few rows."""
        sample = self.array[:: len(self.array) // 4 + 1]
        return sum(map(_size_of, sample)) * len(self.array) // max(len(sample), 1)

    def take(self, indices: Indices) -> "Objects":
        return Objects(self.array.take(indices), text=self.text)

    def slice(self, start: int, stop: int) -> "Objects":
        return Objects(self.array[start:stop], text=self.text)

    def copied(self) -> "Objects":
        if self.text:
            return Objects(self.array.copy(), text=True)
        return Objects([copy_of(value) for value in self.array])

    def rows(self) -> Sequence[Any]:
        values: list[Any] = self.array.tolist()
        return values


Column = Dense | Ragged | Objects


def _items(shapes: Indices) -> Indices:
    if shapes.shape[1] == 0:
        return np.ones(len(shapes), np.int64)
    items = shapes[:, 0]
    for axis in range(1, shapes.shape[1]):
        items = items * shapes[:, axis]
    return items


def _unpickle_ragged(flat: Array, shapes: Indices, is_bytes: bool) -> Ragged:
    return Ragged.packed(flat, shapes, is_bytes=is_bytes)


def _size_of(value: Any, depth: int = 3) -> int:
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.nbytes
    if depth and isinstance(value, dict):
        return sum(_size_of(item, depth - 1) for item in value.values())
    if depth and isinstance(value, list | tuple | np.ndarray):
        items = value.reshape(-1) if isinstance(value, np.ndarray) else value
        sample = items[:: len(items) // 4 + 1]
        return sum(_size_of(item, depth - 1) for item in sample) * len(items) // max(len(sample), 1)
    if hasattr(value, "element_size"):  # A tensor.
        return int(value.numel() * value.element_size())
    if hasattr(value, "getbands"):  # A Pillow image.
        return int(4 * value.width * value.height)
    fields = getattr(value, "__dict__", None)
    return sys.getsizeof(value) + (_size_of(fields, depth) if depth and type(fields) is dict else 0)


def is_large(column: Column) -> bool:
    return column.nbytes >= LARGE_ROW_BYTES * len(column)


def are_large_arrays(rows: Sequence[Any]) -> bool:
    """Whether they are worth leaving where they are, rather than joining them."""
    if not rows or not all(
        type(row) is np.ndarray and row.dtype.kind in "biufc" and row.dtype.isnative for row in rows
    ):
        return False
    return len({(row.dtype, row.ndim) for row in rows}) == 1 and sum(
        row.nbytes for row in rows
    ) >= LARGE_ROW_BYTES * len(rows)


def by_address(column: Column) -> Column:
    """Large arrays that are stored as objects can be borrowed too."""
    is_worth_it = isinstance(column, Objects) and are_large_arrays(column.rows())
    return Ragged.of_arrays(column.rows()) if is_worth_it else column


def each_row(column: Column) -> Iterable[Any]:
    """As `rows`, for one pass. A large borrowed row is copied late, so that it is still in the cache."""
    if isinstance(column, Ragged) and column.flat is None and is_large(column):
        return column.each_copy(pooled=False)
    return column.rows()


def shared(column: Column) -> Column:
    """A column with the same values that its receiver may change without changing `column`."""
    return column.borrowed() if isinstance(column, Ragged) else column.copied()


def lent(column: Column) -> Column:
    """As `shared`, for a receiver that is done before `column` changes. Large rows are copied late."""
    if isinstance(column, Dense) and _may_be_borrowed(column.array) and is_large(column):
        return column.ragged().borrowed()
    return shared(column)


def _may_be_borrowed(array: Array) -> bool:
    return array.ndim > 1 and array.dtype.isnative and not array.dtype.hasobject


def is_cheap_to_share(column: Column) -> bool:
    if isinstance(column, Objects):
        return column.text
    return (isinstance(column, Ragged) and (column.flat is None or column.is_bytes)) or not is_large(column)


def take_borrowed(column: Column, indices: Indices) -> Column:
    """Like `shared(column.take(indices))`, but large dense rows stay where they are until they are batched."""
    if not isinstance(column, Dense):
        return shared(column.take(indices))
    array = column.array
    if _may_be_borrowed(array) and array[:1].nbytes >= BORROWED_ROW_BYTES and array[:1].flags.c_contiguous:
        return Ragged.borrowing(array, indices)
    # `take` would first copy the whole of an array that is not contiguous.
    return column.take(indices) if array.flags.c_contiguous else Dense(np.ascontiguousarray(array[indices]))


def join(columns: Sequence[Column]) -> Column:
    """The rows of all the columns. Each row keeps its own dtype and shape."""
    first = columns[0]
    if len(columns) == 1:
        return first
    arrays = [column.array for column in columns if isinstance(column, Dense)]
    if len(arrays) == len(columns) and len({(array.dtype, array.shape[1:]) for array in arrays}) == 1:
        row_bytes = arrays[0].itemsize * math.prod(arrays[0].shape[1:])
        if row_bytes < LARGE_ROW_BYTES:
            return Dense(np.concatenate(arrays))
    if not any(isinstance(column, Objects) for column in columns):
        parts = [c.ragged() if isinstance(c, Dense) else c for c in columns if not isinstance(c, Objects)]
        if len({(part.dtype, part.shapes.shape[1], part.is_bytes) for part in parts}) == 1:
            return Ragged(
                parts[0].dtype,
                np.concatenate([part.addresses for part in parts]),
                np.concatenate([part.shapes for part in parts]),
                [part.owners for part in parts],
                flat=parts[0].flat if all(part.flat is parts[0].flat for part in parts) else None,
                is_bytes=parts[0].is_bytes,
            )
    objects = [as_objects(column) for column in columns]
    return Objects(np.concatenate([part.array for part in objects]), text=all(part.text for part in objects))


def as_objects(column: Column) -> Objects:
    if isinstance(column, Objects):
        return column
    return Objects(column.rows(), text=isinstance(column, Ragged) and column.is_bytes)
