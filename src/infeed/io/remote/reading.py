"""The ranges of one remote object, whatever happens to the connections."""

import asyncio
import io
import tempfile
from contextlib import aclosing
from typing import IO

from infeed.block.memory import HOST
from infeed.io import fetching
from infeed.io.read_ahead import FIRST_RANGE, LARGEST_RANGE, ReadAhead
from infeed.io.remote.failures import back_off, redact_error, with_retries
from infeed.io.remote.listing import as_listed, store_of
from infeed.io.remote.store import Listed, Pieces
from infeed.plan.node import File


def open_remote(file: File, stop: int | None = None) -> tuple[io.RawIOBase, str]:
    """Open a remote object's stored bytes as a seekable file, and tell what `Content-Encoding` has packed them.

    `stop` is where the file seems to end, for an object that `has_ranges`.
    """
    stored = _Object(file)
    raw = ReadAhead(stored, file.size, stop)
    if stop is not None:
        return raw, ""
    try:
        # Any read of a small object fetches it whole, so this costs no request of its own.
        return raw, stored.encoding(raw if file.size <= FIRST_RANGE else None)
    except BaseException:
        raw.close()
        raise


def has_ranges(file: File) -> bool:
    """Whether a part of the object's contents can be read without all that comes before it."""
    stored = _Object(file)
    return not stored.listed().serial and not stored.encoding()


class _Object:
    """Ranges are fetched side by side, or for a serial object in turn, from one stream that stays open.

    Going back in a serial object means reading it again from its start, so from then on it is kept on disk.
    """

    def __init__(self, file: File) -> None:
        self._file, self._store = file, store_of(file.path, file.storage)
        self._listed = as_listed(file.path, file.storage)
        self._lock = asyncio.Lock()
        self._stream: Pieces | None = None
        # What the stream has given and no range has taken, and where that begins.
        self._left, self._position = b"", 0
        self._kept: IO[bytes] | None = None

    def listed(self) -> Listed:
        self._listed = self._listed or fetching.finish(with_retries(self._probe, self._store))
        return self._listed

    def encoding(self, raw: io.RawIOBase | None = None) -> str:
        """If only an answer can tell, a byte is read: through `raw`, if that is given."""
        if (known := self.listed().encoding) is not None or not self._file.size:
            return known or ""
        if raw:
            raw.read(1)
            raw.seek(0)
        else:
            fetching.finish(self.fetch(0, 1))
        return self._store.answered_encoding

    async def _probe(self) -> Listed:
        found = await self._store.probe()
        found._replace(size=self._file.size).check(found.size, None)
        return found

    async def _pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        failures = 0
        while start < stop:
            before = start
            try:
                async with aclosing(self._store.pieces(listed, start, stop)) as pieces:
                    async for piece in pieces:
                        start += len(piece)
                        yield piece
                if start == before:
                    raise ConnectionError("the answer ended before the bytes that were asked for")
                continue
            except Exception as caught:
                error, failures = redact_error(caught, self._store), failures + 1 if start == before else 1
            await back_off(error, failures)

    async def fetch(self, start: int, stop: int) -> bytes | memoryview:
        async with self._lock:
            self._listed = listed = self._listed or await with_retries(self._probe, self._store)
            if listed.serial:
                try:
                    return await self._serial(listed, start, stop)
                except BaseException:
                    await self._end_stream()
                    raise
        # A recycled buffer: joined pieces would be held twice, and `malloc` would keep their pages.
        data, filled = HOST.empty(stop - start).data, 0
        async with aclosing(self._pieces(listed, start, stop)) as pieces:
            async for piece in pieces:
                count = min(len(piece), len(data) - filled)
                data[filled : filled + count] = piece[:count]
                filled += count
        return data

    async def _serial(self, listed: Listed, start: int, stop: int) -> bytes:
        if self._kept is None:
            if start >= self._position:
                return await self._continue(listed, start, stop)
            self._kept = tempfile.TemporaryFile()  # noqa: SIM115
        while (end := self._kept.seek(0, io.SEEK_END)) < stop:
            self._kept.write(await self._continue(listed, end, min(end + LARGEST_RANGE, stop)))
        self._kept.seek(start)
        return self._kept.read(stop - start)

    async def _continue(self, listed: Listed, start: int, stop: int) -> bytes:
        if self._stream is None or start < self._position:
            await self._end_stream()
            self._stream, self._position = self._pieces(listed, start, listed.size), start
        taken = []
        while self._position < stop:
            piece, wanted = self._left or await anext(self._stream), stop - self._position
            taken.append(piece[max(start - self._position, 0) : wanted])
            self._left, self._position = piece[wanted:], self._position + min(wanted, len(piece))
        return b"".join(taken)

    async def _end_stream(self) -> None:
        stream, self._stream, self._left = self._stream, None, b""
        if stream:
            await stream.aclose()

    def close(self) -> None:
        if self._listed is None or self._listed.serial:
            fetching.start(self._close_serial())

    async def _close_serial(self) -> None:
        async with self._lock:
            await self._end_stream()
            if self._kept:
                self._kept.close()
