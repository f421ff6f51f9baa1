"""JSON Lines. Kernels read a chunk whose lines all fit the table's types, and `json` reads any other."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow import types

from infeed.block.arrays import Array
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import map_leaves
from infeed.block.values import columns_of
from infeed.formats.arrow_columns import filler, spec_of, values_of
from infeed.formats.chunks import Chunk, ChunkedFile, Rows, by_lines, is_utf8
from infeed.formats.json_arrays import batch_of
from infeed.formats.json_values import ANY, DEEPEST, Shape, is_too_deep, parts_of, type_of
from infeed.formats.spans import Misfit
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_TOO_DEEP = f"nests deeper than the limit of {DEEPEST} levels"


def _lines(data: Array) -> list[tuple[int, bytes]]:
    """Each line that is not blank, and its offset."""
    lines = data.tobytes().splitlines(keepends=True)
    starts = accumulate(map(len, lines), initial=0)
    return [(start, line.rstrip()) for start, line in zip(starts, lines, strict=False) if not line.isspace()]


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
        for chunk, _ in self.chunks(by_lines):
            lines = [line for _, line in _lines(chunk.data)]
            yield lines, list(map(len, lines))

    def infer(self, pieces: Sequence[Any]) -> Any:
        """The type of the wanted fields."""
        objects = [each for lines in pieces for each in map(self._object, lines) if isinstance(each, dict)]
        if self.columns is None:
            return type_of(objects) if objects else pa.struct([])
        return pa.struct([(name, type_of([each.get(name) for each in objects], 1)) for name in self.columns])

    def spec(self, of: SpecOf | None = None) -> Spec:
        wanted = self.types()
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
        wanted = self.types(context)
        shape, is_typed = Shape(wanted), wanted.num_fields and ANY not in parts_of(wanted)
        fills = {name: value.as_py() for name, value in self._fillers(wanted).items()}

        def parse(chunk: Chunk, _: None) -> Rows:
            rows = self._by_column(chunk, wanted) if is_typed else None
            return rows or self._by_line(chunk.data, shape, fills)

        yield from self.blocks(context, by_lines, parse, state or (0, 0, 1, 0))

    def _by_column(self, chunk: Chunk, wanted: Any) -> Rows | None:
        # Text that is wanted is checked as it is decoded.
        if self.columns and not is_utf8(chunk.data):
            return None
        try:
            batch = batch_of(chunk.data, chunk.lines + 1, wanted, skips=bool(self.columns))
            return Rows(len(batch), values_of(batch, self.fills) if len(batch) else None)
        except (Misfit, pa.ArrowException, UnicodeError):
            return None

    def _by_line(self, data: Array, shape: Shape, fills: Mapping[str, Any]) -> Rows:
        rows, problems = [], {}
        for index, (start, line) in enumerate(_lines(data)):
            value = self._object(line)
            if isinstance(value, str):
                problems[index] = start, value
                continue
            if self.columns:
                value = {name: value.get(name) for name in self.columns}
            value |= {name: fill for name, fill in fills.items() if value.get(name) is None}
            rows.append(shape.row_of(value))
        return Rows(len(rows) + len(problems), columns_of(rows) if rows else None, problems)
