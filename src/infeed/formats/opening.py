"""Opening a file as a stream of bytes, decompressed on the way."""

import io
import math
import os
from collections.abc import Generator, Iterator
from typing import Any

from isal import isal_zlib

from infeed.errors import DataLossError
from infeed.formats.paths import is_url
from infeed.plan.node import File

_EXTENSIONS = {".gz": "GZIP", ".gzip": "GZIP", ".tgz": "GZIP", ".zlib": "ZLIB", ".zz": "ZLIB"}
WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
_COMPRESSED_CHUNK = 1 << 17
_LARGEST_PIECE = 1 << 20


def compression_of(path: str, given: str | None = None) -> str:
    """GZIP, ZLIB or the empty string: the one given, or else the one that the extension implies."""
    if given is None:
        return _EXTENSIONS.get(
            os.path.splitext(path.partition("?")[0] if is_url(path) else path)[1].lower(), ""
        )
    if not isinstance(given, str) or given.upper() not in ("", *WINDOW_BITS):
        raise ValueError(f"compression_type must be 'GZIP', 'ZLIB', '' or None, not {given!r}")
    return given.upper()


def open_raw(file: File) -> io.RawIOBase:
    """The file's own bytes, seekable."""
    if is_url(file.path):
        import fsspec

        opened: io.RawIOBase = fsspec.open(file.path, "rb", expand=False).open()
        return opened
    return io.FileIO(file.path)


def open_file(file: File, compression: str, offset: int = 0) -> io.RawIOBase:
    """The file's contents from `offset` on. A compressed file gives all that it can before it raises."""
    if compression:
        return _Pieces(_inflated(file, compression, offset))
    raw = open_raw(file)
    if offset:
        raw.seek(offset)
    return raw


def fill(source: io.RawIOBase, buffer: memoryview) -> tuple[int, Exception | None]:
    """Read until the buffer is full or the file ends. Returns the bytes read, and the error that came after."""
    count = 0
    try:
        while count < len(buffer) and (read := source.readinto(buffer[count:])):
            count += read
    except (DataLossError, OSError) as error:
        return count, error
    return count, None


class _Inflater:
    """Decompresses streams that follow one another, with or without zeros between them."""

    def __init__(self, compression: str) -> None:
        self._bits = WINDOW_BITS[compression]
        self._stream: Any = None
        self._begun = False

    @property
    def inside_stream(self) -> bool:
        return self._stream is not None

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = False
        while more or (data := data.lstrip(b"\0") if self._begun and not self.inside_stream else data):
            self._stream, self._begun = self._stream or isal_zlib.decompressobj(self._bits), True
            piece = self._stream.decompress(data, _LARGEST_PIECE)
            data, more = self._stream.unconsumed_tail, len(piece) == _LARGEST_PIECE
            if self._stream.eof:
                data, more, self._stream = self._stream.unused_data, False, None
            yield piece


def _inflated(file: File, compression: str, skip: int) -> Generator[memoryview, None, None]:
    # A call that meets damage gives nothing, so the chunk at fault is then done again, a byte at a time.
    careful_from = math.inf
    while True:
        inflater, position, produced = _Inflater(compression), 0, 0
        try:
            with open_raw(file) as raw:
                while data := raw.read(int(max(1, min(_COMPRESSED_CHUNK, careful_from - position)))):
                    for piece in inflater.feed(data):
                        if piece and produced + len(piece) > skip:
                            yield memoryview(piece)[max(skip - produced, 0) :]
                        produced += len(piece)
                    position += len(data)
        except isal_zlib.error as error:
            if careful_from < math.inf:
                raise DataLossError(
                    f"the {compression} stream is damaged, or is no such stream ({error})"
                ) from None
            careful_from, skip = position, max(skip, produced)
            continue
        if inflater.inside_stream:
            raise DataLossError(f"the {compression} stream is cut short")
        return


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Generator[memoryview, None, None]) -> None:
        self._pieces, self._piece = pieces, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._piece = self._piece or next(self._pieces, self._piece)
        count = min(len(buffer), len(self._piece))
        memoryview(buffer).cast("B")[:count] = self._piece[:count]
        self._piece = self._piece[count:]
        return count

    def close(self) -> None:
        self._pieces.close()
        super().close()
