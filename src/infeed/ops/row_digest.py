"""A cheap digest of rows' values. States hold it, so it is a stored format."""

import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from infeed.block.capturing import as_array
from infeed.io.urls import is_url

# Of a long row, this many items from its start and as many from its middle count.
_ITEMS = 64
_DEPTH = 4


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


def is_digested(row: Any) -> bool:
    """Whether anything in a row counts for its digest."""
    return any(True for _ in _leaves(row, _DEPTH))


def _is_path(text: str) -> bool:
    return text.startswith("/") or is_url(text)


def _encoded(text: str, folder: str) -> bytes:
    if _is_path(text):
        text = (text.partition("?")[0] if is_url(text) else text).removeprefix(folder)
    return _part(text).encode(errors="surrogatepass") + b"\0"  # type: ignore[no-any-return]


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
