"""JPEG through libjpeg-turbo: only the blocks around the crop, and at a reduced scale."""

import re
import struct

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import import_extra
from infeed.formats.images import scan
from infeed.formats.images.geometry import Box, Turn
from infeed.formats.images.pictures import PillowPicture, checked_size, damaged, opened, turn_of

START, _END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _RESTART_INTERVAL, _HUFFMAN_TABLES, _EXIF = 0xDA, 0xDD, 0xC4, 0xE1
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
# Comments and application data, except JFIF's and Adobe's, which name the colour space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})
# Smoothing the colour planes reads past a box, and is left out in a picture that is under 5 pixels wide.
_MARGIN = 4
# libjpeg reports only its first complaint, and fills in whatever it could not decode.
_DAMAGE = ("Corrupt JPEG data", "Premature end")
_UNREAD = re.compile(r"(\d+) extraneous bytes before marker 0x(?!d[0-7])")
# Headers that the binding refuses, though libjpeg reads them for Pillow.
_RARE_HEADER = re.compile("subsampling|JFIF revision|Adobe color transform")
# Some encoders leave a few bytes after the last block. More than that means that the decoder lost its place.
_SPARE_BYTES = 16


class Jpeg:
    """Opening reads the header, and checks that the file has its end."""

    def __init__(self, data: bytes) -> None:
        self._data, self._tables, self._codes, self._restarts = data, [START], b"", b""
        marker, has_exif, frame, place = 0, False, b"", len(START)
        while marker != _SCAN:
            if not (found := _SEGMENT.search(data, place)):
                raise damaged("JPEG", "it ends before its pixels")
            marker, place = found[1][0], found.start(2) + max(2, int.from_bytes(found[2]))
            if marker in _METADATA:
                has_exif |= marker == _EXIF
                continue
            segment = data[found.start() : place]
            if marker in _FRAMES:
                if frame:
                    raise damaged("JPEG", "its header has two sizes")
                frame = segment
            elif marker == _RESTART_INTERVAL:
                self._restarts = segment
            elif marker != _SCAN:
                self._tables.append(segment)
                self._codes += segment[4:] if marker == _HUFFMAN_TABLES else b""
        bits, height, width, self._channels = struct.unpack_from(">BHHB", frame.ljust(10, b"\0"), 4)
        if not height or not width:
            raise damaged("JPEG", "its header has no size")
        self.size, self._frame, self._scan_header = checked_size(height, width), frame, segment
        if bits != 8:
            raise ValueError(f"the JPEG image has {bits} bits for each sample, but only 8 can be read")
        self._end = len(data) - len(_END) if data.endswith(_END) else data.find(_END, place)
        if self._end < place:
            raise damaged("JPEG", "it has no end marker")
        self._scan = memoryview(data)[place : self._end]
        self.is_single_scan = frame[1] in _SEQUENTIAL_FRAMES and len(segment) == 8 + 2 * self._channels
        self.turn = turn_of(lambda: opened("JPEG", data)) if has_exif else Turn()

    def stripped(self) -> bytes:
        """The file without metadata or stray bytes in its header."""
        return b"".join([*self._tables, self._restarts, self._frame, self._scan_header, self._scan, _END])

    def _around(self, box: Box, reduction: int) -> tuple[bytes, Box]:
        """A file with at least this box at this reduction, and the box that it has."""
        if self.is_single_scan and (reduction > 1 or box.size != self.size):
            margin = _MARGIN * reduction
            wanted = Box(box.top - margin, box.left - margin, box.bottom + margin, box.right + margin)
            interval, header = int.from_bytes(self._restarts[4:6]), self._scan_header
            if cut := scan.cut(
                self._scan, self.size, self._frame[10:], header[5:-3], self._codes, interval, wanted, reduction
            ):
                frame = self._frame[:5] + struct.pack(">HH", *cut[1].size) + self._frame[9:]
                return b"".join([*self._tables, scan.DC_TABLES, frame, header, cut[0], _END]), cut[1]
        return self.stripped(), Box(0, 0, *self.size)

    def pixels(self, box: Box, reduction: int) -> tuple[Array, Box, int]:
        if self._frame[1] == _LOSSLESS_FRAME:
            reduction = 1
        file, held = self._around(box, reduction)
        is_cmyk = self._channels == 4
        pixels = np.empty([*(-(-side // reduction) for side in held.size), 4 if is_cmyk else 3], np.uint8)
        complaint = _decode(file, pixels, reduction, strict=True)
        if _RARE_HEADER.search(complaint):
            return PillowPicture("JPEG", self._data).pixels(box, reduction)
        if unread := _UNREAD.search(complaint):
            count = int(unread[1])
            if count <= _SPARE_BYTES or self._data.endswith(bytes(count), 0, self._end):
                complaint = ""
        elif complaint and not complaint.startswith(_DAMAGE):
            # Either fatal, or a harmless quirk of the scan's header.
            complaint = _decode(file, pixels, reduction, strict=False)
        if complaint:
            raise damaged("JPEG", complaint)
        box = Box(box.top - held.top, box.left - held.left, box.bottom - held.top, box.right - held.left)
        return _rgb_of_inverted_cmyk(pixels) if is_cmyk else pixels, box, reduction


def _decode(file: bytes, pixels: Array, reduction: int, *, strict: bool) -> str:
    """Fill `pixels`, and return the decoder's complaint, if it has one."""
    rows, columns, channels = pixels.shape
    try:
        import_extra("simplejpeg", "images").decode_jpeg(
            file,
            "CMYK" if channels == 4 else "RGB",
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


def _rgb_of_inverted_cmyk(pixels: Array) -> Array:
    size = pixels.shape[1], pixels.shape[0]
    return np.asarray(
        import_extra("PIL.Image", "images").frombytes("CMYK", size, pixels, "raw", "CMYK;I").convert("RGB")
    )
