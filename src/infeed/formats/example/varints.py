"""Protocol buffers' integers: seven bits to a byte, low bits first, with the top bit set on all but the last.

Each function that reads returns the address after what it read or wrote, or MALFORMED.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array
from infeed.block.jit import cpu_has, inline, native, subroutine
from infeed.formats.common.wire import bit_count, call_function, check, load_8, load_64, lowest_bit, store_64

MALFORMED = -1
TOP_BITS = 0x8080808080808080 - 2**64
# A window is 16 bytes. The values that end in its second half may begin up to three bytes before that.
_FIRST_SEEN, _FIRST_END = 5, 8
_ZERO = 0x80


def _tables() -> tuple[Array, Array]:
    """By a window's top bits: which of its bytes make each value, and the number of values.

    The number is -1 if a value may have more than four bytes.
    """
    tops = np.arange(1 << (16 - _FIRST_SEEN))
    picks, counts = np.full((len(tops), 8, 4), _ZERO, np.uint8), np.zeros(len(tops), np.int8)
    length, too_long = np.zeros_like(tops), np.zeros(len(tops), bool)
    for byte in range(_FIRST_SEEN, 16):
        goes_on = (tops >> (byte - _FIRST_SEEN)) & 1
        picks[tops, counts, length & 3] = byte
        if byte < _FIRST_END:
            picks[goes_on == 0] = _ZERO
        else:
            counts += 1 - goes_on
        length = (length + 1) * goes_on
        too_long |= length >= 4
    counts[too_long] = -1
    return picks, counts


_PICKS, _COUNTS = _tables()


@native
def _has_avx2(_: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return context.get_constant(types.boolean, cpu_has(context, "avx2"))

    return types.boolean(), build


def _vector(bits: int, count: int, *pattern: int) -> Any:
    """A vector type, or with a pattern to repeat, a constant of it."""
    kind = ir.VectorType(ir.IntType(bits), count)
    return kind(list(pattern) * (count // len(pattern))) if pattern else kind


@native
def _store_eight(_: Any, window: Any, table: Any, out: Any) -> Any:
    """Store the values that end in a window's second half, and return its line in the tables. Needs AVX2."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def load(address: Any, kind: Any) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)

        def avx2(name: str, result: Any, *operands: Any) -> Any:
            return call_function(builder, f"llvm.x86.avx2.{name}", result, *operands)

        word, wide = ir.IntType(64), _vector(64, 8)
        if not cpu_has(context, "avx2"):
            return word(0)
        data = load(arguments[0], _vector(8, 16))
        tops = builder.bitcast(builder.icmp_signed("<", data, _vector(8, 16, 0)), ir.IntType(16))
        line = builder.lshr(builder.zext(tops, word), word(_FIRST_SEEN))
        picks = load(builder.add(arguments[1], builder.mul(line, word(32))), _vector(8, 32))
        twice = builder.shuffle_vector(data, data, _vector(32, 32, *range(16)))
        sevens = builder.and_(avx2("pshuf.b", _vector(8, 32), twice, picks), _vector(8, 32, 127))
        pairs = avx2("pmadd.ub.sw", _vector(16, 16), _vector(8, 32, 1, 1 << 7), sevens)
        values = avx2("pmadd.wd", _vector(32, 8), pairs, _vector(16, 16, 1, 1 << 14))
        builder.store(builder.zext(values, wide), builder.inttoptr(arguments[2], wide.as_pointer()), align=1)
        return line

    return types.uint64(types.int64, types.int64, types.int64), build


@inline
def varint(at: int, end: int) -> tuple[Any, int]:
    """Return the value of the varint at `at`, and the address after it or MALFORMED."""
    value = 0
    for shift in range(0, 70, 7):
        if at >= end:
            break
        byte = load_8(at, end)
        value |= (byte & 127) << shift
        at += 1
        if byte < 128:
            return value, at
    return 0, MALFORMED


@inline
def squeezed(word: int) -> int:
    """Return the varint that starts at the lowest byte of a word, or as much of it as the word holds."""
    stops = ~word & TOP_BITS
    word &= (stops ^ (stops - 1)) & ~TOP_BITS
    word = (word & 0x007F007F007F007F) | ((word & 0x7F007F007F007F00) >> 1)
    word = (word & 0x00003FFF00003FFF) | ((word & 0x3FFF00003FFF0000) >> 2)
    return (word & 0x000000000FFFFFFF) | ((word & 0x0FFFFFFF00000000) >> 4)


@inline
def _one_by_one(at: int, end: int, out: int, out_end: int) -> int:
    while at < end:
        word = load_64(at, end) if at + 8 <= end else -1
        if ~word & TOP_BITS:
            value, at = squeezed(word), at + (lowest_bit(~word & TOP_BITS) >> 3) + 1
        else:
            value, at = varint(at, end)
        if at == MALFORMED:
            return MALFORMED
        store_64(out, value, out_end)
        out += 8
    return out


@inline
def _ending_in_word(at: int, end: int, out: int, out_end: int) -> Any:
    """Store the values that end in the 8 bytes from `at`, and return their number; -1 if one is too long."""
    check(at + 8, end)
    check(out + 64, out_end)
    return _COUNTS[_store_eight(at - _FIRST_END, np.int64(_PICKS.ctypes.data), out)]


@subroutine
def _by_words(at: int, end: int, out: int, out_end: int) -> int:
    """Eight bytes at a time, with no branch that depends on them, until a value has more than 28 bits."""
    while at + 8 < end:
        count = _ending_in_word(at, end, out, out_end)
        if count < 0:
            break
        at, out = at + 8, out + 8 * count
    else:
        # The last word overlaps the one before, so some values are stored again.
        last = load_64(end - 8, end)
        again = out - 8 * bit_count(~last & TOP_BITS & ((1 << 8 * (at + 8 - end)) - 1))
        count = _ending_in_word(end - 8, end, again, out_end) if last >= 0 else -1
        if count >= 0:
            return int(again + 8 * count)
    while load_8(at - 1, end) >= 128:
        at -= 1
    return int(_one_by_one(at, end, out, out_end))


@inline
def varints(at: int, end: int, out: int, out_end: int) -> int:
    """Append a field's values as int64. The 8 bytes before them must be readable: they are headers."""
    if _has_avx2() and end - at >= 8 and out_end - out >= 8 * (end - at + 8):
        return int(_by_words(at, end, out, out_end))
    return int(_one_by_one(at, end, out, out_end))
