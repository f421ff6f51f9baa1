"""A baseline JPEG's tables, in the form that the kernels use."""

import functools

import numpy as np

from infeed.block.arrays import Array

# Brightness blocks down and across in an MCU: 4:4:4, 4:2:2 and 4:2:0.
_FACTORS = {0x11: (1, 1), 0x21: (1, 2), 0x22: (2, 2)}
# The `codes`, `runs`, `steps` and `blocks` of `scan_kernels.read`.
Tables = tuple[Array, Array, Array, Array]


@functools.lru_cache(8)
def _huffman_tables(definitions: bytes) -> tuple[Array, Array, frozenset[int]]:
    """Look-up tables from the DHT segments' contents (DC in slots 0 to 3, AC in 4 to 7), and the slots set."""
    from infeed.formats.images import scan_kernels as kernels

    codes, runs = np.empty((8, 1 << 16), np.uint32), np.empty((8, 1 << kernels.RUN_BITS), np.uint16)
    place, defined = 0, set()
    while place < len(definitions):
        name, stop = definitions[place], place + 17 + sum(definitions[place + 1 : place + 17])
        defined.add(slot := name >> 2 | name & 3)
        table = np.frombuffer(definitions[place + 1 : stop], np.uint8)
        if name & 0xEC or stop > len(definitions) or not kernels.fill_tables(table, slot, codes, runs):
            return codes, runs, frozenset()
        place = stop
    return codes, runs, frozenset(defined)


@functools.lru_cache(64)
def tables_of(components: bytes, selectors: bytes, huffman: bytes, quantisation: bytes) -> Tables | None:
    """From the frame's and the scan's lists, and the tables' segments. None for a rare or a faulty header."""
    from infeed.formats.images.scan_kernels import PLACES

    if (len(components), len(selectors)) not in ((3, 2), (9, 6)) or components[::3] != selectors[::2]:
        return None
    if components[1] not in _FACTORS or components[4::3].strip(b"\x11") or len(quantisation) % 65:
        return None
    # A lone component's blocks come one at a time, whatever its factors say.
    factors = _FACTORS[components[1]] if len(components) > 3 else (1, 1)
    blocks = [
        (component, slots >> 4, 4 + (slots & 15), *place, *counts)
        for component, (counts, slots) in enumerate(
            zip([factors, (1, 1), (1, 1)], selectors[1::2], strict=False)
        )
        for place in np.ndindex(counts)
    ]
    codes, runs, defined = _huffman_tables(huffman)
    tables = {table[0]: table[1:] for table in np.frombuffer(quantisation, np.uint8).reshape(-1, 65)}
    if not all(dc < 4 and {dc, ac} <= defined for _, dc, ac, *_ in blocks):
        return None
    if not set(components[2::3]) <= tables.keys() <= {0, 1, 2, 3}:
        return None
    steps = np.empty((len(components) // 3, 64), np.int16)
    steps[:, PLACES[1:65]] = [tables[slot] for slot in components[2::3]]
    return codes, runs, steps, np.array(blocks, np.int64)
