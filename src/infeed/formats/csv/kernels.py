"""Finding the records of CSV text. Arrow splits and converts cells, but cannot say where a record begins."""

from typing import Any

import numpy as np

from infeed.block.jit import kernel, memcpy
from infeed.formats.common.line_kernels import CR, LF, find

# The columns of the table that `scan` fills. A record whose quotes are broken has BROKEN cells.
START, CELLS, FILLED = range(3)
BROKEN = -1
QUOTE, BACKSLASH = b'"\\'
_SPACE, _TAB, _ZERO = b" \t0"


@kernel
def survey(data: Any, delimiter: int) -> tuple[bool, bool]:
    """Whether no line may be blank, and whether a cell may begin with a zero that matters."""
    separator = np.uint8(delimiter)
    odd = padded = False
    # Three views and no branch, so that the loop is vectorised.
    first, second, third = data[:-2], data[1:-1], data[2:]
    for index in range(len(third)):
        a, b, c = first[index], second[index], third[index]
        newline = (a == LF) | (a == CR)
        blank = (b == _SPACE) | (b == _TAB)
        odd |= newline & (blank | (b == separator))
        zero = (b == _ZERO) & (c >= _ZERO) & (c != separator)
        padded |= (newline | (a == separator) | (a == QUOTE)) & (zero | (blank & (b != separator)))
    if len(data) < 3:
        return False, True
    for edge in (data[0], data[-1]):
        odd |= (edge == separator) | (edge == _SPACE) | (edge == _TAB)
    padded |= data[0] <= _SPACE or (data[0] == _ZERO and data[1] >= _ZERO and data[1] != separator)
    return not odd, padded


@kernel
def survey_quoted(data: Any, delimiter: int, integers: Any, ended: bool) -> tuple[int, bool, int]:
    """The bytes in whole records, or 0 if one may be blank or has a stray quote, which only `scan` can settle.

    Also whether a cell may begin with a zero that matters, in a column for which `integers` is true;
    and the size of the longest record, which is that of all the data if a cell has a line end in it.
    """
    size = len(data)
    at = used = column = longest = 0
    feed, back = find(data, LF, 0), find(data, CR, 0)
    padded = False
    while at < size:
        if at == used and (data[at] == delimiter or data[at] == _SPACE or data[at] == _TAB):
            return 0, padded, size
        is_quoted = data[at] == QUOTE
        first = at + is_quoted
        if column < len(integers) and integers[column] and first + 1 < size:
            a, b = data[first], data[first + 1]
            padded |= ((a == _SPACE) | (a == _TAB)) & (a != delimiter)
            padded |= (a == _ZERO) & (b >= _ZERO) & (b != delimiter)
        while at < size and data[at] == QUOTE:
            at = find(data, QUOTE, at + 1) + 1
            if at > size:
                return (0 if ended else used), padded, longest
        stop = at
        while stop < size and data[stop] != delimiter and data[stop] != LF and data[stop] != CR:
            stop += 1
        if is_quoted and stop > at:
            return 0, padded, size
        at, column = stop + 1, column + 1
        if stop < size and data[stop] != delimiter:
            longest = max(longest, stop - used) if min(feed, back) == stop else size
            feed = find(data, LF, at) if feed < at else feed
            back = find(data, CR, at) if back < at else back
            used, column = at, 0
    if ended and used < size:
        return size, padded, max(longest, size - used) if min(feed, back) == size else size
    return used, padded, longest


@kernel
def _quoted(data: Any, at: int, escapes: bool, clean: Any, out: int) -> tuple[int, int]:
    """Copy the quoted text that opens at `at`, with quotes doubled. Gives -1 first if it is not closed."""
    clean[out] = QUOTE
    at, out = at + 1, out + 1
    while at < len(data):
        if not escapes:
            plain = min(find(data, QUOTE, at), len(data) - 1) - at
            memcpy(np.int64(clean.ctypes.data) + out, np.int64(data.ctypes.data) + at, plain)
            at, out = at + plain, out + plain
        byte = data[at]
        clean[out] = byte
        at, out = at + 1, out + 1
        if byte == QUOTE:
            if at == len(data) or data[at] != QUOTE:
                return at, out
            clean[out] = QUOTE
            at, out = at + 1, out + 1
        elif escapes and byte == BACKSLASH and at < len(data) and (data[at] == QUOTE or data[at] == BACKSLASH):
            if data[at] == QUOTE:
                clean[out - 1] = clean[out] = QUOTE
                out += 1
            at += 1
    return -1, out


@kernel
def scan(
    data: Any, delimiter: int, quotes: bool, escapes: bool, spaced: bool, width: int, ended: bool, full: bool,
    clean: Any, records: Any,
) -> tuple[int, int, int]:  # fmt: skip
    """Fill in `records`, but for blank ones, and copy those of `width` cells to `clean`, each with an LF.

    A broken record ends with its first line, so that a stray quote costs one row. `full` says that the first
    record may not grow any longer. Returns the records found, the bytes used and the bytes in `clean`.
    """
    size = len(data)
    count = used = written = 0
    while used < size and count < len(records):
        at, out, cells, filled = used, written, 0, 0
        while True:
            while spaced and at < size and data[at] == _SPACE:
                at += 1
            if quotes and at < size and data[at] == QUOTE:
                at, out = _quoted(data, at, escapes, clean, out)
                if at < 0 and not (ended or (full and not used)):
                    return count, used, written
                while 0 <= at < size and data[at] == _SPACE and delimiter != _SPACE:
                    at += 1
                if at < 0 or (at < size and data[at] != delimiter and data[at] != LF and data[at] != CR):
                    at, cells, filled = used, BROKEN, 1
                    while at < size and data[at] != LF and data[at] != CR:
                        at += 1
                    break
                filled += 1
            else:
                visible = False
                while at < size:
                    byte = data[at]
                    if (byte == delimiter) | (byte == LF) | (byte == CR):
                        break
                    visible |= (byte != _SPACE) & (byte != _TAB)
                    clean[out] = byte
                    at, out = at + 1, out + 1
                filled += visible
            cells += 1
            if at == size or data[at] != delimiter:
                break
            clean[out] = delimiter
            at, out = at + 1, out + 1
        if at == size and not ended:
            break
        if filled:
            records[count, START], records[count, CELLS], records[count, FILLED] = used, cells, filled
            count += 1
            if cells == width:
                clean[out] = LF
                written = out + 1
        used = min(at + 1 + (at + 1 < size and data[at] == CR and data[at + 1] == LF), size)
    return count, used, written
