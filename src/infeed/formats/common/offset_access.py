"""Reading records by number, through their files' offset indexes."""

import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from infeed.block.arrays import Array, Indices, address_of
from infeed.block.block import Block
from infeed.block.memory import HOST
from infeed.block.row_errors import RowError
from infeed.errors import DataLossError, never_skipped
from infeed.formats.common.indexed import IndexableFile, ReadRecords
from infeed.formats.common.offset_index import OffsetIndex, indexes_of
from infeed.formats.common.pieces import SeekableFile
from infeed.io.opening import compression_of
from infeed.io.paths import is_url
from infeed.plan.context import Context
from infeed.plan.retained import Key, retained

_LF = ord("\n")


class Records(NamedTuple):
    """Record i is `data[edges[i]:edges[i + 1]]`. `damage(i, problem)` makes the error for its row."""

    data: Array
    edges: Indices
    origins: Indices
    damage: Callable[[int, str], RowError]

    def as_lines(self) -> Array:
        """Return the data with a line end after each record. A CRLF leaves a file's final CR in its line."""
        ends = self.edges[1:]
        if len(open_ends := ends[self.data[ends - 1] != _LF]):
            return np.insert(self.data, open_ends.repeat(2), list(b"\r\n") * len(open_ends))
        return self.data


# Makes a row of each record. None says that the bytes are not those records. It must pickle.
Decode = Callable[[Records], Block | None]


class OffsetFile(SeekableFile, IndexableFile):
    """A format whose records can be parsed on their own. A subclass provides `scan` and `decoder`."""

    def why_no_index(self) -> str | None:
        if self.has_index:
            return "is read in pieces" if self.span else None
        if is_url(self.file.path):
            return "is remote, and only a local copy can be indexed"
        if compression_of(self.file.path, self.compression):
            return "is compressed, and only a decompressed copy can be indexed"
        if not self.is_plain:
            return "is not UTF-8, and only a copy in UTF-8 can be indexed"
        return "cannot be indexed on Windows" if os.path.isfile(self.file.path) else "is not a regular file"

    @classmethod
    def random_access(cls, sources: Sequence[Self]) -> "OffsetAccess":
        return OffsetAccess(sources)

    def decoder(self, context: Context) -> Decode:
        raise NotImplementedError

    def indexed_rows(self, index: OffsetIndex) -> tuple[range, str | None]:
        """Return the records that this source gives, and the damage that follows them as one more row."""
        return range(index.records), index.problem


def changed(source: OffsetFile) -> ValueError:
    return never_skipped(
        ValueError(f"{source.file.path} has changed since it was indexed: build the dataset again")
    )


class _Table:
    """The indexes that this process has loaded, in the form that the kernels take."""

    def __init__(self, sources: Sequence[OffsetFile]) -> None:
        self.entries = np.zeros((len(sources), 4), np.int64)
        self.indexes: list[OffsetIndex | None] = [None] * len(sources)
        # Another thread may be reading through an index that has been replaced, so all stay.
        self._owners: list[object] = []

    def put(self, number: int, source: OffsetFile, index: OffsetIndex) -> None:
        path = np.frombuffer(os.fsencode(source.file.path) + b"\0", np.uint8)
        self._owners += [path, index]
        self.entries[number] = address_of(path), address_of(index.offsets), index.stamp[0], index.offsets.nbytes
        self.indexes[number] = index


class OffsetAccess:
    """Random access to files with offset indexes. A copy in another process loads the indexes that it needs."""

    def __init__(self, sources: Sequence[OffsetFile]) -> None:
        self.sources, self._key = sources, Key()
        indexes = indexes_of(sources)
        self.rows = [source.indexed_rows(index) for source, index in zip(sources, indexes, strict=True)]
        self.ranges = [range(rows.start, rows.stop + (problem is not None)) for rows, problem in self.rows]
        for number, index in enumerate(indexes):
            self.table.put(number, sources[number], index)

    @property
    def table(self) -> _Table:
        return retained(self._key, partial(_Table, self.sources))

    def refresh(self, number: int) -> None:
        """Load a file's index if this process lacks it, or if either has changed."""
        source, loaded = self.sources[number], self.table.indexes[number]
        if loaded is None or not loaded.is_current(source.file.path):
            (index,) = indexes_of([source])
            if source.indexed_rows(index)[0] != self.rows[number][0]:
                raise changed(source)
            self.table.put(number, source, index)

    def reader(self, context: Context) -> ReadRecords:
        return _Reader(self, self.sources[0].decoder(context))


class _Reader:
    """Reads for one epoch, and looks once at each file to see whether it has changed."""

    def __init__(self, access: OffsetAccess, decode: Decode) -> None:
        self._access, self._decode, self._lock = access, decode, threading.Lock()
        self._is_fresh = np.zeros(len(access.sources), bool)
        self._stops = np.array([rows.stop for rows, _ in access.rows], np.int64)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, (self._access, self._decode)

    def __call__(self, files: Indices, records: Indices, origins: Indices) -> Block:
        if not self._is_fresh[files].all():
            with self._lock:
                for file in np.unique(files[~self._is_fresh[files]]).tolist():
                    self._access.refresh(file)
                    self._is_fresh[file] = True
        if (is_sound := records < self._stops[files]).all():
            return self._decoded(files, records, origins)
        sound, lost = is_sound.nonzero()[0], (~is_sound).nonzero()[0]
        blocks = [Block.of_rows([self._lost_rows(file) for file in files[lost]], origins[lost])]
        blocks += [self._decoded(files[sound], records[sound], origins[sound])] if len(sound) else []
        return Block.join(blocks).take(np.append(lost, sound).argsort())

    def _lost_rows(self, file: int) -> RowError:
        error = DataLossError(self._access.rows[file][1])
        return RowError(error, self._access.sources[file].label, marks_lost_rows=True).locate(None, {})

    def _decoded(self, files: Indices, records: Indices, origins: Indices) -> Block:
        from infeed.formats.common import read_kernels

        sources, table = self._access.sources, self._access.table.entries
        starts, edges = np.empty(len(files), np.int64), np.empty(len(files) + 1, np.int64)
        read_kernels.look_up(table, files, records, starts, edges)
        data = HOST.empty(int(edges[-1]))
        order = (files * int(self._stops.max()) + records).argsort()
        while len(order := order[read_kernels.read(table, files, starts, edges, order, address_of(data)) :]):
            # Python's own read raises the cause, or gets past an interrupted call.
            row, order = order[0], order[1:]
            source, target = sources[files[row]], data[edges[row] : edges[row + 1]]
            with open(source.file.path, "rb") as file:
                is_same = file.seek(0, os.SEEK_END) == table[files[row], read_kernels.FILE_BYTES]
                if not is_same or file.seek(starts[row]) + file.readinto(target.data) != starts[row] + len(
                    target
                ):
                    raise changed(source)

        def damage(row: int, problem: str) -> RowError:
            source = sources[files[row]]
            return RowError(source.damage(problem, int(records[row]), int(starts[row])), source.label).locate(
                None, {}
            )

        if block := self._decode(Records(data, edges, origins, damage)):
            return block
        if len(files) == 1:
            problem = "the record has changed since the file was indexed"
            return Block.of_rows([damage(0, problem)], origins)
        halves = slice(len(files) // 2), slice(len(files) // 2, None)
        return Block.join([self._decoded(files[half], records[half], origins[half]) for half in halves])
