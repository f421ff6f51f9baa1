"""Opening a file as a stream of bytes, decompressed on the way."""

import io
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, TypeVar

from isal import isal_zlib

from infeed.errors import DataLossError, import_extra, never_skipped
from infeed.io.urls import is_url, links, shown
from infeed.plan.node import File

T = TypeVar("T")
_EXTENSIONS = {
    **dict.fromkeys((".gz", ".gzip", ".tgz"), "GZIP"),
    **dict.fromkeys((".zlib", ".zz"), "ZLIB"),
    **dict.fromkeys((".bz2", ".tbz2"), "BZ2"),
    **dict.fromkeys((".xz", ".txz"), "XZ"),
    **dict.fromkeys((".zst", ".zstd", ".tzst"), "ZSTD"),
}
WINDOW_BITS = {"GZIP": 31, "ZLIB": 15}
# As in "train.tfrecord.gz-00000-of-00128".
_SHARD_NUMBER = re.compile(r"[-_.]\d+-of-\d+$")
_COMPRESSED_CHUNK = 1 << 17
_LARGEST_PIECE = 1 << 20


def file_name(path: str) -> str:
    """The last part of a path or URL. Of a chain of URLs, that is the innermost file's."""
    return os.path.basename(next(filter(is_url, links(shown(path)))) if is_url(path) else path)


def compression_of(path: str, given: str | None = None) -> str:
    """GZIP, ZLIB, BZ2, XZ, ZSTD or the empty string: the one given, or else what the extension implies."""
    if given is None:
        return _EXTENSIONS.get(os.path.splitext(_SHARD_NUMBER.sub("", file_name(path)))[1].lower(), "")
    if not isinstance(given, str) or given.upper() not in ("", *_EXTENSIONS.values()):
        choices = "'GZIP', 'ZLIB', 'BZ2', 'XZ', 'ZSTD', '' or None"
        raise ValueError(f"compression_type must be {choices}, not {given!r}")
    return given.upper()


def has_ranges(file: File) -> bool:
    """Whether a part of the file can be read without all that comes before it."""
    if is_url(file.path):
        from infeed.io.remote import reading

        return reading.has_ranges(file)
    return os.path.isfile(file.path)


def open_raw(file: File, stop: int | None = None) -> io.RawIOBase:
    """The file's own bytes, seekable. With `stop`, it seems to end there."""
    raw, encoding = _open_stored(file, stop)
    return _unpacked_copy(raw, encoding) if encoding else raw


def _unpacked_copy(raw: io.RawIOBase, encoding: str) -> io.RawIOBase:
    with PieceReader(_inflated(raw, encoding, 0), raw) as contents, tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(contents, copy)
        copy.seek(0)
        return io.FileIO(os.dup(copy.fileno()))


def _open_stored(file: File, stop: int | None) -> tuple[io.RawIOBase, str]:
    """The bytes as they are stored, and the compression that a store's `Content-Encoding` has added."""
    if is_url(file.path):
        from infeed.io.remote.reading import open_remote

        return open_remote(file, stop)
    return _LocalFile(file.path) if stop is None else _FileStart(file.path, stop), ""


class _LocalFile(io.FileIO):
    """A file whose end is an error if it has shrunk since it was opened."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._size = os.fstat(self.fileno()).st_size

    def readinto(self, buffer: Any) -> Any:
        return super().readinto(buffer) or self._ended(0)

    def read(self, size: int | None = -1) -> Any:
        return super().read(size) or self._ended(b"")

    def _ended(self, nothing: T) -> T:
        if (size := os.fstat(self.fileno()).st_size) < self._size:
            raise DataLossError(f"the file shrank from {self._size} to {size} bytes while it was read")
        return nothing


class _FileStart(_LocalFile):
    """The bytes of a local file before `stop`."""

    def __init__(self, path: str, stop: int) -> None:
        super().__init__(path)
        self._stop = stop

    def readinto(self, buffer: Any) -> Any:
        return super().readinto(memoryview(buffer).cast("B")[: max(self._stop - self.tell(), 0)])

    def read(self, size: int | None = -1) -> Any:
        left = max(self._stop - self.tell(), 0)
        return super().read(left if size is None or size < 0 else min(size, left))


def open_file(file: File, compression: str, offset: int = 0, stop: int | None = None) -> io.RawIOBase:
    """The file's contents from `offset` on, and up to `stop` if it is not compressed.

    A compressed file gives all that it can before it raises.
    """
    raw, encoding = _open_stored(file, None if compression else stop)
    # A name that ends in ".gz" and an encoding of gzip speak of the same packing.
    if encoding and compression not in ("", encoding):
        raw = _unpacked_copy(raw, encoding)
    if compression := compression or encoding:
        return PieceReader(_inflated(raw, compression, offset), raw)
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


def _codec(compression: str) -> tuple[Callable[[], Any], Any]:
    """What makes a decompressor for one stream, and what that raises for damage."""
    if compression == "BZ2":
        import bz2

        return bz2.BZ2Decompressor, OSError
    if compression == "XZ":
        import lzma

        return lzma.LZMADecompressor, lzma.LZMAError
    if compression == "ZSTD":
        zstd = import_extra("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "zstd")
        # Large corpora are often packed with `zstd --long=31`.
        options = {zstd.DecompressionParameter.window_log_max: 31}
        return partial(zstd.ZstdDecompressor, options=options), zstd.ZstdError
    if compression not in WINDOW_BITS:
        raise never_skipped(
            ValueError(f"it is stored with a Content-Encoding that cannot be read: {compression}")
        )
    return partial(isal_zlib.decompressobj, WINDOW_BITS[compression]), isal_zlib.error


class _Damaged(Exception):
    pass


class _Inflater:
    """Decompresses streams that follow one another, with or without zeros between them."""

    def __init__(self, compression: str) -> None:
        self._new_stream, self._error = _codec(compression)
        self.stream: Any = self._new_stream()

    def feed(self, data: bytes) -> Iterator[bytes]:
        more = False
        while more or (data := data if self.stream is not None else data.lstrip(b"\0")):
            self.stream = self.stream or self._new_stream()
            try:
                piece = self.stream.decompress(data, _LARGEST_PIECE)
            except self._error as error:
                raise _Damaged(error) from None
            # Only zlib's kind hands back the input that it has not got to; the others keep it.
            data, more = getattr(self.stream, "unconsumed_tail", b""), len(piece) == _LARGEST_PIECE
            if self.stream.eof:
                data, more, self.stream = self.stream.unused_data, False, None
            yield piece


def _inflated(raw: io.RawIOBase, compression: str, skip: int) -> Generator[memoryview, None, None]:
    # A call that meets damage gives nothing, so that chunk is then done again, a byte at a time.
    careful_from = math.inf
    while True:
        inflater, position, produced = _Inflater(compression), 0, 0
        try:
            while data := raw.read(int(max(1, min(_COMPRESSED_CHUNK, careful_from - position)))):
                for piece in inflater.feed(data):
                    if piece and produced + len(piece) > skip:
                        yield memoryview(piece)[max(skip - produced, 0) :]
                    produced += len(piece)
                position += len(data)
        except _Damaged as error:
            if careful_from < math.inf or not raw.seekable():
                problem = f"the {compression} stream is damaged, or is no such stream ({error})"
                raise DataLossError(problem) from None
            careful_from, skip = position, max(skip, produced)
            raw.seek(0)
            continue
        # A file of no bytes is empty, as in tf.data.
        if inflater.stream is not None and position:
            raise DataLossError(f"the {compression} stream is cut short")
        return


class PieceReader(io.RawIOBase):
    """A file over the pieces that a generator gives. None of them may be empty. It also closes `source`."""

    def __init__(self, pieces: Generator[memoryview, None, None], source: io.RawIOBase | None = None) -> None:
        self._pieces, self._piece, self._source = pieces, memoryview(b""), source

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
        if self._source:
            self._source.close()
        super().close()
