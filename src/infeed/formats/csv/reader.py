"""CSV files. Each has its own layout, and the types of the columns belong to the whole table."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from infeed.block.arrays import Array, Indices
from infeed.block.columns import Column
from infeed.block.positions import State
from infeed.block.spec import Spec
from infeed.block.structure import dict_of
from infeed.errors import DataLossError
from infeed.formats.common.arrow_columns import spec_of
from infeed.formats.common.chunks import Ambiguity, Chunk, ChunkedFile, Rows, bytes_of, line_ends
from infeed.formats.common.line_kernels import after_last_line, find
from infeed.formats.common.pieces import SeekableFile
from infeed.formats.csv import cells as csv_cells
from infeed.formats.csv.cells import Kind, Notation
from infeed.formats.csv.kernels import BROKEN, CELLS, QUOTE, START, survey, survey_quoted
from infeed.formats.csv.layout import HEAD_LINES, Ambiguous, first_line_of, layout_of
from infeed.formats.csv.syntax import Records, Syntax
from infeed.io.paths import shown
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_LOGGER = logging.getLogger("infeed")
_FIRST_HEAD, _LARGEST_HEAD = 1 << 16, 1 << 22
_LINE_END = re.compile(rb"\r\n|\r|\n")
# Files with these delimiters are often written with no quoting at all.
_OFTEN_UNQUOTED = "\t|"
_SWALLOWS = Ambiguity(
    "opens a quote that takes in lines which look like rows: "
    "pass quoted=False if quotes are plain text, or quoted=True if the cell does span lines"
)


class _Plan(NamedTuple):
    """How to read one file. `wanted` has each wanted column's place."""

    syntax: Syntax
    notation: Notation
    width: int
    wanted: Mapping[str, int]
    offset: int
    line: int


class _Found(NamedTuple):
    """`records` is None if Arrow can take the bytes as they are. `padded` if an integer may begin with 0."""

    records: Records | None
    padded: bool
    longest: int | None = None


def _cut(plan: _Plan, integers: Array, chunk: Chunk, ended: bool) -> tuple[int, _Found]:
    """`integers` says for each place whether its column is of integers."""
    syntax, data = plan.syntax, bytes_of(chunk.buffer)
    delimiter, padded = ord(syntax.delimiter), None
    if not syntax.spaced and find(data, QUOTE, 0) == len(data):
        plain, padded = survey(data, delimiter)
        if plain and not (padded and integers.any()):
            return len(data) if ended else after_last_line(data), _Found(None, padded)
    if syntax.quotes and not (syntax.escapes or syntax.spaced):
        used, zeros, longest = survey_quoted(data, delimiter, integers, ended)
        if used:
            return used, _Found(None, zeros, longest)
    records = syntax.records(chunk.buffer, plan.width, ended)
    return records.used, _Found(records, survey(data, delimiter)[1] if padded is None else padded)


class CsvFile(ChunkedFile, SeekableFile):
    """The rows of one CSV file.

    `dtypes` has a NumPy dtype, `str` or `bytes` for some columns; the key None stands for all the others.
    """

    kind = "CsvDataset"

    dtypes: Mapping[str | None, Any] = field(default_factory=dict)
    delimiter: str | None = None
    quoted: bool | None = None
    skip_rows: int | None = None
    names: tuple[str, ...] | None = None
    decimal: str | None = None
    thousands: str | None = None

    def arguments(self) -> dict[str, Any]:
        return {
            **super().arguments(),
            "dtypes": {name: getattr(each, "__name__", str(each)) for name, each in self.dtypes.items()}
            or None,
            "delimiter": self.delimiter,
            "quoted": self.quoted,
            "skip_rows": self.skip_rows,
            "names": self.names and list(self.names),
            "decimal": self.decimal,
            "thousands": self.thousands,
        }

    def _head(self) -> tuple[bytes, bool, int, int]:
        """The first lines after those to skip, whether they are all, and their offset and line."""
        skip, seen = self.skip_rows or 0, Chunk(pa.py_buffer(b""), 0, 1)

        def cut(chunk: Chunk, ended: bool) -> tuple[int, bool]:
            nonlocal seen
            seen, buffer = chunk, chunk.buffer
            visible = np.count_nonzero(np.diff(line_ends(bytes_of(buffer)).nonzero()[0][skip:]) > 2)
            enough = visible > (HEAD_LINES if buffer.size < _LARGEST_HEAD else 1)
            return (buffer.size if ended or enough else 0), ended

        try:
            chunk, ended = next(self.chunks(cut, first_read=_FIRST_HEAD, most_read=_FIRST_HEAD), (seen, True))
        except DataLossError:
            if not line_ends(bytes_of(seen.buffer)).any():
                raise
            # The rows before the damage are still wanted, and reading them meets it again.
            chunk, ended = seen, False
        data = chunk.buffer.to_pybytes()
        ends = [match.end() for match in islice(_LINE_END.finditer(data), skip)]
        start = len(data) if len(ends) < skip else max(ends, default=0)
        return data[start:], ended, chunk.offset + start, 1 + skip

    def _plan(self) -> _Plan | None:
        data, ended, offset, line = self._head()
        if self.names is None and b"\0" in first_line_of(data):
            raise DataLossError(f"the header {self.undecodable}")
        try:
            layout = layout_of(data, ended, self.delimiter, self.quoted, self.skip_rows, self.names)
        except Ambiguous as error:
            raise self.refusal(str(error)) from None
        if layout is None and not ended:
            raise DataLossError("the header is cut short, or has a quote that is not closed: see quoted=")
        if layout is None:
            return None
        names = [name for name in layout.names if name is not None]
        if any(name.encode(errors="ignore").decode() != name for name in names):
            raise self.refusal(f"the header {self.undecodable}")
        if ended and data.strip() == b'""':
            return None  # This is how pandas saves a frame with no columns.
        hint = " (if they are not, pass delimiter=, skip_rows= or names=)"
        self.require("columns", self.columns or (), names, hint)
        self.require("dtypes", filter(None, self.dtypes), names, hint)
        self.require("fill_nulls", self.fills, names, hint)
        places = {name: place for place, name in enumerate(layout.names) if name is not None}
        if len(places) < len(names):
            for name in (name for name in self.columns or names if names.count(name) > 1):
                raise self.refusal(f"two columns are named {name!r}: pass columns=, or names= and skip_rows=")
        decimal = self.decimal or {".": ",", ",": "."}.get(self.thousands or "", layout.decimal)
        wanted = {name: places[name] for name in self.columns or names}
        offset, line = offset + layout.start, line + len(_LINE_END.findall(data, 0, layout.start))
        notation = Notation(decimal, self.thousands, bool(self.decimal or self.thousands))
        return _Plan(layout.syntax, notation, len(layout.names), wanted, offset, line)

    def samples(self) -> Iterator[tuple[Any, Sequence[int]]]:
        if (plan := self._plan()) is None:
            return
        kinds = dict.fromkeys(plan.wanted.values(), pa.binary())
        yield pa.table({name: pa.nulls(0, pa.string()) for name in plan.wanted}), []
        for chunk, found in self.chunks(partial(_cut, plan, np.zeros(0, bool)), plan.offset, plan.line):
            records = found.records or plan.syntax.records(chunk.buffer, plan.width, True)
            cells = plan.syntax.cells(records.clean, plan.width, kinds)
            texts = [plan.notation.plain(csv_cells.as_text(each)) for each in cells]
            sizes = np.sum([pc.binary_length(each).to_numpy() for each in cells], axis=0)
            yield pa.table(texts, list(plan.wanted)), sizes.tolist()

    def infer(self, pieces: Sequence[Any]) -> dict[str, Kind]:
        parts: dict[str, list[Any]] = {}
        for piece in pieces:
            for name, column in zip(piece.column_names, piece.columns, strict=True):
                parts.setdefault(name, []).extend(column.chunks)
        columns = {name: pa.chunked_array(each, pa.string()).combine_chunks() for name, each in parts.items()}
        # A first row without a digit is often more of the header, and must not turn numbers into text.
        firsts = [each[0].as_py() or "" for each in columns.values() if len(each) > 2]
        heading = len(firsts) > 1 and not any(re.search(r"\d", cell) for cell in firsts)
        kinds = {}
        for name, cells in columns.items():
            kind = self._declared(name) or Kind(csv_cells.inferred(cells))
            if heading and kind == Kind(pa.string()):
                kind = Kind(csv_cells.inferred(cells[1:]))
            if kind == Kind(pa.string()) and (doubt := csv_cells.doubt(cells, name)):
                _LOGGER.warning("in the table of %s, %s", shown(self.file.path), doubt)
            kinds[name] = kind
        return kinds

    def _declared(self, name: str) -> Kind | None:
        dtype = self.dtypes.get(name, self.dtypes.get(None))
        if dtype is None:
            return None
        kind = pa.string() if dtype is str else pa.binary() if dtype is bytes else pa.from_numpy_dtype(dtype)
        return Kind(kind, declared=True)

    def spec(self, of: SpecOf | None = None) -> Spec:
        kinds = self.types()
        if not kinds:
            raise SpecUnknown
        return {name: spec_of(kind.type) for name, kind in kinds.items()}

    def _kinds(self, context: Context, plan: _Plan) -> dict[str, Kind]:
        kinds = self.types(context)
        if not plan.wanted.keys() <= kinds.keys():
            # The table's first rows lack some of this file's columns.
            kinds = self.infer(list(self.sample([self.file.path]))) | kinds
        return {name: kinds[name] for name in plan.wanted}

    @property
    def is_plain(self) -> bool:
        return super().is_plain and self.encoding in ("utf-8", "utf-8-sig")

    @property
    def index_key(self) -> str:
        return repr((self.kind, self.delimiter, self.quoted, self.skip_rows, self.names))

    def scan(self) -> Iterator[Indices]:
        # A quoted cell may hold line ends, so only reading from the start tells where records begin.
        end = 0
        try:
            if plan := self._plan():
                cut = partial(_cut, plan, np.zeros(0, bool))
                for chunk, found in self.chunks(cut, plan.offset, plan.line):
                    records = found.records or plan.syntax.records(chunk.buffer, plan.width, True)
                    yield chunk.offset + records.table[:, START]
                    end = chunk.offset + chunk.buffer.size
        except DataLossError:
            pass  # The last piece reads on from `end`, and meets it again.
        yield np.array([end])

    def damage(self, problem: object, record: int, offset: int | None = None) -> DataLossError:
        error = super().damage(problem, record, offset)
        return DataLossError(f"{error}, counting lines from byte offset {self.start}") if self.start else error

    def records(self, context: Context, state: State) -> Stream:
        try:
            plan = self._plan()
        except DataLossError as error:
            raise self.damage(error, 0) from None
        if plan is None:
            return
        parser = _Parser(self, plan, self._kinds(context, plan))
        integers = np.zeros(plan.width, bool)
        integers[list(plan.wanted.values())] = [types.is_integer(kind.type) for kind in parser.kinds.values()]
        cut = partial(_cut, plan, integers)
        yield from self.blocks(context, cut, parser.rows, state or (0, plan.offset, plan.line, 0))


@dataclass(frozen=True)
class _Parser:
    source: CsvFile
    plan: _Plan
    kinds: Mapping[str, Kind]

    def _cells(self, buffer: Any, typed: Mapping[str, Any], longest: int | None = None) -> dict[str, Any]:
        """The columns in `typed` as those types, and the others as bytes."""
        plan = self.plan
        kinds = {place: typed.get(name, pa.binary()) for name, place in plan.wanted.items()}
        arrays = plan.syntax.cells(buffer, plan.width, kinds, longest, **csv_cells.conversion(plan.notation))
        return dict(zip(plan.wanted, arrays, strict=True))

    def _by_arrow(self, buffer: Any, found: _Found) -> tuple[dict[str, Column], dict[str, Any]] | None:
        """The columns that Arrow converts as `csv_cells.converted` would, and the others' cells as bytes."""
        typed = {
            name: kind.parsed_as
            for name, kind in self.kinds.items()
            if not (types.is_temporal(kind.type) or (found.padded and types.is_integer(kind.type)))
        }
        try:
            cells = self._cells(buffer, typed, found.longest)
            done = {
                name: csv_cells.finished(cells[name], self.kinds[name], name, self.source.fills)
                for name in typed
                if not csv_cells.may_be_rounded(cells[name], self.kinds[name])
            }
        except (pa.ArrowException, UnicodeError):
            return None
        return done, cells if len(done) == len(typed) else self._cells(buffer, {})

    def rows(self, chunk: Chunk, found: _Found) -> Rows:
        buffer, plan, records = chunk.buffer, self.plan, found.records
        if parsed := self._by_arrow(records.clean if records else buffer, found):
            done, cells = parsed
        else:
            records = records or plan.syntax.records(buffer, plan.width, True)
            done, cells = {}, self._cells(records.clean, {})
        bad: dict[int, str] = {}
        for name in [name for name in plan.wanted if name not in done]:
            kind, fills = self.kinds[name], self.source.fills
            done[name], problems = csv_cells.converted(cells[name], kind, plan.notation, name, fills)
            bad = {row: text or self.source.undecodable for row, text in problems.items()} | bad
        columns = [done[name] for name in plan.wanted]
        structure, count = dict_of(list(plan.wanted)), len(columns[0])
        swallowing = self._swallowing(buffer, found)
        if not bad and not swallowing and (records is None or len(records.table) == count):
            return Rows(count, (structure, columns))
        table = (records or plan.syntax.records(buffer, plan.width, True)).table
        fits = table[:, CELLS] == plan.width
        reasons = dict(zip(fits.nonzero()[0][list(bad)].tolist(), bad.values(), strict=True))
        if 0 in reasons and chunk.offset == plan.offset:
            hint = "if this line is part of the header, pass skip_rows=, with names= if need be"
            reasons[0] = type(reasons[0])(f"{reasons[0]}; {hint}")
        reasons |= {row: self._misshapen(table[row, CELLS]) for row in (~fits).nonzero()[0].tolist()}
        reasons |= dict.fromkeys(swallowing, _SWALLOWS)
        good = np.flatnonzero(~np.isin(fits.nonzero()[0], list(reasons)))
        values = (structure, [column.take(good) for column in columns]) if len(good) else None
        return Rows(len(table), values, {row: (table[row, START], text) for row, text in reasons.items()})

    def _swallowing(self, buffer: Any, found: _Found) -> list[int]:
        """The records that span lines, each of which would be a whole row if quotes were plain text."""
        syntax, width = self.plan.syntax, self.plan.width
        is_one_a_line = found.records is None and (found.longest or 0) < buffer.size
        if self.source.quoted or not syntax.quotes or syntax.delimiter not in _OFTEN_UNQUOTED or is_one_a_line:
            return []
        starts = np.append((found.records or syntax.records(buffer, width, True)).table[:, START], buffer.size)
        data, mark = bytes_of(buffer), syntax.delimiter.encode()
        spanning = np.diff(line_ends(data).nonzero()[0].searchsorted(starts)) > 1
        spanning[-1:] = True
        swallowing = []
        for row in spanning.nonzero()[0].tolist():
            lines = data[starts[row] : starts[row + 1]].tobytes().splitlines()
            marks = [line.count(mark) for line in lines if line.strip(b" \t" + mark)]
            swallowing += [row] * (len(marks) > 1 and set(marks) == {width - 1})
        return swallowing

    def _misshapen(self, cells: int) -> str:
        if cells == BROKEN:
            return "has a quote that is not closed at its cell's end: pass quoted=False if quotes are text"
        return (
            f"has {cells} cell{'s' * int(cells != 1)}, but the header has {self.plan.width} (split at "
            f"{self.plan.syntax.delimiter!r}): if the line is sound, pass delimiter= or skip_rows="
        )
