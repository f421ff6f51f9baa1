"""The loop that makes each image, from its decoded pixels to its place in the batch, and its last steps."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from infeed.block.arrays import Array, Indices
from infeed.block.hashing import GOLDEN, MIX_1, MIX_2, signed
from infeed.block.jit import inline, kernel, memcpy, native, prefetch, prefetch_row
from infeed.formats.images import jobs as j
from infeed.formats.images.geometry import ATTEMPTS, PADDING_MODES
from infeed.formats.images.resizing import span
from infeed.formats.images.steps import Pointer, address, at, keep, run_step, step
from infeed.formats.images.vectors import address_as, picked

_CONSTANT, _EDGE, _REFLECT = map(PADDING_MODES.index, ("constant", "edge", "reflect"))
_PREFETCHED_BYTES = 1 << 13
_GOLDEN, _MIX_1, _MIX_2 = signed(GOLDEN), signed(MIX_1), signed(MIX_2)


@inline
def _fill_offsets(job: Pointer, axis: int, is_reversed: int, stride: int, offsets: Pointer) -> None:
    """For each pixel along the window, the offset of the source's nearest one, or -1 where it is filled."""
    (start, length, low, high), mode = span(job, axis), job[j.PADDING_MODE]
    count, size = job[j.WINDOW_SIZE + axis], job[j.RESIZED + axis]
    for index in range(count):
        place, offset = job[j.WINDOW_START + axis] + index, -1
        if not 0 <= place < size and mode != _CONSTANT:
            period = max(2 * size - 2 * (mode == _REFLECT), 1)
            folded = min(place % period, period - place % period - (mode != _REFLECT))
            place = min(max(place, 0), size - 1) if mode == _EDGE else folded
        if 0 <= place < size:
            offset = max(low, min(int(start + (place + 0.5) * length), high - 1)) * stride
        offsets[count - 1 - index if is_reversed else index] = offset


@native
def _copy_eight(_: Any, target: Any, source: Any, is_reversed: Any) -> Any:
    """Copy eight RGB pixels, perhaps in reverse order."""

    def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.VectorType(ir.IntType(8), 24)
        pixels = builder.load(address_as(builder, arguments[1], kind), align=1)
        mirrored = picked(builder, pixels, pixels, [21 - byte + 2 * (byte % 3) for byte in range(24)])
        pixels = builder.select(arguments[2], mirrored, pixels)
        builder.store(pixels, address_as(builder, arguments[0], kind), align=1)
        return context.get_dummy_value()

    return types.void(types.int64, types.int64, types.boolean), build


@inline
def _copy_each(output: int, line: int, columns: Pointer, start: int, stop: int, size: int, fill: int) -> None:
    """Copy pixels of `size` bytes one by one. A negative line or column stands for the fill."""
    for x in range(start, stop):
        pixel = fill if line | columns[x] < 0 else line + columns[x]
        # The usual sizes are spelled out, so that they are not calls.
        if size == 3:
            memcpy(output + 3 * x, pixel, 3)
        elif size == 1:
            memcpy(output + x, pixel, 1)
        else:
            memcpy(output + size * x, pixel, size)


@step
def pick(source: Pointer, target: Pointer, job: Pointer, fill: Pointer) -> None:
    """Fill the target with the source's nearest pixels, padded and turned. It takes any type as bytes."""
    height, width, size = job[j.HEIGHT], job[j.WIDTH], job[j.PIXEL_BYTES]
    offsets = np.empty(height + width, np.int64)
    for side in range(2):
        axis = side ^ job[j.TRANSPOSED]
        stride = size if axis else size * job[j.SOURCE_SIZE + 1]
        _fill_offsets(job, axis, job[j.UPSIDE_DOWN + side], stride, at(offsets, side * height))
    rows, columns = at(offsets, 0), at(offsets, height)
    # The longest run of neighbours, which is most of a row that is not resized, is copied in larger pieces.
    run, run_end, begun, is_reversed = 0, 0, 0, job[j.MIRRORED] != 0 and size == 3
    for x in range(1, width):
        if columns[x] - columns[x - 1] != (-size if is_reversed else size) or columns[x] | columns[x - 1] < 0:
            begun = x
        elif x + 1 - begun > max(run_end - run, 7):
            run, run_end = begun, x + 1
    leftmost, is_large = min(columns[0], columns[width - 1]), height * width * size > _PREFETCHED_BYTES
    result = job[j.TARGET]
    result_bytes = width * job[j.RESULT_PIXEL_BYTES] * (result != address(target))
    for y in range(height):
        line, output = address(source) + rows[y] if rows[y] >= 0 else -1, address(target) + y * width * size
        if is_large:
            prefetch_row(address(source) + rows[min(y + 4, height - 1)] + leftmost, width * size)
        else:
            # The result's memory arrives meanwhile, so that the last step need not wait for it.
            for offset in range(y * result_bytes, (y + 1) * result_bytes, 64):
                prefetch(result + offset)
        start, stop = (run, run_end) if line >= 0 else (0, 0)
        if size == 3:
            first = line + columns[start]
            if is_reversed:
                for group in range(start, stop, 8):
                    x = min(group, stop - 8)
                    _copy_eight(output + 3 * x, first - 3 * (x - start + 7), True)
            else:
                for group in range(start, stop, 8):
                    x = min(group, stop - 8)
                    _copy_eight(output + 3 * x, first + 3 * (x - start), False)
        elif stop:
            memcpy(output + start * size, line + columns[start], (stop - start) * size)
        _copy_each(output, line, columns, 0, start, size, address(fill))
        _copy_each(output, line, columns, stop, width, size, address(fill))
    keep(offsets)


@inline
def _strides(job: Pointer) -> tuple[int, int]:
    """How far apart the result's pixels are, and its channels."""
    return (1, job[j.HEIGHT] * job[j.WIDTH]) if job[j.CHANNELS_FIRST] else (job[j.CHANNELS], 1)


@step
def scale(source: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Write float32 values from RGB pixels. `numbers` has three factors, and then three terms."""
    count, factors = job[j.HEIGHT] * job[j.WIDTH], (numbers[0], numbers[1], numbers[2])
    terms = numbers[3], numbers[4], numbers[5]
    if job[j.CHANNELS_FIRST]:
        for pixel in range(count):
            red, green, blue = source[3 * pixel], source[3 * pixel + 1], source[3 * pixel + 2]
            target[pixel] = np.float32(red) * factors[0] + terms[0]
            target[pixel + count] = np.float32(green) * factors[1] + terms[1]
            target[pixel + 2 * count] = np.float32(blue) * factors[2] + terms[2]
    else:
        for pixel in range(count):
            red, green, blue = source[3 * pixel], source[3 * pixel + 1], source[3 * pixel + 2]
            target[3 * pixel] = np.float32(red) * factors[0] + terms[0]
            target[3 * pixel + 1] = np.float32(green) * factors[1] + terms[1]
            target[3 * pixel + 2] = np.float32(blue) * factors[2] + terms[2]


@step
def look_up(source: Pointer, target: Pointer, job: Pointer, table: Pointer) -> None:
    """Write each value's entry in its channel's table, which has one for every value of the source's type."""
    (apart, plane), channels = _strides(job), job[j.CHANNELS]
    for channel in range(channels):
        entries = at(table, channel << 8 * job[j.PIXEL_BYTES] // channels)
        values, output = at(source, channel), at(target, channel * plane)
        for pixel in range(job[j.HEIGHT] * job[j.WIDTH]):
            output[pixel * apart] = entries[values[pixel * channels]]


@step
def to_planes(source: Pointer, target: Pointer, job: Pointer, _: Pointer) -> None:
    """Put the channels first."""
    count, channels = job[j.HEIGHT] * job[j.WIDTH], job[j.CHANNELS]
    for channel in range(channels):
        for pixel in range(count):
            target[channel * count + pixel] = source[pixel * channels + channel]


@inline
def _uniform(seed: int, counter: int) -> float:
    """A number from 0 up to 1, from the SplitMix64 stream `seed`."""
    word = seed + counter * _GOLDEN
    word = (word ^ word >> 30 & (1 << 34) - 1) * _MIX_1
    word = (word ^ word >> 27 & (1 << 37) - 1) * _MIX_2
    return (word >> 32 & (1 << 32) - 1) / (1 << 32)


@step
def erase(values: Pointer, target: Pointer, job: Pointer, numbers: Pointer) -> None:
    """Overwrite a random box of the result with a value for each channel, or with values picked at random.

    `numbers` has a seed, the ranges of the box's share and of its height over width, and how many values there
    are to pick from, or 0.
    """
    height, width, seed, choices = job[j.HEIGHT], job[j.WIDTH], int(numbers[1]), numbers[6]
    apart, plane = _strides(job)
    for used in range(0, 4 * ATTEMPTS, 4):
        area = height * width * (numbers[2] + (numbers[3] - numbers[2]) * _uniform(seed, used))
        ratio = numbers[4] * (numbers[5] / numbers[4]) ** _uniform(seed, used + 1)
        rows, columns = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if rows < height and columns < width:
            top = int(_uniform(seed, used + 2) * (height - rows + 1))
            left = int(_uniform(seed, used + 3) * (width - columns + 1))
            for channel in range(job[j.CHANNELS]):
                for y in range(top, top + rows):
                    for pixel in range(y * width + left, y * width + left + columns):
                        counter = -1 - channel * height * width - pixel
                        choice = int(_uniform(seed, counter) * choices) if choices else channel
                        target[pixel * apart + channel * plane] = values[choice]
            return


@kernel
def render(jobs: Indices, start: int, stop: int, steps: Array, shared: Indices, code: Indices) -> None:
    """Do some jobs, which are spent afterwards. `steps` has each job's augmentations.

    `shared` has the last columns of every job. For each kind of step, `code` has its address, or 0 if it is not
    wanted, and the address of its constants.
    """
    scratch, room = np.empty(0, np.uint8), 0
    for row in range(start, stop):
        job = at(jobs, row * j.COLUMNS)
        if not job[j.SOURCE]:
            continue
        for column in range(j.CHANNELS, j.COLUMNS):
            job[column] = shared[column - j.CHANNELS]
        following = at(job, j.COLUMNS if row + 1 < stop else 0)
        nbytes = following[j.SOURCE_SIZE] * following[j.SOURCE_SIZE + 1] * job[j.PIXEL_BYTES]
        # Shuffled images lie anywhere, and a small one is done before the CPU would follow it.
        for offset in range(0, nbytes + 63 if nbytes <= _PREFETCHED_BYTES else 0, 64):
            prefetch(following[j.SOURCE] + offset)
        is_padded = is_resized = False
        for axis in range(2):
            spare = job[j.RESIZED + axis] - job[j.WINDOW_SIZE + axis]
            is_padded |= not 0 <= job[j.WINDOW_START + axis] <= spare
            is_resized |= job[j.RESIZED + axis] != job[j.BOX_SIZE + axis]
        is_filtered = is_resized and job[j.FILTER] != j.NEAREST
        nbytes = job[j.HEIGHT] * job[j.WIDTH] * job[j.PIXEL_BYTES]
        whole = job[j.RESIZED] * job[j.RESIZED + 1] * job[j.PIXEL_BYTES] if is_padded and is_filtered else 0
        if max(nbytes, whole) > room:
            room = (max(nbytes, whole) | 63) + 1
            scratch = np.empty(2 * room, np.uint8)
        pixels, other = address(at(scratch, 0)), address(at(scratch, room))
        if not code[j.CONVERT, 0] and not steps.shape[1]:
            pixels = job[j.TARGET]
        if is_filtered and not is_padded and not job[j.TRANSPOSED]:
            run_step(code[j.RESIZE, 0], job[j.SOURCE], pixels, address(job), code[j.RESIZE, 1])
        else:
            if is_filtered:
                _resize_apart(job, is_padded, other, code[j.RESIZE, 0], code[j.RESIZE, 1])
            run_step(code[j.PICK, 0], job[j.SOURCE], pixels, address(job), code[j.PICK, 1])
        erasing = 0
        for index in range(steps.shape[1]):
            numbers = at(steps, (row * steps.shape[1] + index) * j.STEP_COLUMNS)
            if numbers[0] == j.ERASE:
                erasing = address(numbers)
            elif code[int(numbers[0]), 0]:
                run_step(code[int(numbers[0]), 0], pixels, other, address(job), address(numbers))
                pixels, other = other, pixels
        if code[j.CONVERT, 0]:
            run_step(code[j.CONVERT, 0], pixels, job[j.TARGET], address(job), code[j.CONVERT, 1])
        elif steps.shape[1]:
            memcpy(job[j.TARGET], pixels, nbytes)
        if erasing:
            run_step(code[j.ERASE, 0], code[j.ERASE, 1], job[j.TARGET], address(job), erasing)
    keep(scratch)


@inline
def _resize_apart(job: Pointer, is_padded: bool, target: int, function: int, limits: int) -> None:
    """Resize the window, or all that padding may reflect, without turning it. That becomes the job's source."""
    flips = job[j.UPSIDE_DOWN], job[j.MIRRORED]
    window = job[j.WINDOW_START], job[j.WINDOW_START + 1], job[j.WINDOW_SIZE], job[j.WINDOW_SIZE + 1]
    for axis in range(2):
        job[j.UPSIDE_DOWN + axis] = 0
        if is_padded:
            job[j.WINDOW_START + axis], job[j.WINDOW_SIZE + axis] = 0, job[j.RESIZED + axis]
    run_step(function, job[j.SOURCE], target, address(job), limits)
    job[j.SOURCE], job[j.REDUCTION] = target, 1
    for axis in range(2):
        job[j.BOX_START + axis], job[j.BOX_SIZE + axis] = 0, job[j.RESIZED + axis]
        job[j.SOURCE_START + axis], job[j.SOURCE_SIZE + axis] = (
            job[j.WINDOW_START + axis],
            job[j.WINDOW_SIZE + axis],
        )
        job[j.WINDOW_START + axis], job[j.WINDOW_SIZE + axis] = window[axis], window[2 + axis]
        job[j.UPSIDE_DOWN + axis] = flips[axis]
