"""Decimal numbers in text. A cell is converted here only where the result is certain to be exact."""

from typing import Any

import numpy as np

from infeed.block.jit import brief_kernel, inline, kernel, memcpy
from infeed.formats.line_kernels import SPACE, after_blanks, bounds, peek

# What a column wants. FLOAT refuses an integer that it would have to round.
BOOLEAN, SIGNED, UNSIGNED, FLOAT, ROUNDED = range(5)
# What became of a cell. LONG is a number that is left to a library.
TAKEN, EMPTY, LONG, OTHER = 0, 1, 2, 4
PLUS, MINUS, POINT, ZERO, EXPONENT = b"+-.0e"
LOWER_CASE = 32
_MOST_DIGITS = 18
# A float64 holds these and every integer below 2**53, so one product or quotient is correctly rounded.
_POWERS = np.array([float(10**exponent) for exponent in range(23)])


@inline
def digits(at: int, end: int, value: int) -> tuple[int, Any]:
    """The end of a run of digits, and `value` with them appended, which may overflow."""
    unsigned = np.uint64(value)
    while np.uint64(peek(at, end) - ZERO) < np.uint64(10):
        at, unsigned = at + 1, unsigned * np.uint64(10) + np.uint64(peek(at, end) - ZERO)
    return at, np.int64(unsigned)


@inline
def _integer(at: int, end: int, signed: bool) -> tuple[int, int]:
    negative = peek(at, end) == MINUS
    at += negative
    stop, value = digits(at, end, 0)
    if stop == at or stop < end or (negative and not signed) or (peek(at, end) == ZERO and stop > at + 1):
        return OTHER, 0
    return (LONG if stop - at > _MOST_DIGITS else TAKEN), (-value if negative else value)


@inline
def _float(at: int, end: int, point: int, rounds: bool, signed_zero: bool) -> tuple[int, float]:
    negative = peek(at, end) == MINUS
    first = at + negative
    at, value = digits(first, end, 0)
    count, exponent, is_integer = at - first, 0, at == end
    if peek(at, end) == point:
        first = at + 1
        at, value = digits(first, end, value)
        count, exponent = count + at - first, first - at
    if peek(at, end) | LOWER_CASE == EXPONENT:
        sign = peek(at + 1, end)
        first = at + 1 + ((sign == MINUS) | (sign == PLUS))
        at, power = digits(first, end, 0)
        if not 0 < at - first < 5:
            return OTHER, 0.0
        exponent += -power if sign == MINUS else power
    if at < end or not count:
        return OTHER, 0.0
    if count > _MOST_DIGITS or value >= 1 << 53 or abs(exponent) >= len(_POWERS):
        return (OTHER if is_integer and not rounds else LONG), 0.0
    size = value / _POWERS[-exponent] if exponent < 0 else value * _POWERS[exponent]
    return TAKEN, size * (1 - 2 * (negative & (signed_zero | (value != 0) | (not is_integer))))


@kernel
def convert(data: Any, spans: Any, wanted: Any, point: int, signed_zero: bool, values: Any, states: Any) -> Any:
    """Fill in a line of `values` and `states` for each (column, want), and give the union of its states.

    The spans of these columns lose the blanks around them.
    """
    base, unions = bounds(data)[0], np.zeros(len(wanted), np.uint8)
    floats = values.view(np.float64)
    for line in range(len(wanted)):
        cells, want, union = spans[wanted[line, 0]], wanted[line, 1], 0
        for row in range(values.shape[1]):
            at, end = base + cells[row, 0], base + cells[row, 1]
            if peek(at, end) <= SPACE or peek(end - 1, end) <= SPACE:
                at = after_blanks(at, end)
                while at < end and after_blanks(end - 1, end) == end:
                    end -= 1
                cells[row, 0], cells[row, 1] = at - base, end - base
            if at == end or want == BOOLEAN:
                state, values[line, row] = EMPTY if at == end else OTHER, 0
            elif want >= FLOAT:
                state, floats[line, row] = _float(at, end, point, want == ROUNDED, signed_zero)
            else:
                state, values[line, row] = _integer(at, end, want == SIGNED)
            states[line, row] = state
            union |= state
        unions[line] = union
    return unions


@brief_kernel
def total_length(spans: Any) -> int:
    total = 0
    for row in range(len(spans)):
        total += spans[row, 1] - spans[row, 0]
    return total


@kernel
def copy(data: Any, spans: Any, copied: Any, offsets: Any) -> None:
    source, target = bounds(data)[0], bounds(copied)[0]
    for row in range(len(spans)):
        length = spans[row, 1] - spans[row, 0]
        memcpy(target + offsets[row], source + spans[row, 0], length)
        offsets[row + 1] = offsets[row] + length
