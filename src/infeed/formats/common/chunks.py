"""Text files in chunks of whole records, as UTF-8.

The state is the next record's number, the offset and line at which a chunk before it begins, and the number
of records to pass over from there. Offsets count UTF-8 bytes, so a file in another encoding cannot seek.
"""

import codecs
import io
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.errors import DataLossError
from infeed.formats.common.arrow_columns import Values
from infeed.formats.common.line_kernels import CR, LF, count_lines
from infeed.formats.common.table import UntypedFile
from infeed.formats.text import reader as text
from infeed.io.opening import compression_of, fill, open_file
from infeed.io.paths import is_url
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.stream import Stream
from infeed.runtime.threads.ahead import results_of

_FIRST_READ = 1 << 16
# Arrow's parsers pass over their input several times, which is quickest while it stays in the CPU's cache.
_PIECES_IN_READ = 4
_Found = TypeVar("_Found")


class Rows(NamedTuple):
    """The records of a chunk. `values` has the good ones; `problems` has each other one's offset and reason."""

    total: int
    values: Values | None
    problems: Mapping[int, tuple[int, str]] = {}


class Chunk(NamedTuple):
    """`buffer` is Arrow's own memory, so that Arrow never needs the interpreter to let go of it."""

    buffer: Any
    offset: int
    line: int


# Gets the bytes at hand, and whether the file ends with them. Gives the number of bytes in whole records, and
# what it found out about them.
Cut = Callable[[Chunk, bool], tuple[int, _Found]]


def bytes_of(buffer: Any) -> Array:
    return np.frombuffer(buffer, np.uint8)


def line_ends(data: Array) -> Array:
    """Whether each byte is the last of an LF, CRLF or CR."""
    ends: Array = data == LF
    returns = data == CR
    if returns.any():
        returns[:-1] &= ~ends[1:]
        ends |= returns
    return ends


def as_cell(buffer: Any, kind: Any) -> Any:
    """An array whose one value is the buffer. `kind` is a large type of text or bytes."""
    return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(np.array([0, buffer.size], np.int64)), buffer])


def is_utf8(buffer: Any) -> bool:
    try:
        as_cell(buffer, pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def read_options(longest: int) -> dict[str, Any]:
    """Arrow cuts a chunk again at line ends, into pieces that must each hold the `longest` record."""
    return {"use_threads": False, "block_size": max(longest + 2, sizing.READ_BYTES // _PIECES_IN_READ)}


class _Recoded(io.RawIOBase):
    """Another encoding as UTF-8. Bytes that it does not allow become bytes that UTF-8 does not allow."""

    def __init__(self, source: io.RawIOBase, encoding: str, skip: int) -> None:
        self._source, self._skip, self._left = source, skip, memoryview(b"")
        self._decoder = codecs.getincrementaldecoder(encoding)("infeed.mark")

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            data = self._source.read(_FIRST_READ) or b""
            recoded = self._decoder.decode(data, not data).encode("utf-8", "surrogatepass")
            self._left, self._skip = memoryview(recoded)[self._skip :], max(self._skip - len(recoded), 0)
            if not data:
                break
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count

    def close(self) -> None:
        self._source.close()
        super().close()


@dataclass(frozen=True, eq=False, kw_only=True)
class ChunkedFile(UntypedFile):
    @property
    def undecodable(self) -> str:
        return f"is not {self.encoding} text: pass encoding=, or compression_type= if the file is compressed"

    def _open(self, offset: int) -> io.RawIOBase:
        compression = compression_of(self.file.path, self.compression)
        if self.encoding in ("utf-8", "utf-8-sig"):
            return open_file(self.file, compression, offset)
        return _Recoded(open_file(self.file, compression), self.encoding, offset)

    def chunks(
        self,
        cut: Cut[_Found],
        offset: int = 0,
        line: int = 1,
        first_read: int = _FIRST_READ,
        most_read: int | None = None,
    ) -> Generator[tuple[Chunk, _Found], None, None]:
        left: Array = np.empty(0, np.uint8)
        most_read = most_read or sizing.READ_BYTES
        read_size = min(first_read, most_read)
        with self._open(offset) as source:
            while True:
                buffer = pa.allocate_buffer(min(len(left) + max(read_size, len(left)), text.LONGEST_LINE + 2))
                data = bytes_of(buffer)
                data[: len(left)] = left
                count, error = fill(source, data.data[len(left) :])
                size = len(left) + count
                ended = size < len(data) and not error
                start = len(codecs.BOM_UTF8) * (not offset and data[:size][:3].tobytes() == codecs.BOM_UTF8)
                # An LF may yet follow a CR.
                stop = size - bool(size and not ended and data[size - 1] == CR)
                used, found = cut(Chunk(buffer.slice(start, stop - start), offset + start, line), ended)
                if used:
                    yield Chunk(buffer.slice(start, used), offset + start, line), found
                    line += count_lines(data[start : start + used])
                offset, left = offset + start + used, data[start + used : size]
                if error:
                    raise error
                if ended:
                    return
                if len(left) > text.LONGEST_LINE + 1:
                    raise DataLossError(f"line {line} is longer than the limit of {text.LONGEST_LINE} bytes")
                read_size = min(4 * read_size, most_read)

    def blocks(
        self,
        context: Context,
        cut: Cut[_Found],
        parse: Callable[[Chunk, _Found], Rows],
        state: State,
    ) -> Stream:
        record, offset, line, passed = state
        # Each chunk costs the threads a dozen turns at the GIL. Its values may be several times its size.
        most = min((4 if context.siblings <= 4 else 1) * sizing.READ_BYTES, context.block_bytes // 3 + 1)
        is_long = self.file.size > sizing.READ_BYTES // 4
        at_hand = is_long and not (context.probing or is_url(self.file.path))
        chunks = self.chunks(cut, offset, line, most if at_hand else _FIRST_READ, most)

        def task(chunk: Chunk, found: _Found) -> tuple[Chunk, Rows]:
            return chunk, parse(chunk, found)

        parsed = results_of(context, (partial(task, *each) for each in chunks), is_long)
        try:
            for chunk, rows in parsed:
                if rows.total > passed:
                    block = self._block(context, chunk, rows, record - passed)
                    record += rows.total - passed
                    yield block.slice(passed, rows.total)
                passed = max(passed - rows.total, 0)
        except DataLossError as error:
            raise self.damage(error, record) from None
        finally:
            parsed.close()
            chunks.close()

    def _block(self, context: Context, chunk: Chunk, rows: Rows, first: int) -> Block:
        offset, line = chunk.offset, chunk.line
        origins = self.origins(context, first, rows.total)
        positions = Positions.of(lambda n: [first + n, offset, line, n], rows.total, 1)
        if rows.values and not rows.problems:
            return Block(*rows.values, origins, positions)
        ends: Indices = line_ends(bytes_of(chunk.buffer)).nonzero()[0]
        row_errors = {
            row: RowError(
                self.damage(f"line {line + ends.searchsorted(start)} {reason}", first + row), self.label
            )
            for row, (start, reason) in rows.problems.items()
        }
        for row_error in row_errors.values():
            row_error.locate(None, {})
        return Block.around_errors(rows.values, row_errors, origins, positions)
