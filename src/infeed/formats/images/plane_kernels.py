"""From a JPEG's coefficients to RGB. At full scale the integer arithmetic rounds as libjpeg's does, to the bit.

The vector code is spelled out, because Numba would widen each lane to 64 bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array
from infeed.block.jit import inline, native
from infeed.formats.images.vectors import address_as, constant, narrowed, picked, widened

# Pixels are converted this many at a time, so a plane's rows have as many to spare.
LANES = 16
# What Cb and Cr add to red, green and blue, with 16 bits after the point (ITU-T T.871, clause 7).
_COLOURS = ((0, 91881), (-22554, -46802), (116130, 0))


def _cosines(side: int) -> list[list[int]]:
    """The first half of the inverse DCT, by sample and frequency, with 13 bits after the point."""
    samples, frequencies = np.ogrid[: side // 2, :side]
    waves = np.cos((samples + 0.5) * frequencies * np.pi / side) * np.where(frequencies, 2**0.5, 1)
    matrix = np.rint(waves * 8192).astype(int)
    if side == 8:
        # libjpeg adds these up from rounded parts, which moves some by one.
        matrix[:, 1::2] = [
            [11363, 9633, 6437, 2260],
            [9633, -2259, -11362, -6436],
            [6437, -11362, 2261, 9633],
            [2260, -6436, 9633, -11363],
        ]
        matrix[1:3, 6] = -10704, 10704
    return list(matrix.tolist())


def _woven(count: int, parts: int) -> list[int]:
    """The lanes that take one from each of some vectors in turn."""
    return [part * count + lane for lane in range(count) for part in range(parts)]


def _weighted(builder: Any, rows: Sequence[Any], factors: Sequence[int]) -> Any:
    """The sum of products, in the form that becomes one multiply-and-add instruction for two rows."""
    if len(rows) == 1:
        return builder.mul(wide := widened(builder, rows[0]), constant(wide, factors[0]))
    if len(rows) == 4:
        return builder.add(_weighted(builder, rows[:2], factors[:2]), _weighted(builder, rows[2:], factors[2:]))
    side = rows[0].type.count
    both = widened(builder, picked(builder, rows[0], rows[1], _woven(side, 2)))
    both = builder.mul(both, both.type([*factors] * side))
    return builder.add(*[picked(builder, both, both, range(half, 2 * side, 2)) for half in (0, 1)])


def _transformed(builder: Any, rows: list[Any], shift: int, level: int) -> list[Any]:
    """The inverse DCT down the columns of `int16` vectors, divided by `2**shift`, plus `level`, transposed."""
    side, upper, lower = len(rows), [], []
    # Samples that mirror each other differ only in the sign of the odd frequencies.
    for factors in _cosines(side):
        even, odd = (_weighted(builder, rows[start::2], factors[start::2]) for start in (0, 1))
        even = builder.add(even, constant(even, (level << shift) + (1 << shift - 1)))
        upper.append(builder.add(even, odd))
        lower.append(builder.sub(even, odd))
    rows = [builder.ashr(row, constant(row, shift)) for row in upper + lower[::-1]]
    rows, woven = [narrowed(builder, row, np.int16) for row in rows], _woven(side, 2)
    for _ in range(side.bit_length() - 1):
        pairs = zip(rows[: side // 2], rows[side // 2 :], strict=True)
        rows = [picked(builder, *pair, lanes) for pair in pairs for lanes in (woven[:side], woven[side:])]
    return rows


def _build_block(builder: Any, side: int, coefficients: Any, steps: Any, target: Any, stride: Any) -> None:
    shorts, rows = ir.VectorType(ir.IntType(16), max(side, 2)), []
    for y in range(shorts.count):
        given, step = (address_as(builder, address, shorts, 16 * y) for address in (coefficients, steps))
        rows.append(builder.mul(builder.load(given, align=2), builder.load(step, align=2)))
    for row in _transformed(builder, _transformed(builder, rows, 11, 0), 18, 128)[:side]:
        samples = narrowed(builder, picked(builder, row, row, range(side)), np.uint8)
        builder.store(samples, address_as(builder, target, samples.type), align=1)
        target = builder.add(target, stride)


@native
def put_block(_: Any, coefficients: Any, steps: Any, side: Any, target: Any, stride: Any) -> Any:
    """Write `side` x `side` samples from as many of the lowest frequencies, and set all to zero.

    The coefficients and their quantisation steps are 8 x 8 `int16`. `side` is 1, 2, 4 or 8.
    """

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        coefficients, steps, side, target, stride = arguments
        for each in (1, 2, 4, 8):
            with builder.if_then(builder.icmp_signed("==", side, side.type(each))):
                _build_block(builder, each, coefficients, steps, target, stride)
        block = ir.VectorType(ir.IntType(16), 64)
        builder.store(block(None), address_as(builder, coefficients, block), align=2)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 5), build


@native
def _put_pixels(_: Any, light: Any, blue: Any, red: Any, target: Any) -> Any:
    """`LANES` RGB pixels from their Y, Cb and Cr samples."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        samples, channels = ir.VectorType(ir.IntType(8), LANES), []
        loaded = [builder.load(address_as(builder, address, samples), align=1) for address in arguments[:3]]
        light, *colours = [builder.zext(each, ir.VectorType(ir.IntType(32), LANES)) for each in loaded]
        for factors in _COLOURS:
            change = constant(light, (1 << 15) - 128 * sum(factors))
            for colour, factor in zip(colours, factors, strict=True):
                change = builder.add(change, builder.mul(colour, constant(light, factor)))
            channels.append(
                narrowed(builder, builder.add(light, builder.ashr(change, constant(light, 16))), np.uint8)
            )
        pairs = [
            picked(builder, channels[first], channels[min(first + 1, 2)], range(2 * LANES)) for first in (0, 2)
        ]
        pixels = picked(builder, pairs[0], pairs[1], _woven(LANES, 3))
        builder.store(pixels, address_as(builder, arguments[3], pixels.type), align=1)
        return context.get_dummy_value()

    return types.void(*[types.int64] * 4), build


@inline
def _widen(near: Array, far: Array, is_halved_down: bool, sums: Array, line: Array) -> None:
    """Double a row of colour samples: three parts of the nearest to one of the next, each way."""
    count = len(near)
    for x in range(count):
        sums[x + 1] = 3 * near[x] + far[x]
    sums[0], sums[count + 1] = sums[1], sums[count]
    even, odd = (8, 7) if is_halved_down else (4, 8)
    for x in range(count):
        line[2 * x] = np.uint16(3 * sums[x + 1] + sums[x] + even) >> 4
        line[2 * x + 1] = np.uint16(3 * sums[x + 1] + sums[x + 2] + odd) >> 4


@inline
def to_rgb(planes: Array, factors: tuple[int, int], height: int, width: int) -> Array:
    """From grey or YCbCr planes. `factors` are the pixels down and across that share a colour sample."""
    (down, across), pixels = factors, np.empty(3 * (height * width + LANES), np.uint8)
    rows, columns = -(-height // down), -(-width // across)
    sums, lines = np.empty(columns + 2, np.uint16), np.full((2, width + LANES), 128, np.uint8)
    for y in range(height):
        light = np.int64(planes.ctypes.data) + y * planes.strides[1]
        blue, red = np.int64(lines.ctypes.data), np.int64(lines.ctypes.data) + lines.strides[0]
        if across == 2:
            near = y // down
            far = min(max(near + (2 * (y & 1) - 1) * (down - 1), 0), rows - 1)
            for plane in range(1, 3):
                _widen(planes[plane, near, :columns], planes[plane, far], down == 2, sums, lines[plane - 1])
        elif len(planes) > 1:
            blue, red = light + planes.strides[0], light + 2 * planes.strides[0]
        for x in range(0, width, LANES):
            _put_pixels(light + x, blue + x, red + x, pixels.ctypes.data + 3 * (y * width + x))
    return pixels[: 3 * height * width].reshape(height, width, 3)
