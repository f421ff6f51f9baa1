"""Files that can be read from any record on, and so be cut into pieces.

A piece has the records that begin within its `span` of bytes. Making one reads nothing: the places of its first
and last record are looked up when it is read.
"""

import os
import sys
from collections.abc import Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.origins import KEY, new_origins
from infeed.errors import DataLossError
from infeed.formats.common.offset_index import indexes_of
from infeed.formats.common.source import FileSource
from infeed.io.opening import compression_of, has_ranges, open_file
from infeed.io.paths import is_url, shown
from infeed.options import Options
from infeed.plan.context import Context
from infeed.plan.metrics import Metrics
from infeed.plan.stream import Stream
from infeed.runtime.resources import IteratorResources

_FIRST_PROBE, _LARGEST_PROBE = 1 << 10, 1 << 20


def even_ranges(whole: range, count: int) -> list[range]:
    """Cut a range into `count` parts of about equal length, or into fewer, so that none is empty."""
    count = max(min(count, len(whole)), 1)
    edges = [whole.start + len(whole) * number // count for number in range(count + 1)]
    return [range(*pair) for pair in pairwise(edges)]


class SeekableFile(FileSource):
    """A format whose pieces an offset index finds. A subclass provides `scan`."""

    if TYPE_CHECKING:  # Each format declares it, since the order of fields is part of a cache file's name.
        compression: str | None = None

    span: ClassVar[range | None] = None

    @property
    def index_key(self) -> str:
        """Whatever decides where the records begin, besides the file's bytes."""
        return self.kind

    def scan(self) -> Iterator[Indices]:
        """Yield where each record begins, and then where the last one ends. Damage raises `DataLossError`."""
        raise NotImplementedError

    def scanned_blocks(self) -> Stream:
        """Return the file's blocks, for a scan, which belongs to no iterator."""
        run = IteratorResources(Options(cpu_budget=1))
        return self.records(Context(run, lambda plan: plan, Metrics(self.label), 0, {}), None)

    @property
    def is_plain(self) -> bool:
        """Whether the reader can begin at any record's offset in the file as it is stored."""
        return not compression_of(self.file.path, self.compression)

    @property
    def has_index(self) -> bool:
        """Whether an offset index can be built."""
        path = self.file.path
        return sys.platform != "win32" and not is_url(path) and os.path.isfile(path) and self.is_plain

    @property
    def is_cuttable(self) -> bool:
        return self.has_index

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **({"bytes": self.span} if self.span else {})}

    @property
    def nbytes(self) -> int:
        return len(self.span) if self.span else self.file.size

    def pieces(self, count: int) -> list[FileSource]:
        spans = even_ranges(self.span or range(self.file.size), count)
        return [self.replace(span=span) for span in spans] if len(spans) > 1 and self.is_cuttable else [self]

    def bounded(self) -> FileSource:
        if self.span is None:
            return self
        offsets = indexes_of([self])[0].offsets
        first, following = offsets[:-1].searchsorted([self.span.start, self.span.stop]).tolist()
        # The last piece also has what follows the last record, such as damage.
        stop = int(offsets[following]) if self.span.stop < self.file.size else None
        return self.replace(first_record=first, start=int(offsets[first]) if first else 0, stop=stop)


class LineFile(SeekableFile):
    """A format with a record on each line. It is cut at line feeds, which needs no index.

    A piece cannot know how many lines came before it, so it counts lines and records from its own start.
    """

    if TYPE_CHECKING:
        encoding: str = "utf-8"

    @property
    def is_plain(self) -> bool:
        return super().is_plain and self.encoding in ("utf-8", "utf-8-sig")

    @property
    def is_cuttable(self) -> bool:
        return has_ranges(self.file) and self.is_plain

    def bounded(self) -> FileSource:
        if self.span is None:
            return self
        if not is_url(self.file.path) and (size := os.path.getsize(self.file.path)) < self.file.size:
            # The pieces past the new end would seem empty.
            raise DataLossError(f"the file shrank from {self.file.size} to {size} bytes after it was listed")
        start = self._line_from(self.span.start, self.span.stop)
        stop = start if start == self.span.stop else self._line_from(self.span.stop, self.file.size)
        return self.replace(start=start, stop=stop if stop < self.file.size or stop == start else None)

    def _line_from(self, offset: int, limit: int) -> int:
        """Return where the first line at or after `offset` begins, or `limit` if none begins before that."""
        size = _FIRST_PROBE
        while 0 < offset < limit:
            stop = min(offset + size, limit)
            with open_file(self.file, "", offset - 1, stop - 1) as source:
                if (found := (source.read() or b"").find(b"\n")) >= 0:
                    return offset + found
            offset, size = stop, min(4 * size, _LARGEST_PROBE)
        return offset

    def origins(self, context: Context, first: int, count: int) -> Indices:
        if not self.start:
            return super().origins(context, first, count)
        label = context.label(f"{shown(self.file.path)} from byte offset {self.start}")
        origins = new_origins(label, np.arange(first, first + count), context.pass_key)
        # Each line has at least one byte, so these keys stay below those of the next piece.
        origins[:, KEY] += self.start
        return origins

    def damage(self, problem: object, record: int, offset: int | None = None) -> DataLossError:
        error = super().damage(problem, record, offset)
        return DataLossError(f"{error}, counting from byte offset {self.start}") if self.start else error
