"""From spans of text to Arrow arrays. A span is the int32 offsets at which a cell starts and stops."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from infeed.block.arrays import Array
from infeed.block.memory import HOST
from infeed.formats import number_kernels as kernels

# The type of the array that each kind of column gives, and the dtype of its values before that.
_RESULTS = {
    kernels.BOOLEAN: (pa.bool_(), np.int64),
    kernels.SIGNED: (pa.int64(), np.int64),
    kernels.UNSIGNED: (pa.uint64(), np.uint64),
    kernels.FLOAT: (pa.float64(), np.float64),
    kernels.ROUNDED: (pa.float64(), np.float64),
}


class Misfit(Exception):
    """A cell is not of its column's type."""


class Spelling(NamedTuple):
    """The words that a format has for values, each of which Arrow can cast, and how it writes numbers."""

    booleans: Sequence[str]
    floats: Sequence[str]
    nulls: Sequence[str] = ()
    point: str = "."
    # Whether "-0" keeps its sign among floats.
    signed_zero: bool = True


def new_spans(*shape: int) -> Array:
    return HOST.empty(2 * math.prod(shape), np.int32).reshape(*shape, 2)


def array_of(kind: Any, count: int, valid: Array | None, *buffers: Array, children: Any = None) -> Any:
    bits = None if valid is None or valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    return pa.Array.from_buffers(kind, count, [bits, *map(pa.py_buffer, buffers)], children=children)


def texts(
    copy: Callable[..., Any], data: Array, spans: Array, kind: Any, *options: Any, valid: Array | None = None
) -> Any:
    """The cells as a kernel copies them, which may make them shorter. Nothing checks that they are UTF-8."""
    offsets = np.zeros(len(spans) + 1, np.int32)
    copied = HOST.empty(kernels.total_length(spans))
    if copy(data, spans, copied, offsets, *options) is False:
        raise Misfit
    return array_of(kind, len(spans), valid, offsets, copied)


def want_of(kind: Any, rounds: bool = False) -> int | None:
    """What `numbers` needs to know of a type; None unless it is a number or a boolean."""
    if types.is_floating(kind):
        return kernels.ROUNDED if rounds else kernels.FLOAT
    if types.is_integer(kind):
        return kernels.UNSIGNED if kind == pa.uint64() else kernels.SIGNED
    return kernels.BOOLEAN if types.is_boolean(kind) else None


def numbers(
    data: Array, spans: Array, count: int, wants: Sequence[int | None], spelling: Spelling
) -> dict[int, Any]:
    """By its index, an array for each wanted column whose `count` cells are all numbers, words or empty."""
    wanted = [(column, want) for column, want in enumerate(wants) if want is not None]
    if not wanted:
        return {}
    values = HOST.empty(len(wanted) * count, np.int64).reshape(len(wanted), count)
    states = np.empty(values.shape, np.uint8)
    unions = kernels.convert(
        data, spans, np.array(wanted), ord(spelling.point), spelling.signed_zero, values, states
    )
    arrays = {}
    for (column, want), union, line, state in zip(wanted, unions.tolist(), values, states, strict=True):
        kind, dtype = _RESULTS[want]
        if union <= kernels.EMPTY or _finish(data, spans[column], kind, spelling, line.view(dtype), state):
            content = np.packbits(line, bitorder="little") if want == kernels.BOOLEAN else line
            arrays[column] = array_of(kind, count, state != kernels.EMPTY if union else None, content)
    return arrays


def _finish(data: Array, spans: Array, kind: Any, spelling: Spelling, values: Array, states: Array) -> bool:
    """Let Arrow convert the words and the long numbers. False if there is anything else."""
    rows = (states > kernels.EMPTY).nonzero()[0]
    cells = texts(kernels.copy, data, spans.take(rows, axis=0), pa.binary())
    if (others := states[rows] == kernels.OTHER).any():
        words = {pa.bool_(): spelling.booleans, pa.float64(): spelling.floats}.get(kind, ())
        places = pc.index_in(cells, pa.array([*spelling.nulls, *words], pa.binary())).fill_null(-1).to_numpy()
        if (others & (places < 0)).any():
            return False
        nulls = others & (places < len(spelling.nulls))
        states[rows[nulls]] = kernels.EMPTY
        rows, cells = rows[~nulls], cells.filter(~nulls)
    if spelling.point != ".":
        cells = pc.replace_substring(cells, spelling.point, ".")
    try:
        values[rows] = cells.cast(kind).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return False
    return True
