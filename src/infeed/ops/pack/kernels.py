"""The loops that decide what goes into each packed row, and the copies that carry that out."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel, memcpy, prefetch
from infeed.block.kernels import fill_with

# An open row is overdue once this many times the waiting inputs have been read since its first.
_PATIENCE = 16
_PREFETCHED_BYTES = 1 << 13


@kernel
def arrange(
    lengths: Indices,
    limits: Indices,
    split: bool,
    cursor: Indices,
    owners: Indices,
    starts: Indices,
    sizes: Indices,
    ends: Indices,
    cursors: Indices,
) -> tuple[int, int]:
    """Cut inputs into pieces, until they run out or `len(ends)` rows are closed. Returns how many of each.

    A cursor is an input's index, followed by how much of each of its fields is gone. Piece i is `sizes[i]`
    items from `starts[i]` on of input `owners[i]`. Row r ends before piece `ends[r]`, at `cursors[r]`.
    """
    fields, room, taken = len(limits), limits.copy(), cursor[1:]
    pieces = rows = 0
    while cursor[0] < len(lengths) and rows < len(ends):
        empty = fits = True
        for field in range(fields):
            left = lengths[cursor[0], field] - taken[field]
            empty &= left == 0
            fits &= left <= room[field]
        closes = not fits
        if not empty and (fits or split):
            owners[pieces] = cursor[0]
            full = 0
            for field in range(fields):
                size = min(lengths[cursor[0], field] - taken[field], room[field])
                starts[pieces, field], sizes[pieces, field] = taken[field], size
                taken[field] += size
                room[field] -= size
                full += room[field] == 0
            closes = full == fields or (split and full > 0)
            pieces += 1
        if fits:
            cursor[0] += 1
            taken[:] = 0
        if closes:
            ends[rows] = pieces
            for index in range(fields + 1):
                cursors[rows, index] = cursor[index]
            for field in range(fields):
                room[field] = limits[field]
            rows += 1
    return pieces, rows


@kernel
def best_fit(
    lengths: Indices,
    numbers: Indices,
    limits: Indices,
    most: int,
    held: int,
    bins: Indices,
    gone: Indices,
    ends: Indices,
    closers: Indices,
) -> int:
    """Give a bin to each input from `held` on, with at most `most` left open. Returns how many were closed.

    Closed bin r has the inputs `gone[ends[r - 1] : ends[r]]`, and was closed by input `closers[r]`. Saved
    states depend on these choices, so they never change. None depends on which number a bin has.
    """
    fields, whole = len(limits), limits.sum()
    slots = min(most, len(bins)) + 1
    for index in range(held):
        slots = max(slots, bins[index] + 1)
    # The open bins, oldest first, and then the free ones. Each has a linked list of its inputs.
    order, firsts, lasts = np.empty(slots, np.int64), np.full(slots, -1), np.empty(slots, np.int64)
    following = np.empty(len(bins), np.int64)
    used, total = np.zeros((slots, fields), np.int64), np.zeros(slots, np.int64)
    count = closed = done = 0
    for index in range(len(bins)):
        if index == held:
            free = count
            for slot in range(slots):
                if firsts[slot] < 0:
                    order[free] = slot
                    free += 1
        if index >= held:
            size, fullest, place = 0, -1, count
            for field in range(fields):
                size += lengths[index, field]
            for each in range(count):
                if fullest < total[order[each]] <= whole - size:
                    fits = True
                    for field in range(fields):
                        fits &= used[order[each], field] + lengths[index, field] <= limits[field]
                    if fits:
                        fullest, place = total[order[each]], each
            bins[index] = order[place]
        own = bins[index]
        if firsts[own] < 0:
            firsts[own], order[count] = index, own
            count += 1
        else:
            following[lasts[own]] = index
        lasts[own], following[index] = index, -1
        for field in range(fields):
            used[own, field] += lengths[index, field]
            total[own] += lengths[index, field]
        if index < held:
            continue
        if total[own] < whole:
            place = 0
            if numbers[index] - numbers[firsts[order[0]]] <= _PATIENCE * max(index + 1 - done, most):
                if count <= most:
                    continue
                for each in range(count):
                    if total[order[each]] > total[order[place]]:
                        place = each
        own = order[place]
        while firsts[own] >= 0:
            gone[done], firsts[own] = firsts[own], following[firsts[own]]
            done += 1
        count -= 1
        for each in range(place, count):
            order[each] = order[each + 1]
        order[count], used[own], total[own] = own, 0, 0
        ends[closed], closers[closed] = done, index
        closed += 1
    return closed


@kernel
def append(sources: Indices, sizes: Indices, target: int, item: Array) -> None:
    """Copy sequences end to end to the address `target`, each followed by the bytes `item`."""
    for row in range(len(sources)):
        nbytes = sizes[row] * len(item)
        memcpy(target, sources[row], nbytes)
        memcpy(target + nbytes, item.ctypes.data, len(item))
        target += nbytes + len(item)


@kernel
def fill(
    sources: Indices, sizes: Indices, ends: Indices, target: int, padding: Array, ids: Array, positions: Array
) -> None:
    """Copy one field's pieces into the rows at the address `target`, and number them.

    The rest of a row repeats the bytes `padding`, and is numbered 0.
    """
    itemsize, uniform = len(padding), True
    for byte in padding:
        uniform &= byte == padding[0]
    width, first = ids.shape[1], 0
    for row in range(len(ends)):
        used = 0
        for piece in range(first, ends[row]):
            size = sizes[piece]
            memcpy(target + used * itemsize, sources[piece], size * itemsize)
            if piece + 1 < len(sizes):
                # The next piece comes from memory while this one is numbered.
                for offset in range(0, min(sizes[piece + 1] * itemsize, _PREFETCHED_BYTES), 64):
                    prefetch(sources[piece + 1] + offset)
            ids[row, used : used + size] = piece - first + 1
            counted = positions[row, used : used + size]
            for index in range(size):
                counted[index] = index
            used += size
        fill_with(target + used * itemsize, (width - used) * itemsize, padding, uniform)
        ids[row, used:] = 0
        positions[row, used:] = 0
        target += width * itemsize
        first = ends[row]
