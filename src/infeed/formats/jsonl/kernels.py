"""Quick passes over JSON text, which parse no values."""

from typing import Any

import numpy as np

from infeed.block.jit import inline, kernel
from infeed.formats.common.line_kernels import CR, LF, find

_OPEN, _CLOSE, _COMMA, _QUOTE, _BACKSLASH = b'{},"\\'
_SPACE, _TAB, _MINUS, _ZERO, _NINE = b" \t-09"


@inline
def _after_text(data: Any, at: int) -> Any:
    """The offset after the string that opens at `at`. It is beyond the data if the string is not closed."""
    while True:
        at = before = find(data, _QUOTE, at + 1)
        while data[before - 1] == _BACKSLASH:
            before -= 1
        if at == len(data) or (at - before) % 2 == 0:
            return at + 1


@kernel
def object_lines(data: Any) -> tuple[Any, int]:
    """Where the lines that are not empty begin, or nothing unless each lies between braces; and the longest."""
    starts = np.empty(1 << 10, np.int64)
    count, longest, odd, start = 0, 0, False, 0
    feed, back = find(data, LF, 0), find(data, CR, 0)
    while start < len(data):
        if feed < start:
            feed = find(data, LF, start)
        if back < start:
            back = find(data, CR, start)
        stop = min(feed, back)
        if stop > start:
            if count == len(starts):
                starts = np.concatenate((starts, starts))
            starts[count] = start
            count, longest = count + 1, max(longest, stop - start)
            odd |= data[start] != _OPEN or data[stop - 1] != _CLOSE
        start = stop + 1
    return starts[: 0 if odd else count], longest


@kernel
def count_integers(data: Any, starts: Any) -> int:
    """The numbers that are written as integers, in the sound lines that begin at `starts`."""
    count = 0
    for start in starts:
        at = start
        while at < len(data) and data[at] != LF and data[at] != CR:
            if data[at] == _QUOTE:
                at = _after_text(data, at)
            elif data[at] == _MINUS or _ZERO <= data[at] <= _NINE:
                is_whole = True
                while at < len(data) and _SPACE < data[at] != _COMMA and data[at] | _SPACE != _CLOSE:
                    is_whole &= data[at] == _MINUS or _ZERO <= data[at] <= _NINE
                    at += 1
                count += is_whole
            else:
                at += 1
    return count


@kernel
def deepest(data: Any) -> int:
    """How many levels sound JSON text nests."""
    at = depth = most = 0
    while at < len(data):
        byte = data[at]
        at = _after_text(data, at) if byte == _QUOTE else at + 1
        # A square bracket differs from a brace in one bit.
        depth += int(byte | _SPACE == _OPEN) - int(byte | _SPACE == _CLOSE)
        most = max(most, depth)
    return most


@kernel
def array_to_lines(data: Any, lines: Any) -> tuple[int, bool]:
    """Copy the items of an array to `lines`, one on each line and at their own offsets.

    `data` begins before the array's bracket or at a comma between items. Returns the offset of the last such
    comma, or the offset after the array; and whether the array has ended.
    """
    at = used = 0
    depth = int(len(data) > 0 and data[0] == _COMMA)
    while at < len(data):
        byte = data[at]
        if byte == _QUOTE:
            stop = min(_after_text(data, at), len(data))
            for index in range(at, stop):
                # A tab is as wrong inside a string as a line end, and as harmless outside.
                lines[index] = _TAB if (data[index] == LF) | (data[index] == CR) else data[index]
            at = stop
            continue
        before = depth
        depth += int(byte | _SPACE == _OPEN) - int(byte | _SPACE == _CLOSE)
        is_between = min(before, depth) == 0 or (depth == 1 and (byte == _COMMA or byte <= _SPACE))
        lines[at] = LF if is_between else _TAB if byte in (LF, CR) else byte
        if before and not depth:
            return at + 1, True
        if depth == 1 and byte == _COMMA:
            used = at
        at += 1
    return used, False
