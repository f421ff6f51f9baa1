"""From JSON lines to Arrow arrays of a known type. Anything that does not fit it raises `Misfit`."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from infeed.block.arrays import Array, Indices
from infeed.formats import json_kernels as kernels
from infeed.formats.number_kernels import total_length
from infeed.formats.spans import Misfit, Spelling, array_of, new_spans, numbers, texts, want_of

_SPELLING = Spelling(["true", "false"], ["NaN", "Infinity", "-Infinity"], signed_zero=False)


def batch_of(data: Array, most: int, kind: Any, skips: bool) -> Any:
    """A row for each of at most `most` lines. `skips` lets them have other fields than those of `kind`."""
    spans = new_spans(most)
    fields = _fields(data, spans[: kernels.lines(data, spans)], kind, skips)
    return pa.RecordBatch.from_arrays(fields, [field.name for field in kind])


@lru_cache(256)
def _keys(*names: str) -> tuple[Array, Indices]:
    keys = [each.encode() for each in (*(json.dumps(name, ensure_ascii=False) for name in names), *names)]
    return np.frombuffer(b"".join(keys), np.uint8), np.cumsum([0, *map(len, keys)])


def _fields(data: Array, objects: Array, kind: Any, skips: bool = False) -> list[Any]:
    keys, starts = _keys(*(field.name for field in kind))
    spans = new_spans(kind.num_fields, len(objects))
    # An escape spells one byte in at most six.
    if not kernels.members(data, objects, keys, starts, skips, np.empty(6 * len(keys), np.uint8), spans):
        raise Misfit
    return _arrays(data, spans, len(objects), [field.type for field in kind])


def _arrays(data: Array, spans: Array, count: int, kinds: Sequence[Any]) -> list[Any]:
    done = numbers(data, spans, count, list(map(want_of, kinds)), _SPELLING)
    return [done[n] if n in done else _array(data, spans[n, :count], kind) for n, kind in enumerate(kinds)]


def _array(data: Array, spans: Array, kind: Any) -> Any:
    count, valid = len(spans), spans[:, 0] < spans[:, 1]
    if types.is_string(kind):
        return texts(kernels.strings, data, spans, kind, valid=valid)
    if types.is_struct(kind):
        return array_of(kind, count, valid, children=_fields(data, spans, kind))
    if types.is_list(kind):
        offsets, items = np.zeros(count + 1, np.int32), new_spans(1, total_length(spans) // 2)
        if kernels.items(data, spans, offsets, items[0]):
            children = _arrays(data, items, int(offsets[-1]), [kind.value_type])
            return array_of(kind, count, valid, offsets, children=children)
    elif not valid.any():
        return pa.nulls(count, kind)
    raise Misfit
