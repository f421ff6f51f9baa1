"""Windows of the rows that share a key.

A window goes out as soon as it is full. At the end, the rest go in the order of their keys. An error row takes
no place in a window.
"""

import operator
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.errors import never_skipped
from infeed.ops.bucket.waiting import WaitingRows, integer_runs, long_gap, ready_groups
from infeed.ops.map.calling import call_each
from infeed.ops.map.in_order import InOrder
from infeed.ops.window.flat_map import FlatMapped
from infeed.ops.window.windows import Windows, WindowStream
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Properties, function_name


class GroupByWindow(FlatMapped):
    kind = "group_by_window"

    key_function: Callable[..., Any]
    size: int | Callable[[Any], Any]
    long_gap: float = 0

    def arguments(self) -> dict[str, Any]:
        return {
            "key_func": function_name(self.key_function),
            "reduce_func": function_name(self.function),
            "window_size": self.size if isinstance(self.size, int) else function_name(self.size),
        }

    def choices(self) -> dict[str, Any]:
        return {"long_gap": long_gap(self.input)}

    def properties(self) -> Properties:
        return Properties()

    def windows(self, context: Context, state: State) -> WindowStream:
        waiting, size_of = WaitingRows(self.input, self.long_gap), lru_cache(1 << 16)(self._size_for)
        calls = InOrder(context, self, partial(_integer, "key_func"), self.key_function)
        with waiting.opened(context, state) as reader:
            for rows, keys in integer_runs(calls.results(reader)):
                if keys is None:
                    yield waiting.passed(rows)
                    continue
                waiting.add(rows, keys)
                yield from _ready(waiting, size_of, rows.positions, waiting.read - len(rows))
                waiting.tidy()
        yield from _ready(waiting, size_of, None, 0)

    def _size_for(self, key: int) -> int:
        if isinstance(self.size, int):
            return self.size
        (size,) = call_each(self.size, [(np.int64(key),)], partial(_integer, "window_size_func"), self.label)
        if isinstance(size, RowError):
            raise size.locate(None, {}).release()
        if size < 1:
            raise ValueError(f"window_size_func must return at least 1, but for key {key} it gave {size}")
        return int(size)


def _ready(
    waiting: WaitingRows, size_of: Callable[[int], int], latest: Positions | None, first: int
) -> WindowStream:
    """Yield the full windows. `latest` is of the input's rows from `first` on; None at its end."""
    while len(waiting.buckets):
        keys, ranks = np.unique(waiting.buckets, return_inverse=True)
        full: Indices | None = None if latest is None else np.array(list(map(size_of, keys.tolist())))
        places, sizes = ready_groups(ranks, full, sizing.BLOCK_ROWS)
        if not len(sizes):
            return
        rows, starts = waiting.rows(places), starts_of(sizes)
        positions = waiting.positions(places, sizes.cumsum(), places[starts + sizes - 1], latest, first)
        yield Windows(rows, starts, sizes, 1, positions, waiting.buckets[places[starts]])
        waiting.remove(places)


def _integer(name: str, value: Any) -> np.int64:
    try:
        return np.int64(int(value) if isinstance(value, np.bool_) else operator.index(value))
    except TypeError:
        raise never_skipped(TypeError(f"{name} must return an integer, not {value!r}")) from None
