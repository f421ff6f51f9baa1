"""A smaller JPEG with only some blocks of a larger one, made without decoding any.

No binding with wheels exposes libjpeg-turbo's own cropping.
"""

import functools

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.formats.images.geometry import Box, Size

# Defines all four DC tables as the kernel writes them: twelve codes of four bits.
DC_TABLES = b"\xff\xc4\x00\x76" + b"".join(
    bytes([slot, 0, 0, 0, 12, *[0] * 12, *range(12)]) for slot in range(4)
)
_MOST_BLOCKS = 10
# What passing over a block costs, as a share of decoding it.
_PASSING_COST = 0.25
# For each reduction, the coefficients in zigzag order up to the last that its pixels can show.
_DETAIL = {1: 64, 2: 25, 4: 5, 8: 1}


@functools.lru_cache(8)
def _tables(definitions: bytes) -> tuple[tuple[Array, Array, Indices], frozenset[int]]:
    """Look-up tables from the DHT segments' contents (DC in slots 0 to 3, AC in 4 to 7), and the slots set."""
    from infeed.formats.images import scan_kernels as kernels

    full, quick = np.empty((8, 1 << 16), np.uint16), np.empty((8, 1 << kernels.QUICK_BITS), np.uint16)
    place, ends, defined = 0, np.zeros(8, np.int64), set()
    while place + 17 <= len(definitions):
        is_ac, stop = definitions[place] >> 4 & 1, place + 17 + sum(definitions[place + 1 : place + 17])
        defined.add(slot := 4 * is_ac + (definitions[place] & 3))
        ends[slot] = kernels.fill_tables(
            np.frombuffer(definitions[place + 1 : stop], np.uint8), bool(is_ac), full[slot], quick[slot]
        )
        place = stop
    return (full, quick, ends), frozenset(defined)


@functools.lru_cache(64)
def _layout(components: bytes, selectors: bytes) -> tuple[Size, Indices, frozenset[int]] | None:
    """An MCU's size in pixels, its blocks and their tables, from the frame's and the scan's lists."""
    if components[::3] != selectors[::2] or not 0 < len(components) == len(selectors) * 1.5 <= 12:
        return None
    # A lone component's blocks come one at a time, whatever its factors say.
    factors = [(each & 15, each >> 4) for each in components[1::3]] if len(components) > 3 else [(1, 1)]
    blocks = [
        (component, slots >> 4 & 3, 4 + (slots & 3))
        for component, ((down, across), slots) in enumerate(zip(factors, selectors[1::2], strict=True))
        for _ in range(down * across)
    ]
    if len(blocks) > _MOST_BLOCKS or any(0 in each for each in factors):
        return None
    unit = 8 * max(down for down, _ in factors), 8 * max(across for _, across in factors)
    return unit, np.array(blocks, np.int64), frozenset(slot for block in blocks for slot in block[1:])


def cut(
    scan: memoryview,
    size: Size,
    components: bytes,
    selectors: bytes,
    definitions: bytes,
    interval: int,
    box: Box,
    reduction: int,
) -> tuple[memoryview, Box] | None:
    """The compressed data of a box around `box`, and that box. None if it saves nothing, or fails."""
    if not (layout := _layout(components, selectors)):
        return None
    (high, wide), blocks, needed = layout
    down, across = -(-size[0] // high), -(-size[1] // wide)
    top, left = max(box.top, 0) // high, max(box.left, 0) // wide
    bottom, right = min(-(-box.bottom // high), down), min(-(-box.right // wide), across)
    count = (bottom - top) * (right - left)
    if reduction == 1 and count + _PASSING_COST * bottom * across > down * across:
        return None
    tables, defined = _tables(definitions)
    if not needed <= defined:
        return None
    from infeed.formats.images import scan_kernels as kernels

    # A block grows by less than four bytes, and escaping may double everything.
    output = np.empty(2 * (len(scan) + 4 * count * len(blocks) + 8), np.uint8)
    grid, units = (down, across, interval or down * across), (top, left, bottom, right)
    length = kernels.cut(
        np.frombuffer(scan, np.uint8), *tables, blocks, grid, units, _DETAIL[reduction], output
    )
    kept = Box(top * high, left * wide, min(bottom * high, size[0]), min(right * wide, size[1]))
    return None if length < 0 else (output.data[:length], kept)
