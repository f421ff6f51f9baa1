"""From the first lines of a CSV file to its syntax, its header and the place where its rows begin."""

import re
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from infeed.errors import import_extra
from infeed.formats.csv.cells import NULLS, is_number
from infeed.formats.csv.kernels import BROKEN, CELLS, FILLED, START
from infeed.formats.csv.syntax import Syntax

HEAD_LINES = 200
# The first line is compared with this many rows.
_FEW_ROWS = 16
_CELL_END = 1 << 10
_Names = Sequence[str] | None
_DIGITS = re.compile(r"\d+")
# What rows hold and names do not: a boolean, a URL, a long hexadecimal id, a sentence, and a file's name.
_FORMS = tuple(
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        "true|false",
        r"\w+://.*",
        r"(?=.*\d)[-\da-f]{16,}",
        r"(?:\S+\s+){3}.*",
        r".*\.([a-z]\w{1,3})",
    )
)
_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(rb'"?sep=([\t -~])"?[ ,;\t]*(?:\r\n|\r|\n)')
_DECIMAL_COMMA = re.compile(
    r"[-+]?(?![1-9]\d{0,2},\d{3}$)(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),\d+([eE][-+]?\d+)?"
)


class Layout(NamedTuple):
    """What the first lines of a file say about how to read it."""

    syntax: Syntax
    # None for a column that a delimiter at the end of every line makes.
    names: Sequence[str | None]
    # Where the rows begin, in bytes from the start of the head.
    start: int
    decimal: str


class Ambiguous(Exception):
    """Only an argument can settle how to read the file."""


class _Head:
    """The first records, under one syntax."""

    def __init__(self, data: bytes, ended: bool, syntax: Syntax) -> None:
        self.data, self.syntax = data, syntax
        used, table, _ = syntax.records(pa.py_buffer(data), 0, ended, 2 * HEAD_LINES)
        self.starts: list[int] = [*table[:, START].tolist(), used]
        self.widths: list[int] = table[:, CELLS].tolist()
        self.filled: list[int] = table[:, FILLED].tolist()
        # Titles are at the top, so the later records tell the table's width.
        later = [width for width in self.widths[len(self.widths) // 2 :] if width != BROKEN]
        self.width = Counter(later).most_common(1)[0][0] if later else BROKEN

    def text(self, record: int) -> bytes:
        return self.data[self.starts[record] : self.starts[record + 1]]

    def columns(self, first: int, stop: int, width: int) -> list[list[str]]:
        """The cells of those records in a range that have this width."""
        data = pa.py_buffer(self.data[self.starts[first] : self.starts[stop]])
        arrays = self.syntax.cells(self.syntax.records(data, width, True).clean, width)
        return [[cell.decode(errors="surrogateescape").strip() for cell in each.to_pylist()] for each in arrays]

    def cells(self, record: int) -> list[str]:
        return [column[0] for column in self.columns(record, record + 1, self.widths[record])]

    def header(self) -> int:
        """The record below the titles. No record is taken for a title without a sign that it is one."""
        fitting = [record for record, width in enumerate(self.widths) if width == self.width]
        fullest = max((self.filled[record] for record in fitting), default=0)
        # The column of an index often has no name.
        unnamed = self.syntax.delimiter.encode(), b'""'
        found = next((n for n in fitting if self.filled[n] + self.text(n).startswith(unnamed) >= fullest), 0)
        if not found or self.width < 2 or (self.widths[0] == self.width and self.text(0).startswith(unnamed)):
            return 0
        cells, below = self.cells(found), self.columns(found + 1, len(self.widths), self.width)
        titles_only = max(self.filled[:found]) == 1
        above = self.text(found - 1).splitlines()
        set_apart = len(above) > 1 and not above[-1].strip(b" \t" + unnamed[0])
        if any(map(is_number, cells)):
            return found if set_apart and titles_only and not all(map(is_number, cells)) else 0
        if set_apart or any(_most(is_number, column) for column in below):
            return found
        is_prose = unnamed[0] + b" " in self.text(found)
        return found if titles_only and not is_prose and 1 < len(fitting) == len(self.widths) - found else 0

    @property
    def is_table(self) -> bool:
        return self.width > 1 and self.widths[self.header()] == self.width

    @property
    def is_clean_table(self) -> bool:
        return self.width > 1 and set(self.widths) == {self.width}


def first_line_of(data: bytes) -> bytes:
    return data[: data.find(b"\n") % (len(data) + 1)].partition(b"\r")[0]


def _sniffed(data: bytes) -> Iterator[Syntax]:
    """DuckDB's findings. Bad rows mislead its strict mode and titles its lenient one, so both are asked."""
    from fsspec.implementations.memory import MemoryFileSystem

    duckdb: Any = import_extra("duckdb", "tables")
    lines = data.splitlines()[:HEAD_LINES]
    memory, path = MemoryFileSystem(), f"memory://{uuid.uuid4().hex}.csv"
    memory.pipe(path, b"\n".join([*lines, b""]).decode(errors="replace").replace("\0", "").encode())
    query = "select Delimiter, Escape from sniff_csv(?, all_varchar=true, comment='', ignore_errors=?)"
    try:
        with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as database:
            database.register_filesystem(memory)
            for lenient in (True, False):
                try:
                    delimiter, escape = database.execute(query, [path, lenient]).fetchone()
                except duckdb.Error:
                    continue
                if delimiter in _DELIMITERS:
                    yield Syntax(delimiter, escapes=escape == "\\")
    finally:
        memory.rm(path)


def _head(data: bytes, ended: bool, delimiter: str | None, quotes: bool | None) -> _Head:
    def read(syntax: Syntax) -> _Head:
        head = _Head(data, ended, syntax._replace(quotes=quotes is not False))
        # Tab-separated text is often written with no quoting at all.
        if quotes is None and syntax.delimiter == "\t" and BROKEN in head.widths:
            unquoted = _Head(data, ended, syntax._replace(quotes=False))
            return unquoted if unquoted.is_clean_table else head
        return head

    first_line = re.sub(rb'"[^"]*"', b"", first_line_of(data.lstrip(b"\r\n")))
    seen = [delimiter] if delimiter else [each for each in _DELIMITERS if each.encode() in first_line]
    evident = read(Syntax(seen[0] if seen else ","))
    if (len(seen) == 1 and evident.is_clean_table) or not any(each.encode() in data for each in _DELIMITERS):
        return evident
    for syntax in list(_sniffed(data)):
        escapes = syntax.escapes and BROKEN in read(Syntax(syntax.delimiter)).widths
        if delimiter in (None, syntax.delimiter) and (head := read(syntax._replace(escapes=escapes))).is_table:
            # Decimal commas can pass for delimiters, but then the real header looks like a title.
            rival = read(Syntax(";"))
            return rival if not delimiter and rival.is_table and rival.header() < head.header() else head
    if len(seen) > 1:
        raise Ambiguous(f"the delimiter could be {' or '.join(map(repr, seen))}: pass delimiter=")
    return evident


def layout_of(
    data: bytes, ended: bool, delimiter: str | None, quotes: bool | None, skip_rows: int | None, names: _Names
) -> Layout | None:
    """Work out the layout from `data`, which follows the skipped rows. None if it holds no record."""
    skipped = 0
    if skip_rows is None and (hint := _EXCEL_HINT.match(data)):
        delimiter, skipped = delimiter or hint[1].decode(), hint.end()
    head = _head(data[skipped:], ended, delimiter, quotes)
    if not head.widths:
        return None
    top = head.header() if skip_rows is None and names is None else 0
    delimiter = head.syntax.delimiter
    mark, top_line = delimiter.encode(), head.text(top)
    if names is None and 0 < top_line.count(mark) == top_line.count(mark + b" "):
        head = _Head(head.data, ended, head.syntax._replace(spaced=True))
    if names is None and head.widths[top] == BROKEN:
        raise Ambiguous("the header has a stray quote: pass skip_rows=, delimiter= or quoted=False")
    header = head.cells(top) if names is None else names
    first = top + (names is None)
    header = _fitted(header, head, first)
    stop = len(head.widths) if delimiter == ";" or not header[-1] else min(len(head.widths), first + _FEW_ROWS)
    below = head.columns(first, stop, len(header))
    few = [_abridged(each[:_FEW_ROWS]) for each in below]
    if names is None and skip_rows is None and _is_data(_abridged(header), few):
        line = head.text(top)[:60].decode(errors="replace").strip()
        raise Ambiguous(
            f"the first line looks like data, not a header ({line!r}): "
            "pass names= if the file has no header, or skip_rows=0 if this is it"
        )
    found: list[str | None] = [name or f"column_{index}" for index, name in enumerate(header)]
    for index in reversed(range(1, len(header))):
        if header[index] or any(below[index]):
            break
        found[index] = None
    commas = delimiter == ";" and any(map(_has_decimal_commas, below))
    return Layout(head.syntax, found, skipped + head.starts[first], "," if commas else ".")


def _fitted(header: Sequence[str], head: _Head, first: int) -> Sequence[str]:
    """The header with or without an empty last cell, as the rows below it have it."""
    widths = set(head.widths[first:]) - {BROKEN}
    if not widths or len(header) in widths:
        return header
    if head.width == len(header) + 1 and not any(head.columns(first, len(head.widths), head.width)[-1]):
        return [*header, ""]
    if head.width == len(header) - 1 and not header[-1]:
        return header[:-1]
    if len(head.widths) - first > 1:
        raise Ambiguous(
            f"the header has {len(header)} cells, but the rows have {head.width} (split at "
            f"{head.syntax.delimiter!r}): pass delimiter=, skip_rows= or names="
        )
    return header


def _abridged(cells: Sequence[str]) -> list[str]:
    """The two ends of a very long cell show its form, and patterns would take long over the rest."""
    return [cell if len(cell) <= 2 * _CELL_END else cell[:_CELL_END] + cell[-_CELL_END:] for cell in cells]


def _is_data(cells: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether a cell of the first line looks like those below it, as "7.jpg" does above "12.jpg"."""
    numbers = [cell for cell in cells if is_number(cell)]
    # Years in a row are names, as are the positions that pandas writes, unless they could be a row's values.
    start = int(numbers[0]) if numbers and re.fullmatch("0|[12][0-9]{3}", numbers[0]) else 0
    is_run = len(numbers) > 1 and numbers == list(map(str, range(start, start + len(numbers))))
    are_names = is_run and (
        2 < len(numbers) < len(cells)
        or not all(
            each.isdigit()
            for name, column in zip(cells, below, strict=True)
            if name in numbers
            for each in column
        )
    )
    # Files that were joined repeat their header.
    rows = [row for row in zip(*below, strict=True) if list(row) != list(cells)]
    has_form = has_name = False
    for place, cell in enumerate(cells):
        column = [row[place] for row in rows if row[place]]
        if cell in NULLS[1:] and _most(is_number, column):
            return True
        if any(_share(form, cell, column) for form in _FORMS):
            has_form = True
        elif cell and not _DIGITS.search(cell) and _most(_DIGITS.match, column):
            has_name = True
        if is_number(cell):
            if not are_names and 2 * sum(map(is_number, column)) >= len(column):
                return True
        elif cell and _DIGITS.sub("0", "\0".join(column)).split("\0").count(_DIGITS.sub("0", cell)) > 1:
            return True
    # A survey's questions are sentences too, but a word above numbers or dates shows that they are names.
    return has_form and not has_name


def _share(form: re.Pattern[str], cell: str, column: Sequence[str]) -> bool:
    """Whether the cell and most of the column have this form, with the same groups."""
    own = form.fullmatch(cell)
    return bool(
        own and _most(lambda each: (it := form.fullmatch(each)) and it.groups() == own.groups(), column)
    )


def _most(test: Callable[[str], object], cells: Sequence[str]) -> bool:
    return 2 * sum(1 for cell in cells if test(cell)) > len(cells)


def _has_decimal_commas(cells: Sequence[str]) -> bool:
    return any(map(_DECIMAL_COMMA.fullmatch, cells)) and 2 * sum(map(is_number, cells)) > sum(map(bool, cells))
