"""What a JPEG says before its compressed data."""

import re
import struct

from infeed.formats.images.geometry import Turn
from infeed.formats.images.pictures import checked_size, damaged, opened, turn_of

START = b"\xff\xd8"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_SCAN, _RESTART_INTERVAL, _HUFFMAN, _EXIF = 0xDA, 0xDD, 0xC4, 0xE1
_FRAMES = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_SEQUENTIAL_FRAMES, _LOSSLESS_FRAME = (0xC0, 0xC1), 0xC3
# Comments and application data, except JFIF's and Adobe's, which name the colour space.
_METADATA = frozenset({*range(0xE1, 0xEE), 0xEF, 0xFE})


class Header:
    """A parsed header. `whole` is its bytes, and `stripped` is those without metadata or stray bytes.

    `frame` and `scan` are those segments, and `tables` is all else that a picture without restarts needs.
    """

    def __init__(self, data: memoryview) -> None:
        marker, has_exif, place, tables = 0, False, len(START), [START]
        frame = restarts = self.huffman = b""
        while marker != _SCAN:
            if not (found := _SEGMENT.search(data, place)):
                raise damaged("JPEG", "it ends before its pixels")
            marker, place = found[1][0], found.start(2) + max(2, int.from_bytes(found[2]))
            if marker in _METADATA:
                has_exif |= marker == _EXIF
                continue
            segment = bytes(data[found.start() : place])
            if marker == _RESTART_INTERVAL:
                restarts = segment
            elif marker in _FRAMES:
                if frame:
                    raise damaged("JPEG", "its header has two sizes")
                frame = segment
            elif marker != _SCAN:
                tables.append(segment)
                self.huffman += segment[4:] if marker == _HUFFMAN else b""
        bits, height, width, self.channels = struct.unpack_from(">BHHB", frame.ljust(10, b"\0"), 4)
        if not height or not width:
            raise damaged("JPEG", "its header has no size")
        self.size = checked_size(height, width)
        if bits != 8:
            raise ValueError(f"the JPEG image has {bits} bits for each sample, but only 8 can be read")
        if place > len(data):
            raise damaged("JPEG", "it ends before its pixels")
        self.whole, self.tables, self.frame, self.scan = bytes(data[:place]), b"".join(tables), frame, segment
        self.stripped, self.interval = self.tables + restarts + frame + segment, int.from_bytes(restarts[4:6])
        has_all_channels = len(segment) == 8 + 2 * self.channels and segment[4] == self.channels
        self.is_single_scan = frame[1] in _SEQUENTIAL_FRAMES and has_all_channels
        self.is_lossless = frame[1] == _LOSSLESS_FRAME
        self.turn = turn_of(lambda: opened("JPEG", self.whole)) if has_exif else Turn()


_LAST: list[Header] = []


def header_of(data: memoryview) -> Header:
    """Parse a header, or reuse the last: small images often share one, and it costs as much as decoding."""
    for last in _LAST[:1]:
        if bytes(data[: len(last.whole)]) == last.whole:
            return last
    _LAST[:] = [header := Header(data)]
    return header
