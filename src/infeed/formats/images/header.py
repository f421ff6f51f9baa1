"""What a JPEG says before its compressed data."""

import re
import struct

from infeed.formats.images.geometry import Turn
from infeed.formats.images.pictures import checked_size, damaged, opened, turn_of
from infeed.formats.images.tables import Tables, tables_of

START = b"\xff\xd8"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _RESTART_INTERVAL, _HUFFMAN, _QUANTISATION, _EXIF, _ADOBE = 0xDA, 0xDD, 0xC4, 0xDB, 0xE1, 0xEE
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
# Comments and application data, except JFIF's and Adobe's, which name the colour space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})
# libjpeg does not smooth the colour planes of a narrower picture.
_NARROWEST = 5
# Up to here, a table for passing over several codes at once takes longer to build than it saves.
_FEW_PIXELS = 1 << 14


class Header:
    """`whole` is its bytes, and `stripped` is those without metadata or stray bytes."""

    def __init__(self, data: memoryview) -> None:
        contents = self._contents = dict.fromkeys((_RESTART_INTERVAL, _HUFFMAN, _QUANTISATION, _ADOBE), b"")
        marker, has_exif, frame, place, segments = 0, False, b"", len(START), [START]
        while marker != _SCAN:
            if not (found := _SEGMENT.search(data, place)):
                raise damaged("JPEG", "it ends before its pixels")
            marker, place = found[1][0], found.start(2) + max(2, int.from_bytes(found[2]))
            if marker in _METADATA:
                has_exif |= marker == _EXIF
                continue
            segments.append(segment := bytes(data[found.start() : place]))
            if marker in contents:
                contents[marker] += segment[4:]
            elif marker in _FRAMES:
                if frame:
                    raise damaged("JPEG", "its header has two sizes")
                frame = segment
        bits, height, width, self.channels = struct.unpack_from(">BHHB", frame.ljust(10, b"\0"), 4)
        if not height or not width:
            raise damaged("JPEG", "its header has no size")
        self.size = checked_size(height, width)
        if bits != 8:
            raise ValueError(f"the JPEG image has {bits} bits for each sample, but only 8 can be read")
        if place > len(data):
            raise damaged("JPEG", "it ends before its pixels")
        self.whole, self.stripped = bytes(data[:place]), b"".join(segments)
        self.interval = int.from_bytes(contents[_RESTART_INTERVAL][-2:])
        has_all_channels = len(segment) == 8 + 2 * self.channels and segment[4] == self.channels
        self.is_single_scan = frame[1] in _SEQUENTIAL_FRAMES and has_all_channels
        self.is_lossless = frame[1] == _LOSSLESS_FRAME
        self.turn = turn_of(lambda: opened("JPEG", self.whole)) if has_exif else Turn()
        self._components, self._selectors = frame[10:], segment[5:-3]

    def tables(self) -> Tables | None:
        """None unless the picture is of a kind that the kernels decode."""
        components, contents = self._components, self._contents
        is_rgb = self.channels > 1 and (components[::3] == b"RGB" or contents[_ADOBE][11:] not in (b"", b"\1"))
        if not self.is_single_scan or is_rgb or self.size[1] < _NARROWEST:
            return None
        is_large = self.size[0] * self.size[1] > _FEW_PIXELS
        return tables_of(components, self._selectors, contents[_HUFFMAN], contents[_QUANTISATION], is_large)


_LAST: list[Header] = []


def header_of(data: memoryview) -> Header:
    """Small pictures mostly come in sets with one header, and reading it takes as long as decoding one."""
    for last in _LAST[:1]:
        if bytes(data[: len(last.whole)]) == last.whole:
            return last
    _LAST[:] = [header := Header(data)]
    return header
