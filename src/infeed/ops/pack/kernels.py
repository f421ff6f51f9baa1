"""The loops that decide what goes into each packed row, and the copies that carry that out."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import inline, kernel, memcpy, prefetch
from infeed.block.kernels import fill_with

# An open row is overdue once this many times the waiting inputs have been read since its first.
_PATIENCE = 16
# The bits of a bin's rank that hold its age. The rest hold its number of items.
_AGE_BITS = 28
# Pieces are written in runs of this many items, and asked for this many bytes before they are copied.
_RUN, _AHEAD_BYTES = 128, 4096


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


@inline
def _largest_below(values: Indices, count: int, bound: int) -> int:
    """Return the largest of the first `count` values that is below `bound`, or -1. It has no branch."""
    largest = -1
    for each in range(count):
        largest = max(largest, values[each] if values[each] < bound else -1)
    return largest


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
    fields, whole, inputs = len(limits), limits.sum(), len(bins)
    slots = min(most, inputs) + 1
    for index in range(held):
        slots = max(slots, bins[index] + 1)
    # Each bin has a linked list of its inputs.
    firsts, lasts, following = np.full(slots, -1), np.empty(slots, np.int64), np.empty(inputs, np.int64)
    # A fuller bin ranks higher, and then an older one: the low bits count down from its first input.
    ranks, fitting, low = np.full(slots, -1), np.empty(slots, np.int64), (1 << _AGE_BITS) - 1
    used, free = np.zeros((fields, slots), np.int64), np.empty(slots, np.int64)
    count = closed = done = oldest = spare = top = 0
    for index in range(inputs):
        if index == held:
            for slot in range(slots - 1, -1, -1):
                free[spare] = slot
                spare += firsts[slot] < 0
        size = 0
        for field in range(fields):
            size += lengths[index, field]
        if index >= held:
            bound = (whole - size + 1) << _AGE_BITS
            if fields == 1:
                best = _largest_below(ranks, top, bound)
            else:
                for slot in range(top):
                    fitting[slot] = ranks[slot]
                for field in range(fields):
                    room = limits[field] - lengths[index, field]
                    for slot in range(top):
                        fitting[slot] |= -1 if used[field, slot] > room else 0
                best = _largest_below(fitting, top, bound)
            spare -= best < 0
            bins[index] = free[spare] if best < 0 else bins[low - (best & low)]
        own = bins[index]
        if firsts[own] < 0:
            firsts[own], ranks[own], top = index, low - index, max(top, own + 1)
            count += 1
        else:
            following[lasts[own]] = index
        lasts[own], following[index] = index, -1
        ranks[own] += size << _AGE_BITS
        for field in range(fields):
            used[field, own] += lengths[index, field]
        if index < held:
            continue
        if ranks[own] >> _AGE_BITS < whole:
            while firsts[bins[oldest]] != oldest:
                oldest += 1
            own = bins[oldest]
            if numbers[index] - numbers[oldest] <= _PATIENCE * max(index + 1 - done, most):
                if count <= most:
                    continue
                own = bins[low - (_largest_below(ranks, top, whole << _AGE_BITS) & low)]
        while firsts[own] >= 0:
            gone[done], firsts[own] = firsts[own], following[firsts[own]]
            done += 1
        for field in range(fields):
            used[field, own] = 0
        ranks[own], free[spare] = -1, own
        count, spare = count - 1, spare + 1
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
    sources: Indices,
    sizes: Indices,
    ends: Indices,
    target: int,
    padding: Array,
    ids: Array,
    positions: Array,
    start: int,
    stop: int,
) -> None:
    """Copy one field's pieces into the rows `start:stop` of those at the address `target`, and number them.

    The rest of a row repeats the bytes `padding`, and is numbered 0.
    """
    itemsize, width, uniform = len(padding), ids.shape[1], True
    for byte in padding:
        uniform &= byte == padding[0]
    # The next cache line to ask for, the end of its piece, and the piece after that.
    line = end = 0
    asked, wanted = ends[start - 1] if start else 0, _AHEAD_BYTES
    for row in range(start, stop):
        first, values, used = ends[row - 1] if row else 0, target + row * width * itemsize, 0
        for piece in range(first, ends[row]):
            source, size = sources[piece], sizes[piece]
            for low in range(0, size, _RUN):
                count = min(_RUN, size - low)
                # Pieces lie anywhere, so the CPU cannot guess the next. A steady trickle hides the wait.
                wanted += count * itemsize
                while wanted > 0 and (line < end or asked < len(sizes)):
                    if line >= end:
                        line, end = sources[asked] & -64, sources[asked] + sizes[asked] * itemsize
                        wanted += sources[asked] - line + -end % 64
                        asked += 1
                    prefetch(line)
                    line, wanted = line + 64, wanted - 64
                # Unsigned indices let the loop be vectorised.
                for index in range(np.uint64(low), np.uint64(low + count)):
                    column = np.uint64(used) + index
                    ids[row, column], positions[row, column] = piece - first + 1, index
                memcpy(values + (used + low) * itemsize, source + low * itemsize, count * itemsize)
            used += size
        fill_with(values + used * itemsize, (width - used) * itemsize, padding, uniform)
        for index in range(np.uint64(used), np.uint64(width)):
            ids[row, index] = positions[row, index] = 0
