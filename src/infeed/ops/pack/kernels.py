"""The greedy loop of packing, and the copy that carries it out."""

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel, memcpy, memset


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
def fill(
    sources: Indices, sizes: Indices, ends: Indices, target: int, itemsize: int, ids: Array, positions: Array
) -> None:
    """Copy one field's pieces into the rows at the address `target`, and number them. The rest is zero."""
    width, first = ids.shape[1], 0
    for row in range(len(ends)):
        used = 0
        for piece in range(first, ends[row]):
            size = sizes[piece]
            memcpy(target + used * itemsize, sources[piece], size * itemsize)
            ids[row, used : used + size] = piece - first + 1
            counted = positions[row, used : used + size]
            for index in range(size):
                counted[index] = index
            used += size
        memset(target + used * itemsize, 0, (width - used) * itemsize)
        ids[row, used:] = 0
        positions[row, used:] = 0
        target += width * itemsize
        first = ends[row]
