"""A smaller JPEG with only some blocks of a larger one, made without decoding any.

No well-kept binding with wheels exposes libjpeg-turbo's own cropping, and that would still decode every code
above the box's last row, one at a time.
"""

import functools
import struct

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.formats.images.geometry import Box, Size
from infeed.formats.images.header import Header

# Defines all four DC tables as the kernel writes them: twelve codes of four bits.
_DC_TABLES = b"\xff\xc4\x00\x76" + b"".join(
    bytes([slot, 0, 0, 0, 12, *[0] * 12, *range(12)]) for slot in range(4)
)
_MOST_BLOCKS = 10
# libjpeg does not smooth the colour planes of a narrower picture.
_NARROWEST = 5
# What passing over a block costs, as a share of decoding it.
_PASSING_COST = 0.25
# Up to here, a picture is decoded whole sooner than it is cut.
_FEW_PIXELS = 1 << 14
# For each reduction, how many coefficients to keep, in zigzag order. Resizing then at least halves the picture,
# and so removes nearly all that the others would show.
_DETAIL = {1: 64, 2: 10, 4: 3, 8: 1}


@functools.lru_cache(8)
def _tables(definitions: bytes) -> tuple[tuple[Array, Array, Indices], int]:
    """Look-up tables from the DHT segments' contents, and a bit for each slot that is set."""
    from infeed.formats.images import scan_kernels as kernels

    codes, runs = np.empty((8, 1 << 16), np.uint32), np.empty((8, 1 << kernels.RUN_BITS), np.uint16)
    tables = codes, runs, np.zeros(8, np.int64)
    return tables, kernels.fill_tables(np.frombuffer(definitions, np.uint8), *tables)


@functools.lru_cache(64)
def _layout(components: bytes, selectors: bytes) -> tuple[Size, Indices, int] | None:
    """An MCU's size in pixels, its blocks, and a bit for each slot of the tables that those need."""
    if components[::3] != selectors[::2] or not 0 < len(components) == len(selectors) * 1.5 <= 12:
        return None
    # A lone component's blocks come one at a time, whatever its factors say.
    factors = [(each & 15, each >> 4) for each in components[1::3]] if len(components) > 3 else [(1, 1)]
    blocks = [
        (component, slots >> 4, 4 + (slots & 3))
        for component, ((down, across), slots) in enumerate(zip(factors, selectors[1::2], strict=True))
        for _ in range(down * across)
    ]
    is_faulty = any(0 in each for each in factors) or any(slots & 0xCC for slots in selectors[1::2])
    if is_faulty or len(blocks) > _MOST_BLOCKS:
        return None
    unit = 8 * max(down for down, _ in factors), 8 * max(across for _, across in factors)
    return unit, np.array(blocks, np.int64), sum({1 << slot for block in blocks for slot in block[1:]})


def cut(header: Header, scan: memoryview, box: Box, reduction: int) -> tuple[Array, Box] | None:
    """A file with the blocks around `box`, and the box that it covers.

    None if that saves nothing, or if the data is not as expected.
    """
    height, width = header.size
    if height * width <= _FEW_PIXELS or not header.is_single_scan:
        return None
    if not (layout := _layout(header.frame[10:], header.scan[5:-3])):
        return None
    (high, wide), blocks, needed = layout
    down, across = -(-height // high), -(-width // wide)
    # Smoothing a halved colour plane reads the sample beyond the box.
    above, beside = (high > 8) * reduction, (wide > 8) * reduction
    top = max(box.top - above, 0) // high
    left = max(min(box.left - beside, width - _NARROWEST * reduction), 0) // wide
    bottom, right = min(-(-(box.bottom + above) // high), down), min(-(-(box.right + beside) // wide), across)
    if reduction == 1 and (bottom - top) * (right - left) + _PASSING_COST * bottom * across > down * across:
        return None
    tables, defined = _tables(header.huffman)
    if needed & ~defined:
        return None
    from infeed.formats.images import scan_kernels as kernels

    kept = Box(top * high, left * wide, min(bottom * high, height), min(right * wide, width))
    frame = header.frame[:5], struct.pack(">HH", *kept.size), header.frame[9:]
    head = np.frombuffer(b"".join([header.tables, _DC_TABLES, *frame, header.scan]), np.uint8)
    grid, units = (down, across, header.interval or down * across), (top, left, bottom, right)
    file = kernels.cut(head, np.frombuffer(scan, np.uint8), *tables, blocks, grid, units, _DETAIL[reduction])
    return (file, kept) if len(file) else None
