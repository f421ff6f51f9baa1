"""A smaller JPEG with only some blocks of a larger one, made without decoding any.

No well-kept binding with wheels exposes libjpeg-turbo's own cropping, and that would still decode every code
above the box's last row, one at a time.
"""

import threading
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import inline, kernel, memcpy, subroutine
from infeed.formats.images import header as h
from infeed.formats.images import jobs as j
from infeed.formats.images.scan_kernels import RUN_BITS, cut, fill_tables
from infeed.formats.images.steps import address, at

# Up to here, a picture is decoded whole sooner than it is cut.
FEW_PIXELS = 1 << 14
# Defines all four DC tables as `cut` writes them: twelve codes of four bits.
_DC_TABLES = np.array(
    [0xFF, 0xC4, 0, 0x76, *[byte for slot in range(4) for byte in (slot, 0, 0, 0, 12, *[0] * 12, *range(12))]],
    np.uint8,
)
_MOST_BLOCKS = 10
# libjpeg does not smooth the colour planes of a narrower picture.
_NARROWEST = 5
# What passing over a block costs, as a share of decoding it.
_PASSING_COST = 0.25
# Where a thread's tables keep the size of their definitions, and a bit for each slot that those fill.
_KNOWN_BYTES, _FILLED = 8, 9


class _Tables(threading.local):
    """This thread's look-up tables, and the definitions that they were made from. Most files share theirs."""

    def __init__(self) -> None:
        codes, runs = np.empty((8, 1 << 16), np.uint32), np.empty((8, 1 << RUN_BITS), np.uint16)
        self.arrays = codes, runs, np.zeros(10, np.int64), np.empty(1 << 12, np.uint8)


TABLES = _Tables()


@inline
def _append(target: Array, size: int, source: Array, start: int, stop: int) -> int:
    memcpy(address(at(target, size)), address(at(source, start)), stop - start)
    return size + stop - start


@subroutine
def _append_tables(target: Array, data: Array, header: Indices) -> int:
    """Begin a file with the tables, and return its size so far. Metadata and stray bytes are left out."""
    size, place = _append(target, 0, data, 0, 2), 2
    while place < header[h.DATA]:
        marker, start, place = h.next_segment(data, place)
        if h.is_table(marker):
            size = _append(target, size, data, start, place)
    return int(size)


@subroutine
def _append_scan_header(target: Array, size: int, data: Array, header: Indices) -> int:
    """Some cameras write a wrong range of coefficients. libjpeg's warning about it would hide any damage."""
    size = _append(target, size, data, header[h.SCAN], header[h.DATA])
    if header[h.IS_SINGLE_SCAN]:
        target[size - 3], target[size - 2], target[size - 1] = 0, 63, 0
    return int(size)


@subroutine
def _whole(data: Array, header: Indices) -> Array:
    file = np.empty(header[h.DATA_END] + 2, np.uint8)
    size = _append(file, _append_tables(file, data, header), data, header[h.RESTARTS], header[h.RESTARTS_END])
    size = _append(file, size, data, header[h.FRAME], header[h.FRAME_END])
    size = _append_scan_header(file, size, data, header)
    return file[: _append(file, size, data, header[h.DATA], header[h.DATA_END] + 2)]


@kernel
def stripped(headers: Indices) -> Array:
    """The first file, without metadata or stray bytes in its header."""
    file: Array = _whole(h.file_of(headers[0]), headers[0])
    return file


@subroutine
def _filled_slots(data: Array, header: Indices, tables: Any) -> int:
    """Make the tables those of this file, and return a bit for each slot that it defines."""
    (codes, runs, ends, known), size, place, is_known = tables, 0, 2, True
    while place < header[h.DATA]:
        marker, start, place = h.next_segment(data, place)
        if marker == h.HUFFMAN:
            if size + place - start > len(known):
                ends[_KNOWN_BYTES] = ends[_FILLED] = 0
                return 0
            for index in range(start + 4, place):
                is_known &= known[size] == data[index]
                known[size], size = data[index], size + 1
    if not is_known or size != ends[_KNOWN_BYTES]:
        ends[_KNOWN_BYTES], ends[_FILLED] = size, fill_tables(known[:size], codes, runs, ends)
    return int(ends[_FILLED])


@subroutine
def _layout(data: Array, header: Indices, blocks: Indices) -> tuple[int, int, int, int]:
    """Fill in an MCU's blocks. Returns their number or 0, its size, and a bit for each table they use."""
    channels, count, high, wide, needed = header[h.CHANNELS], 0, 8, 8, 0
    if (
        not header[h.IS_SINGLE_SCAN]
        or channels > 4
        or header[h.FRAME_END] - header[h.FRAME] != 10 + 3 * channels
    ):
        return 0, 0, 0, 0
    for channel in range(channels):
        component, selector = header[h.FRAME] + 10 + 3 * channel, header[h.SCAN] + 5 + 2 * channel
        # A lone component's blocks come one at a time, whatever its factors say.
        factors, slots = data[component + 1] + 0 if channels > 1 else 0x11, data[selector + 1] + 0
        own = (factors & 15) * (factors >> 4)
        if data[component] != data[selector] or slots & 0xCC or not 0 < own <= _MOST_BLOCKS - count:
            return 0, 0, 0, 0
        for block in range(count, count + own):
            blocks[block, 0], blocks[block, 1], blocks[block, 2] = channel, slots >> 4, 4 + (slots & 3)
        high, wide = max(high, 8 * (factors & 15)), max(wide, 8 * (factors >> 4))
        count, needed = count + own, needed | 1 << (slots >> 4) | 16 << (slots & 3)
    return count, high, wide, needed


@subroutine
def _part(data: Array, header: Indices, job: Indices, tables: Any) -> tuple[Array, int, int]:
    """A file with the blocks around the needed pixels, and its height and width.

    The job learns where it begins. The height is 0 if that saves nothing, or if the data is not as expected.
    """
    height, width, reduction = header[h.ROWS], header[h.COLUMNS], job[j.REDUCTION]
    blocks, head = np.empty((_MOST_BLOCKS, 3), np.int64), np.empty(header[h.DATA] + len(_DC_TABLES), np.uint8)
    count, high, wide, needed = _layout(data, header, blocks)
    if not count:
        return head, 0, 0
    down, across = -(-height // high), -(-width // wide)
    # Smoothing a halved colour plane reads the sample beyond the box.
    above, beside = (high > 8) * reduction, (wide > 8) * reduction
    top = max(job[j.NEEDED_TOP] - above, 0) // high
    left = max(min(job[j.NEEDED_LEFT] - beside, width - _NARROWEST * reduction), 0) // wide
    bottom = min(-(-(job[j.NEEDED_BOTTOM] + above) // high), down)
    right = min(-(-(job[j.NEEDED_RIGHT] + beside) // wide), across)
    if reduction == 1 and (bottom - top) * (right - left) + _PASSING_COST * bottom * across > down * across:
        return head, 0, 0
    if needed & ~_filled_slots(data, header, tables):
        return head, 0, 0
    rows, columns = min(bottom * high, height) - top * high, min(right * wide, width) - left * wide
    frame = _append(head, _append_tables(head, data, header), _DC_TABLES, 0, len(_DC_TABLES))
    size = _append(head, frame, data, header[h.FRAME], header[h.FRAME_END])
    size = _append_scan_header(head, size, data, header)
    head[frame + 5], head[frame + 6], head[frame + 7], head[frame + 8] = rows >> 8, rows, columns >> 8, columns
    interval = h.word(data, header[h.RESTARTS] + 4) if header[h.RESTARTS_END] >= header[h.RESTARTS] + 6 else 0
    # How many coefficients to keep, in zigzag order. Resizing at least halves a reduced picture, and so removes
    # nearly all that the others would show.
    detail = 64 if reduction == 1 else 10 if reduction == 2 else 3 if reduction == 4 else 1
    scan, grid = data[header[h.DATA] : header[h.DATA_END]], (down, across, interval or down * across)
    codes, runs, ends, _ = tables
    file = cut(head[:size], scan, codes, runs, ends, blocks[:count], grid, (top, left, bottom, right), detail)
    if len(file):
        job[j.SOURCE_START], job[j.SOURCE_START + 1] = top * high, left * wide
    return file, rows if len(file) else 0, columns


@kernel
def prepare(headers: Indices, jobs: Indices, row: int, channels: int, few_pixels: int, tables: Any) -> Any:
    """Return a file with the pixels that a job needs, and an array for them, which becomes the job's source."""
    header, job = headers[row], jobs[row]
    file = data = h.file_of(header)
    rows = columns = 0
    job[j.REDUCTION] = reduction = 1 if header[h.IS_LOSSLESS] else job[j.MOST_REDUCTION]
    if header[h.ROWS] * header[h.COLUMNS] > few_pixels:
        file, rows, columns = _part(data, header, job, tables)
    if not rows:
        file, rows, columns = _whole(data, header), header[h.ROWS], header[h.COLUMNS]
    rows, columns = -(-rows // reduction), -(-columns // reduction)
    pixels = np.empty((rows, columns, channels), np.uint8)
    job[j.SOURCE], job[j.SOURCE_SIZE], job[j.SOURCE_SIZE + 1] = address(at(pixels, 0)), rows, columns
    return file, pixels
