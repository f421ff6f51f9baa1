"""JSON Lines. Arrow reads a chunk whose lines all fit the table's types, and `json` reads any other."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from pyarrow import types

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import map_leaves
from infeed.block.values import columns_of
from infeed.errors import DataLossError
from infeed.formats.common.arrow_columns import filler, joined, spec_of, values_of
from infeed.formats.common.chunks import Chunk, ChunkedFile, Rows, as_cell, bytes_of, is_utf8, read_options
from infeed.formats.common.line_kernels import after_last_line, count_objects, has_minus_zero
from infeed.formats.common.offset_access import Decode, OffsetFile, Records
from infeed.formats.common.pieces import LineFile
from infeed.formats.jsonl.values import ANY, DEEPEST, Shape, is_too_deep, parts_of, type_of
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_TOO_DEEP = f"nests deeper than the limit of {DEEPEST} levels"
# In a field that it passes over, Arrow takes any word that begins with "n" for null, and any escape in a key.
_PLAIN_WORDS = r'^(?:"(?:[^"\\]|\\["\\/bfnrt]|\\u[[:xdigit:]]{4})*"|null[\s,\]}]|[^"nN])*$'
_MINUS_ZERO = np.float64(-0.0).view(np.int64)


def _cut(chunk: Chunk, ended: bool) -> tuple[int, None]:
    return chunk.buffer.size if ended else after_last_line(bytes_of(chunk.buffer)), None


def _lines(buffer: Any) -> list[tuple[int, bytes]]:
    """Each line that is not blank, and its offset."""
    lines = buffer.to_pybytes().splitlines(keepends=True)
    starts = accumulate(map(len, lines), initial=0)
    return [(start, line.rstrip()) for start, line in zip(starts, lines, strict=False) if not line.isspace()]


def _has_doubtful_floats(array: Any, buffer: Any) -> bool:
    """Among floats, Arrow rounds a large integer, gives `-0` a sign, and may take NaNs that `json` does not."""
    if types.is_struct(array.type):
        return any(_has_doubtful_floats(field, buffer) for field in array.flatten())
    if types.is_list(array.type):
        return _has_doubtful_floats(array.flatten(), buffer)
    if not types.is_floating(array.type):
        return False
    values = (array.drop_null() if array.null_count else array).to_numpy()
    if values.view(np.int64).min(initial=0) == _MINUS_ZERO and has_minus_zero(bytes_of(buffer)):
        return True
    return not np.abs(values).max(initial=0) < 2**53


def _decoded(parse: Callable[[Chunk, None], Rows], records: Records) -> Block | None:
    data = records.as_lines()
    bytes_of(buffer := pa.allocate_buffer(len(data)))[:] = data
    if (rows := parse(Chunk(buffer, 0, 1), None)).total != len(records.origins):
        return None
    if rows.values and not rows.problems:
        return Block(*rows.values, records.origins)
    row_errors = {row: records.damage(row, f"the line {reason}") for row, (_, reason) in rows.problems.items()}
    return Block.around_errors(rows.values, row_errors, records.origins)


class JsonlFile(ChunkedFile, LineFile, OffsetFile):
    """The objects of one JSON Lines file."""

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
            reason = str(error)
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg} at character {error.pos + 1}"
            start = line[:60].decode(errors="replace")
            return f"is not one whole JSON object, as each line must be ({reason}): {start!r}"
        if type(value) is not dict:
            return f"holds a JSON {'array' if type(value) is list else 'scalar'}, not one object"
        wanted = value if self.columns is None else {name: value.get(name) for name in self.columns}
        return _TOO_DEEP if line.count(b"[") + line.count(b"{") > DEEPEST and is_too_deep(wanted) else value

    def samples(self) -> Iterator[tuple[Any, Sequence[int]]]:
        for chunk, _ in self.chunks(_cut):
            lines = [line for _, line in _lines(chunk.buffer)]
            yield lines, list(map(len, lines))

    def infer(self, pieces: Sequence[Any]) -> Any:
        """The types of all the fields, and of the wanted ones."""
        objects = [each for lines in pieces for each in map(self._object, lines) if isinstance(each, dict)]
        whole = type_of(objects) if objects else pa.struct([])
        if self.columns is None:
            return whole, whole
        wanted = [(name, type_of([each.get(name) for each in objects], 1)) for name in self.columns]
        return whole, pa.struct(wanted)

    def _require_columns(self, sampled: Any, paths: Sequence[str]) -> None:
        """Refuse a name in `columns` that no line has, searching beyond the sample until each is found."""
        found = dict.fromkeys(field.name for field in sampled)
        pieces = self.samples_of(paths)
        while absent := [name for name in self.columns or () if name not in found]:
            if (piece := next(pieces, None)) is None:
                self.require("columns", absent if found else (), list(found))
                break
            # Only a line that spells out the name, or has an escape, is worth parsing.
            words = [json.dumps(name, ensure_ascii=False).encode(errors="ignore") for name in absent]
            words += [b"\\"] * any(not name.isascii() or "/" in name for name in absent)
            lines = [line for line in piece[0] if any(word in line for word in words)]
            for value in map(self._object, lines):
                found |= dict.fromkeys(value if isinstance(value, dict) else ())

    def table_types(self, paths: Sequence[str]) -> Any:
        whole, wanted = super().table_types(paths)
        self._require_columns(whole if types.is_struct(whole) else [], paths)
        return whole, wanted

    def spec(self, of: SpecOf | None = None) -> Spec:
        wanted = self.types()[1]
        if not wanted.num_fields:
            raise SpecUnknown
        kinds = {field.name: field.type for field in wanted}
        fillers = self._fillers(wanted)
        kinds |= {name: value.type for name, value in fillers.items() if kinds.get(name) == pa.null()}
        spec = {name: spec_of(kind) for name, kind in kinds.items()}
        return map_leaves(lambda leaf: TensorSpec((), object) if leaf.dtype is bytes else leaf, spec)

    def _fillers(self, wanted: Any) -> dict[str, Any]:
        kinds = {field.name: field.type for field in wanted} if types.is_struct(wanted) else {}
        hint = " (a field that first appears later needs columns=)"
        self.require("fill_nulls", self.fills, list(kinds), hint)
        return {
            name: filler(value, pa.null() if ANY in parts_of(kinds[name]) else kinds[name], name)
            for name, value in self.fills.items()
        }

    def _parser(self, context: Context) -> Callable[[Chunk, None], Rows]:
        whole, wanted = self.types(context)
        fills = {name: value.as_py() for name, value in self._fillers(wanted).items()}
        return partial(self._parsed, self._parse_options(whole, wanted), Shape(wanted), fills)

    def _parsed(self, options: Any, shape: Shape, fills: Mapping[str, Any], chunk: Chunk, _: None) -> Rows:
        rows = self._by_arrow(chunk.buffer, options) if options else None
        return rows or self._by_line(chunk.buffer, shape, fills)

    def records(self, context: Context, state: State) -> Stream:
        yield from self.blocks(context, _cut, self._parser(context), state or (0, 0, 1, 0))

    def scan(self) -> Iterator[Indices]:
        count = end = 0
        try:
            for chunk, _ in self.chunks(_cut):
                starts = np.array([start for start, _ in _lines(chunk.buffer)], np.int64)
                yield chunk.offset + starts
                count, end = count + len(starts), chunk.offset + chunk.buffer.size
        except DataLossError as error:
            yield np.array([end])
            raise self.damage(error, count) from None
        yield np.array([end])

    def decoder(self, context: Context) -> Decode:
        return partial(_decoded, self._parser(context))

    def _parse_options(self, whole: Any, wanted: Any) -> Any:
        # Arrow cannot pass over the other columns without passing over a wanted one's unknown fields too.
        flat = self.columns and not any(map(types.is_struct, parts_of(wanted)[1:]))
        kind = wanted if flat else whole
        if ANY in parts_of(kind) or not kind.num_fields:
            return None
        fields = {field.name: field.type for each in (kind, wanted) for field in each}
        return pa.json.ParseOptions(pa.schema(fields), unexpected_field_behavior="ignore" if flat else "error")

    def _by_arrow(self, buffer: Any, options: Any) -> Rows | None:
        # Arrow would also take an object that spans lines, or two on one line.
        count, longest = count_objects(bytes_of(buffer))
        # Text that is wanted is checked as it is decoded.
        if not count or (self.columns and not is_utf8(buffer)):
            return None
        skips = options.unexpected_field_behavior == "ignore"
        if skips and not pc.match_substring_regex(as_cell(buffer, pa.large_binary()), _PLAIN_WORDS).true_count:
            return None
        try:
            table = pa.json.read_json(buffer, pa.json.ReadOptions(**read_options(longest)), options)
            if len(table) != count:
                return None
            table.validate()
            names = list(self.columns or table.schema.names)
            arrays = list(map(joined, table.select(names).columns))
            if any(_has_doubtful_floats(array, buffer) for array in arrays):
                return None
            return Rows(count, values_of(names, arrays, self.fills))
        except (pa.ArrowException, UnicodeError):
            return None

    def _by_line(self, buffer: Any, shape: Shape, fills: Mapping[str, Any]) -> Rows:
        rows, problems = [], {}
        for index, (start, line) in enumerate(_lines(buffer)):
            value = self._object(line)
            if isinstance(value, str):
                problems[index] = start, value
                continue
            if self.columns:
                value = {name: value.get(name) for name in self.columns}
            value |= {name: fill for name, fill in fills.items() if value.get(name) is None}
            rows.append(shape.row_of(value))
        return Rows(len(rows) + len(problems), columns_of(rows) if rows else None, problems)
