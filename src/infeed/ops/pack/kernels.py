"""The loops that decide what goes into each packed row, and the copies that carry that out."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import inline, kernel, memcpy, prefetch
from infeed.block.kernels import fill_with

# An open row is overdue once this many times the waiting inputs have been read since its first.
_PATIENCE = 16
# How many items of a piece are numbered between the requests for its values.
_RUN = 128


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
def _first_largest(values: Indices, count: int) -> int:
    """Return the place of the largest of the first `count` values, or `count` if all are negative."""
    largest, place = 0, count
    for each in range(count):
        largest = max(largest, values[each])
    # No early exit, so that it is vectorised.
    for each in range(count):
        place = min(place, each if values[each] == largest else count)
    return place


@inline
def _remove(values: Indices, place: int, count: int, last: int) -> None:
    """Close the gap at `place` among the first `count` values, and put `last` behind them."""
    for each in range(np.uint64(place), np.uint64(count - 1)):
        values[each] = values[each + np.uint64(1)]
    values[count - 1] = last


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
    following, places = np.empty(len(bins), np.int64), np.empty(slots, np.int64)
    # These go with `order`, so that the searches read consecutive memory.
    used, total = np.zeros((fields, slots), np.int64), np.zeros(slots, np.int64)
    scores = np.empty(slots, np.int64)
    count = closed = done = 0
    for index in range(len(bins)):
        if index == held:
            free = count
            for slot in range(slots):
                if firsts[slot] < 0:
                    order[free] = slot
                    free += 1
        if index >= held:
            for each in range(count):
                scores[each] = total[each]
            for field in range(fields):
                room = limits[field] - lengths[index, field]
                for each in range(count):
                    scores[each] |= -1 if used[field, each] > room else 0
            place = _first_largest(scores, count)
            own = bins[index] = order[place]
        else:
            own = bins[index]
            place = places[own] = count if firsts[own] < 0 else places[own]
        if firsts[own] < 0:
            firsts[own], order[count] = index, own
            count += 1
        else:
            following[lasts[own]] = index
        lasts[own], following[index] = index, -1
        for field in range(fields):
            used[field, place] += lengths[index, field]
            total[place] += lengths[index, field]
        if index < held:
            continue
        if total[place] < whole:
            place = 0
            if numbers[index] - numbers[firsts[order[0]]] <= _PATIENCE * max(index + 1 - done, most):
                if count <= most:
                    continue
                place = _first_largest(total, count)
        own = order[place]
        while firsts[own] >= 0:
            gone[done], firsts[own] = firsts[own], following[firsts[own]]
            done += 1
        _remove(order, place, count, own)
        _remove(total, place, count, 0)
        for field in range(fields):
            _remove(used[field], place, count, 0)
        count -= 1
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
    for row in range(start, stop):
        first, values, used = ends[row - 1] if row else 0, target + row * width * itemsize, 0
        for piece in range(first, ends[row]):
            source, size = sources[piece], sizes[piece]
            # The piece comes from memory while it is numbered. Unsigned indices let the loop be vectorised.
            for low in range(0, size, _RUN):
                high = min(low + _RUN, size)
                for line in range(source + low * itemsize, source + high * itemsize, 64):
                    prefetch(line)
                for index in range(np.uint64(low), np.uint64(high)):
                    column = np.uint64(used) + index
                    ids[row, column], positions[row, column] = piece - first + 1, index
            memcpy(values + used * itemsize, source, size * itemsize)
            used += size
        fill_with(values + used * itemsize, (width - used) * itemsize, padding, uniform)
        for index in range(np.uint64(used), np.uint64(width)):
            ids[row, index] = positions[row, index] = 0
