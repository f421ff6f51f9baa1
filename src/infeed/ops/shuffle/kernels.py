"""The index arithmetic of shuffles. Saved states depend on these values, so they never change."""

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.jit import brief_kernel, kernel
from infeed.block.kernels import hash_counter

_FEISTEL_ROUNDS = 6


@brief_kernel
def slide(key: int, step: int, numbers: Indices, oldest: int, slots: Indices, rewinds: Indices) -> None:
    """Take `len(slots)` steps, each of which picks a slot and refills it with the input's next row.

    `numbers` has the row number in each slot. `rewinds` gets, for each step, a row number that no row
    in the buffer is below; it is brought up to date once in as many steps as there are slots.
    """
    size = len(numbers)
    until_update = size - step % size
    for index in range(len(slots)):
        bits = hash_counter(key, step + index)
        if size < 1 << 24:
            slot = np.int64(((bits >> np.uint64(24)) * np.uint64(size)) >> np.uint64(40))
        else:
            slot = np.int64(bits % np.uint64(size))
        slots[index] = slot
        numbers[slot] = size + step + index
        until_update -= 1
        if until_update == 0:
            oldest, until_update = numbers[0], size
            for other in range(size):  # `min` would take longer to compile than all the rest.
                oldest = numbers[other] if numbers[other] < oldest else oldest
        rewinds[index] = oldest


@kernel
def permute(key: int, length: int, indices: Indices, out: Indices) -> None:
    """Permute indices below `length` in constant memory: a Feistel network, walked until it is in range."""
    bits = 2
    while (length - 1) >> bits:
        bits += 1
    low_bits = np.uint64(bits // 2)
    low_mask = (np.uint64(1) << low_bits) - np.uint64(1)
    high_mask = (np.uint64(1) << np.uint64(bits - bits // 2)) - np.uint64(1)
    keys = np.empty(_FEISTEL_ROUNDS, np.uint64)
    for turn in range(_FEISTEL_ROUNDS):
        keys[turn] = hash_counter(key, turn)
    # Whole passes rather than a loop for each index: independent iterations overlap in the CPU.
    pending = np.arange(len(indices))
    out[:] = indices
    count = len(indices)
    while count:
        kept = 0
        for index in pending[:count]:
            high, low = np.uint64(out[index]) >> low_bits, np.uint64(out[index]) & low_mask
            for turn in range(0, _FEISTEL_ROUNDS, 2):
                high ^= hash_counter(keys[turn], low) & high_mask
                low ^= hash_counter(keys[turn + 1], high) & low_mask
            out[index] = np.int64((high << low_bits) | low)
            pending[kept] = index
            kept += out[index] >= length
        count = kept
