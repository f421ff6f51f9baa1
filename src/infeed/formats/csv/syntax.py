"""Splitting CSV text of a known syntax into records and cells."""

import codecs
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from infeed.block.arrays import Indices
from infeed.formats.common import decoding
from infeed.formats.common.arrow_columns import joined
from infeed.formats.common.chunks import bytes_of, read_options
from infeed.formats.common.line_kernels import count_lines
from infeed.formats.csv import kernels


class Records(NamedTuple):
    """The whole records in a buffer's first `used` bytes.

    `table` has a line for each record that is not blank. `clean` has those of the right width.
    """

    used: int
    table: Indices
    clean: Any


class Syntax(NamedTuple):
    """How a file separates and quotes its cells."""

    delimiter: str = ","
    quotes: bool = True
    # A backslash escapes a quote.
    escapes: bool = False
    # The spaces that follow a delimiter belong to it.
    spaced: bool = False

    def records(self, buffer: Any, width: int, ended: bool, most: int | None = None) -> Records:
        data = bytes_of(buffer)
        table = np.empty((most or count_lines(data) + 1, 3), np.int64)
        clean = pa.allocate_buffer(len(data) + 1)
        full = len(data) > decoding.LONGEST_LINE
        count, used, written = kernels.scan(
            data, ord(self.delimiter), *self[1:], width, ended, full, bytes_of(clean), table
        )
        return Records(used, table[:count], clean.slice(0, written))

    def cells(
        self,
        buffer: Any,
        width: int,
        kinds: Mapping[int, Any] | None = None,
        longest: int | None = None,
        **conversion: Any,
    ) -> list[Any]:
        """An array for each column of whole records: those in `kinds`, of these types, or else all as bytes.

        `longest` is the size of the longest record, and promises that none has a line end inside it.
        """
        kinds = dict.fromkeys(range(width), pa.binary()) if kinds is None else kinds
        if not buffer.size:
            return [pa.nulls(0, kind) for kind in kinds.values()]
        if buffer[:3].to_pybytes() == codecs.BOM_UTF8:
            # This one belongs to a cell, and Arrow would drop it.
            buffer = pa.py_buffer(b"\n" + buffer.to_pybytes())
        names, types = list(map(str, range(width))), {str(index): kind for index, kind in kinds.items()}
        reading = pa.csv.ReadOptions(column_names=names, **read_options(longest or buffer.size))
        parsing = pa.csv.ParseOptions(delimiter=self.delimiter, quote_char='"' if self.quotes else False)
        converting = pa.csv.ConvertOptions(column_types=types, include_columns=list(types), **conversion)
        return list(map(joined, pa.csv.read_csv(buffer, reading, parsing, converting).columns))
