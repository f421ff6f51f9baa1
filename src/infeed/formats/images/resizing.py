"""Antialiased resizing, with the filters and pixel centres that Pillow uses.

Seeded pipelines keep their pixels, so the float32 sums must keep their order.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from infeed.block.jit import inline, native, prefetch
from infeed.formats.images import jobs as j
from infeed.formats.images.steps import Pointer, address, at, keep, step
from infeed.formats.images.vectors import address_as, narrowed, picked

# How many rows ahead the source is prefetched. The CPU does not foresee the jump to a crop's next row.
_AHEAD = 4
# The twelve channels of four pixels, in a vector of sixteen.
_LANES = (*range(12), 0, 0, 0, 0)
# The line has this many floats to spare, to be aligned and to be read past its end.
_SPARE = 15 + 5


@inline
def _response(radius: int, distance: float) -> float:
    if distance >= radius:
        return 0.0
    if radius == j.BILINEAR:
        return 1 - distance
    if radius == j.BICUBIC:
        if distance < 1:
            return (1.5 * distance - 2.5) * distance * distance + 1
        return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    angle = math.pi * distance
    return j.LANCZOS * math.sin(angle) * math.sin(angle / j.LANCZOS) / (angle * angle) if angle else 1.0


@inline
def span(job: Pointer, axis: int) -> tuple[float, float, int, int]:
    """In the source: where the box starts, a resized pixel's length, and the box's first and end pixel."""
    edge = job[j.BOX_START + axis] - job[j.SOURCE_START + axis]
    start, stop = edge / job[j.REDUCTION], (edge + job[j.BOX_SIZE + axis]) / job[j.REDUCTION]
    high = min(math.ceil(stop), job[j.SOURCE_SIZE + axis])
    return start, (stop - start) / job[j.RESIZED + axis], max(int(start), 0), high


@inline
def _tap_count(job: Pointer, axis: int) -> int:
    _, length, low, high = span(job, axis)
    return int(max(1, min(math.ceil(2 * job[j.FILTER] * max(length, 1.0)), high - low)))


@inline
def _fill_taps(job: Pointer, axis: int, taps: int, firsts: Pointer, weights: Pointer) -> None:
    """For each output, its first input, and its weights by tap and then output. All inputs lie in the box."""
    (start, length, low, high), count, radius = span(job, axis), job[j.WINDOW_SIZE + axis], job[j.FILTER]
    widening = max(length, 1.0)
    for index in range(count):
        centre, total = start + (job[j.WINDOW_START + axis] + index + 0.5) * length, 0.0
        place = count - 1 - index if job[j.UPSIDE_DOWN + axis] else index
        firsts[place] = first = max(low, min(math.floor(centre - radius * widening + 0.5), high - taps))
        for tap in range(taps):
            weights[tap * count + place] = _response(radius, abs(first + tap + 0.5 - centre) / widening)
            total += weights[tap * count + place]
        for tap in range(taps):
            weights[tap * count + place] /= total


@native
def _blend_line(_: Any, line: Any, firsts: Any, weights: Any, width: Any, taps: Any, target: Any) -> Any:
    """Write at least four RGB pixels, each a weighted sum of float32 pixels. It reads five floats past those.

    Numba does not put the channels of a pixel into one vector by itself.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        with builder.if_else(builder.icmp_signed("==", arguments[4], arguments[4].type(2))) as (two, other):
            # The usual count is spelled out, so that its loop is unrolled.
            with two:
                _blend_groups(builder, *[*arguments[:4], arguments[4].type(2), arguments[5]])
            with other:
                _blend_groups(builder, *arguments)
        return context.get_dummy_value()

    return types.void(line, firsts, weights, *[types.int64] * 3), build


def _blend_groups(
    builder: Any, line: Any, firsts: Any, weights: Any, width: Any, taps: Any, target: Any
) -> None:
    """Build the loop over groups of four pixels. The last group may overlap the one before."""
    number, real, last = width.type, ir.FloatType(), builder.sub(width, width.type(4))
    total = cgutils.alloca_once(builder, ir.VectorType(real, 16))

    def load(pointer: Any, index: Any, count: int) -> Any:
        kind = ir.VectorType(real, count).as_pointer()
        return builder.load(builder.bitcast(builder.gep(pointer, [index]), kind), align=4)

    def add(pixels: list[Any], factors: Any, first: Any, count: int) -> None:
        """Add one tap or two, which one load for each pixel holds."""
        a, b, c, d = (load(pixel, builder.mul(first, number(3)), 8) for pixel in pixels)
        halves = picked(builder, a, b, range(16)), picked(builder, c, d, range(16))
        for tap in range(count):
            values = picked(builder, *halves, [lane // 3 * 8 + lane % 3 + 3 * tap for lane in _LANES])
            own = load(factors, builder.mul(builder.add(first, number(tap)), width), 4)
            product = builder.fmul(values, picked(builder, own, own, [lane // 3 for lane in _LANES]))
            builder.store(builder.fadd(builder.load(total), product), total)

    with cgutils.for_range_slice(builder, number(0), width, number(4)) as (group, _):
        x = builder.select(builder.icmp_signed("<", group, last), group, last)
        starts = [builder.load(builder.gep(firsts, [builder.add(x, number(i))])) for i in range(4)]
        pixels, factors = [builder.gep(line, [start]) for start in starts], builder.gep(weights, [x])
        builder.store(ir.VectorType(real, 16)([0.5] * 16), total)
        with cgutils.for_range_slice(builder, number(0), builder.sub(taps, number(1)), number(2)) as (tap, _):
            add(pixels, factors, tap, 2)
        with builder.if_then(builder.trunc(taps, ir.IntType(1))):
            add(pixels, factors, builder.sub(taps, number(1)), 1)
        whole = builder.fptosi(builder.load(total), ir.VectorType(ir.IntType(32), 16))
        words = builder.bitcast(narrowed(builder, whole, np.uint8), ir.VectorType(ir.IntType(32), 4))
        place = builder.add(target, builder.mul(x, number(3)))
        for indices in ([0, 1], [2]):
            part = picked(builder, words, words, indices)
            builder.store(part, address_as(builder, place, part.type, 4 * indices[0]), align=1)


@step
def resize(source: Pointer, target: Pointer, job: Pointer, limits: Pointer) -> None:
    """Fill the target with the job's window, flipped but not transposed.

    `limits` has the least and greatest value of the target's type, and 0.5 if that needs rounding, or else 0.
    """
    height, width, channels = job[j.WINDOW_SIZE], job[j.WINDOW_SIZE + 1], job[j.CHANNELS]
    row_taps, taps, stride = _tap_count(job, 0), _tap_count(job, 1), job[j.SOURCE_SIZE + 1] * channels
    integers = np.empty(height + width, np.int64)
    floats = np.empty(height * row_taps + width * taps + stride + _SPARE, np.float32)
    rows, columns, row_weights = at(integers, 0), at(integers, height), at(floats, 0)
    weights, line = at(floats, height * row_taps), at(floats, height * row_taps + width * taps)
    for axis in range(2):
        _fill_taps(
            job, axis, taps if axis else row_taps, at(rows, axis * height), weights if axis else row_weights
        )
    start = min(columns[0], columns[width - 1])
    length = (max(columns[0], columns[width - 1]) + taps - start) * channels
    for x in range(width):
        columns[x] = (columns[x] - start) * channels
    line = at(line, (-address(line) & 63) >> 2)
    for y in range(height):
        corner = at(source, rows[y] * stride + start * channels)
        for index in range(0, length, 64):
            prefetch(address(at(corner, (row_taps + _AHEAD) * stride + index)))
        # Two rows at a time, which halves the passes over the line.
        for tap in range(0, row_taps, 2):
            other = min(tap + 1, row_taps - 1)
            upper, lower = at(corner, tap * stride), at(corner, other * stride)
            first = row_weights[tap * height + y]
            second = row_weights[other * height + y] if other > tap else np.float32(0)
            if tap == 0:
                for index in range(length):
                    line[index] = first * np.float32(upper[index]) + second * np.float32(lower[index])
            elif first or second:
                for index in range(length):
                    line[index] += first * np.float32(upper[index]) + second * np.float32(lower[index])
        output = at(target, y * width * channels)
        if job[j.PIXEL_BYTES] == 3 and width >= 4:
            _blend_line(line, columns, weights, width, taps, address(output))
            continue
        least, most, half = limits[0], limits[1], np.float32(limits[2])
        for channel in range(channels):
            for x in range(width):
                total = half
                for tap in range(taps):
                    total += line[columns[x] + tap * channels + channel] * weights[tap * width + x]
                output[x * channels + channel] = min(max(np.floor(total), least), most) if half else total
    keep((integers, floats))
