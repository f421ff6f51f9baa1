"""A cheap digest of a plan's data in memory, by which states and ranks notice other rows.

It reads a sample of the rows and calls no code of the user's. States hold it, so that sample must not change.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from infeed.block.capturing import as_array
from infeed.ops.row_digest import digest_of
from infeed.ops.sources.iterable import IterableSource
from infeed.ops.sources.sequence import SequenceSource
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.plan.node import Node

_ROWS = 256
_DEPTH = 4
_FILE_NAME = re.compile(r".*\.\w{1,8}")


def data_digests(plan: Node) -> list[str]:
    """Return a digest for each source in memory, in the order of the plan."""
    sources = (node for node in plan.walk() if isinstance(node, TensorSlices | SequenceSource | IterableSource))
    return [digest_of(_sampled(node)) for node in sources if not node.files]


def _sampled(node: TensorSlices | SequenceSource | IterableSource) -> Iterable[Iterable[Any]]:
    if isinstance(node, TensorSlices):
        return map(_rows_of, node.columns)
    return _samples(node.function if isinstance(node, SequenceSource) else node.make, _DEPTH)


def _picks(rows: int) -> list[int]:
    count = min(rows, _ROWS)
    return [place * (rows - 1) // max(count - 1, 1) for place in range(count)]


def _rows_of(column: Any) -> Iterable[Any]:
    return (column.slice(row, row + 1).rows()[0] for row in _picks(len(column)))


def _samples(source: Any, depth: int) -> Iterator[Iterable[Any]]:
    """The rows of a list or an array. Of a dataset object, its lists of paths and a subset's indices."""
    array = as_array(source)
    if type(source) in (list, tuple, range) or (array is not None and array.ndim):
        rows = source if array is None else array
        yield [rows[row] for row in _picks(len(rows))]
    elif depth and hasattr(source, "__getitem__"):
        for name, value in sorted(getattr(source, "__dict__", {}).items()):
            if name in ("dataset", "datasets"):
                for each in value if type(value) is list else [value]:
                    yield from _samples(each, depth - 1)
            elif name == "indices" or (
                "cache" not in name and type(value) is list and _names_rows(value, source)
            ):
                yield from _samples(value, 0)


def _names_rows(values: list[Any], dataset: Any) -> bool:
    """Whether it lists a file for each row. Other lists may be filled while the dataset is read."""
    if not values or not hasattr(dataset, "__len__") or len(values) != len(dataset):
        return False
    rows = [values[row] for row in _picks(len(values))]
    names = [row[0] if type(row) is tuple and row else row for row in rows]
    return all(
        isinstance(name, os.PathLike) or (isinstance(name, str) and _FILE_NAME.fullmatch(name))
        for name in names
    )
