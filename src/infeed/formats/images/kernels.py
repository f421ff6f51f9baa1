"""Antialiased resizing of RGB pixels, with the filters and pixel centres that Pillow uses."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel, native
from infeed.formats.images.vectors import address_as, narrowed, picked

# A filter's number is its radius in pixels, before it is widened for shrinking.
NEAREST, BILINEAR, BICUBIC, LANCZOS = range(4)


@kernel
def _response(radius: int, distance: float) -> float:
    if distance >= radius:
        return 0.0
    if radius == BILINEAR:
        return 1 - distance
    if radius == BICUBIC:
        if distance < 1:
            return (1.5 * distance - 2.5) * distance * distance + 1
        return ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    angle = math.pi * distance
    return LANCZOS * math.sin(angle) * math.sin(angle / LANCZOS) / (angle * angle) if angle else 1.0


@kernel
def _taps(start: float, stop: float, count: int, radius: int) -> tuple[Indices, Array]:
    """For each of `count` outputs, its first input and its weights. No input lies outside the span."""
    low, high, step = int(start), math.ceil(stop), (stop - start) / count
    widening = max(step, 1.0)
    taps = max(1, min(math.ceil(2 * radius * widening), high - low))
    firsts, weights = np.empty(count, np.int64), np.ones((count, taps), np.float32)
    for index in range(count):
        centre = start + (index + 0.5) * step
        first = int(centre) if radius == NEAREST else math.floor(centre - radius * widening + 0.5)
        firsts[index] = first = max(low, min(first, high - taps))
        if radius != NEAREST:
            total = 0.0
            for tap in range(taps):
                weights[index, tap] = _response(radius, abs(first + tap + 0.5 - centre) / widening)
                total += weights[index, tap]
            for tap in range(taps):
                weights[index, tap] /= total
    return firsts, weights


@native
def _blend(_: Any, pixels: Any, weights: Any, taps: Any, target: Any) -> Any:
    """Write the weighted sum of float32 RGB pixels, as three bytes. It reads one float past the last pixel.

    Numba does not put the channels of a pixel into one vector by itself.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        real, integer = ir.FloatType(), ir.IntType(32)
        vector, integers = ir.VectorType(real, 4), ir.VectorType(integer, 4)
        values, factors = (builder.inttoptr(address, real.as_pointer()) for address in arguments[:2])
        total = cgutils.alloca_once_value(builder, vector([0.5] * 4))
        with cgutils.for_range(builder, arguments[2]) as loop:
            place = builder.gep(values, [builder.mul(loop.index, loop.index.type(3))])
            pixel = builder.load(builder.bitcast(place, vector.as_pointer()), align=4)
            factor = builder.load(builder.gep(factors, [loop.index]))
            weight = builder.insert_element(vector(None), factor, integer(0))
            product = builder.fmul(pixel, builder.shuffle_vector(weight, weight, integers(None)))
            builder.store(builder.fadd(builder.load(total), product), total)
        channels = narrowed(builder, builder.fptosi(builder.load(total), integers), np.uint8)
        # One store of three channels is slower.
        for indices in ([0, 1], [2]):
            part = picked(builder, channels, channels, indices)
            builder.store(part, address_as(builder, arguments[3], part.type, indices[0]), align=1)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), build


@kernel
def resize(source: Array, box: tuple[float, ...], radius: int, target: Array, turn: tuple[bool, ...]) -> None:
    """Fill `target` from `box` (top, left, bottom, right) of `source`, then turned as a `Turn` says."""
    top, left, bottom, right = box
    transposed, upside_down, mirrored = turn
    height, width = target.shape[:2]
    # Where the source's first pixel goes, and how far each step along its axes moves that.
    down, across = -3 * width if upside_down else 3 * width, -3 if mirrored else 3
    origin = 3 * (upside_down * (height - 1) * width + mirrored * (width - 1))
    if transposed:
        height, width, down, across = width, height, across, down
    rows, row_weights = _taps(top, bottom, height, radius)
    columns, column_weights = _taps(left, right, width, radius)
    start, stop = 3 * int(left), 3 * math.ceil(right)
    lines, output = source.reshape(len(source), -1), np.int64(target.ctypes.data)
    line, taps = np.zeros(stop - start + 1, np.float32), column_weights.shape[1]
    addresses = np.int64(line.ctypes.data) + 4 * (3 * columns - start)
    for y in range(height):
        # Two rows at a time, which halves the passes over the line.
        for tap in range(0, row_weights.shape[1], 2):
            other = min(tap + 1, row_weights.shape[1] - 1)
            upper, lower = lines[rows[y] + tap, start:stop], lines[rows[y] + other, start:stop]
            first, second = row_weights[y, tap], row_weights[y, other] if other > tap else np.float32(0)
            if tap == 0:
                for index in range(len(upper)):
                    line[index] = first * np.float32(upper[index]) + second * np.float32(lower[index])
            elif first or second:
                for index in range(len(upper)):
                    line[index] += first * np.float32(upper[index]) + second * np.float32(lower[index])
        for x in range(width):
            pixels, weights = addresses[x], np.int64(column_weights.ctypes.data) + 4 * taps * x
            place = output + origin + y * down + x * across
            # The usual counts are spelled out, so that their loops are unrolled.
            if taps == 2:
                _blend(pixels, weights, 2, place)
            elif taps == 3:
                _blend(pixels, weights, 3, place)
            elif taps == 4:
                _blend(pixels, weights, 4, place)
            else:
                _blend(pixels, weights, taps, place)


@kernel
def resize_each(sources: Array, jobs: Indices, radius: int, targets: Array) -> None:
    """Resize pictures that lie end to end.

    A job has a picture's height and width, a box at full scale, the reduction, a `Turn`, and its target.
    """
    start = 0
    for job in jobs:
        stop, edges = start + 3 * job[0] * job[1], job[2:6] / job[6]
        box, turn = (edges[0], edges[1], edges[2], edges[3]), (job[7] != 0, job[8] != 0, job[9] != 0)
        resize(sources[start:stop].reshape(job[0], job[1], 3), box, radius, targets[job[10]], turn)
        start = stop
