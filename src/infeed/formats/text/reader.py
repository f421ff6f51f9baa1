"""Lines of text. The state is the next line's number, and a place before it from which decoding can begin."""

import codecs
import io
from collections.abc import Iterator
from functools import cache
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.formats.common.decoding import (
    LONGEST_LINE,
    UNDECODABLE,
    marked_utf8,
    marking_decoder,
    start_problem,
)
from infeed.formats.common.offset_access import Decode, OffsetFile, Records
from infeed.formats.common.pieces import LineFile
from infeed.io.opening import compression_of, fill, open_file
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecOf
from infeed.plan.stream import Stream

_FIRST_READ = 1 << 14
_LONG_LINE, _VERY_LONG_LINE, _LONG_READS = 256, 1 << 14, 2
_LF, _CR = b"\n\r"
_TOO_LONG = f"the line is longer than the limit of {LONGEST_LINE} characters"
_ONLY_CR = "ends its lines with CR, and only a copy with LF or CRLF can be indexed"
_FIRST_PROBE = 1 << 10


class TextFile(LineFile, OffsetFile):
    """The lines of one text file.

    A line ends at LF or CRLF, or at CR in a file that has no LF.
    A place is a byte offset, the decoder's flags, and lines to pass over.
    """

    kind = "TextLineDataset"

    encoding: str = "utf-8"
    compression: str | None = None
    buffer_size: int | None = None

    def arguments(self) -> dict[str, Any]:
        return {"encoding": self.encoding, **super().arguments()}

    def state_from(self, record: int, offset: int) -> State:
        return [record, offset, 0, 0]

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), str)

    def records(self, context: Context, state: State) -> Stream:
        line, offset, flags, passed = state or (0, 0, None, 0)
        encoding = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        decoder = io.IncrementalNewlineDecoder(marking_decoder(encoding), translate=False)
        has_line_feed = cache(lambda: self._has_line_feed(encoding))
        if flags is not None:
            decoder.setstate((b"", flags))
        partial, length, data = list[str](), 0, bytearray()
        read_size = min(_FIRST_READ, sizing.READ_BYTES)
        compression = compression_of(self.file.path, self.compression)
        with open_file(self.file, compression, offset, self.stop) as source:
            while True:
                pending, flags = decoder.getstate()
                # A line counts in the chunk where it ends: from there on, its tail is a line to pass over.
                place = (offset - len(pending), flags, passed)
                data = data if len(data) == read_size else bytearray(read_size)
                count, error = fill(source, memoryview(data))
                ended = count < read_size and not error
                if not offset and (problem := start_problem(memoryview(data)[:count], encoding)):
                    raise self.refusal(f"the file {problem}")
                text = decoder.decode(data[:count] if count < read_size else data, ended)
                if "\r" in text:
                    ends_lines = "\n" not in text and not has_line_feed()
                    text = text.replace("\r" if ends_lines else "\r\n", "\n")
                *lines, rest = _split(text)
                marked = not text.isascii() and UNDECODABLE in text
                if lines:
                    lines[0] = "".join([*partial, lines[0]])
                    marked, partial, length = marked or UNDECODABLE in lines[0], [], 0
                partial.append(rest)
                length += len(rest)
                if ended and length:
                    lines.append("".join(partial))
                    marked = marked or UNDECODABLE in lines[-1]
                if len(lines) > passed:
                    yield self._block(context, lines[passed:], marked, line, place)
                    line += len(lines) - passed
                passed, offset = max(passed - len(lines), 0), offset + count
                if length > LONGEST_LINE:
                    raise self.damage(_TOO_LONG, line)
                if error:
                    raise self.located(error, line, offset)
                if ended:
                    return
                is_long = lines and len(lines[0]) + len(text) > _VERY_LONG_LINE * (len(lines) + 1)
                if is_long and encoding == "utf-8-sig" and not passed and (start := data.rfind(b"\n") + 1):
                    yield from self._long_lines(context, source, data[start:], line, offset - count + start)
                    return
                read_size = min(4 * read_size, max(sizing.READ_BYTES, self.buffer_size or 0))

    def _long_lines(
        self, context: Context, source: io.RawIOBase, left: bytearray, line: int, offset: int
    ) -> Stream:
        """Go on with UTF-8 lines from `offset`, where `left` lies. Each is decoded in place, with no copy."""
        data, kept = left + bytes(_LONG_READS * sizing.READ_BYTES), len(left)
        while True:
            view, lines, start = memoryview(data), list[str](), 0
            count, error = fill(source, view[kept:])
            size = kept + count
            ended = size < len(data) and not error
            while (stop := data.find(b"\n", start, size)) >= 0:
                lines.append(marked_utf8(view[start : stop - (stop > start and data[stop - 1] == _CR)]))
                start = stop + 1
            kept = size - start
            if ended and kept:
                lines.append(marked_utf8(view[start:size]))
            if lines:
                marked = any(UNDECODABLE in text for text in lines)
                yield self._block(context, lines, marked, line, (offset, 0, 0))
            line, offset = line + len(lines), offset + start
            if kept > LONGEST_LINE and len(marked_utf8(view[start:size])) > LONGEST_LINE:
                raise self.damage(_TOO_LONG, line)
            if error:
                raise self.located(error, line, offset + kept)
            if ended:
                return
            data = data if 2 * kept < len(data) else bytearray(2 * len(data))
            memoryview(data)[:kept] = view[start:size]

    def why_no_index(self) -> str | None:
        if why := super().why_no_index():
            return why
        # The index goes by line feeds, and the first line end shows whether the file does too.
        with open_file(self.file, "") as source:
            while (data := source.read(_FIRST_PROBE)) and b"\n" not in data:
                if b"\r" in data:
                    return None if self._has_line_feed("utf-8") else _ONLY_CR
        return None

    def scan(self) -> Iterator[Indices]:
        with open_file(self.file, "") as source:
            data = source.read(sizing.READ_BYTES) or b""
            if problem := start_problem(memoryview(data), "utf-8"):
                raise self.refusal(f"the file {problem}")
            offset, last = 0, len(codecs.BOM_UTF8) * data.startswith(codecs.BOM_UTF8)
            yield np.array([last])
            while data:
                yield (ends := np.flatnonzero(np.frombuffer(data, np.uint8) == _LF) + (offset + 1))
                offset, last = offset + len(data), int(ends[-1]) if len(ends) else last
                data = source.read(sizing.READ_BYTES) or b""
        if last < offset:
            yield np.array([offset])

    def decoder(self, context: Context) -> Decode:
        return _decoded

    def _has_line_feed(self, encoding: str) -> bool:
        if not self.file.size:
            return False  # A pipe cannot be read twice.
        decoder, data = marking_decoder(encoding), memoryview(bytearray(_FIRST_READ))
        with open_file(self.file, compression_of(self.file.path, self.compression)) as source:
            while True:
                count, error = fill(source, data)
                if (found := "\n" in decoder.decode(data[:count])) or error or count < len(data):
                    return found

    def _block(
        self, context: Context, lines: list[str], marked: bool, first: int, place: tuple[Any, ...]
    ) -> Block:
        offset, flags, passed = place
        origins = self.origins(context, first, len(lines))
        positions = Positions.of(lambda n: [first + n, offset, flags, passed + n], len(lines), 1)
        if not marked:
            return Block(LEAF, [Objects(lines, text=True)], origins, positions)
        rows = [self._undecodable(first + n) if UNDECODABLE in text else text for n, text in enumerate(lines)]
        return Block.of_rows(rows, origins, positions)

    def _undecodable(self, line: int) -> RowError:
        problem = f"line {line + 1} is not {self.encoding} text: pass encoding= (or compression_type=)"
        return RowError(self.damage(problem, line), self.label).locate(None, {})


def _decoded(records: Records) -> Block | None:
    text = marked_utf8(records.as_lines().data)
    lines = _split(text.replace("\r\n", "\n") if "\r" in text else text)[:-1]
    if len(lines) != len(records.origins):
        return None
    if text.isascii() or UNDECODABLE not in text:
        return Block(LEAF, [Objects(lines, text=True)], records.origins)
    problem = "the line is not utf-8 text: pass encoding="
    rows = [records.damage(row, problem) if UNDECODABLE in line else line for row, line in enumerate(lines)]
    return Block.of_rows(rows, records.origins)


def _split(text: str) -> list[str]:
    """`text.split("\\n")`, which looks at one character at a time; `find` is far quicker along a long line."""
    lines, start = list[str](), 0
    while (stop := text.find("\n", start)) >= 0:
        if stop < _LONG_LINE * (len(lines) - 2):
            return lines + text[start:].split("\n")
        lines.append(text[start:stop])
        start = stop + 1
    return [*lines, text[start:]]
