"""A baseline JPEG's tables, in the form that the kernels use."""

import functools

import numpy as np

from infeed.block.arrays import Array

# Brightness blocks down and across in an MCU: 4:4:4, 4:2:2 and 4:2:0.
_FACTORS = {0x11: (1, 1), 0x21: (1, 2), 0x22: (2, 2)}
# The `codes`, `runs`, `steps` and `blocks` of `scan_kernels.read`.
Tables = tuple[Array, Array, Array, Array]


@functools.lru_cache(8)
def _huffman_tables(definitions: bytes, with_runs: bool) -> tuple[Array, Array, int]:
    """Look-up tables from the DHT segments' contents, and a bit for each slot that is set."""
    from infeed.formats.images import scan_kernels as kernels

    codes, runs = np.empty((8, 1 << 16), np.uint32), np.empty((8, 1 << kernels.RUN_BITS), np.uint16)
    return codes, runs, kernels.fill_tables(np.frombuffer(definitions, np.uint8), with_runs, codes, runs)


@functools.lru_cache(256)
def _layout(components: bytes, selectors: bytes, quantisation: bytes) -> tuple[Array, Array, int] | None:
    """The steps, the blocks, and a bit for each slot of the Huffman tables that those need."""
    from infeed.formats.images.scan_kernels import PLACES

    if (len(components), len(selectors)) not in ((3, 2), (9, 6)) or components[::3] != selectors[::2]:
        return None
    if components[1] not in _FACTORS or components[4::3].strip(b"\x11") or len(quantisation) % 65:
        return None
    tables = {table[0]: table[1:] for table in np.frombuffer(quantisation, np.uint8).reshape(-1, 65)}
    if any(slots & 0xCC for slots in selectors[1::2]) or not set(components[2::3]) <= tables.keys() <= {
        0,
        1,
        2,
        3,
    }:
        return None
    steps = np.empty((len(components) // 3, 64), np.int16)
    steps[:, PLACES[1:65]] = [tables[slot] for slot in components[2::3]]
    # A lone component's blocks come one at a time, whatever its factors say.
    factors = [_FACTORS[components[1]], (1, 1), (1, 1)] if len(components) > 3 else [(1, 1)]
    blocks = [
        (component, slots >> 4, 4 + (slots & 3), *divmod(place, across), down, across)
        for component, ((down, across), slots) in enumerate(zip(factors, selectors[1::2], strict=True))
        for place in range(down * across)
    ]
    return steps, np.array(blocks, np.int64), sum({1 << slot for block in blocks for slot in block[1:3]})


@functools.lru_cache(16)
def tables_of(
    components: bytes, selectors: bytes, huffman: bytes, quantisation: bytes, with_runs: bool
) -> Tables | None:
    """From the frame's and the scan's lists, and the tables' segments. None for a rare or a faulty header."""
    if not (layout := _layout(components, selectors, quantisation)):
        return None
    (steps, blocks, needed), (codes, runs, defined) = layout, _huffman_tables(huffman, with_runs)
    return None if needed & ~defined else (codes, runs, steps, blocks)
