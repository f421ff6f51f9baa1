"""What the text formats share: the limit on a line, and a decoder that marks bad bytes."""

import codecs

LONGEST_LINE = 1 << 28
# A lone surrogate cannot come from valid text.
UNDECODABLE = "\udfff"
codecs.register_error("infeed.mark", lambda error: (UNDECODABLE, error.end))


def marking_decoder(encoding: str) -> codecs.IncrementalDecoder:
    """A decoder that gives `UNDECODABLE` for the bytes that the encoding does not allow."""
    return codecs.getincrementaldecoder(encoding)("infeed.mark")
