"""Parsing serialised SequenceExamples, a block at a time."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, address_of, object_array
from infeed.block.columns import Column, Objects, Ragged
from infeed.block.memory import HOST
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import dict_of, tuple_of
from infeed.formats.example.features import (
    KIND_NAMES,
    Feature,
    FixedLenFeature,
    FixedLenSequenceFeature,
    VarLenFeature,
    kind_number,
)
from infeed.formats.example.flat_values import grouped, refuse, shapes_of, varying
from infeed.formats.example.parser import ExampleParser, ParseExample, RecordParser, bytes_at
from infeed.ops.map.chain import BlockFunction
from infeed.plan.context import Context
from infeed.plan.node import SpecOf

_MALFORMED = "the record is not a well-formed SequenceExample"


class ParseSequenceExample(ParseExample):
    """Parses each row into a dict of the context's `features` and a dict of the feature `lists`."""

    kind = "parse_sequence_example"

    lists: Mapping[str, Feature]

    def arguments(self) -> dict[str, Any]:
        return {"context_features": sorted(self.features), "sequence_features": sorted(self.lists)}

    def spec(self, of: SpecOf) -> Spec:
        return super().spec(of), {key: _list_spec(feature) for key, feature in self.lists.items()}

    def step(self, context: Context) -> BlockFunction:
        return SequenceParser(self.features, self.lists, self.label)


def _list_spec(feature: Feature) -> TensorSpec:
    if isinstance(feature, VarLenFeature):
        return TensorSpec((None,), object)
    return TensorSpec((None, *feature.shape), feature.dtype)


class SequenceParser(RecordParser):
    def __init__(self, context: Mapping[str, Feature], lists: Mapping[str, Feature], stage: str) -> None:
        super().__init__(tuple_of([dict_of(list(context)), dict_of(list(lists))]), stage)
        self._context, self._lists = ExampleParser(context, stage, "SequenceExample"), dict(lists)
        self._keys = ExampleParser({key: VarLenFeature(each.dtype) for key, each in lists.items()}, stage)

    def columns(self, records: Ragged) -> list[Column]:
        from infeed.formats.example import sequence_kernels as kernels

        columns = self._context.columns(records)
        entries, bad = np.zeros((len(self._lists), len(records), 2), np.int64), np.empty(len(records), bool)
        addresses, lengths = np.ascontiguousarray(records.addresses), np.ascontiguousarray(records.items)
        kernels.locate(addresses, lengths, self._keys.schema, entries, bad)
        refuse(bad, lambda _: _MALFORMED)
        for (key, feature), spans in zip(self._lists.items(), entries, strict=True):
            columns.append(_list_column(f"feature list {key!r}", feature, spans, records))
        return columns


def _list_column(name: str, feature: Feature, entries: Indices, records: Ragged) -> Column:
    from infeed.formats.example import sequence_kernels as kernels
    from infeed.formats.example.kernels import ARENA_FACTOR, NO_KIND

    if isinstance(feature, FixedLenSequenceFeature) and not feature.allow_missing:
        refuse(entries[:, 0] == 0, lambda _: f"{name} is missing: pass allow_missing=True to read it as empty")
    nbytes, wanted = int((entries[:, 1] - entries[:, 0]).sum()), kind_number(feature)
    arena, counts = HOST.empty(ARENA_FACTOR * nbytes + 16), np.empty(len(entries), np.int64)
    # A step takes two bytes at least.
    steps, start = np.empty((nbytes // 2, 2), np.int64), address_of(arena)
    used = arena[: kernels.decode(entries, wanted, start, start + len(arena), counts, steps) - start]
    refuse(counts < 0, lambda _: f"{_MALFORMED}: {name} is malformed")
    kinds, sizes = steps[: counts.sum()].T

    def step(index: int) -> str:
        ends = counts.cumsum()
        row = ends.searchsorted(index, "right")
        return f"step {index - ends[row] + counts[row]} of {name}"

    blank = kinds == NO_KIND
    other_kind, expected = ~blank & (kinds != wanted), KIND_NAMES[wanted - 1]
    refuse(other_kind, lambda i: f"{step(i)} holds {KIND_NAMES[kinds[i] - 1]} values, not {expected}", counts)
    flat: Array
    if feature.dtype is bytes:
        flat = object_array(bytes_at(used.view(np.int64).reshape(-1, 2), records.owners).rows())
    else:
        flat = used.view(feature.dtype)
    if isinstance(feature, VarLenFeature):
        # These rows are kept as they are, so they must not hold on to the arena.
        return Objects(grouped(grouped(flat.copy(), sizes), counts))
    shape, width = feature.shape, math.prod(feature.shape)
    default = feature.default_value if isinstance(feature, FixedLenFeature) else None
    wrong = (sizes != width) & (~blank | (default is None))
    refuse(wrong, lambda i: f"{step(i)} has {sizes[i]} values, but its shape is {shape}", counts)
    if default is not None and blank.any():
        filled = np.empty((len(sizes), width), flat.dtype)
        filled[blank], filled[~blank] = default.reshape(-1), flat.reshape(len(sizes) - blank.sum(), width)
        flat = filled.reshape(-1)
    return varying(flat, shapes_of((None, *shape), counts))
