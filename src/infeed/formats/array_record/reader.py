"""ArrayRecord files, read by the `array-record` package. The state is the next record's number."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from infeed.block.arrays import Indices, inverse
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.positions import State
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.errors import import_extra, never_skipped
from infeed.formats.common.indexed import IndexableFile, ReadRecords
from infeed.formats.common.pieces import even_ranges
from infeed.formats.common.source import FileSource
from infeed.io.paths import is_url, shown
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, by_index
from infeed.plan.stream import Stream

# The package's settings for random access.
_OPTIONS, _BUFFER_BYTES = "readahead_buffer_size:0,max_parallelism:0", 1 << 12
_MOST_OPEN_FILES = 256


class ArrayRecordFile(IndexableFile):
    """The records of one ArrayRecord file, or only `rows` of a file that should hold `length`."""

    kind = "ArrayRecordDataset"
    holds_gil = True

    rows: range | None = None
    length: int | None = None

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), bytes)

    @classmethod
    def random_access(cls, sources: Sequence[Self]) -> "_Access":
        return _Access(sources)

    @property
    def nbytes(self) -> int:
        return self.file.size * len(self.rows) // self.length if self.rows and self.length else self.file.size

    def pieces(self, count: int) -> list[FileSource]:
        source = self.counted()
        return [source.replace(rows=rows) for rows in even_ranges(source.rows or range(0), count)]

    def counted(self) -> Self:
        """Return the same source with `rows` and `length` set."""
        length = self.opened().num_records() if self.length is None else self.length
        return self.replace(rows=range(length) if self.rows is None else self.rows, length=length)

    def opened(self) -> Any:
        """Return the package's reader, which closes the file when it is dropped."""
        if is_url(path := self.file.path):
            raise never_skipped(ValueError(f"{shown(path)}: an ArrayRecord file needs a local or mounted path"))
        module = import_extra("array_record.python.array_record_module", "array-record")
        # The package reports every fault as a RuntimeError, so Python is asked about the file first.
        with open(path, "rb"):
            try:
                reader = module.ArrayRecordReader(path, _OPTIONS, file_reader_buffer_size=_BUFFER_BYTES)
                if not reader.ok():
                    reader.close()
            except RuntimeError as error:
                raise self.damage(f"this is not a whole ArrayRecord file: {error}", 0) from None
        if self.length not in (None, found := reader.num_records()):
            raise self.damage(f"there should be {self.length} records, but there are {found}", 0)
        return reader

    def records(self, context: Context, state: State) -> Stream:
        file = _OpenFile(self)
        rows = range(file.reader.num_records()) if self.rows is None else self.rows

        def fetch(records: Indices) -> Block:
            origins = self.origins(context, int(records[0]), len(records))
            return _block(file.read(records), origins)

        yield from by_index(fetch, state or rows.start, rows.stop, int, context.sizer())


class _OpenFile:
    def __init__(self, source: ArrayRecordFile) -> None:
        self._source, self.reader = source, source.opened()

    def read(self, records: Indices) -> list[bytes | RowError]:
        """Return these records, with an error in place of each damaged one."""
        source, found = self._source, list[bytes | RowError]()
        # Given a list, the package would wake its 64 threads, which costs more than reading a few records.
        for record in records.tolist():
            try:
                self.reader.seek(record)
                found.append(self.reader.read())
            except RuntimeError as error:
                found.append(RowError(source.damage(error, record), source.label).locate(None, {}))
                self.reader = source.opened()  # A reader that has failed stays so.
        return found


def _block(values: list[Any], origins: Indices) -> Block:
    if RowError in set(map(type, values)):
        return Block.of_rows(values, origins)
    return Block(LEAF, [Objects(values, text=True)], origins)


class _Access:
    def __init__(self, sources: Sequence[ArrayRecordFile]) -> None:
        self._sources = [source.counted() for source in sources]
        self.ranges = [source.rows or range(0) for source in self._sources]

    def reader(self, context: Context) -> ReadRecords:
        return _Reader(self._sources)


class _Reader:
    """Keeps files open for an epoch. One thread at a time has each of the package's readers."""

    def __init__(self, sources: Sequence[ArrayRecordFile]) -> None:
        self._sources = sources
        self._idle: dict[int, _OpenFile] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Reader, (self._sources,)

    def _read(self, file: int, records: Indices) -> list[bytes | RowError]:
        opened = self._idle.pop(file, None) or _OpenFile(self._sources[file])
        values = opened.read(records)
        if len(self._idle) < _MOST_OPEN_FILES:
            self._idle[file] = opened
        return values

    def __call__(self, files: Indices, records: Indices, origins: Indices) -> Block:
        order = (files * (int(records.max()) + 1) + records).argsort()
        groups = np.split(order, np.flatnonzero(np.diff(files[order])) + 1)
        values = [value for group in groups for value in self._read(int(files[group[0]]), records[group])]
        return _block(values, origins[order]).take(inverse(order))
