"""JSON Lines. Arrow reads a chunk whose lines all fit the table's types, and `json` reads any other."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json
from pyarrow import types

from infeed.block.arrays import Indices
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import map_leaves
from infeed.block.values import columns_of
from infeed.formats.arrow_columns import filler, spec_of, values_of
from infeed.formats.chunks import CR, LF, ChunkedFile, Rows, bytes_of, is_utf8, pieces
from infeed.formats.json_values import ANY, DEEPEST, Shape, is_too_deep, parts_of, type_of
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_OPEN, _CLOSE = b"{}"
_TOO_DEEP = f"nests deeper than the limit of {DEEPEST} levels"
Spans = tuple[Indices, Indices]


def _cut(buffer: Any, ended: bool) -> tuple[int, Spans]:
    """Where each line that is not empty starts and stops."""
    data = bytes_of(buffer)
    stops = (data <= CR).nonzero()[0]
    stops = stops[(data[stops] == LF) | (data[stops] == CR)]
    if ended:
        stops = np.append(stops, len(data))
    starts = np.append(0, stops + 1)
    filled = stops > starts[:-1]
    return min(int(starts[-1]), len(data)), (starts[:-1][filled], stops[filled])


def _lines(buffer: Any, spans: Spans) -> list[tuple[int, bytes]]:
    data = buffer.to_pybytes()
    lines = [(start, data[start:stop]) for start, stop in zip(*map(np.ndarray.tolist, spans), strict=True)]
    return [(start, line) for start, line in lines if not line.isspace()]


def _has_doubtful_floats(array: Any) -> bool:
    """Arrow rounds a large integer among floats, and takes more spellings of NaN and infinity than `json`."""
    if types.is_struct(array.type):
        return any(map(_has_doubtful_floats, array.flatten()))
    if types.is_list(array.type):
        return _has_doubtful_floats(array.flatten())
    return types.is_floating(array.type) and not np.abs(array.drop_null().to_numpy()).max(initial=0) < 2**53


@dataclass(frozen=True, eq=False, kw_only=True)
class JsonlFile(ChunkedFile):
    kind = "JsonlDataset"

    def _object(self, line: bytes) -> dict[str, Any] | str:
        """The line's object, or why it has none."""
        try:
            value = json.loads(line.decode().removeprefix("\ufeff"))
        except UnicodeDecodeError:
            return self.undecodable
        except RecursionError:
            return _TOO_DEEP
        except ValueError as error:
            if b"\0" in line:
                return self.undecodable
            reason = (
                f"{error.msg} at character {error.pos + 1}"
                if isinstance(error, json.JSONDecodeError)
                else error
            )
            start = line[:60].decode(errors="replace")
            return f"is not one whole JSON object, as each line must be ({reason}): {start!r}"
        if type(value) is not dict:
            return f"holds a JSON {'array' if type(value) is list else 'scalar'}, not one object"
        wanted = value if self.columns is None else {name: value.get(name) for name in self.columns}
        return _TOO_DEEP if line.count(b"[") + line.count(b"{") > DEEPEST and is_too_deep(wanted) else value

    def samples(self) -> Iterator[tuple[Any, Sequence[int]]]:
        for chunk, spans in self.chunks(_cut):
            lines = [line for _, line in _lines(chunk.buffer, spans)]
            yield lines, list(map(len, lines))

    def infer(self, pieces: Sequence[Any]) -> Any:
        """The types of all the fields, and of the wanted ones."""
        objects = [each for lines in pieces for each in map(self._object, lines) if isinstance(each, dict)]
        whole = type_of(objects) if objects else pa.struct([])
        if self.columns is None:
            return whole, whole
        return whole, pa.struct(
            [(name, type_of([each.get(name) for each in objects], 1)) for name in self.columns]
        )

    def spec(self, of: SpecOf | None = None) -> Spec:
        wanted = self.types()[1]
        if not wanted.num_fields:
            raise SpecUnknown
        kinds = {field.name: field.type for field in wanted}
        kinds |= {
            name: value.type for name, value in self._fillers(wanted).items() if kinds.get(name) == pa.null()
        }
        spec = {name: spec_of(kind) for name, kind in kinds.items()}
        return map_leaves(lambda leaf: TensorSpec((), object) if leaf.dtype is bytes else leaf, spec)

    def _fillers(self, wanted: Any) -> dict[str, Any]:
        kinds = {field.name: field.type for field in wanted} if types.is_struct(wanted) else {}
        self.require(
            "fill_nulls", self.fills, list(kinds), " (a field that first appears later needs columns=)"
        )
        return {
            name: filler(value, pa.null() if ANY in parts_of(kinds[name]) else kinds[name], name)
            for name, value in self.fills.items()
        }

    def records(self, context: Context, state: State) -> Stream:
        record, offset, line, passed = state or (0, 0, 1, 0)
        whole, wanted = self.types(context)
        options, shape = self._parse_options(whole, wanted), Shape(wanted)
        fills = {name: value.as_py() for name, value in self._fillers(wanted).items()}

        def parse(buffer: Any, spans: Spans) -> Rows:
            rows = options and self._by_arrow(buffer, spans, options, context.run.cpu_budget)
            return rows or self._by_line(buffer, spans, shape, fills)

        parsed = ((chunk, parse(chunk.buffer, spans)) for chunk, spans in self.chunks(_cut, offset, line))
        yield from self.blocks(context, parsed, record, passed)

    def _parse_options(self, whole: Any, wanted: Any) -> Any:
        # Arrow cannot pass over the other columns without passing over a wanted one's unknown fields too.
        flat = self.columns and not any(map(types.is_struct, parts_of(wanted)[1:]))
        kind = wanted if flat else whole
        if ANY in parts_of(kind) or not kind.num_fields:
            return None
        fields = {field.name: field.type for each in (kind, wanted) for field in each}
        return pa.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore" if flat else "error")

    def _by_arrow(self, buffer: Any, spans: Spans, options: Any, threads: int) -> Rows | None:
        data, (starts, stops) = bytes_of(buffer), spans
        # Arrow would also take an object that spans lines, or two on one line.
        if not (len(starts) and (data[starts] == _OPEN).all() and (data[stops - 1] == _CLOSE).all()):
            return None
        if data.max() > 127 and not is_utf8(buffer):
            return None
        try:
            table = pa.json.read_json(buffer, pa.json.ReadOptions(**pieces(buffer, threads)), options)
            if len(table) != len(starts):
                return None
            (batch,) = table.select(list(self.columns or table.schema.names)).combine_chunks().to_batches()
            batch.validate()
            if any(map(_has_doubtful_floats, batch.columns)):
                return None
            return Rows(len(batch), values_of(batch, self.fills))
        except (pa.ArrowException, UnicodeError):
            return None

    def _by_line(self, buffer: Any, spans: Spans, shape: Shape, fills: Mapping[str, Any]) -> Rows:
        rows, problems = [], {}
        for index, (start, line) in enumerate(_lines(buffer, spans)):
            value = self._object(line)
            if isinstance(value, str):
                problems[index] = start, value
                continue
            if self.columns:
                value = {name: value.get(name) for name in self.columns}
            value |= {name: fill for name, fill in fills.items() if value.get(name) is None}
            rows.append(shape.row_of(value))
        return Rows(len(rows) + len(problems), columns_of(rows) if rows else None, problems)
