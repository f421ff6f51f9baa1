"""Splitting CSV text of a known syntax into records and cells."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from infeed.block.arrays import Array, Indices
from infeed.formats import csv_kernels as kernels
from infeed.formats import text
from infeed.formats.spans import new_spans, texts


class Records(NamedTuple):
    """`table` has a line for each record that is not blank, and `spans` the `kept` ones of the right width."""

    used: int
    table: Indices
    spans: Array
    kept: int


class Syntax(NamedTuple):
    delimiter: str = ","
    quotes: bool = True
    # A backslash escapes a quote.
    escapes: bool = False
    # The spaces that follow a delimiter belong to it.
    spaced: bool = False

    def records(
        self, data: Array, ended: bool, most: int, width: int = 0, places: Sequence[int] = ()
    ) -> Records:
        """At most `most` records, and the spans of the columns at `places`."""
        table, columns = np.empty((most, 3), np.int64), np.full(width, -1)
        columns[list(places)] = range(len(places))
        # One to spare, for a record that turns out not to fit.
        spans = new_spans(len(places), min(most, len(data) // max(width, 1)) + 2)
        full = len(data) > text.LONGEST_LINE
        count, kept, used = kernels.scan(
            data, ord(self.delimiter), *self[1:], ended, full, columns, table, spans
        )
        return Records(used, table[:count], spans, kept)

    def cells(self, data: Array, records: Records, column: int, kind: Any = None) -> Any:
        """One column's cells without their quoting, as bytes or as unchecked text."""
        spans = records.spans[column, : records.kept]
        return texts(kernels.unquote, data, spans, kind or pa.binary(), self.escapes)
