"""Taking JSON text apart, a level at a time. A null or an absent value has an empty span.

These kernels take only what `json` takes too, and give up on anything else. Their parts return the address
after what they have passed over, or _BAD, at which there is no byte.
"""

from typing import Any

import numpy as np

from infeed.block.jit import inline, kernel, memcpy
from infeed.formats.line_kernels import BACKSLASH, QUOTE, SPACE, after_blanks, bounds, find, line_end, peek
from infeed.formats.number_kernels import EXPONENT, LOWER_CASE, MINUS, PLUS, POINT, ZERO, digits
from infeed.formats.wire import load_8

_BAD = 1 << 62
_OBJECT, _ARRAY, _COLON, _COMMA, _NULL, _UNICODE = b"{[:,nu"
# From an opening bracket to its closing one.
_CLOSING = 2
# `json` refuses integers of very many digits.
_LONGEST_NUMBER = 600
_WORDS = np.frombuffer(b"null\0true\0false\0NaN\0Infinity\0-Infinity\0", np.uint8)
_ESCAPES, _HEXADECIMAL = np.zeros(256, np.uint8), np.full(256, -1 << 16)
_ESCAPES[list(b'"\\/bfnrt')] = list(b'"\\/\b\f\n\r\t')
_HEXADECIMAL[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]


@inline
def _code_unit(at: int, end: int) -> int:
    """The value of a `\\uXXXX`; negative if there is none."""
    if at + 6 > end or load_8(at, end) != BACKSLASH or load_8(at + 1, end) != _UNICODE:
        return -1
    unit = 0
    for index in range(2, 6):
        unit = unit << 4 | _HEXADECIMAL[load_8(at + index, end)]
    return unit


@inline
def _after_string(at: int, end: int) -> int:
    if peek(at, end) != QUOTE:
        return _BAD
    at += 1
    while True:
        at = find(at, end, QUOTE, BACKSLASH, BACKSLASH, SPACE)
        if peek(at, end) != BACKSLASH:
            return at + 1 if peek(at, end) == QUOTE else _BAD
        while peek(at, end) == BACKSLASH:
            if _ESCAPES[peek(at + 1, end) & 0xFF]:
                at += 2
            else:
                at = at + 6 if _code_unit(at, end) >= 0 else _BAD


@kernel
def _after_word(start: int, end: int) -> int:
    at = start
    for letter in _WORDS:
        if not letter and at < _BAD:
            return at
        at = start if not letter else at + 1 if peek(at, end) == letter else _BAD
    return _BAD


@inline
def _after_digits(at: int, end: int) -> int:
    stop: int = digits(at, end, 0)[0]
    return stop if 0 < stop - at < _LONGEST_NUMBER else _BAD


@inline
def _after_scalar(start: int, end: int) -> Any:
    if peek(start, end) == QUOTE:
        return _after_string(start, end)
    first = start + (peek(start, end) == MINUS)
    at = _after_digits(first, end)
    if at == _BAD or (at > first + 1 and peek(first, end) == ZERO):
        return _after_word(start, end)
    if peek(at, end) == POINT:
        at = _after_digits(at + 1, end)
    if peek(at, end) | LOWER_CASE == EXPONENT:
        at = _after_digits(at + 1 + (peek(at + 1, end) == MINUS or peek(at + 1, end) == PLUS), end)
    return at


@inline
def _after_mark(at: int, end: int, mark: int) -> Any:
    """Past a punctuation mark and the blanks around it."""
    at = after_blanks(at, end)
    return after_blanks(at + 1, end) if peek(at, end) == mark else _BAD


@kernel
def _after_nested(at: int, end: int) -> int:
    # Below a leading 1, a bit for each open bracket: whether it is an object's.
    opened = 1
    while at < end and opened < 1 << 61:
        if opened > 1 and opened & 1:
            at = _after_mark(_after_string(at, end), end, _COLON)
        byte = peek(at, end)
        if (byte == _OBJECT) | (byte == _ARRAY):
            at, opened = after_blanks(at + 1, end), 2 * opened + (byte == _OBJECT)
            if peek(at, end) != byte + _CLOSING:
                continue
        else:
            at = _after_scalar(at, end)
        while peek(after_blanks(at, end), end) == (_OBJECT if opened & 1 else _ARRAY) + _CLOSING:
            at, opened = after_blanks(at, end) + 1, opened >> 1
            if opened == 1:
                return int(at)
        at = _after_mark(at, end, _COMMA)
    return _BAD


@inline
def _after_value(at: int, end: int) -> Any:
    byte = peek(at, end)
    return _after_nested(at, end) if (byte == _OBJECT) | (byte == _ARRAY) else _after_scalar(at, end)


@inline
def _to_item(at: int, end: int, opening: int, is_first: bool) -> Any:
    """Where a container's next item begins, or `end` if the container closes there."""
    if is_first:
        at = _after_mark(at, end, opening)
    if _after_mark(at, end, opening + _CLOSING) == end:
        return end
    at = at if is_first else _after_mark(at, end, _COMMA)
    return at if at < end else _BAD


@kernel
def _unescape(at: int, end: int, copied: Any, out: int) -> int:
    """Copy the inside of a sound string. Half a surrogate pair becomes bytes that are not UTF-8."""
    target = bounds(copied)[0]
    while at < end:
        if load_8(at, end) != BACKSLASH:
            mark = find(at, end, BACKSLASH, BACKSLASH, BACKSLASH, 0)
            memcpy(target + out, at, mark - at)
            at, out = mark, out + mark - at
            continue
        mark = at
        code: Any
        code, at = np.int64(_ESCAPES[load_8(mark + 1, end)]), mark + 2
        if not code:
            code, at = _code_unit(mark, end), mark + 6
            low = _code_unit(at, end) if code >> 10 == 0xD800 >> 10 else 0
            if low >> 10 == 0xDC00 >> 10:
                code, at = 0x10000 + ((code & 0x3FF) << 10 | low & 0x3FF), at + 6
        more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000)
        copied[out] = code >> 6 * more | (0xF80 >> more & 0xF0 if more else 0)
        for index in range(1, more + 1):
            copied[out + index] = 0x80 | code >> 6 * (more - index) & 0x3F
        out += more + 1
    return out


@kernel
def lines(data: Any, spans: Any) -> int:
    """Fill in the span of each line that is not blank, and count them."""
    (base, end), count = bounds(data), 0
    at = base
    while at < end:
        at = after_blanks(at, end)
        stop = line_end(at, end)
        spans[count, 0], spans[count, 1] = at - base, stop - base
        count, at = count + (stop > at), stop + 1
    return count


@inline
def _is_at(at: int, end: int, start: int, stop: int) -> bool:
    """Whether the bytes from `start` to `stop` come next."""
    while start < stop and peek(at, end) == peek(start, stop):
        at, start = at + 1, start + 1
    return start == stop


@kernel
def members(data: Any, objects: Any, keys: Any, starts: Any, skips: bool, plain: Any, spans: Any) -> bool:
    """Fill in a line of `spans` for each field. `skips` lets objects have other fields too.

    `keys` has the fields' names as JSON strings, and then as plain UTF-8, each beginning at one of `starts`.
    `plain` has room for any spelling of a name.
    """
    base, names, fields = bounds(data)[0], bounds(keys)[0], len(spans)
    key = bounds(plain)[0]
    spans[:] = 0
    for row in range(len(objects)):
        at, end, field = base + objects[row, 0], base + objects[row, 1], 0
        at = _to_item(at, end, _OBJECT, True) if at < end else end
        while at < end:
            # Most objects have their fields in one order.
            if field < fields and _is_at(at, end, names + starts[field], names + starts[field + 1]):
                at, found = at + starts[field + 1] - starts[field], field
            else:
                first, at, found = at, _after_string(at, end), -1
                size = _unescape(first + 1, at - 1, plain, 0) if at - first < len(plain) else -1
                for other in range(fields):
                    start, stop = names + starts[fields + other], names + starts[fields + other + 1]
                    if stop - start == size and _is_at(key, key + size, start, stop):
                        found = other
            first = _after_mark(at, end, _COLON)
            at = _after_value(first, end)
            if at > end or (spans[found, row, 0] != 0 if found >= 0 else not skips):
                return False
            if found >= 0:
                spans[found, row, 0] = first - base
                spans[found, row, 1] = (first if peek(first, end) == _NULL else at) - base
                field = found + 1
            at = _to_item(at, end, _OBJECT, False)
        if at > end:
            return False
    return True


@kernel
def items(data: Any, arrays: Any, offsets: Any, spans: Any) -> bool:
    """Fill in the spans of the items of sound values, unless one is no array."""
    base, count = bounds(data)[0], 0
    for row in range(len(arrays)):
        at, end = base + arrays[row, 0], base + arrays[row, 1]
        at = _to_item(at, end, _ARRAY, True) if at < end else end
        while at < end:
            stop = _after_value(at, end)
            spans[count, 0], spans[count, 1] = at - base, (at if peek(at, end) == _NULL else stop) - base
            at, count = _to_item(stop, end, _ARRAY, False), count + 1
        if at > end:
            return False
        offsets[row + 1] = count
    return True


@kernel
def strings(data: Any, spans: Any, copied: Any, offsets: Any) -> bool:
    """Copy sound values, unless one is no string."""
    base, out = bounds(data)[0], 0
    for row in range(len(spans)):
        at, end = base + spans[row, 0], base + spans[row, 1]
        if at < end:
            if peek(at, end) != QUOTE:
                return False
            out = _unescape(at + 1, end - 1, copied, out)
        offsets[row + 1] = out
    return True
