"""The steps of the augmentations, on `uint8` grey or RGB pixels.

They round as Pillow 13.1 does, which torchvision calls for PIL images. A step's numbers begin with its kind.
"""

import math
from typing import Any

import numpy as np

from infeed.block.jit import inline, memcpy
from infeed.formats.images import jobs as j
from infeed.formats.images.steps import Pointer, address, at, keep, step


@inline
def _grey(pixels: Pointer, pixel: int) -> Any:
    red, green, blue = pixels[3 * pixel], pixels[3 * pixel + 1], pixels[3 * pixel + 2]
    return np.int32(np.int32(19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16)


@inline
def _blend(base: Any, value: Any, factor: Any) -> Any:
    """`base` at a factor of 0, and `value` at 1."""
    blended = np.float32(base) + factor * (np.float32(value) - np.float32(base))
    return np.int32(min(max(blended + np.float32(0.5), np.float32(0)), np.float32(255)))


@inline
def _spread(counts: Pointer, table: Pointer, kind: float, total: int) -> None:
    """Change an identity table into one that stretches or equalises a channel with this histogram."""
    low, high = 0, 255
    while not counts[low]:
        low += 1
    while not counts[high]:
        high -= 1
    share = (total - counts[high]) // 255
    below = share // 2
    for value in range(low, high + 1):
        if kind == j.AUTOCONTRAST and high > low:
            table[value] = (value - low) * 255 // (high - low)
        elif kind == j.EQUALIZE and share:
            table[value], below = min(below // share, 255), below + counts[value]


@step
def tone(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Change each value by a table. The number is a factor, the bits to keep, or the least value to invert."""
    kind, amount, count, channels = numbers[0], numbers[1], job[j.HEIGHT] * job[j.WIDTH], job[j.CHANNELS]
    space, total = np.empty(6 * 256, np.int64), 0
    table, counts = at(space, 0), at(space, 3 * 256)
    if kind == j.CONTRAST and channels == 3:
        for pixel in range(count):
            total += _grey(source, pixel)
    elif kind == j.CONTRAST:
        for pixel in range(count):
            total += source[pixel]
    if kind <= j.CONTRAST:
        mean, factor = np.float32(int(total / count + 0.5)), np.float32(amount)
        for index in range(count * channels):
            target[index] = _blend(mean, source[index], factor)
    elif kind <= j.SOLARIZE:
        mask = np.uint8(255 << 8 - int(amount) if kind == j.POSTERIZE else 255)
        least = np.int16(math.ceil(amount) if kind == j.SOLARIZE else 256)
        for index in range(count * channels):
            target[index] = (255 - source[index] if source[index] >= least else source[index]) & mask
    else:
        for index in range(3 * 256):
            table[index], counts[index] = index & 255, 0
        # A grey image goes round three times, which keeps the loops short for RGB.
        apart = channels // 3
        for index in range(0, count * channels, channels):
            counts[source[index]] += 1
            counts[256 + source[index + apart]] += 1
            counts[512 + source[index + 2 * apart]] += 1
        for channel in range(3):
            _spread(at(counts, 256 * channel), at(table, 256 * channel), kind, count)
        for index in range(0, count * channels, channels):
            target[index] = table[source[index]]
            target[index + apart] = table[256 + source[index + apart]]
            target[index + 2 * apart] = table[512 + source[index + 2 * apart]]
    keep(space)


@step
def saturate(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Blend RGB pixels with their grey, by a factor."""
    factor = np.float32(numbers[1])
    for pixel in range(job[j.HEIGHT] * job[j.WIDTH]):
        grey = _grey(source, pixel)
        red, green, blue = source[3 * pixel], source[3 * pixel + 1], source[3 * pixel + 2]
        target[3 * pixel] = _blend(grey, red, factor)
        target[3 * pixel + 1] = _blend(grey, green, factor)
        target[3 * pixel + 2] = _blend(grey, blue, factor)


@inline
def _of_hue(sixths: Any, most: Any, chroma: Any) -> Any:
    """The channel that is greatest from 4 to 6 sixths of a turn, and least from 1 to 3."""
    sixths -= np.float32(6) * np.floor(sixths * np.float32(1 / 6))
    share = min(max(min(sixths, np.float32(4) - sixths), np.float32(0)), np.float32(1))
    return np.int32(most - chroma * share + np.float32(0.5))


@step
def shift_hue(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Turn the hue of RGB pixels, by a share of a full turn."""
    shift = np.float32(6 * numbers[1])
    for pixel in range(job[j.HEIGHT] * job[j.WIDTH]):
        red, green = np.float32(source[3 * pixel]), np.float32(source[3 * pixel + 1])
        blue = np.float32(source[3 * pixel + 2])
        most = max(red, green, blue)
        chroma = most - min(red, green, blue)
        lean = green - blue if most == red else blue - red if most == green else red - green
        nearest = np.float32(0) if most == red else np.float32(2) if most == green else np.float32(4)
        sixths = nearest + lean / max(chroma, np.float32(1)) + shift
        target[3 * pixel] = _of_hue(sixths + np.float32(5), most, chroma)
        target[3 * pixel + 1] = _of_hue(sixths + np.float32(3), most, chroma)
        target[3 * pixel + 2] = _of_hue(sixths + np.float32(1), most, chroma)


@inline
def _three(values: Pointer, apart: int) -> Any:
    return np.int16(values[-apart] + values[0] + values[apart])


@step
def sharpen(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Blend pixels with their smoothed values, by a factor. The border stays."""
    factor, apart, stride = np.float32(numbers[1]), job[j.CHANNELS], job[j.WIDTH] * job[j.CHANNELS]
    memcpy(address(target), address(source), job[j.HEIGHT] * stride)
    for y in range(1, job[j.HEIGHT] - 1):
        for index in range(y * stride + apart, (y + 1) * stride - apart):
            around = _three(at(source, index - stride), apart) + _three(at(source, index + stride), apart)
            total = np.int16(around + _three(at(source, index), apart) + 4 * source[index])
            smooth = np.floor((np.float32(total) + np.float32(6.5)) * np.float32(1 / 13))
            target[index] = _blend(smooth, source[index], factor)


@inline
def _fixed(value: float) -> int:
    return math.floor(value * 65536 + 0.5)


@step
def warp(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """An affine map.

    The numbers are the 2 x 2 matrix from the result's (x, y) to the source's; the fixed point and two shifts,
    as shares of the size; two more shifts, in pixels; whether to interpolate; and the fill's three values.
    """
    height, width, channels = job[j.HEIGHT], job[j.WIDTH], job[j.CHANNELS]
    a, b, c, d = numbers[1], numbers[2], numbers[3], numbers[4]
    fixed_x, fixed_y = numbers[5] * width, numbers[5] * height
    # Where the centre of the result's first pixel comes from.
    left = fixed_x - a * fixed_x - b * fixed_y - int(numbers[6] * width + numbers[8]) + 0.5 * (a + b)
    top = fixed_y - c * fixed_x - d * fixed_y - int(numbers[7] * height + numbers[9]) + 0.5 * (c + d)
    colour, apart = np.empty(3, np.uint8), channels // 3
    for channel in range(3):
        colour[channel] = numbers[11 + channel * apart]
    for y in range(height):
        output = at(target, y * width * channels)
        if numbers[10]:
            for x in range(width):
                across, down = left + a * x + b * y - 0.5, top + c * x + d * y - 0.5
                is_inside = -0.5 <= across < width - 0.5 and -0.5 <= down < height - 0.5
                column, row = math.floor(across), math.floor(down)
                upper = at(source, max(row, 0) * width * channels)
                lower = at(source, min(row + 1, height - 1) * width * channels)
                first, second = max(column, 0) * channels, min(column + 1, width - 1) * channels
                for channel in range(channels):
                    value = colour[channel] + 0.0
                    if is_inside:
                        above = _between(upper[first + channel], upper[second + channel], across - column)
                        below = _between(lower[first + channel], lower[second + channel], across - column)
                        value = _between(above, below, down - row)
                    output[x * channels + channel] = int(value)
            continue
        fixed_across, fixed_down = _fixed(left) + y * _fixed(b), _fixed(top) + y * _fixed(d)
        step_across, step_down = _fixed(a), _fixed(c)
        for x in range(width):
            column, row = fixed_across + x * step_across >> 16, fixed_down + x * step_down >> 16
            is_inside = (np.uint64(column) < np.uint64(width)) & (np.uint64(row) < np.uint64(height))
            pixel = at(source, (row * width + column) * channels) if is_inside else at(colour, 0)
            if apart:
                memcpy(address(output) + 3 * x, address(pixel), 3)
            else:
                output[x] = pixel[0]
    keep(colour)


@inline
def _between(first: Any, second: Any, share: float) -> float:
    return float(first) + (float(second) - float(first)) * share
