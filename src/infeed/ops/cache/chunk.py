"""A block as bytes: the length of a JSON header, the header, and raw arrays at aligned offsets.

A column is `dense` (one array), or has a flat array and the shape of each row. Those rows are arrays
(`ragged`), `bytes`, UTF-8 text (`str`), or one JSON value each (`json`).
"""

import json
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Objects, Ragged, take_borrowed
from infeed.block.positions import State
from infeed.ops import encoding

ALIGNMENT = 64
_LENGTH_BYTES = 8


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % ALIGNMENT


def _raw(column: Column) -> tuple[str, Dense | Ragged]:
    if isinstance(column, Dense):
        return "dense", column
    if isinstance(column, Ragged):
        return "bytes" if column.is_bytes else "ragged", column
    values = column.rows()
    kinds = set(map(type, values))
    if kinds == {bytes}:
        return "bytes", Ragged.of_bytes(values)
    if kinds == {str}:
        return "str", Ragged.of_bytes([value.encode(errors="surrogatepass") for value in values])
    alike = kinds == {np.ndarray} and len({(value.dtype, value.ndim) for value in values}) == 1
    if alike and not values[0].dtype.hasobject:
        return "ragged", Ragged.of_arrays(values)
    return "json", Ragged.of_bytes([json.dumps(encoding.encode_value(value)).encode() for value in values])


def encode(block: Block, before: State) -> list[Array]:
    """Return a block as a chunk, in several arrays of bytes. Their total length is aligned."""
    pieces: list[Array] = []

    def place(array: Array) -> list[Any]:
        described = [encoding.encode_dtype(array.dtype), array.shape, sum(map(len, pieces))]
        pieces.extend([encoding.bytes_of(array), np.zeros(-array.nbytes % ALIGNMENT, np.uint8)])
        return described

    columns = []
    try:
        for field, column in zip(block.structure.fields(), block.columns, strict=True):
            culprit = f"{field} holds"
            kind, raw = _raw(column)
            arrays = [raw.array] if isinstance(raw, Dense) else [raw.gathered(), raw.shapes]
            columns.append([kind, *map(place, arrays)])
        culprit = "a dict key is"
        structure = encoding.encode_structure(block.structure)
    except encoding.Unstorable as what:
        raise TypeError(
            f"{culprit} {what}, which a cache file cannot store: turn it into arrays, numbers, text, or lists "
            "and dicts of those, or cache in memory"
        ) from None
    header = {"structure": structure, "columns": columns, "origins": place(block.origins), "before": before}
    text = json.dumps(header, separators=(",", ":")).encode()
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return [np.frombuffer(head.ljust(_aligned(len(head)), b"\0"), np.uint8), *pieces]


class Chunk:
    """A view of a chunk's bytes. Text and objects are decoded only for the rows that are wanted."""

    def __init__(self, data: Array) -> None:
        end = _LENGTH_BYTES + int.from_bytes(data[:_LENGTH_BYTES].tobytes(), "little")
        header = json.loads(data[_LENGTH_BYTES:end].tobytes())
        self._data = data[_aligned(end) :]
        self.before: State = header["before"]
        self._structure = encoding.decode_structure(header["structure"])
        self._origins = self._array(*header["origins"])
        self._kinds = [kind for kind, *_ in header["columns"]]
        self._columns = [self._column(*column) for column in header["columns"]]

    def _array(self, dtype: Any, shape: list[int], offset: int) -> Array:
        return np.ndarray(shape, encoding.decode_dtype(dtype), self._data, offset)

    def _column(self, kind: str, *described: Any) -> Column:
        values, *rest = (self._array(*each) for each in described)
        if len(rest[0] if rest else values) != len(self._origins):
            raise ValueError("the columns differ in length")
        if not rest:
            return Dense(values)
        # Kernels follow these sizes without looking.
        shapes = rest[0].astype(np.int64, copy=False)
        if shapes.min(initial=0) < 0 or shapes.prod(axis=1, dtype=float).sum() != len(values):
            raise ValueError("the rows' shapes do not add up")
        return Ragged.packed(values, shapes, is_bytes=kind != "ragged")

    def whole(self) -> Block:
        """Return all the rows, in the chunk's own memory."""
        return Block(self._structure, list(map(_decoded, self._kinds, self._columns)), self._origins)

    def take(self, indices: Indices) -> Block:
        columns = [take_borrowed(column, indices) for column in self._columns]
        return Block(self._structure, list(map(_decoded, self._kinds, columns)), self._origins[indices])


def _decoded(kind: str, column: Column) -> Column:
    if kind == "str":
        return Objects([data.decode(errors="surrogatepass") for data in column.rows()], text=True)
    if kind == "json":
        return Objects([encoding.decode_value(json.loads(data)) for data in column.rows()])
    return column
