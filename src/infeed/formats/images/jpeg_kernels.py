"""One box of a baseline JPEG in grey or YCbCr, from its compressed data to its pixels.

No binding with wheels exposes libjpeg-turbo's own cropping, and that would still decode every code above the
box's last row, one at a time.
"""

from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel
from infeed.formats.images.kernels import resize
from infeed.formats.images.plane_kernels import LANES, to_rgb
from infeed.formats.images.scan_kernels import read


@kernel
def decode(scan: Array, tables: Any, numbers: Indices) -> tuple[Array, int, int]:
    """RGB pixels that cover a box, and their top and left at full scale. No pixels if `read` fails.

    `numbers` are the picture's height and width, its restart interval, the box's edges, and the reduction.
    """
    height, width, interval, first_row, first_column, end_row, end_column, reduction = numbers[:8]
    codes, runs, steps, blocks = tables
    factors = blocks[0, 5], blocks[0, 6]
    high, wide = 8 * factors[0], 8 * factors[1]
    down, across = -(-height // high), -(-width // wide)
    # Smoothing a halved colour plane reads the sample beyond the box.
    above, beside = (factors[0] - 1) * reduction, (factors[1] - 1) * reduction
    top, left = max(first_row - above, 0) // high, max(first_column - beside, 0) // wide
    bottom, right = min(-(-(end_row + above) // high), down), min(-(-(end_column + beside) // wide), across)
    rows, columns = (bottom - top) * high, (right - left) * wide
    planes = np.empty((len(steps), rows // reduction, columns // reduction + LANES), np.uint8)
    grid, units = (down, across, interval or down * across), (top, left, bottom, right)
    sides = 8 // reduction, 8 // reduction
    if reduction > 1 and factors == (2, 2):
        # The colours are reduced half as much, instead of being doubled afterwards.
        sides, factors = (sides[0], 2 * sides[0]), (1, 1)
    if not read(scan, codes, runs, steps, blocks, grid, units, sides, planes):
        return planes[:0], 0, 0
    rows, columns = min(rows, height - top * high), min(columns, width - left * wide)
    return to_rgb(planes, factors, -(-rows // reduction), -(-columns // reduction)), top * high, left * wide


@kernel
def render(scans: Array, tables: Any, jobs: Indices, radius: int, targets: Array) -> Array:
    """Decode and resize pictures whose scans lie end to end, and say which of them failed.

    A job has the numbers for `decode`, a `Turn`, its row in `targets`, and the length of its scan.
    """
    failed, start = np.zeros(len(jobs), np.bool_), 0
    for index, job in enumerate(jobs):
        pixels, top, left = decode(scans[start : start + job[12]], tables, job)
        failed[index], start, reduction = not len(pixels), start + job[12], job[7]
        if len(pixels):
            rows, columns = (job[3:7:2] - top) / reduction, (job[4:7:2] - left) / reduction
            turn = job[8] != 0, job[9] != 0, job[10] != 0
            resize(pixels, (rows[0], columns[0], rows[1], columns[1]), radius, targets[job[11]], turn)
    return failed
