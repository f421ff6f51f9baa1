"""JSON Lines, and files that are one JSON array.

Every value is as `json` gives it. Arrow or msgspec parses a chunk if it gives the same, and else `json` does.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import map_leaves
from infeed.errors import DataLossError
from infeed.formats.common.arrow_columns import filler, spec_of
from infeed.formats.common.chunks import Chunk, ChunkedFile, Rows, bytes_of
from infeed.formats.common.line_kernels import after_last_line
from infeed.formats.common.offset_access import Decode, OffsetFile, Records
from infeed.formats.common.pieces import LineFile
from infeed.formats.jsonl import kernels, parsing
from infeed.formats.jsonl.values import ANY, DEEPEST, is_too_deep, parts_of, type_of
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_TOO_DEEP = f"nests deeper than the limit of {DEEPEST} levels"
# Arrow is slower than msgspec on long text.
_MOST_BYTES_FOR_EACH_VALUE = 1024
_START_BYTES = 1 << 12
_ARRAY = re.compile(rb"\s*\[\s*[{\]]")
_UNDECIDED = re.compile(rb"\s*(\[\s*|\{[ \t]*)?")
_INDENTED_OBJECT = re.compile(rb"\s*\{[ \t]*[\r\n]")


class _Cutter:
    """Cuts one file after whole records, and finds their lines: the file's own, or an array's items."""

    def __init__(self, source: "JsonlFile", is_array: bool | None = None) -> None:
        self._source, self.is_array, self._has_closed = source, is_array, False

    def __call__(self, chunk: Chunk, ended: bool) -> tuple[int, Any]:
        buffer, data = chunk.buffer, bytes_of(chunk.buffer)
        if self.is_array is None:
            start = data[:_START_BYTES].tobytes()
            if len(start) < _START_BYTES and not ended and _UNDECIDED.fullmatch(start):
                return 0, None
            if _INDENTED_OBJECT.match(start):
                raise self._source.refusal("the file must be one JSON array, or have one object on each line")
            self.is_array = bool(_ARRAY.match(start))
        if not self.is_array:
            used = len(data) if ended else after_last_line(data)
            return used, buffer.slice(0, used)
        if self._has_closed:
            if data.tobytes().strip():
                raise self._source.refusal("more follows the file's JSON array: each line must be an object")
            return len(data), buffer.slice(0, 0)
        lines = pa.allocate_buffer(len(data))
        used, self._has_closed = kernels.array_to_lines(data, bytes_of(lines))
        return used, lines.slice(0, used)


def _lines(buffer: Any) -> list[tuple[int, bytes]]:
    """Each line that is not blank, and its offset."""
    lines = buffer.to_pybytes().splitlines(keepends=True)
    starts = accumulate(map(len, lines), initial=0)
    return [(start, line.rstrip()) for start, line in zip(starts, lines, strict=False) if not line.isspace()]


def _decoded(parse: Callable[[Any], Rows], records: Records) -> Block | None:
    data = records.as_lines()
    bytes_of(buffer := pa.allocate_buffer(len(data)))[:] = data
    if (rows := parse(buffer)).total != len(records.origins):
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
        for _, buffer in self.chunks(_Cutter(self)):
            lines = [line for _, line in _lines(buffer)]
            yield lines, list(map(len, lines))

    def infer(self, pieces: Sequence[Any]) -> Any:
        """The types of all the fields and of the wanted ones, and whether the lines are mostly text."""
        objects = [each for lines in pieces for each in map(self._object, lines) if isinstance(each, dict)]
        whole = type_of(objects) if objects else pa.struct([])
        wanted = whole
        if self.columns is not None:
            wanted = pa.struct(
                [(name, type_of([each.get(name) for each in objects], 1)) for name in self.columns]
            )
        values = sum(len(value) if type(value) is list else 1 for each in objects for value in each.values())
        nbytes = sum(len(line) for lines in pieces for line in lines)
        return whole, wanted, nbytes > _MOST_BYTES_FOR_EACH_VALUE * values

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
        whole, *_ = found = super().table_types(paths)
        self._require_columns(whole if types.is_struct(whole) else [], paths)
        return found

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

    def _is_array(self) -> bool:
        with suppress(DataLossError, ValueError), closing(self.chunks(cut := _Cutter(self))) as chunks:
            next(chunks, None)
        return bool(cut.is_array)

    @property
    def is_plain(self) -> bool:
        return super().is_plain and not self._is_array()

    def _arrow_options(self, context: Context) -> Any:
        _, wanted, is_mostly_text = self.types(context)
        return None if is_mostly_text else parsing.arrow_options(wanted, bool(self.columns))

    def _parser(self, context: Context, options: Any) -> Callable[[Any], Rows]:
        wanted = self.types(context)[1]
        names = [field.name for field in wanted] if types.is_struct(wanted) else []
        return partial(self._parsed, options, names, self._fillers(wanted))

    def _parsed(self, options: Any, names: Sequence[str], fills: Mapping[str, Any], lines: Any) -> Rows:
        starts, longest = kernels.object_lines(bytes_of(lines))
        count = len(starts)
        if count and options and (rows := parsing.rows_by_arrow(lines, starts, longest, options, self.fills)):
            return rows
        objects = parsing.objects_by_msgspec(lines, count) if count else None
        objects, problems = (objects, {}) if objects else self._by_line(lines)
        values = parsing.values_of_rows(self._completed(objects, names, fills)) if objects else None
        return Rows(len(objects) + len(problems), values, problems)

    def records(self, context: Context, state: State) -> Stream:
        options = self._arrow_options(context)
        parse, state = self._parser(context, options), state or (0, 0, 1, 0)
        # Only the start of a file shows whether it is an array, and an array has no pieces.
        cut = _Cutter(self, (not self.start and self._is_array()) if state[1] else None)
        yield from self.blocks(context, cut, lambda _, lines: parse(lines), state, holds_gil=options is None)

    def scan(self) -> Iterator[Indices]:
        count = end = 0
        try:
            for chunk, lines in self.chunks(_Cutter(self)):
                starts = np.array([start for start, _ in _lines(lines)], np.int64)
                yield chunk.offset + starts
                count, end = count + len(starts), chunk.offset + chunk.buffer.size
        except DataLossError as error:
            yield np.array([end])
            raise self.damage(error, count) from None
        yield np.array([end])

    def decoder(self, context: Context) -> Decode:
        return partial(_decoded, self._parser(context, self._arrow_options(context)))

    def _by_line(self, buffer: Any) -> tuple[list[dict[str, Any]], dict[int, tuple[int, str]]]:
        objects, problems = [], {}
        for index, (start, line) in enumerate(_lines(buffer)):
            if isinstance(value := self._object(line), str):
                problems[index] = start, value
            else:
                objects.append(value)
        return objects, problems

    def _completed(
        self, objects: list[dict[str, Any]], names: Sequence[str], fills: Mapping[str, Any]
    ) -> list[dict[str, Any]]:
        """The rows, with the table's columns in its order."""
        if self.columns:
            rows = [dict(zip(names, map(each.get, names), strict=False)) for each in objects]
        else:
            nulls, order = dict.fromkeys(names), list(names)
            rows = [each if list(each) == order else nulls | each for each in objects]
        for name, fill in fills.items():
            for row in rows:
                if row[name] is None:
                    row[name] = fill.as_py()
        return rows
