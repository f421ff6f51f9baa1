"""The two kernels that move payload: gather and pad. Callers have checked every size."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel, memcpy, memset


@kernel
def gather(sources: Indices, nbytes: Indices, target: int) -> None:
    """Copy rows end to end, starting at the address `target`."""
    for row in range(len(sources)):
        memcpy(target, sources[row], nbytes[row])
        target += nbytes[row]


@kernel
def _fill(target: int, nbytes: int, value: Array, uniform: bool) -> None:
    if uniform:
        memset(target, value[0], nbytes)
    elif nbytes:
        done = len(value)
        memcpy(target, value.ctypes.data, done)
        while done < nbytes:
            memcpy(target + done, target, min(done, nbytes - done))
            done *= 2


@kernel
def pad(
    sources: Indices,
    shapes: Indices,
    sizes: Indices,
    padded: Indices,
    targets: Indices,
    value: Array,
    left: bool,
    start: int,
    stop: int,
) -> None:
    """Copy rows `start:stop` into their batches, and fill the rest with `value`, the bytes of one item.

    Batch b takes the next `sizes[b]` rows, pads each to `padded[b]`, and lies at `targets[b]`.
    """
    rank, itemsize = shapes.shape[1], len(value)
    uniform = True
    for byte in value:
        uniform &= byte == value[0]
    first = 0
    for batch in range(len(sizes)):
        slot = itemsize
        for axis in range(rank):
            slot *= padded[batch, axis]
        for row in range(max(first, start), min(first + sizes[batch], stop)):
            target = targets[batch] + (row - first) * slot
            # The trailing axes that need no padding, and one more, are contiguous on both sides.
            run, stride, outer = itemsize, itemsize, rank
            while outer and run == stride:
                outer -= 1
                run *= shapes[row, outer]
                stride *= padded[batch, outer]
            gap = stride - run
            if outer == 0:
                memcpy(target + gap * left, sources[row], run)
                _fill(target if left else target + run, gap, value, uniform)
                continue
            _fill(target, slot, value, uniform)
            runs = np.int64(run > 0)
            for axis in range(outer):
                runs *= shapes[row, axis]
            for index in range(runs):
                offset, step, rest = gap * left, stride, index
                for axis in range(outer - 1, -1, -1):
                    size = shapes[row, axis]
                    offset += (rest % size + (padded[batch, axis] - size) * left) * step
                    rest //= size
                    step *= padded[batch, axis]
                memcpy(target + offset, sources[row] + index * run, run)
        first += sizes[batch]
