"""Cutting a rectangle of blocks out of a baseline JPEG's compressed data (ITU-T T.81, annexes C and F).

Finding where a block ends needs only its code lengths, several at a look-up, which costs far less than decoding
it. The wanted blocks keep their AC bits, less the detail that a reduced scale cannot show. Their DC values are
differences, so they are written again, with each size category as its own 4-bit code. Anything unexpected
gives -1, and is left for libjpeg to judge.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel, native

QUICK_BITS = 12
_END_OF_BLOCK, _ONE_AT_A_TIME = 1 << 15, 64 << 8
# More than one block can take, so that the end of the data is checked only between blocks.
_SLACK_BYTES = 512
_WORD = ir.IntType(64)


@native
def _load(_: Any, address: Any) -> Any:
    """Eight bytes, the first highest."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bswap(builder.load(builder.inttoptr(arguments[0], _WORD.as_pointer()), align=1))

    return types.int64(types.int64), build


@native
def _store(_: Any, address: Any, word: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(builder.bswap(arguments[1]), builder.inttoptr(arguments[0], _WORD.as_pointer()), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64), build


@kernel
def _top(word: int, count: int) -> Any:
    """The highest 1 to 64 bits."""
    return np.int64(np.uint64(word) >> np.uint64(64 - count))


@kernel
def _has_ff(word: int) -> bool:
    word &= word >> 4
    word &= word >> 2
    return word & word >> 1 & 0x0101010101010101 != 0


@kernel
def fill_tables(definition: Array, is_ac: bool, full: Array, quick: Array) -> int:
    """From 16 counts and the symbols. `full` gives `symbol << 8 | length` for 16 bits, or 0 for no code.

    `quick` gives the same for a short DC code. For AC it gives `coefficients << 8 | bits` of all the codes
    that lie in its bits. The result is `code << 8 | length` for the end of a block, or 0.
    """
    code, place, ending = 0, 16, 0
    full[:] = 0
    for length in range(1, 17):
        for symbol in definition[place : place + definition[length - 1]]:
            full[code : code + (1 << 16 - length)] = np.int64(symbol) << 8 | length
            ending = code >> 16 - length << 8 | length if symbol == 0 else ending
            code, place = code + (1 << 16 - length), place + 1
    for index in range(len(quick)):
        window, used, passed, end = index << 16 - QUICK_BITS, 0, 0, 0
        if not is_ac:
            quick[index] = full[window] if full[window] & 255 <= QUICK_BITS else 0
            continue
        while used < QUICK_BITS and passed < 48 and not end:
            entry: Any = np.int64(full[window << used & 0xFFFF])
            if not entry or used + (entry & 255) > QUICK_BITS:
                break
            used += (entry & 255) + (entry >> 8 & 15)
            if entry >> 8 & 15 or entry >> 12 == 15:
                passed += (entry >> 12) + 1
            else:
                end = _END_OF_BLOCK
        quick[index] = end | passed << 8 | used if used else _ONE_AT_A_TIME
    return ending


@kernel
def _unstuffed(scan: Array, starts: Indices) -> tuple[Array, int]:
    """The bits without markers, and the number of restart intervals. Their bounds go to `starts`."""
    plain, place, size, found = np.empty(len(scan) + _SLACK_BYTES, np.uint8), 0, 0, 1
    starts[0] = 0
    while place < len(scan):
        if place + 8 <= len(scan) and not _has_ff(_load(scan.ctypes.data + place)):
            _store(plain.ctypes.data + size, _load(scan.ctypes.data + place))
            place, size = place + 8, size + 8
            continue
        while place < len(scan) and scan[place] != 0xFF:
            plain[size] = scan[place]
            place, size = place + 1, size + 1
        if place + 1 >= len(scan):
            break
        if scan[place + 1] == 0:
            plain[size] = 0xFF
            size += 1
        elif scan[place + 1] == 0xD0 + (found - 1) % 8 and found < len(starts) - 1:
            starts[found] = size
            found += 1
        else:
            return plain, -1
        place += 2
    starts[found] = size
    plain[size : size + _SLACK_BYTES] = 0
    return plain, found


@kernel
def _stuffed(plain: Array, size: int, output: Array) -> int:
    place = written = 0
    while place < size:
        if place + 8 <= size and not _has_ff(_load(plain.ctypes.data + place)):
            _store(output.ctypes.data + written, _load(plain.ctypes.data + place))
            place, written = place + 8, written + 8
            continue
        for byte in plain[place : min(place + 8, size)]:
            output[written], output[written + 1] = byte, 0
            place, written = place + 1, written + 1 + (byte == 0xFF)
    return written


@kernel
def _append(address: int, position: int, pending: int, value: int, count: int) -> tuple[int, int]:
    """Write 1 to 56 bits at a bit position. `pending` has the bits written last, at its low end."""
    pending = pending << count | value
    _store(address + (position >> 3), pending << 64 - count - (position & 7))
    return position + count, pending


@kernel
def _peek(address: int, position: int) -> Any:
    """At least 57 bits from a bit position."""
    return _load(address + (position >> 3)) << (position & 7)


@kernel
def cut(
    scan: Array,
    full: Array,
    quick: Array,
    ends: Indices,
    blocks: Indices,
    grid: tuple[int, int, int],
    box: tuple[int, int, int, int],
    detail: int,
    output: Array,
) -> int:
    """Write the scan of the MCUs in `box`, and return its length. `output` is twice what they can take.

    `blocks` has the component, the DC table and the AC table of each block of an MCU. `grid` has the MCUs
    down, across, and in a restart interval. A block is ended soon after its first `detail` coefficients.
    """
    (down, across, interval), (top, left, bottom, right) = grid, box
    starts = np.empty(-(-down * across // interval) + 1, np.int64)
    plain, found = _unstuffed(scan, starts)
    if found != len(starts) - 1:
        return -1
    kept, source = np.empty(len(output) // 2 + 16, np.uint8), np.int64(plain.ctypes.data)
    target, values, last_kept = np.int64(kept.ctypes.data), np.zeros(4, np.int64), np.zeros(4, np.int64)
    first = (top * across + left) // interval
    position, limit, written, pending = 8 * starts[first], 0, 0, 0
    for unit in range(first * interval, (bottom - 1) * across + right):
        if unit % interval == 0:
            if (position + 7) >> 3 != starts[unit // interval]:
                return -1
            position, limit = 8 * starts[unit // interval], 8 * starts[unit // interval + 1]
            values[:] = 0
        wanted = unit >= top * across and left <= unit % across < right
        for block in range(len(blocks)):
            component, dc, ac = blocks[block, 0], blocks[block, 1], blocks[block, 2]
            window = _peek(source, position)
            entry: Any = np.int64(quick[dc, _top(window, QUICK_BITS)] or full[dc, _top(window, 16)])
            length, size = entry & 255, entry >> 8
            if not entry or size > 11:
                return -1
            bits = _top(window, length + size) & (1 << size) - 1
            values[component] += bits - (bits < (1 << size) >> 1) * ((1 << size) - 1)
            start = stop = position = position + length + size
            window, ahead, coefficient = window << length + size, position, 1
            # The look-up uses bits left from the last window, so it need not wait for the next load.
            while coefficient < 64:
                entry = np.int64(quick[ac, _top(window, QUICK_BITS)])
                window = _peek(source, ahead)
                passed, used = entry >> 8 & 127, entry & 63
                if coefficient + passed > 63:
                    code: Any = np.int64(full[ac, _top(window, 16)])
                    passed, used = (code >> 12) + 1, (code & 255) + (code >> 8 & 15)
                    entry = 0 if code >> 8 & 15 or passed == 16 else _END_OF_BLOCK
                    if not code or (not entry and coefficient + passed > 64):
                        return -1
                stop = ahead + used if coefficient < detail else stop
                window, ahead, coefficient = window << used, ahead + used, coefficient + passed
                if entry & _END_OF_BLOCK:
                    break
            position = ahead
            if position > limit:
                return -1
            if wanted:
                step, size = values[component] - last_kept[component], 0
                last_kept[component] = values[component]
                for bit in range(12):
                    size += abs(step) >= 1 << bit
                if size > 11:
                    return -1
                bits = (step - (step < 0)) & (1 << size) - 1
                written, pending = _append(target, written, pending, size << size | bits, 4 + size)
                for at in range(start, stop, 56):
                    count = min(56, stop - at)
                    written, pending = _append(target, written, pending, _top(_peek(source, at), count), count)
                if stop < position:
                    if not ends[ac]:
                        return -1
                    written, pending = _append(target, written, pending, ends[ac] >> 8, ends[ac] & 255)
    if (bottom, right) == (down, across) and limit - position >= 8:
        return -1
    written, pending = _append(target, written, pending, 127, 7)
    size = _stuffed(kept, written >> 3, output)
    # The last use of an array frees it, and until here these two were used by address.
    return int(size) if len(plain) and len(kept) else -1
