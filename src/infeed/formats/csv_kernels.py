"""Finding the records and cells of CSV text."""

from typing import Any

from infeed.block.jit import inline, kernel, memcpy
from infeed.formats.line_kernels import (
    BACKSLASH,
    CR,
    LF,
    QUOTE,
    SPACE,
    after_blanks,
    bounds,
    find,
    line_end,
    next_line,
    peek,
)

# The columns of the table that `scan` fills. A record whose quotes are broken has BROKEN cells.
START, CELLS, FILLED = range(3)
BROKEN = -1


@kernel
def has_quote(data: Any) -> bool:
    start, end = bounds(data)
    return bool(find(start, end, QUOTE, QUOTE, QUOTE, 0) < end)


@inline
def _next_mark(at: int, end: int, escapes: bool) -> tuple[int, bool]:
    """In quoted text, the next quote or escape, and whether it only says that the byte after it is text."""
    while True:
        at = find(at, end, QUOTE, QUOTE, BACKSLASH if escapes else QUOTE, 0)
        following = peek(at + 1, end)
        if peek(at, end) != BACKSLASH:
            return at, following == QUOTE
        if (following == QUOTE) | (following == BACKSLASH):
            return at, True
        at += 1


@kernel
def scan(
    data: Any, delimiter: int, quotes: bool, escapes: bool, spaced: bool, ended: bool, full: bool,
    columns: Any, records: Any, spans: Any,
) -> tuple[int, int, int]:  # fmt: skip
    """Fill in `records`, but for blank ones, and `spans` for those that have a cell for each of `columns`.

    `columns` says which line of `spans` gets each cell, or is negative. A span lies inside its cell's quotes.
    A broken record ends with its first line, so that a stray quote costs one row. `full` says that the first
    record may not grow any longer. Returns the records found, those of the right width, and the bytes used.
    """
    base, end = bounds(data)
    count, kept, start = 0, 0, base
    while start < end and count < len(records):
        at, cells, filled = start, 0, 0
        while True:
            while spaced and peek(at, end) == SPACE:
                at += 1
            if quotes and peek(at, end) == QUOTE:
                first = at + 1
                last, is_text = _next_mark(first, end, escapes)
                while is_text:
                    last, is_text = _next_mark(last + 2, end, escapes)
                if last == end and not (ended or (full and start == base)):
                    return count, kept, start - base
                at = last + 1
                while peek(at, end) == SPACE and delimiter != SPACE:
                    at += 1
                byte = peek(at, end)
                if at > end or (at < end and byte != delimiter and byte != LF and byte != CR):
                    at, cells, filled = line_end(start, end), BROKEN, 1
                    break
                filled += 1
            else:
                first, last = at, find(at, end, delimiter, LF, CR, 0)
                filled += peek(at, last) > SPACE or after_blanks(at, last) < last
                at = last
            column = columns[cells] if cells < len(columns) else -1
            if column >= 0:
                spans[column, kept, 0], spans[column, kept, 1] = first - base, last - base
            cells += 1
            if peek(at, end) != delimiter:
                break
            at += 1
        if at == end and not ended:
            break
        if filled:
            records[count, START], records[count, CELLS], records[count, FILLED] = start - base, cells, filled
            count, kept = count + 1, kept + (cells == len(columns))
        start = next_line(at, end)
    return count, kept, start - base


@kernel
def unquote(data: Any, spans: Any, copied: Any, offsets: Any, escapes: bool) -> None:
    base, target = bounds(data)[0], bounds(copied)[0]
    out = target
    for row in range(len(spans)):
        start, end = base + spans[row, 0], base + spans[row, 1]
        is_quoted = start > base and peek(start - 1, end) == QUOTE
        mark = _next_mark(start, end, escapes)[0] if is_quoted else end
        while mark < end:
            memcpy(out, start, mark - start)
            out, start = out + mark - start, mark + 1
            mark = _next_mark(mark + 2, end, escapes)[0]
        memcpy(out, start, end - start)
        out += end - start
        offsets[row + 1] = out - target
