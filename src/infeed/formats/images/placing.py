"""Kernels that draw each image's random numbers, and work out its crop and flip from them."""

import math
from typing import Any

from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array, Indices
from infeed.block.hashing import GOLDEN, signed
from infeed.block.jit import brief_kernel, inline, native
from infeed.formats.images import jobs as j
from infeed.formats.images.geometry import ATTEMPTS, CENTRED, RESIZED_BOX, WINDOW

# Philox4x64-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
_FACTOR_0, _FACTOR_1 = signed(0xD2E7470EE14C6C93), signed(0xCA5A826395121157)
_BUMP_0, _BUMP_1 = signed(GOLDEN), signed(0xBB67AE8584CAA73B)
# A reduced scale leaves the filter this much to shrink, so that the result is close to the full scale's.
_LEAST_SHRINKING = 2


@native
def _product(_: Any, first: Any, second: Any) -> Any:
    """The high and low words of an unsigned product."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        wide = builder.mul(*(builder.zext(each, ir.IntType(128)) for each in arguments))
        words = [builder.trunc(each, ir.IntType(64)) for each in (builder.lshr(wide, wide.type(64)), wide)]
        return context.make_tuple(builder, signature.return_type, words)

    return types.UniTuple(types.int64, 2)(types.int64, types.int64), build


@brief_kernel
def draw(key: int, row_keys: Indices, draws: Array) -> None:
    """Fill each row with what `random()` gives on its generator from `row_generators`, four at a time."""
    for row in range(len(draws)):
        for start in range(0, draws.shape[1], 4):
            words, first, second = ((start >> 2) + 1, 0, 0, 0), key, row_keys[row]
            for _ in range(10):
                lower, upper = _product(_FACTOR_0, words[0]), _product(_FACTOR_1, words[2])
                words = upper[0] ^ words[1] ^ first, upper[1], lower[0] ^ words[3] ^ second, lower[1]
                first, second = first + _BUMP_0, second + _BUMP_1
            for index in range(4):
                draws[row, start + index] = (words[index] >> 11 & (1 << 53) - 1) / (1 << 53)


@inline
def _covering(height: int, width: int, rows: int, columns: int) -> tuple[int, int]:
    """The smallest size with the picture's shape that covers `rows` by `columns`, rounded down."""
    if height * columns <= width * rows:
        return rows, rows * width // height
    return columns * height // width, columns


@inline
def _axis(job: Indices, axis: int, is_reversed: int, length: int, spans: tuple[int, ...], radius: int) -> None:
    """Store the box, the resized length and the window of one upright axis, and what they need."""
    start, size, resized, first, count = spans
    if is_reversed:
        start, first = length - start - size, resized - first - count
    job[j.BOX_START + axis], job[j.BOX_SIZE + axis], job[j.RESIZED + axis] = start, size, resized
    job[j.WINDOW_START + axis], job[j.WINDOW_SIZE + axis] = first, count
    low, high, step = 0, size, size / resized
    if first >= 0 and first + count <= resized:
        reach = 0.0 if size == resized else radius * max(step, 1.0)
        low, high = (
            max(math.floor(first * step - reach), 0),
            min(math.ceil((first + count) * step + reach), size),
        )
    job[j.NEEDED_TOP + axis], job[j.NEEDED_BOTTOM + axis] = start + low, start + high


@brief_kernel
def place(jobs: Indices, start: int, stop: int, draws: Array, settings: Array) -> None:
    """Work out some jobs' geometry from their pictures' sizes and turns.

    `settings` has the size and the short side, or zeros, then whether to flip, the filter, and `settings_of`.
    """
    side, radius, kind = int(settings[2]), int(settings[4]), settings[5]
    first, second, third, fourth = settings[6], settings[7], settings[8], settings[9]
    for row in range(start, stop):
        job, used, fits = jobs[row], 0, True
        axis, wanted = job[j.TRANSPOSED], (int(settings[0]), int(settings[1]))
        height, width = job[j.PICTURE_ROWS + axis], job[j.PICTURE_COLUMNS - axis]
        is_window = kind == WINDOW or (kind == CENTRED and wanted[0] > 0)
        rows, columns = height, width
        if kind == CENTRED and not is_window:
            rows, columns = max(1, round(height * first)), max(1, round(width * first))
        elif kind == RESIZED_BOX:
            rows = max(1, round(min(height, width / third)))
            columns = max(1, round(min(width, height * fourth)))
        top, left = (height - rows) // 2, (width - columns) // 2
        while kind == RESIZED_BOX and used < 4 * ATTEMPTS:
            area = height * width * (first + (second - first) * draws[row, used])
            ratio, used = third * (fourth / third) ** draws[row, used + 1], used + 4
            high, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < high <= height and 0 < wide <= width:
                rows, top = high, int(draws[row, used - 2] * (height - high + 1))
                columns, left = wide, int(draws[row, used - 1] * (width - wide + 1))
                break
        resized, down, across = (rows, columns), 0, 0
        if side:
            resized = _covering(rows, columns, side, side)
        elif is_window and kind == CENTRED:
            resized = _covering(rows, columns, round(wanted[0] / first), round(wanted[1] / first))
        elif wanted[0] and not is_window:
            resized = wanted
        size = wanted if is_window else resized
        spare_rows, spare_columns = resized[0] - size[0], resized[1] - size[1]
        if kind == WINDOW:
            spare_rows, spare_columns = spare_rows + int(second + fourth), spare_columns + int(first + third)
            fits, used = settings[10] > 0 or min(spare_rows, spare_columns) >= 0, 2
            # A side that is too short is padded at both ends by what it lacks.
            down = int(draws[row, 0] * (abs(spare_rows) + 1)) - int(second) + min(spare_rows, 0)
            across = int(draws[row, 1] * (abs(spare_columns) + 1)) - int(first) + min(spare_columns, 0)
        elif is_window:
            down = round(spare_rows / 2) if spare_rows >= 0 else -(-spare_rows // 2)
            across = round(spare_columns / 2) if spare_columns >= 0 else -(-spare_columns // 2)
        _axis(job, axis, job[j.UPSIDE_DOWN], height, (top, rows, resized[0], down, size[0]), radius)
        _axis(job, 1 - axis, job[j.MIRRORED], width, (left, columns, resized[1], across, size[1]), radius)
        if settings[3]:
            job[j.MIRRORED], used = job[j.MIRRORED] ^ (draws[row, used] < 0.5), used + 1
        spare = min(rows / resized[0], columns / resized[1]) / _LEAST_SHRINKING if radius else 0.0
        job[j.MOST_REDUCTION] = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1
        job[j.HEIGHT], job[j.WIDTH], job[j.DRAWS_USED] = size[0] * fits, size[1], used
