"""JPEG through libjpeg-turbo: only the blocks around the crop, and at a reduced scale."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, address_of
from infeed.block.columns import Ragged
from infeed.errors import import_extra
from infeed.formats.images import header as h
from infeed.formats.images import jobs as j
from infeed.formats.images import scan
from infeed.formats.images.geometry import Box, Turn
from infeed.formats.images.pictures import (
    MAX_PIXELS,
    Decoded,
    PillowImage,
    PillowPicture,
    checked_size,
    damaged,
    opened,
    turn_of,
)

_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_END_MARKER = "d9"
_FAULTS = {
    h.ENDS_EARLY: "it ends before its pixels",
    h.TWO_SIZES: "its header has two sizes",
    h.NO_SIZE: "its header has no size",
    h.NO_END: "it has no end marker",
}
# libjpeg reports a fatal error or else its first warning, and fills in whatever it could not decode.
_HARMLESS = ("Invalid SOS parameters", "Inconsistent progression")
_UNREAD = re.compile(r"(\d+) extraneous bytes before marker 0x(?!d[0-7])(..)")
# Headers that the binding refuses, though libjpeg reads them for Pillow.
_RARE_HEADER = re.compile("subsampling|JFIF revision|Adobe color transform")
# Encoders leave any number of bytes before the end marker, but only a few between scans. More than that means
# that the decoder lost its place.
_SPARE_BYTES = 16


def _headers(addresses: Any, sizes: Any, count: int) -> Indices:
    headers = np.zeros((count, h.WIDTH), np.int64)
    headers[:, h.ADDRESS], headers[:, h.NBYTES] = addresses, sizes
    h.read(headers)
    return headers


class PlainJpegs:
    """The files of a column that are upright grey or colour JPEGs, which need hardly any Python.

    `is_plain` marks them, and `sizes` has their heights and widths, or ones.
    """

    def __init__(self, files: Ragged) -> None:
        self._files, self._headers = files, (headers := _headers(files.addresses, files.items, len(files)))
        is_unusual = headers[:, h.FAULT] | headers[:, h.MAY_BE_TURNED] | headers[:, h.BITS] - 8
        is_small = headers[:, h.ROWS] * headers[:, h.COLUMNS] <= MAX_PIXELS
        self.is_plain = (is_unusual == 0) & (headers[:, h.CHANNELS] <= 3) & is_small
        self.sizes = np.where(self.is_plain[:, None], headers[:, h.ROWS : h.CHANNELS], 1)

    def decoder(self, jobs: Indices, channels: int) -> Callable[[int], Array | None]:
        """Return what decodes a row's job's source, on this thread. None leaves the row to `Jpeg`."""
        tables, reductions = scan.TABLES.arrays, jobs[:, j.REDUCTION]

        def decode(row: int) -> Array | None:
            file, pixels = scan.prepare(self._headers, jobs, row, channels, scan.FEW_PIXELS, tables)
            return None if _decode(file, pixels, reductions.item(row)) else pixels

        return decode


class Jpeg:
    """A JPEG file whose header has been read, and whose end marker has been found."""

    has_palette = False

    def __init__(self, data: memoryview) -> None:
        self._data, self._headers = data, _headers(address_of(np.asarray(data)), len(data), 1)
        (header,) = self._headers.tolist()
        self.size = checked_size(header[h.ROWS], header[h.COLUMNS])
        if header[h.FAULT]:
            raise damaged("JPEG", _FAULTS[header[h.FAULT]])
        if header[h.BITS] != 8:
            raise ValueError(
                f"the JPEG image has {header[h.BITS]} bits for each sample, but only 8 can be read"
            )
        self.is_single_scan, self._channels, self.turn = header[h.IS_SINGLE_SCAN], header[h.CHANNELS], Turn()
        if header[h.MAY_BE_TURNED]:
            self.turn = turn_of(lambda: opened("JPEG", bytes(data[: header[h.DATA]])))

    def stripped(self) -> bytes:
        """The file without metadata or stray bytes in its header."""
        return bytes(scan.stripped(self._headers))

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        is_grey = mode == "L" or (mode == "unchanged" and self._channels == 1)
        channels, jobs = 4 if self._channels == 4 else 1 if is_grey else 3, np.zeros((1, j.COLUMNS), np.int64)
        jobs[0, j.NEEDED_TOP : j.DRAWS_USED] = *box, reduction
        file, pixels = scan.prepare(self._headers, jobs, 0, channels, scan.FEW_PIXELS, scan.TABLES.arrays)
        top, left, reduction = jobs[0, j.SOURCE_START : j.FILTER].tolist()
        if complaint := _decode(file, pixels, reduction):
            if _RARE_HEADER.search(complaint):
                return PillowPicture("JPEG", bytes(self._data)).pixels(box, reduction, mode)
            if unread := _UNREAD.search(complaint):
                if unread[2] == _END_MARKER or int(unread[1]) <= _SPARE_BYTES:
                    complaint = ""
            elif complaint.startswith(_HARMLESS):
                complaint = ""
        if complaint:
            raise damaged("JPEG", complaint)
        if channels == 4:
            pixels = PillowImage(_of_inverted_cmyk(pixels)).pixels(box, 1, mode)[0]
        return pixels, top, left, reduction


@functools.cache
def _library() -> Any:
    return import_extra("simplejpeg", "images")


def _decode(file: Array, pixels: Array, reduction: int) -> str:
    """Fill `pixels`, and return the decoder's complaint, if it has one."""
    rows, columns, channels = pixels.shape
    try:
        _library().decode_jpeg(
            file,
            _COLOUR_SPACES[channels],
            min_height=rows,
            min_width=columns,
            # Asked for its full size, a tiny image would also fit a smaller scale.
            min_factor=2 if reduction > 1 else 16,
            buffer=pixels,
            strict=True,
        )
    except ValueError as error:
        return str(error)
    return ""


def _of_inverted_cmyk(pixels: Array) -> Any:
    return import_extra("PIL.Image", "images").frombytes("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I")
