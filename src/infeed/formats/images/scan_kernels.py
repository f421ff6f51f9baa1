"""Cutting a rectangle of blocks out of a baseline JPEG's compressed data (ITU-T T.81, annexes C and F).

Finding where a block ends needs only its code lengths, several at a look-up, which costs far less than decoding
it. The wanted blocks keep their AC bits, less the detail that a reduced scale cannot show. Their DC values are
differences, so they are written again, with each size category as its own 4-bit code. Anything unexpected gives
no file, and is left for libjpeg to check.

A table's entry has the bits that it uses in its first byte, and the coefficients that it passes in its second.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array, Indices
from infeed.block.jit import inline, memcpy, native, subroutine

CODE_BITS, RUN_BITS = 10, 12
# As numbers of coefficients, both end the loop over a block's 64.
_INVALID, _END_OF_BLOCK = 64, 128
# More than one block can take, so that the end of the data is checked only between blocks.
_SLACK_BYTES = 512
_FIRST_RESTART, _END_OF_IMAGE = 0xD0, 0xD9
_WORD, _CHUNK = ir.IntType(64), 32
# The size category of each DC difference.
_SIZES = np.array([step.bit_length() for step in range(1 << 11)], np.uint8)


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


@native
def _element(_: Any, address: Any, index: Any) -> Any:
    """From an array of `uint32`."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = builder.inttoptr(arguments[0], ir.IntType(32).as_pointer())
        return builder.zext(builder.load(builder.gep(array, [arguments[1]])), _WORD)

    return types.int64(types.int64, types.uint64), build


@native
def _before_ff(_: Any, address: Any) -> Any:
    """How many bytes of a chunk come before its first 0xFF."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        chunk = ir.VectorType(ir.IntType(8), _CHUNK)
        found = builder.load(builder.inttoptr(arguments[0], chunk.as_pointer()), align=1)
        marks = builder.bitcast(builder.icmp_signed("==", found, chunk([-1] * _CHUNK)), ir.IntType(_CHUNK))
        return builder.zext(builder.cttz(marks, ir.IntType(1)(0)), _WORD)

    return types.int64(types.int64), build


@inline
def _top(word: int, count: int) -> Any:
    """The highest 1 to 64 bits. Unsigned, so that no check for a negative index is compiled."""
    return np.uint64(word) >> np.uint64(-count & 63)


@inline
def _refilled(window: int, held: int, address: int) -> tuple[Any, int, int]:
    """The window with at least 56 bits, their number, and the address of the byte that follows them."""
    return (
        window | np.int64(np.uint64(_load(address)) >> np.uint64(held & 63)),
        held | 56,
        address + 7 - (held >> 3),
    )


@inline
def _fill_slot(definition: Array, slot: int, codes: Array, runs: Array, ends: Indices) -> bool:
    """Fill a slot (0 to 3 for DC, 4 to 7 for AC) from 16 counts and the symbols, if they are valid.

    `codes` has an entry for one code and its value, with the value's mask on top: by `CODE_BITS` bits, or if
    that gives 0, by all 16. `runs` has an entry for all the codes that lie in `RUN_BITS` bits. `ends` has the
    code that ends a block, above its length, or 0.
    """
    code, place, is_ac, table = 0, 16, slot >= 4, np.int64(codes[slot].ctypes.data)
    codes[slot, : 1 << CODE_BITS] = ends[slot] = 0
    for length in range(1, 17):
        for symbol in definition[place : place + definition[length - 1]]:
            zeros, size, stop = np.int64(symbol) >> 4, np.int64(symbol) & 15, code + (1 << 16 - length)
            if stop >= 1 << 16 or (symbol > 11 and not is_ac) or (length > CODE_BITS and code < 1 << CODE_BITS):
                return False
            passed = zeros + 1 if size or zeros == 15 or not is_ac else _END_OF_BLOCK
            shift = 16 - CODE_BITS if length <= CODE_BITS else 0
            codes[slot, code >> shift : stop >> shift] = (1 << size) - 1 << 16 | passed << 8 | length + size
            if not symbol:
                ends[slot] = code >> 16 - length << 8 | length
            code, place = stop, place + 1
    if code < 1 << CODE_BITS:
        return False
    codes[slot, code:] = _INVALID << 8 | 1
    for index in range(is_ac << RUN_BITS):
        used = passed = 0
        while used < RUN_BITS and passed < 48:
            entry = _entry(table, index << 64 - RUN_BITS << used)
            # The code must lie in the index, but its value need not.
            if 1 << used + (entry & 63) > (entry >> 16) + 1 << RUN_BITS or entry >> 8 == _INVALID:
                break
            used, passed = used + (entry & 63), passed + (entry >> 8 & 255)
        runs[slot, index] = passed << 8 | used if used else _INVALID << 8
    return True


@subroutine
def fill_tables(definitions: Array, codes: Array, runs: Array, ends: Indices) -> int:
    """Fill look-up tables from the DHT segments. Returns a bit for each slot filled, or 0 if one is bad."""
    place: Any = 0
    defined: Any = 0
    while place < len(definitions):
        name = np.int64(definitions[place])
        stop = place + 17 + np.int64(definitions[place + 1 : place + 17].sum())
        slot = name >> 2 | name & 3
        is_sound = not name & 0xEC and stop <= len(definitions)
        if not (is_sound and _fill_slot(definitions[place + 1 : stop], slot, codes, runs, ends)):
            return 0
        place, defined = stop, defined | 1 << slot
    return int(defined)


@subroutine
def _unstuffed(scan: Array, starts: Indices) -> tuple[Array, int]:
    """The bits without markers, and the number of restart intervals. Their bounds go to `starts`."""
    plain, place, size, found = np.empty(len(scan) + _SLACK_BYTES, np.uint8), 0, 0, 1
    starts[0] = 0
    while place < len(scan):
        while place + _CHUNK < len(scan):
            memcpy(plain.ctypes.data + size, scan.ctypes.data + place, _CHUNK)
            count = _before_ff(scan.ctypes.data + place)
            if count < _CHUNK:
                place, size = place + count, size + count
                break
            place, size = place + _CHUNK, size + _CHUNK
        plain[size] = scan[place]
        if scan[place] != 0xFF:
            place, size = place + 1, size + 1
        elif place + 1 == len(scan) or scan[place + 1] == _END_OF_IMAGE:
            break
        elif scan[place + 1] == 0:
            place, size = place + 2, size + 1
        elif scan[place + 1] == _FIRST_RESTART + (found - 1) % 8 and found < len(starts) - 1:
            starts[found] = size
            place, found = place + 2, found + 1
        else:
            return plain, -1
    starts[found] = size
    plain[size : size + _SLACK_BYTES] = 0
    return plain, found


@inline
def _entry(table: int, window: int) -> Any:
    """A table is given by address, because Numba would count the references to an array."""
    return _element(table, _top(window, CODE_BITS)) or _element(table, _top(window, 16))


@inline
def _value(entry: int, window: int) -> Any:
    mask = entry >> 16
    bits = np.int64(_top(window, entry)) & mask
    return bits - (mask & 2 * bits - mask >> 63)


@inline
def _appended(position: int, pending: int, value: int, count: int) -> tuple[int, int]:
    """Write up to 56 bits at the address of a bit. `pending` has the bits written last, at its low end."""
    pending = pending << count | value
    _store(position >> 3, pending << (-count - (position & 7) & 63))
    return position + count, pending


@subroutine
def _file(head: Array, plain: Array, size: int) -> Array:
    """The header, `size` bytes with each 0xFF escaped, and the end marker. `plain` has a chunk to spare."""
    file, place, written = np.empty(len(head) + 2 * size + _CHUNK, np.uint8), 0, len(head)
    memcpy(file.ctypes.data, head.ctypes.data, written)
    while place < size:
        memcpy(file.ctypes.data + written, plain.ctypes.data + place, _CHUNK)
        count = min(_before_ff(plain.ctypes.data + place), size - place)
        place, written = place + count, written + count
        if count < _CHUNK and place < size:
            file[written + 1] = 0
            place, written = place + 1, written + 2
    file[written], file[written + 1] = 0xFF, _END_OF_IMAGE
    return file[: written + 2]


@subroutine
def cut(
    head: Array,
    scan: Array,
    codes: Array,
    runs: Array,
    ends: Indices,
    blocks: Indices,
    grid: tuple[int, int, int],
    box: tuple[int, int, int, int],
    detail: int,
) -> Array:
    """A file of `head` and the MCUs in `box`. A block is ended soon after its first `detail` coefficients.

    `codes`, `runs` and `ends` are from `fill_tables`. `blocks` has the component, the DC table and the AC table
    of each block of an MCU. `grid` has the MCUs down, across, and in a restart interval.
    """
    (down, across, interval), (top, left, bottom, right) = grid, box
    starts, nothing = np.empty(-(-down * across // interval) + 1, np.int64), np.empty(0, np.uint8)
    plain, found = _unstuffed(scan, starts)
    if found != len(starts) - 1:
        return nothing
    starts += np.int64(plain.ctypes.data)
    # A block grows by less than four bytes.
    kept = np.empty(len(plain) + 4 * (bottom - top) * (right - left) * len(blocks), np.uint8)
    values, last_kept = np.zeros(4, np.int64), np.zeros(4, np.int64)
    written, pending, part = 8 * np.int64(kept.ctypes.data), 0, (top * across + left) // interval
    row, column = divmod(part * interval, across)
    window, held, address, limit, remaining = 0, 0, starts[part], 0, 0
    for _ in range(part * interval, (bottom - 1) * across + right):
        if not remaining:
            if address - (held >> 3) != starts[part]:
                return nothing
            window, held, address, limit = 0, 0, starts[part], starts[part + 1]
            window, held, address = _refilled(window, held, address)
            part, remaining, values[:] = part + 1, interval, 0
        wanted = row >= top and left <= column < right
        for block in range(len(blocks)):
            component, dc, ac = blocks[block, 0], blocks[block, 1], blocks[block, 2]
            table = np.int64(codes.ctypes.data) + ac * codes.strides[0]
            # A look-up uses bits left from the last window, so it need not wait for the next load.
            entry = _entry(np.int64(codes.ctypes.data) + dc * codes.strides[0], window)
            window, held, address = _refilled(window, held, address)
            values[component] += _value(entry, window)
            window, held = window << (entry & 63), held - (entry & 63)
            count = 1 + _INVALID * (entry >> 8 == _INVALID)
            start = stop = 8 * address - held
            while count < 64:
                entry = np.int64(runs[ac, _top(window, RUN_BITS)])
                window, held, address = _refilled(window, held, address)
                # A block that is full has no end code, so a run must not reach that far.
                if count + (entry >> 8 & 127) > 63:
                    entry = _entry(table, window) & 0xFFFF
                window, held = window << (entry & 63), held - (entry & 63)
                stop += (entry & 63) & (count - detail) >> 63
                count += entry >> 8
            if address - (held >> 3) > limit or 64 < count < _END_OF_BLOCK:
                return nothing
            if wanted:
                step, last_kept[component] = values[component] - last_kept[component], values[component]
                is_shortened = stop < 8 * address - held
                if abs(step) >= len(_SIZES) or (not ends[ac] and is_shortened):
                    return nothing
                size, end = np.int64(_SIZES[np.uint64(abs(step))]), ends[ac] * is_shortened
                bits = (step - (step < 0)) & (1 << size) - 1
                written, pending = _appended(written, pending, size << size | bits, 4 + size)
                while start < stop:
                    length = min(56, stop - start)
                    bits = np.int64(_top(_load(start >> 3) << (start & 7), length))
                    (written, pending), start = _appended(written, pending, bits, length), start + length
                written, pending = _appended(written, pending, end >> 8, end & 63)
        row, column = (row, column + 1) if column + 1 < across else (row + 1, 0)
        remaining -= 1
    # The last use of an array frees it, and until here `plain` was used by address.
    if not len(plain) or ((bottom, right) == (down, across) and address - (held >> 3) != limit):
        return nothing
    written, pending = _appended(written, pending, 127, 7)
    file: Array = _file(head, kept, (written >> 3) - np.int64(kept.ctypes.data))
    return file
