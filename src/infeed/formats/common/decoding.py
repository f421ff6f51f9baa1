"""What the text formats share: the limit on a line, a decoder that marks bad bytes, and a first check."""

import codecs
import re

LONGEST_LINE = 1 << 28
# A lone surrogate cannot come from valid text.
UNDECODABLE = "\udfff"
codecs.register_error("infeed.mark", lambda error: (UNDECODABLE, error.end))
_START_BYTES = 1 << 12
_PACKED = {
    rb"PK\x03\x04": "is a zip archive: unzip it, or name its members, as in 'zip://*.csv::data.zip'",
    rb"\x1f\x8b": "looks compressed: pass compression_type='GZIP'",
    rb"BZh\d1AY&SY": "looks compressed: pass compression_type='BZ2'",
    rb"\xfd7zXZ": "looks compressed: pass compression_type='XZ'",
    rb"\x28\xb5\x2f\xfd": "looks compressed: pass compression_type='ZSTD'",
}
# UTF-16 or UTF-32, taken a byte at a time: its byte-order mark, or its zeros.
_WIDE = re.compile(rb"\xff\xfe|(\0\0)?\xfe\xff|\0{0,3}([^\0]\0{1,3}){4}")
_FEWEST_BAD_LINES = 4


def marking_decoder(encoding: str) -> codecs.IncrementalDecoder:
    """A decoder that gives `UNDECODABLE` for the bytes that the encoding does not allow."""
    return codecs.getincrementaldecoder(encoding)("infeed.mark")


def marked_utf8(data: memoryview) -> str:
    return str(data, "utf-8", "infeed.mark")


def start_problem(data: memoryview, encoding: str) -> str | None:
    """Why a file that begins with these bytes cannot be read in this encoding at all, if that is evident."""
    start = bytes(data[:_START_BYTES])
    if packed := next((problem for magic, problem in _PACKED.items() if re.match(magic, start)), None):
        return packed
    if _WIDE.match(start) and not encoding.startswith(("utf-16", "utf-32")):
        return "looks like UTF-16 or UTF-32: pass encoding='utf-16' or the like"
    if UNDECODABLE in (text := marking_decoder(encoding).decode(start)):
        bad = [UNDECODABLE in line for line in text.split("\n") if line.strip()]
        if sum(bad) >= max(_FEWEST_BAD_LINES, len(bad) / 2):
            return "is in another encoding, to judge by most of its first lines: pass encoding="
    return None
