"""JPEG through libjpeg-turbo, at a reduced scale and only as far down as is wanted.

No binding with wheels exposes the library's cropping, so the decoder is given a header with a smaller height.
"""

import re
import struct

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import import_extra
from infeed.formats.images.geometry import Turn
from infeed.formats.images.pictures import PillowPicture, checked_size, damaged, opened, turn_of

START, _END = b"\xff\xd8", b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _RESTART_INTERVAL, _EXIF = 0xDA, 0xDD, 0xE1
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
# Comments and application data, except JFIF's and Adobe's, which name the colour space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})
# Smoothing the colour planes reads this many rows further down.
_MARGIN_ROWS = 2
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
        self._data, self._tables = data, [START]
        markers, frame, place = set(), b"", len(START)
        while _SCAN not in markers:
            if not (segment := _SEGMENT.search(data, place)):
                raise damaged("JPEG", "it ends before its pixels")
            marker, place = segment[1][0], segment.start(2) + max(2, int.from_bytes(segment[2]))
            markers.add(marker)
            if marker in _FRAMES:
                if frame:
                    raise damaged("JPEG", "its header has two sizes")
                frame = data[segment.start() : place]
            elif marker != _SCAN and marker not in _METADATA:
                self._tables.append(data[segment.start() : place])
        if len(frame) < 10:
            raise damaged("JPEG", "its header has no size")
        bits, height, width, self._channels = struct.unpack_from(">BHHB", frame, 4)
        if not height or not width:
            raise damaged("JPEG", "its header has no size")
        self.size, self._frame, self._scan = checked_size(height, width), frame, segment.start()
        if bits != 8:
            raise ValueError(f"the JPEG image has {bits} bits for each sample, but only 8 can be read")
        self._end = len(data) - len(_END) if data.endswith(_END) else data.find(_END, place)
        if self._end < place:
            raise damaged("JPEG", "it has no end marker")
        self.is_single_scan = frame[1] in _SEQUENTIAL_FRAMES and data[self._scan + 4] == self._channels
        # Elsewhere, the bytes that are left unread would look like damage.
        self._may_stop_early = self.is_single_scan and _RESTART_INTERVAL not in markers
        self.turn = turn_of(lambda: opened("JPEG", data)) if _EXIF in markers else Turn()

    def stripped(self, height: int) -> bytes:
        """The file without metadata or stray bytes in its header, which claims this height."""
        frame = self._frame[:5] + height.to_bytes(2) + self._frame[7:]
        return b"".join([*self._tables, frame, memoryview(self._data)[self._scan : self._end + len(_END)]])

    def pixels(self, bottom: int, reduction: int) -> tuple[Array, int]:
        height, width = self.size
        if self._frame[1] == _LOSSLESS_FRAME:
            reduction = 1
        if self._may_stop_early:
            height = min(height, (-(-bottom // reduction) + _MARGIN_ROWS) * reduction)
        is_cmyk = self._channels == 4
        pixels = np.empty((-(-height // reduction), -(-width // reduction), 4 if is_cmyk else 3), np.uint8)
        complaint = self._decode(height, pixels, strict=True)
        if _RARE_HEADER.search(complaint):
            return PillowPicture("JPEG", self._data).pixels(bottom, reduction)
        if unread := _UNREAD.search(complaint):
            count = int(unread[1])
            is_padding = count <= _SPARE_BYTES or self._data.endswith(bytes(count), 0, self._end)
            if height < self.size[0] or is_padding:
                complaint = ""
        elif complaint and not complaint.startswith(_DAMAGE):
            # Either fatal, or a harmless quirk of the scan's header.
            complaint = self._decode(height, pixels, strict=False)
        if complaint:
            raise damaged("JPEG", complaint)
        return _rgb_of_inverted_cmyk(pixels) if is_cmyk else pixels, reduction

    def _decode(self, height: int, pixels: Array, *, strict: bool) -> str:
        """Fill `pixels`, whose shape picks the scale, and return the decoder's complaint, if it has one."""
        rows, columns, channels = pixels.shape
        try:
            import_extra("simplejpeg", "images").decode_jpeg(
                self.stripped(height),
                "CMYK" if channels == 4 else "RGB",
                min_height=rows,
                min_width=columns,
                # Asked for its full size, a tiny image would also fit a smaller scale.
                min_factor=2 if rows < height else 16,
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
