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
_CHUNK = 64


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
def _blend_four(_: Any, line: Any, firsts: Any, weights: Any, width: Any, taps: Any, target: Any) -> Any:
    """Write four RGB pixels, each a weighted sum of float32 pixels. It reads one float past the last of those.

    Numba does not put the channels of a pixel into one vector by itself.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        line, firsts, weights, width, taps, target = arguments
        four, sixteen = (ir.VectorType(ir.FloatType(), count) for count in (4, 16))

        def load(pointer: Any, index: Any) -> Any:
            return builder.load(builder.bitcast(builder.gep(pointer, [index]), four.as_pointer()), align=4)

        pixels = [builder.gep(line, [builder.load(builder.gep(firsts, [taps.type(i)]))]) for i in range(4)]
        total = cgutils.alloca_once_value(builder, sixteen([0.5] * 16))
        with cgutils.for_range(builder, taps) as loop:
            a, b, c, d = (load(pixel, builder.mul(loop.index, taps.type(3))) for pixel in pixels)
            values = picked(
                builder, picked(builder, a, b, range(8)), picked(builder, c, d, range(8)), range(16)
            )
            factors = load(weights, builder.mul(loop.index, width))
            product = builder.fmul(values, picked(builder, factors, factors, [lane // 4 for lane in range(16)]))
            builder.store(builder.fadd(builder.load(total), product), total)
        whole = builder.fptosi(builder.load(total), ir.VectorType(ir.IntType(32), 16))
        lanes, rgb = narrowed(builder, whole, np.uint8), [lane for lane in range(16) if lane % 4 < 3]
        words = builder.bitcast(picked(builder, lanes, lanes, rgb + [0] * 4), ir.VectorType(ir.IntType(32), 4))
        for indices in ([0, 1], [2]):
            part = picked(builder, words, words, indices)
            builder.store(part, address_as(builder, target, part.type, 4 * indices[0]), align=1)
        return context.get_dummy_value()

    return types.void(line, firsts, weights, *[types.int64] * 3), build


@step
def resize(source: Pointer, target: Pointer, job: Pointer, limits: Pointer) -> None:
    """Fill the target with the job's window, flipped but not transposed.

    `limits` has the least and greatest value of the target's type, and 0.5 if that needs rounding, or else 0.
    """
    height, width, channels = job[j.WINDOW_SIZE], job[j.WINDOW_SIZE + 1], job[j.CHANNELS]
    row_taps, taps, stride = _tap_count(job, 0), _tap_count(job, 1), job[j.SOURCE_SIZE + 1] * channels
    integers = np.empty(height + width, np.int64)
    floats = np.empty(height * row_taps + width * taps + stride + _CHUNK, np.float32)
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
    # Whole chunks spare the loops their slow ends, wherever the source has that much more.
    chunked, spare = length + -length % _CHUNK, (job[j.SOURCE_SIZE] - row_taps + 1) * stride - start * channels
    line[length] = 0
    for y in range(height):
        corner = at(source, rows[y] * stride + start * channels)
        for index in range(0, length, 64):
            prefetch(address(at(corner, (row_taps + _AHEAD) * stride + index)))
        count = chunked if rows[y] * stride + chunked <= spare else length
        # Two rows at a time, which halves the passes over the line.
        for tap in range(0, row_taps, 2):
            other = min(tap + 1, row_taps - 1)
            upper, lower = at(corner, tap * stride), at(corner, other * stride)
            first = row_weights[tap * height + y]
            second = row_weights[other * height + y] if other > tap else np.float32(0)
            if tap == 0:
                for index in range(count):
                    line[index] = first * np.float32(upper[index]) + second * np.float32(lower[index])
            elif first or second:
                for index in range(count):
                    line[index] += first * np.float32(upper[index]) + second * np.float32(lower[index])
        output = at(target, y * width * channels)
        if job[j.PIXEL_BYTES] == 3 and width >= 4:
            for group in range(0, width, 4):
                x = min(group, width - 4)
                firsts, factors, place = at(columns, x), at(weights, x), address(output) + 3 * x
                # The usual counts are spelled out, so that their loops are unrolled.
                if taps == 2:
                    _blend_four(line, firsts, factors, width, 2, place)
                elif taps == 3:
                    _blend_four(line, firsts, factors, width, 3, place)
                else:
                    _blend_four(line, firsts, factors, width, taps, place)
            continue
        least, most, half = limits[0], limits[1], np.float32(limits[2])
        for channel in range(channels):
            for x in range(width):
                total = half
                for tap in range(taps):
                    total += line[columns[x] + tap * channels + channel] * weights[tap * width + x]
                output[x * channels + channel] = min(max(np.floor(total), least), most) if half else total
    keep((integers, floats))
