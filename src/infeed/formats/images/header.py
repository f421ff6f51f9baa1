"""Kernels that read what JPEG files say before their compressed data (ITU-T T.81, annex B)."""

from typing import Any

import numba

from infeed.block.arrays import Array, Indices
from infeed.block.jit import inline, kernel, subroutine
from infeed.formats.images.steps import bytes_from

# The columns of a header. The file's address and size are given.
ADDRESS, NBYTES, FAULT, ROWS, COLUMNS, CHANNELS, BITS, IS_LOSSLESS, IS_SINGLE_SCAN, MAY_BE_TURNED = range(10)
# Where some segments begin and end. The scan's header ends where its compressed data begins.
FRAME, FRAME_END, RESTARTS, RESTARTS_END, SCAN, DATA, DATA_END = range(10, 17)
WIDTH = 17
NO_FAULT, NOT_JPEG, ENDS_EARLY, TWO_SIZES, NO_SIZE, NO_END = range(6)

HUFFMAN = 0xC4
_SCAN, _RESTART_INTERVAL, _EXIF, _LOSSLESS_FRAME = 0xDA, 0xDD, 0xE1, 0xC3
_START_OF_IMAGE, _END_OF_IMAGE = 0xFFD8, 0xFFD9
# An EXIF entry that says "upright", in each byte order: the tag, the type, the count and the value.
_UPRIGHT, _UPRIGHT_LITTLE = (0x0112, 3, 0, 1, 1), (0x1201, 0x0300, 0x0100, 0, 0x0100)
# How XMP's "Orientation" begins.
_ORIENT = 0x4F72, 0x6965, 0x6E74


@inline
def word(data: Array, place: int) -> Any:
    """Two bytes, the first highest."""
    return data[place] * 256 + data[place + 1]


@inline
def file_of(header: Indices) -> Any:
    return numba.carray(bytes_from(header[ADDRESS]), header[NBYTES])


@subroutine
def next_segment(data: Array, place: int) -> tuple[int, int, int]:
    """The marker, or 0 if there is none, and the start and end of the next segment after any stray bytes."""
    while place + 4 <= len(data):
        marker = data[place + 1] + 0
        if data[place] == 0xFF and (0xC0 <= marker <= 0xCF or 0xDA <= marker <= 0xFE):
            return marker, place, place + 2 + max(2, word(data, place + 2))
        place += 1
    return 0, place, place


@inline
def _is_frame(marker: int) -> bool:
    return marker <= 0xCF and marker != HUFFMAN and marker != 0xC8 and marker != 0xCC


@inline
def is_table(marker: int) -> bool:
    """Whether a picture needs the segment, apart from its frame, its restart interval and its scan."""
    # Of the application data, JFIF's and Adobe's name the colour space.
    is_metadata = (0xE1 <= marker <= 0xEF and marker != 0xEE) or marker == 0xFE
    return not (is_metadata or _is_frame(marker) or marker in (_SCAN, _RESTART_INTERVAL))


@subroutine
def _may_be_turned(data: Array, start: int, stop: int) -> bool:
    """Whether the bytes might hold an orientation other than upright. Asking Pillow is slow."""
    for place in range(start, stop - 9):
        first = word(data, place)
        if first != _UPRIGHT[0] and first != _UPRIGHT_LITTLE[0] and first != _ORIENT[0]:
            continue
        second, third = word(data, place + 2), word(data, place + 4)
        entry = first, second, third, word(data, place + 6), word(data, place + 8)
        if first == _ORIENT[0]:
            if second == _ORIENT[1] and third == _ORIENT[2]:
                return True
        elif (second < 256 or not second & 255) and entry != _UPRIGHT and entry != _UPRIGHT_LITTLE:
            return True
    return False


@subroutine
def _read(header: Indices) -> int:
    """Fill in a header, and return its fault."""
    data, marker, start, place = file_of(header), 0, 0, 2
    if len(data) < 2 or word(data, 0) != _START_OF_IMAGE:
        return NOT_JPEG
    while marker != _SCAN:
        marker, start, place = next_segment(data, place)
        if not marker or place > len(data):
            return ENDS_EARLY
        if marker == _EXIF:
            header[MAY_BE_TURNED] |= _may_be_turned(data, start, place)
        elif marker == _RESTART_INTERVAL:
            header[RESTARTS], header[RESTARTS_END] = start, place
        elif _is_frame(marker):
            if header[FRAME]:
                return TWO_SIZES
            header[FRAME], header[FRAME_END] = start, place
    frame = header[FRAME]
    if header[FRAME_END] < frame + 10 or not word(data, frame + 5) or not word(data, frame + 7):
        return NO_SIZE
    header[ROWS], header[COLUMNS] = word(data, frame + 5), word(data, frame + 7)
    header[BITS], header[CHANNELS], header[SCAN], header[DATA] = data[frame + 4], data[frame + 9], start, place
    has_all_channels = place - start == 8 + 2 * header[CHANNELS] and data[start + 4] == header[CHANNELS]
    header[IS_SINGLE_SCAN] = data[frame + 1] <= 0xC1 and has_all_channels
    header[IS_LOSSLESS] = data[frame + 1] == _LOSSLESS_FRAME
    end = len(data) - 2 if word(data, len(data) - 2) == _END_OF_IMAGE else place
    while end + 2 <= len(data) and word(data, end) != _END_OF_IMAGE:
        end += 1
    header[DATA_END] = end
    return NO_FAULT if place <= end <= len(data) - 2 else NO_END


@kernel
def read(headers: Indices) -> None:
    """Fill in headers that have only their files' addresses and sizes, and zeros."""
    for row in range(len(headers)):
        headers[row, FAULT] = _read(headers[row])
