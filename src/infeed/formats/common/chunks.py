"""Text files in chunks of whole records, as UTF-8.

The state is the next record's number, the offset and line at which a chunk before it begins, and the number
of records to pass over from there. Offsets count UTF-8 bytes, so a file in another encoding cannot seek.
"""

import codecs
import io
from collections.abc import Callable, Generator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.errors import DataLossError, never_skipped
from infeed.formats.common import decoding
from infeed.formats.common.arrow_columns import Values
from infeed.formats.common.buffering import ReadBuffer
from infeed.formats.common.line_kernels import CR, LF, count_lines
from infeed.formats.common.table import UntypedFile
from infeed.io.opening import PieceReader, compression_of, open_file
from infeed.io.paths import is_url
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.stream import Stream
from infeed.runtime.threads.ahead import results_of

_FIRST_READ = 1 << 16
# Arrow's parsers pass over their input several times, which is quickest while it stays in the CPU's cache.
_PIECES_IN_READ = 4
_LINES_IN_READ = 3
_Found = TypeVar("_Found")


class Ambiguity(str):
    """A bad record's reason, where an argument would make it a good one. `ignore_errors` raises it."""


class Rows(NamedTuple):
    """The records of a chunk. `values` has the good ones; `problems` has each other one's offset and reason."""

    total: int
    values: Values | None
    problems: Mapping[int, tuple[int, str]] = {}


class Chunk(NamedTuple):
    """Some bytes of a file. `buffer` is Arrow's own, so that Arrow never needs the interpreter to free it."""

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


class ChunkedFile(UntypedFile):
    """A table in a text format, which is parsed a chunk of whole records at a time."""

    @property
    def undecodable(self) -> str:
        return f"is not {self.encoding} text: pass encoding=, or compression_type= if the file is compressed"

    def state_from(self, record: int, offset: int) -> State:
        return [record, offset, 1, 0]

    def _open(self, offset: int, stop: int | None) -> io.RawIOBase:
        compression = compression_of(self.file.path, self.compression)
        if self.encoding in ("utf-8", "utf-8-sig"):
            return open_file(self.file, compression, offset, stop)
        return PieceReader(self._recoded(compression, offset))

    def _recoded(self, compression: str, skip: int) -> Generator[memoryview, None, None]:
        """The file as UTF-8. Bytes that its encoding does not allow become bytes that UTF-8 does not allow."""
        decoder, ended = decoding.marking_decoder(self.encoding), False
        with open_file(self.file, compression) as source:
            while not ended:
                ended = not (data := source.read(_FIRST_READ) or b"")
                recoded = decoder.decode(data, ended).encode("utf-8", "surrogatepass")
                if len(recoded) > skip:
                    yield memoryview(recoded)[skip:]
                skip = max(skip - len(recoded), 0)

    def chunks(
        self,
        cut: Cut[_Found],
        offset: int = 0,
        line: int = 1,
        first_read: int = _FIRST_READ,
        most_read: int | None = None,
        end: int | None = None,
    ) -> Generator[tuple[Chunk, _Found], None, None]:
        """Give the file's chunks from `offset` to `end`, each with what `cut` found out about it."""
        with self._open(offset, end) as source:
            reader = ReadBuffer(source, offset, first_read, most_read or sizing.READ_BYTES)
            line_bytes = 0
            while (kept := len(reader.left)) <= decoding.LONGEST_LINE + 1:
                # The line that a read cuts is copied to the next, so a read should hold a few.
                wanted = max(reader.read_size, kept, min(_LINES_IN_READ * line_bytes, 4 * sizing.READ_BYTES))
                buffer = pa.allocate_buffer(min(kept + wanted, decoding.LONGEST_LINE + 2))
                data, error = reader.read_into(bytes_of(buffer))
                offset, ended = reader.offset, len(data) < buffer.size and not error
                if not offset and (problem := decoding.start_problem(data.data, "utf-8")):
                    raise self.refusal(f"the file {problem}")
                start = len(codecs.BOM_UTF8) * (not offset and data[:3].tobytes() == codecs.BOM_UTF8)
                # An LF may yet follow a CR.
                stop = len(data) - bool(len(data) and not ended and data[-1] == CR)
                used, found = cut(Chunk(buffer.slice(start, stop - start), offset + start, line), ended)
                if used:
                    yield Chunk(buffer.slice(start, used), offset + start, line), found
                    lines = count_lines(data[start : start + used])
                    line, line_bytes = line + lines, used // max(lines, 1)
                reader.consume(start + used)
                if error:
                    raise error
                if ended and not len(reader.left):
                    return
                if ended and not used:
                    raise DataLossError("the file is cut short")
            raise DataLossError(f"line {line} is longer than the limit of {decoding.LONGEST_LINE} bytes")

    def blocks(
        self,
        context: Context,
        cut: Cut[_Found],
        parse: Callable[[Chunk, _Found], Rows],
        state: State,
        holds_gil: bool = False,
    ) -> Stream:
        """Give the rows from `state` on. Long files are parsed on threads, if anything can run beside that."""
        record, offset, line, passed = state
        # Each chunk costs the threads a dozen turns at the GIL. Its values may be several times its size.
        most = min((4 if context.siblings <= 4 else 1) * sizing.READ_BYTES, context.block_bytes // 3 + 1)
        if holds_gil:
            # The objects of a small chunk die young: in the processor's cache, and before a full collection.
            most = min(most, max(sizing.READ_BYTES // 4, len(codecs.BOM_UTF32)))
        is_long = self.nbytes > sizing.READ_BYTES // 4
        at_hand = is_long and not (context.probing or is_url(self.file.path))
        chunks = self.chunks(cut, offset, line, most if at_hand else _FIRST_READ, most, self.stop)

        def task(chunk: Chunk, found: _Found) -> tuple[Chunk, Rows]:
            return chunk, parse(chunk, found)

        threaded = is_long and (not holds_gil or compression_of(self.file.path, self.compression) != "")
        parsed = results_of(context, (partial(task, *each) for each in chunks), threaded)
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
        row_errors = {}
        for row, (start, reason) in rows.problems.items():
            error = self.damage(f"line {line + ends.searchsorted(start)} {reason}", first + row)
            error = never_skipped(error) if isinstance(reason, Ambiguity) else error
            row_errors[row] = RowError(error, self.label).locate(None, {})
        return Block.around_errors(rows.values, row_errors, origins, positions)
