"""Parquet files. The state is the next row's number; a restore seeks to its row group."""

import shutil
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec
from infeed.errors import DataLossError
from infeed.formats.common.arrow_columns import filled, spec_of, values_of
from infeed.formats.common.source import FileSource
from infeed.formats.common.table import TableFile
from infeed.formats.parquet.schemas import Columns, TableTypes, partition_types, unified
from infeed.io.opening import compression_of, has_ranges, open_file, open_raw
from infeed.io.paths import find_files, is_url
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown
from infeed.plan.stream import Stream

_MAGIC = b"PAR1"
# These decide how many rows a damaged page takes with it, so they do not follow the engine's block sizes.
_BATCH_ROWS, _BATCH_BYTES = 1 << 16, 1 << 23
# A small row group is read whole, which is quicker. A larger one gets a buffer for each column.
_UNBUFFERED_BYTES, _BUFFER_BYTES = 1 << 24, 1 << 20
# Of local files. Of URLs, only the first and the last are looked at ahead of their turn.
_SAMPLED_SCHEMAS = 32


class ParquetFile(TableFile):
    """The rows of one Parquet file. Damage loses only the rest of its row group."""

    kind = "ParquetDataset"

    # A piece's row groups, and their share of the file's bytes.
    groups: ClassVar[range | None] = None
    share: ClassVar[float] = 1.0

    def arguments(self) -> dict[str, Any]:
        return {**super().arguments(), **({"row_groups": self.groups} if self.groups else {})}

    @property
    def nbytes(self) -> int:
        return round(self.share * self.file.size)

    def pieces(self, count: int) -> list[FileSource]:
        if count < 2 or compression_of(self.file.path) or not has_ranges(self.file):
            return [self]
        try:
            with self._opened() as (reader, _):
                groups = self.groups or range(reader.num_row_groups)
                sizes = np.array([max(reader.metadata.row_group(each).num_rows, 0) + 1 for each in groups])
        except DataLossError:
            return [self]
        if len(sizes) < 2:
            return [self]
        shares = sizes / sizes.sum()
        # A row group goes to the piece in which its middle lies.
        owners = ((shares.cumsum() - shares / 2) * count).astype(int)
        edges = [0, *(np.flatnonzero(np.diff(owners)) + 1).tolist(), len(sizes)]
        return [
            self.replace(groups=groups[a:b], share=self.share * float(shares[a:b].sum()))
            for a, b in pairwise(edges)
        ]

    def spec(self, of: SpecOf | None = None) -> Spec:
        try:
            with self._opened() as (reader, _):
                schema = reader.schema_arrow
            columns = self._columns(schema, self.types())
            batch = pa.record_batch([pa.nulls(0, kind) for kind in schema.types], schema=schema)
            empty = zip(columns.names, columns.arrays(batch), strict=True)
            return {name: spec_of(filled(array, name, self.fills).type) for name, array in empty}
        except (DataLossError, OSError, ValueError) as error:
            raise SpecUnknown from error

    def _schemas(self, paths: Iterable[str]) -> Generator[Any, None, None]:
        for path in paths:
            try:
                with self.replace(file=find_files(path, self.file.storage)[0])._opened() as (reader, _):
                    yield reader.schema_arrow
            except (DataLossError, OSError, ValueError) as error:
                # A file's own errors are reported when its turn comes.
                if RowError(error).transient:
                    raise

    def table_types(self, paths: Sequence[str]) -> TableTypes:
        """Unify the schemas of some files, and of as many more as it takes to find each named column."""
        partitions, fields = partition_types(paths), dict[str, Any]()
        if len(paths) > 1:
            count = min(len(paths), 2 if is_url(paths[0]) else _SAMPLED_SCHEMAS)
            spread = [paths[n * (len(paths) - 1) // (count - 1)] for n in range(count)]
            fields, others = unified({}, self._schemas(spread)), self._schemas(reversed(paths))
            while {*(self.columns or ()), *self.fills} - {*fields, *partitions}:
                if (schema := next(others, None)) is None:
                    break
                fields = unified(fields, [schema])
            others.close()
        return TableTypes(fields, partitions)

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, bool]]:
        """The reader, and whether it reads without Python, which Arrow's own threads must not call."""
        with ExitStack() as stack:
            native = not is_url(self.file.path)
            source = stack.enter_context(pa.OSFile(self.file.path) if native else open_raw(self.file))
            # A name such as "x.parquet.gzip" often speaks of the pages only.
            if (compression := compression_of(self.file.path)) and source.read(len(_MAGIC)) != _MAGIC:
                source, native = stack.enter_context(tempfile.TemporaryFile()), False
                with self._damage_named(0), open_file(self.file, compression) as contents:
                    shutil.copyfileobj(contents, source)
            # Nanoseconds end in the year 2262, and Spark, which writes INT96 times, keeps microseconds.
            options = {
                "pre_buffer": False,
                "page_checksum_verification": True,
                "coerce_int96_timestamp_unit": "us",
            }
            with self._damage_named(0):
                reader = pq.ParquetFile(source, **options)
                groups = map(reader.metadata.row_group, range(reader.num_row_groups))
                if not native or any(group.total_byte_size > _UNBUFFERED_BYTES for group in groups):
                    reader = pq.ParquetFile(
                        source, metadata=reader.metadata, buffer_size=_BUFFER_BYTES, **options
                    )
            yield reader, native

    @contextmanager
    def _damage_named(self, record: int) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, UnicodeError, OverflowError, DataLossError) as error:
            # Arrow reports bad data as a bare OSError. Any other comes from the storage.
            if RowError(error).transient or (isinstance(error, OSError) and type(error) is not OSError):
                raise
            raise self.damage(str(error).strip(), record) from None

    def _columns(self, schema: Any, table: TableTypes) -> Columns:
        kinds, constants = table.of_file(schema, self.file.path)
        names = list(self.columns or kinds)
        self.require("columns", names, list(kinds))
        self.require("fill_nulls", self.fills, names)
        for name in names:
            if len(schema.get_all_field_indices(name)) > 1:
                raise self.refusal(f"two columns are named {name!r}: leave them out with columns=")
        return Columns({name: kinds[name] for name in names}, constants, schema)

    def records(self, context: Context, state: State) -> Stream:
        with self._opened() as (reader, native):
            schema, end = reader.schema_arrow, 0
            if not schema.names:
                return
            columns = self._columns(schema, self.types(context))
            stored = [name for name in self.columns if name in schema.names] if self.columns else None
            threads = native and context.run.cpu_budget > 1
            for index in range(reader.num_row_groups):
                group = reader.metadata.row_group(index)
                row, end = end, end + group.num_rows
                if end <= max(row, state or 0) or (self.groups and index not in self.groups):
                    continue
                batches = _batches(reader, index, stored, threads)
                try:
                    while row < end:
                        with self._damage_named(row):
                            if (batch := next(batches, None)) is None:
                                raise DataLossError("the row group has fewer rows than it claims")
                            passed = min(max((state or 0) - row, 0), len(batch))
                            wanted = batch.slice(passed) if passed else batch
                            values = len(wanted) and values_of(
                                columns.names, columns.arrays(wanted), self.fills
                            )
                        row += len(batch)
                        if values:
                            origins = self.origins(context, row - len(wanted), len(wanted))
                            yield Block(*values, origins, Positions.of(int, len(wanted), row - len(wanted) + 1))
                except DataLossError as error:
                    error.args = (f"{error}; records {row} to {end - 1}, the rest of its row group, are lost",)
                    row_error = RowError(error, self.label, marks_lost_rows=True).locate(None, {})
                    yield Block.of_rows([row_error], self.origins(context, row, 1), Positions.of(int, 1, end))


def _batches(reader: Any, index: int, columns: list[str] | None, threads: bool) -> Iterator[Any]:
    """Yield a row group's rows. Arrow decodes a whole one more quickly than the same rows as a batch."""
    group = reader.metadata.row_group(index)
    if (rows := _batch_rows(group)) < group.num_rows or columns == []:
        yield from reader.iter_batches(rows, [index], columns, threads)
    else:
        yield from reader.read_row_group(index, columns, threads).to_batches()


def _batch_rows(group: Any) -> int:
    # Encoded values may be far smaller than decoded ones, so their number counts too.
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    nbytes = max(group.total_byte_size, 4 * values, 1)
    return int(max(1, min(_BATCH_ROWS, _BATCH_BYTES * group.num_rows // nbytes)))
