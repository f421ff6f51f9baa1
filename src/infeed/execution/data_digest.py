"""A cheap digest of a plan's data in memory, by which states and ranks notice other rows.

It reads a sample of the rows and calls no code of the user's. States hold it, so it is a stored format.
"""

import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from infeed.block.capturing import as_array
from infeed.io.urls import is_url
from infeed.ops.sources.iterable import IterableSource
from infeed.ops.sources.sequence import SequenceSource
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.plan.node import Node

_ROWS = 256
# Of a long row, this many items from its start and as many from its middle count.
_ITEMS = 64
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


def digest_of(samples: Iterable[Iterable[Any]]) -> str:
    """Return a digest of some lists of rows."""
    crc = 0
    for sample in samples:
        leaves = [leaf for row in sample for leaf in _leaves(row, _DEPTH)]
        paths = [leaf for leaf in leaves if isinstance(leaf, str) and _is_path(leaf)]
        # Files may move together, as to another job's scratch folder.
        folder = os.path.commonprefix(paths).rpartition("/")[0]  # noqa: RUF071
        for leaf in leaves:
            crc = zlib.crc32(_encoded(leaf, folder) if isinstance(leaf, str) else leaf, crc)
    return f"{crc:08x}"


def _is_path(text: str) -> bool:
    return text.startswith("/") or is_url(text)


def _encoded(text: str, folder: str) -> bytes:
    if _is_path(text):
        text = (text.partition("?")[0] if is_url(text) else text).removeprefix(folder)
    return _part(text).encode(errors="surrogatepass") + b"\0"  # type: ignore[no-any-return]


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


def _part(items: Any) -> Any:
    if len(items) <= 2 * _ITEMS:
        return items
    first, middle = items[:_ITEMS], items[len(items) // 2 : len(items) // 2 + _ITEMS]
    return np.concatenate([first, middle]) if isinstance(first, np.ndarray) else first + middle


def _leaves(value: Any, depth: int) -> Iterator[str | bytes]:
    """A row's text, and the bytes of its numbers. Other objects do not count."""
    array = np.asarray(value) if isinstance(value, int | float | np.number | np.bool_) else as_array(value)
    if isinstance(value, str | os.PathLike):
        yield os.fsdecode(value)
    elif isinstance(value, bytes):
        yield _part(value)
    elif array is not None and array.dtype.kind not in "OSUT":
        yield _part(array.reshape(-1)).tobytes()
    elif depth and (array is not None or isinstance(value, list | tuple | Mapping)):
        if array is not None:
            value = array.reshape(-1).tolist()
        elif isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=str)]
        for item in _part(value):
            yield from _leaves(item, depth - 1)
