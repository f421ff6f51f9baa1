"""JPEG through libjpeg-turbo: only the blocks around the crop, and at a reduced scale."""

import functools
import re
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import import_extra
from infeed.formats.images.geometry import Box
from infeed.formats.images.header import header_of
from infeed.formats.images.pictures import Decoded, PillowImage, PillowPicture, damaged
from infeed.formats.images.scan import cut

_COLOUR_SPACES = {1: "GRAY", 3: "RGB", 4: "CMYK"}
_END = b"\xff\xd9"
# libjpeg reports only its first complaint, and fills in whatever it could not decode.
_DAMAGE = ("Corrupt JPEG data", "Premature end")
_UNREAD = re.compile(r"(\d+) extraneous bytes before marker 0x(?!d[0-7])(..)")
# Headers that the binding refuses, though libjpeg reads them for Pillow.
_RARE_HEADER = re.compile("subsampling|JFIF revision|Adobe color transform")
# Encoders leave any number of bytes before the end marker, but only a few between scans. More than that means
# that the decoder lost its place.
_SPARE_BYTES = 16


class Jpeg:
    """A JPEG file whose header has been read, and whose end marker has been found."""

    has_palette = False

    def __init__(self, data: memoryview) -> None:
        self._data, self.header = data, header_of(data)
        self.size, self.turn, start = self.header.size, self.header.turn, len(self.header.whole)
        end = len(data) - len(_END) if data[-2:] == _END else bytes(data).find(_END, start)
        if end < start:
            raise damaged("JPEG", "it has no end marker")
        self.scan = data[start:end]

    def stripped(self) -> bytes:
        """The file without metadata or stray bytes in its header."""
        return b"".join([self.header.stripped, self.scan, _END])

    def pixels(self, box: Box, reduction: int, mode: str | None) -> Decoded:
        header, is_grey = self.header, mode == "L" or (mode == "unchanged" and self.header.channels == 1)
        reduction = 1 if header.is_lossless else reduction
        file: bytes | Array
        if smaller := cut(header, self.scan, box, reduction):
            file, (top, left, bottom, right) = smaller
        else:
            file, (top, left, bottom, right) = self.stripped(), (0, 0, *self.size)
        channels = 4 if header.channels == 4 else 1 if is_grey else 3
        pixels = np.empty((-((top - bottom) // reduction), -((left - right) // reduction), channels), np.uint8)
        if complaint := _decode(file, pixels, reduction, strict=True):
            if _RARE_HEADER.search(complaint):
                return PillowPicture("JPEG", bytes(self._data)).pixels(box, reduction, mode)
            if unread := _UNREAD.search(complaint):
                if unread[2] == _END[1:].hex() or int(unread[1]) <= _SPARE_BYTES:
                    complaint = ""
            elif not complaint.startswith(_DAMAGE):
                # Either fatal, or a harmless quirk of the scan's header.
                complaint = _decode(file, pixels, reduction, strict=False)
        if complaint:
            raise damaged("JPEG", complaint)
        if channels == 4:
            pixels = PillowImage(_of_inverted_cmyk(pixels)).pixels(box, 1, mode)[0]
        return pixels, top, left, reduction


@functools.cache
def _library() -> Any:
    return import_extra("simplejpeg", "images")


def _decode(file: bytes | Array, pixels: Array, reduction: int, *, strict: bool) -> str:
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
            strict=strict,
        )
    except ValueError as error:
        return str(error)
    return ""


def _of_inverted_cmyk(pixels: Array) -> Any:
    return import_extra("PIL.Image", "images").frombytes("CMYK", pixels.shape[1::-1], pixels, "raw", "CMYK;I")
