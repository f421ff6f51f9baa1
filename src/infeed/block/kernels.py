"""The kernels that move payload, and their index arithmetic. `pad` relies on the checks in `measure`."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.hashing import GOLDEN, MIX_1, MIX_2
from infeed.block.jit import brief_kernel, inline, kernel, memcpy, memset, prefetch, prefetch_row

_ROWS_AHEAD, _SLOTS_AHEAD = 6, 24
# Filling this much at once and copying rows over it is twice as fast as filling each row's gap.
_STRIPE_BYTES = 1 << 15
_GOLDEN, _MIX_1, _MIX_2 = np.uint64(GOLDEN), np.uint64(MIX_1), np.uint64(MIX_2)


@kernel
def gather(sources: Indices, nbytes: Indices, target: int) -> None:
    """Copy rows end to end, starting at the address `target`."""
    for row in range(len(sources)):
        if row + _ROWS_AHEAD < len(sources):
            prefetch_row(sources[row + _ROWS_AHEAD], nbytes[row + _ROWS_AHEAD])
        memcpy(target, sources[row], nbytes[row])
        target += nbytes[row]


@kernel
def copy_each(sources: Indices, nbytes: Indices, targets: Indices) -> None:
    """Copy each row to its own address."""
    for row in range(len(sources)):
        memcpy(targets[row], sources[row], nbytes[row])


@brief_kernel
def measure(
    shapes: Indices, sizes: Indices, limits: Indices, multiple: int, batches: Indices, starts: Indices
) -> int:
    """Work out each batch's shape and first item. Returns the first row that does not fit, or -1.

    An axis is padded to its limit, or if that is -1, to its largest size rounded up to `multiple`. With a
    `multiple` of 0, the rows of a batch must be equal. `starts` ends with the total, or -1 if it is absurd.
    """
    first, total = 0, 0.0
    for batch in range(len(sizes)):
        stop, misfit = first + sizes[batch], len(shapes)
        batches[batch, 0], starts[batch], items = sizes[batch], total, float(sizes[batch])
        for axis in range(len(limits)):
            least = largest = shapes[first, axis]
            for row in range(first, stop):
                least, largest = min(least, shapes[row, axis]), max(largest, shapes[row, axis])
            if 0 <= limits[axis] < largest or (not multiple and least < largest):
                row = first
                while (
                    shapes[row, axis] <= limits[axis] if multiple else shapes[row, axis] == shapes[first, axis]
                ):
                    row += 1
                misfit = min(misfit, row)
            batches[batch, axis + 1] = (
                limits[axis] if limits[axis] >= 0 else largest + -largest % max(multiple, 1)
            )
            items *= batches[batch, axis + 1]
        if misfit < len(shapes):
            return misfit
        first, total = stop, total + items
    starts[len(sizes)] = total if total < 2.0**44 else -1
    return -1


@inline
def fill_with(target: int, nbytes: int, value: Array, uniform: bool) -> None:
    """Repeat the bytes `value` at the address `target`. `uniform` says that they are all the same."""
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
    padded: Indices,
    targets: Indices,
    value: Array,
    left: bool,
    start: int,
    stop: int,
) -> None:
    """Copy rows `start:stop` into their batches, and fill the rest with `value`, the bytes of one item.

    Batch b has the shape `padded[b]`, and lies at `targets[b]`.
    """
    rank, itemsize = shapes.shape[1], len(value)
    uniform = True
    for byte in value:
        uniform &= byte == value[0]
    first = 0
    for batch in range(len(padded)):
        slot = itemsize
        for axis in range(rank):
            slot *= padded[batch, axis + 1]
        end, filled = min(first + padded[batch, 0], stop), 0
        stripe = _STRIPE_BYTES // max(slot, 1)
        for row in range(max(first, start), end):
            target = targets[batch] + (row - first) * slot
            # The trailing axes that need no padding, and one more, are contiguous on both sides.
            run, stride, outer = itemsize, itemsize, rank
            while outer and run == stride:
                outer -= 1
                run *= shapes[row, outer]
                stride *= padded[batch, outer + 1]
            gap = stride - run
            if row + _ROWS_AHEAD < stop:
                prefetch_row(sources[row + _ROWS_AHEAD], run)
            if row >= filled and (outer or gap):
                filled, unfilled = min(row + max(stripe, 1), end), 0 if outer or stripe else run
                nbytes = (filled - row) * slot - unfilled
                fill_with(target if left else target + unfilled, nbytes, value, uniform)
            if outer == 0:
                memcpy(target + gap * left, sources[row], run)
                continue
            runs = np.int64(run > 0)
            for axis in range(outer):
                runs *= shapes[row, axis]
            for index in range(runs):
                offset, step, rest = gap * left, stride, index
                for axis in range(outer - 1, -1, -1):
                    size = shapes[row, axis]
                    offset += (rest % size + (padded[batch, axis + 1] - size) * left) * step
                    rest //= size
                    step *= padded[batch, axis + 1]
                memcpy(target + offset, sources[row] + index * run, run)
        first += padded[batch, 0]


@brief_kernel
def swap_in(places: Indices, kept: Indices, slots: Indices, first: int, out: Indices, origins: Indices) -> None:
    """For each slot in turn, note the place of its row, give it the next new place, and swap their origins."""
    width = 8 * origins.shape[1]
    for index, slot in enumerate(slots):
        if index + _SLOTS_AHEAD < len(slots):
            prefetch(kept.ctypes.data + slots[index + _SLOTS_AHEAD] * width)
            prefetch(places.ctypes.data + slots[index + _SLOTS_AHEAD] * 8)
        out[index], places[slot] = places[slot], first + index
        for column in range(origins.shape[1]):
            origins[index, column], kept[slot, column] = kept[slot, column], origins[index, column]


@brief_kernel
def places_in_groups(groups: Array, starts: Indices, out: Indices) -> None:
    """Where each item would be after a stable sort by group. Each group's first place is in `starts`."""
    for index in range(len(groups)):
        out[index] = starts[groups[index]]
        starts[groups[index]] += 1


@inline
def hash_counter(key: Any, counter: Any) -> Any:
    """`hashing.hash_counters` for one counter."""
    x = np.uint64(counter) * _GOLDEN + np.uint64(key)
    x = (x ^ (x >> np.uint64(30))) * _MIX_1
    x = (x ^ (x >> np.uint64(27))) * _MIX_2
    return x ^ (x >> np.uint64(31))
