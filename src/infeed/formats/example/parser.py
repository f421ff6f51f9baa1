"""Parsing serialised Examples, a block at a time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, address_of, counting, object_array
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Ragged
from infeed.block.memory import HOST
from infeed.block.row_errors import RowError
from infeed.block.spec import Shape, Spec
from infeed.block.structure import LEAF, Structure, dict_of
from infeed.formats.example.features import (
    KIND_NAMES,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    kind_number,
)
from infeed.formats.example.flat_values import BadRows, refuse, shapes_of, uniform, varying
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.plan.context import Context
from infeed.plan.node import SpecOf

_BYTE = np.dtype(np.uint8)


class ParseExample(MapNode):
    """Parses each row, a serialised Example, into a dict of `features`."""

    kind = "parse_example"
    releases_gil = True
    depth = 1.5

    features: Mapping[str, Feature]

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, feature in self.features.items():
            if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
                raise ValueError(f"feature {key!r} needs allow_missing=True, since it is not a feature list")

    def arguments(self) -> dict[str, Any]:
        return {"features": sorted(self.features)}

    def spec(self, of: SpecOf) -> Spec:
        return {key: feature.spec for key, feature in self.features.items()}

    def first_task_rows(self, block_bytes: int) -> int:
        return 64

    def step(self, context: Context) -> BlockFunction:
        return ExampleParser(self.features, self.label)


def _serialized(block: Block, stage: str) -> Ragged | Block:
    """The block's first records; or, if its first row is not one, that row failed."""
    if block.structure == LEAF and isinstance(column := block.columns[0], Ragged) and column.is_bytes:
        return column
    rows = block.rows()
    count = next((index for index, row in enumerate(rows) if not isinstance(row, bytes)), len(rows))
    if count:
        return Ragged.of_bytes(rows[:count])
    hint = ": parse before you batch" if isinstance(rows[0], np.ndarray) else ""
    error = TypeError(f"each row must be one serialised record (bytes), not a {type(rows[0]).__name__}{hint}")
    return Block.of_rows([RowError(error, stage, internal=True)], block.origins[:1])


class RecordParser:
    """A block function from serialised records to elements. A subclass provides `columns`."""

    def __init__(self, structure: Structure, stage: str) -> None:
        self._structure, self._stage = structure, stage

    def columns(self, records: Ragged) -> list[Column]:
        """Return a column for each leaf, or raise `BadRows`."""
        raise NotImplementedError

    def __call__(self, block: Block) -> Block:
        records = _serialized(block, self._stage)
        if isinstance(records, Block):
            return records
        origins, rows = block.origins[: len(records)], np.arange(len(records))
        row_errors: dict[int, RowError] = {}
        # Each check removes all the rows that fail it, so this goes round once for each check at most.
        while len(rows):
            try:
                good = self._structure, self.columns(records.take(rows) if row_errors else records)
            except BadRows as bad:
                for row, reason in bad.reasons.items():
                    row_errors[int(rows[row])] = RowError(ValueError(reason), self._stage, internal=True)
                rows = np.delete(rows, list(bad.reasons))
            else:
                return Block.around_errors(good, row_errors, origins) if row_errors else Block(*good, origins)
        return Block.around_errors(None, row_errors, origins)


class ExampleParser(RecordParser):
    """Parses Examples into a column for each feature."""

    def __init__(self, features: Mapping[str, Feature], stage: str, message: str = "Example") -> None:
        super().__init__(dict_of(list(features)), stage)
        self._features, self._message = dict(features), message
        self._kept: list[Any] = []
        # Room for values, for each byte of the records. It grows when it is too little.
        self._expansion = 3.0
        self.schema = np.array([self._schema_row(*item) for item in features.items()], np.int64).reshape(-1, 6)
        # The bytes that a record takes in each feature's output.
        kinds_and_sizes = self.schema[:, 2:4].tolist()
        self._widths = [16 if size < 0 else size * (16, 4, 8)[kind - 1] for kind, size in kinds_and_sizes]

    def __reduce__(self) -> tuple[Any, ...]:
        # The schema holds addresses.
        return ExampleParser, (self._features, self._stage, self._message)

    def _address(self, data: bytes) -> int:
        self._kept.append(array := np.frombuffer(data + b"\0", _BYTE))
        return address_of(array)

    def _schema_row(self, key: str, feature: Feature) -> list[int]:
        size, default = -1, 0
        if isinstance(feature, FixedLenFeature):
            size, values = math.prod(feature.shape), feature.default_value
            if values is not None and feature.dtype is bytes:
                values = np.array([(self._address(item), len(item)) for item in values.flat], np.int64)
            default = 0 if values is None else self._address(values.tobytes())
        return [self._address(key.encode()), len(key.encode()), kind_number(feature), size, default, 0]

    def columns(self, records: Ragged) -> list[Column]:
        from infeed.formats.example import kernels

        count, lengths, schema = len(records), np.ascontiguousarray(records.items), self.schema.copy()
        # With fixed lengths only, each record's values are moved out at once, and the arena is used again.
        kept = int(lengths.sum()) if (schema[:, kernels.SIZE] < 0).any() else 0
        longest = kernels.ARENA_FACTOR * (int(lengths.max()) + 32)
        outputs = [HOST.empty(count * width) for width in self._widths]
        schema[:, kernels.OUTPUT] = [address_of(output) for output in outputs]
        problems, addresses = np.empty((count, 3), np.int64), np.ascontiguousarray(records.addresses)
        while True:
            arena = HOST.empty(longest + (int(kept * self._expansion) & -8))
            start = address_of(arena)
            failed = kernels.parse(addresses, lengths, schema, start, start + len(arena), problems)
            if failed != kernels.ARENA_FULL:
                break
            self._expansion *= 1.5
        if failed:
            refuse(problems[:, 0] != kernels.OK, lambda row: self._explain(*problems[row]))
        owners = (records.owners, self._kept)
        return [
            _column(key, feature, output, count, arena, owners)
            for (key, feature), output in zip(self._features.items(), outputs, strict=True)
        ]

    def _explain(self, code: int, index: int, detail: int) -> str:
        from infeed.formats.example import kernels

        if index < 0:
            return f"the record is not a well-formed {self._message}"
        key, feature = list(self._features.items())[index]
        if code == kernels.BAD_ENCODING:
            return f"the record is not a well-formed {self._message}: feature {key!r} is malformed"
        if code == kernels.MISSING:
            return f"feature {key!r} is missing, and has no default_value"
        if code == kernels.WRONG_KIND:
            found, wanted = KIND_NAMES[detail - 1], KIND_NAMES[kind_number(feature) - 1]
            return f"feature {key!r} holds {found} values, not {wanted}"
        return f"feature {key!r} has {detail} values, but its shape is {feature.spec.shape}"


def bytes_at(pairs: Indices, owners: object) -> Ragged:
    """Return bytes values, from their addresses and lengths."""
    addresses, lengths = np.ascontiguousarray(pairs[:, 0]), np.ascontiguousarray(pairs[:, 1:])
    return Ragged(_BYTE, addresses, lengths, owners, is_bytes=True)


def whole_steps(key: str, shape: Shape, sizes: Indices) -> Indices:
    """Return the shape of each row, which has `sizes[row]` values; `shape` has one unknown size."""
    width = math.prod(size for size in shape if size is not None)
    steps = sizes // max(width, 1)
    wrong = steps * width != sizes
    refuse(wrong, lambda row: f"feature {key!r} has {sizes[row]} values, but its shape is {shape}")
    return shapes_of(shape, steps)


def _column(key: str, feature: Feature, output: Array, count: int, arena: Array, owners: object) -> Column:
    if isinstance(feature, FixedLenFeature):
        if feature.dtype is not bytes:
            return Dense(output.view(feature.dtype).reshape(count, *feature.shape))
        values = bytes_at(output.view(np.int64).reshape(-1, 2), owners)
        return uniform(object_array(values.rows()), count, feature.shape) if feature.shape else values
    addresses, sizes = output.view(np.int64).reshape(2, count)
    in_steps = isinstance(feature, FixedLenSequenceFeature)
    shapes = whole_steps(key, feature.spec.shape, sizes) if in_steps else sizes[:, None]
    if feature.dtype is not bytes:
        return Ragged(feature.dtype, addresses, shapes, arena, flat=arena.view(feature.dtype))
    words = ((addresses - address_of(arena)) // 8).repeat(sizes) + 2 * counting(sizes)
    return varying(object_array(bytes_at(arena.view(np.int64)[words[:, None] + (0, 1)], owners).rows()), shapes)
