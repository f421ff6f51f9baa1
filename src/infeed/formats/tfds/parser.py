"""From the Examples that TensorFlow Datasets writes to nested rows.

A field is one feature, named by its path. Nested sequences are their flat values beside the lengths at each
inner level. An encoded tensor with several unknown sizes is its value beside its shape.
"""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, object_array
from infeed.block.columns import Column, Dense, Objects, Ragged
from infeed.block.spec import Shape, Spec
from infeed.block.structure import flatten, map_leaves
from infeed.formats.example import flat_values
from infeed.formats.example.features import Feature, FixedLenFeature, VarLenFeature
from infeed.formats.example.flat_values import flattened, grouped, refuse, shapes_of, varying
from infeed.formats.example.parser import ExampleParser, RecordParser, whole_steps
from infeed.formats.tfds.features import Field
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.plan.context import Context
from infeed.plan.node import SpecOf

LARGEST_TENSOR = 2**31
Parsed = Mapping[str, Column]


class ParseTfds(MapNode):
    """Parses each row, an Example from TensorFlow Datasets, into nested `fields`."""

    kind = "parse_tfds"
    releases_gil = True

    fields: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        for field in flatten(self.fields)[1]:
            several = None in field.shape and (field.is_ragged or field.spec.shape.count(None) > 1)
            if several and not field.encoding:
                problem = "has several unknown sizes, which its files do not record"
                raise ValueError(f"feature {field.key!r} {problem}")

    def spec(self, of: SpecOf) -> Spec:
        return map_leaves(lambda field: field.spec, self.fields)

    def step(self, context: Context) -> BlockFunction:
        return TfdsParser(self.fields, self.label)


class TfdsParser(RecordParser):
    def __init__(self, fields: dict[str, Any], stage: str) -> None:
        structure, self._fields = flatten(fields)
        super().__init__(structure, stage)
        self._features = {key: feature for field in self._fields for key, feature in _stored(field).items()}
        self._examples = ExampleParser(self._features, stage)

    def columns(self, records: Ragged) -> list[Column]:
        parsed = dict(zip(self._features, self._examples.columns(records), strict=True))
        return [_column(field, parsed) for field in self._fields]


def _is_plain(field: Field) -> bool:
    return not field.encoding and not field.is_ragged


def _keys(field: Field, part: str) -> list[str]:
    """The features that hold the "value" or the "shape": the lengths, outermost first, and then the values."""
    key = f"{field.key}/{part}" if field.shape.count(None) > 1 else field.key
    levels = [f"{key}/ragged_row_lengths_{level}" for level in range(len(field.lengths) - 1)]
    return [*levels, f"{key}/ragged_flat_values" if levels else key]


def _default(field: Field) -> Any:
    """What TensorFlow Datasets puts in the place of an optional value."""
    if not field.optional or field.lengths:
        return None
    if field.dtype is bytes:
        return b""
    if field.stored_dtype == np.int64:
        return np.iinfo(field.dtype).min if field.dtype.kind == "i" else 0
    return np.finfo(np.float16 if field.dtype == np.float16 else np.float32).min


def _stored(field: Field) -> dict[str, Feature]:
    if _is_plain(field) and None not in field.spec.shape:
        shape: Any = field.spec.shape
        return {field.key: FixedLenFeature(shape, field.stored_dtype, _default(field))}
    *levels, values = _keys(field, "value")
    integers = [*levels, *_keys(field, "shape")[-1:]] if field.shape.count(None) > 1 else levels
    return {**dict.fromkeys(integers, VarLenFeature(np.int64)), values: VarLenFeature(field.stored_dtype)}


def _cast(values: Array, field: Field) -> Array:
    return values if field.dtype is bytes else values.astype(field.dtype, copy=False)


def _column(field: Field, parsed: Parsed) -> Column:
    *levels, key = _keys(field, "value")
    column = parsed[key]
    if _is_plain(field):
        if None not in field.spec.shape:
            return Dense(_cast(column.array, field)) if isinstance(column, Dense) else column
        if len(field.spec.shape) == 1 and field.dtype == field.stored_dtype:
            return column
        flat, sizes = flattened(column)
        return varying(_cast(flat, field), whole_steps(key, field.spec.shape, sizes))
    flat, counts = flattened(column)
    if field.encoding:
        flat, shapes = _decoded(field, flat, counts, parsed)
    else:
        flat, counts = _cast(flat, field), whole_steps(key, (None, *field.shape), counts)[:, 0]
        shapes = shapes_of(field.shape, np.zeros(counts.sum(), np.int64))
    if not field.is_ragged:
        shape: Any = field.spec.shape
        _check_length(field, counts)
        if None not in shape:
            return flat_values.uniform(flat, len(counts), shape)
        return varying(flat, shapes_of(shape, counts) if field.lengths else shapes)
    varies = None in field.shape
    items = flat_values.arrays_of(flat, shapes) if varies else flat.reshape(len(shapes), *_known(field.shape))
    for level in reversed(levels):
        items, counts = _wrapped(level, items, counts, parsed)
    _check_length(field, counts)
    return Objects(grouped(items, counts))


def _check_length(field: Field, counts: Indices) -> None:
    length = field.lengths[0] if field.lengths else 1
    if length is not None:
        refuse(counts != length, lambda row: f"feature {field.key!r} has {counts[row]} items, not {length}")


def _wrapped(key: str, items: Array, counts: Indices, parsed: Parsed) -> tuple[Array, Indices]:
    """Group each row's items into the sequences of one level. Returns those, and their number in each row."""
    lengths, outer = flattened(parsed[key])
    reason = f"feature {key!r} does not add up to the values that it divides"
    refuse((lengths < 0) | (lengths > counts.repeat(outer)), lambda _: reason, outer)
    refuse(flat_values.sums(lengths, outer) != counts, lambda _: reason)
    return grouped(items, lengths), outer


def _decoded(field: Field, values: Array, counts: Indices, parsed: Parsed) -> tuple[Array, Indices]:
    """The values of the encoded tensors, end to end, and the shape of each."""
    name = f"feature {field.key!r}"
    if field.encoding == "zlib":
        values = object_array(list(map(_inflated, values)))
        broken = np.equal(values, np.array(None))
        refuse(broken, lambda _: f"{name} is no whole zlib stream of at most 2 GiB", counts)
    nbytes = np.fromiter(map(len, values), np.int64, len(values))
    if field.shape.count(None) > 1:
        rank, (sizes, numbers) = len(field.shape), flattened(parsed[_keys(field, "shape")[-1]])
        refuse(numbers != counts * rank, lambda _: f"{name} lacks a shape of rank {rank}")
        shapes = sizes.reshape(-1, rank)
    else:
        shapes = shapes_of(field.shape, nbytes // max(math.prod(_known(field.shape)) * field.dtype.itemsize, 1))
    # In floating point, so that the product of wrong sizes cannot wrap round to the right one.
    extent = np.maximum(shapes, 1).prod(axis=1, dtype=float) * field.dtype.itemsize
    wrong = (shapes < 0).any(axis=1) | (extent * shapes.all(axis=1) != nbytes) | (extent > 2**62)
    wrong |= (shapes[:, [size is not None for size in field.shape]] != _known(field.shape)).any(axis=1)
    refuse(wrong, lambda i: f"{name} has {nbytes[i]} bytes, which do not fit its shape {field.shape}", counts)
    return np.frombuffer(bytearray().join(values), field.dtype), shapes


def _known(shape: Shape) -> list[int]:
    return [size for size in shape if size is not None]


def _inflated(value: bytes) -> bytes | None:
    stream = zlib.decompressobj()
    try:
        data = stream.decompress(value, LARGEST_TENSOR)
    except zlib.error:
        return None
    return data if stream.eof else None
