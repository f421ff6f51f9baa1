"""The rows that wait for their buckets to fill, and the state that finds them again.

The state is a list of stretches of the input, and the bucket of each waiting row. A stretch is the input's
state before a waiting row, that row's number, and the distances from each waiting row to the next. The last
distance of all leads to the first unread row. A long gap starts a new stretch, so that a stray row in a rare
bucket does not make a restore read everything since. In either list, a pair is a value and its count.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, counting, starts_of
from infeed.block.block import Block, rows_by_owner
from infeed.block.columns import Ragged
from infeed.block.positions import LazyState, Positions, State
from infeed.ops.map.stateful_map import StatefulMap
from infeed.ops.select.unique import Unique
from infeed.ops.shuffle.node import Shuffle
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.stream import Reader

_LONG_GAP = 1 << 16
_MOST_STRETCHES = 16
# About how many times its size a sliding shuffle reads again when it is restored.
_SHUFFLE_REPLAY = 16

# Gets the numbers and buckets of the waiting rows, the number of rows read, and the mark after those.
Describe = Callable[[Indices, Array, int, LazyState], State]


def long_gap(source: Node) -> float:
    """Return the number of rows that cost more to read than opening the input again does."""
    nodes = source.walk()
    if any(node.thread_bound or isinstance(node, StatefulMap | Unique) for node in nodes):
        return np.inf
    buffers = [node.buffer_size or 0 for node in nodes if isinstance(node, Shuffle) and not node.permutes]
    return _LONG_GAP + _SHUFFLE_REPLAY * sum(buffers)


def runs_around(singles: Indices, count: int) -> Iterable[tuple[int, int]]:
    """Return the starts and stops of the runs of `count` rows in which each of the `singles` is alone."""
    return pairwise(np.unique([0, *singles, *(singles + 1), count]).tolist())


def integer_runs(pairs: Iterable[tuple[Block, Block]]) -> Iterator[tuple[Block, Indices | None]]:
    """Given rows and a function's integers for them, yield good runs with those, and each error row without."""
    for rows, results in pairs:
        for start, stop in runs_around(results.error_rows(), len(rows)):
            if (result := results.slice(start, stop)).row_errors is not None:
                yield result, None
                continue
            (column,) = result.columns
            assert not isinstance(column, Ragged)
            yield rows.slice(start, stop), column.array


def ready_groups(buckets: Indices, full: Indices | None, most: int) -> tuple[Indices, Indices]:
    """Return the places of the rows of the next `most` groups, and the sizes of those groups.

    Bucket i gives a group whenever it has `full[i]` rows. Without `full`, each in turn gives what it has.
    """
    counts = np.bincount(buckets, minlength=0 if full is None else len(full))
    by_bucket = buckets.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
    if full is None:
        sizes = counts[counts > 0][:most]
        return by_bucket[: sizes.sum()], sizes
    groups = counts // full
    sizes = full.repeat(groups)
    starts = starts_of(counts).repeat(groups) + counting(groups) * sizes
    first = by_bucket[starts + sizes - 1].argsort()[:most]
    return by_bucket[starts[first].repeat(sizes[first]) + counting(sizes[first])], sizes[first]


def _with_runs(values: Array) -> list[Any]:
    runs = [(value, len(list(run))) for value, run in groupby(values.tolist())]
    return [item for value, count in runs for item in ([[value, count]] if count > 2 else [value] * count)]


def _without_runs(items: list[Any]) -> list[int]:
    return [value for item in items for value in ([item[0]] * item[1] if isinstance(item, list) else [item])]


@dataclass(slots=True)
class _Chunk:
    """Rows that came in one block. `before` has the state before each row of that block."""

    block: Block
    numbers: Indices
    before: Positions
    compact: bool = False

    def rows(self, numbers: Indices) -> Block:
        whole = self.numbers[-1] - self.numbers[0] < len(self.numbers)
        return self.block.take(numbers - self.numbers[0] if whole else self.numbers.searchsorted(numbers))


class WaitingRows:
    """Holds the rows whose buckets are not full yet, and finds them again on a restore.

    `numbers` ascend, and `buckets` go with them. `read` counts the input's rows, and `mark` follows them.
    """

    def __init__(self, source: Node, long_gap: float, *, runs: bool = False) -> None:
        """With `runs`, states are shorter where neighbouring rows tend to wait in the same bucket."""
        self._source, self._long_gap = source, long_gap
        self._listed: Callable[[Array], list[Any]] = _with_runs if runs else lambda values: values.tolist()
        self.numbers: Indices = np.empty(0, np.int64)
        self.buckets: Indices = np.empty(0, np.int64)
        self.read = 0
        self.mark: LazyState = lambda: None
        # By the number of their block's first row.
        self._chunks: dict[int, _Chunk] = {}

    @contextmanager
    def opened(self, context: Context, state: State) -> Iterator[Reader]:
        """Open the input, read the waiting rows again, and give its reader at the first unread row."""
        stretches, buckets = state or ([(None, 0, [])], [])
        for index, (input_state, first, distances) in enumerate(stretches, 1):
            numbers, last = np.cumsum([first, *_without_runs(distances)]), index == len(stretches)
            # No order log: a row may wait for ever, and would keep all the choices made since.
            with context._replace(replayed=True, order_log=None).open(self._source, input_state) as reader:
                self.read, self.mark = first, reader.mark
                self._replay(reader, numbers, int(numbers[-1]) + (not last))
                if last:
                    self.buckets = np.array(_without_runs(buckets), np.int64)
                    yield reader

    def _replay(self, reader: Reader, numbers: Indices, end: int) -> None:
        while self.read < end:
            block = reader.replay(end - self.read)
            low, high = numbers.searchsorted([self.read, self.read + len(block)])
            if low < high:
                rows = block.take(numbers[low:high] - self.read)
                for row_error in rows.error_map().values():
                    raise row_error.release()
                self._keep(block, rows.detached(), numbers[low:high]).compact = True
            self.advance(block)

    def _keep(self, block: Block, rows: Block, numbers: Indices) -> _Chunk:
        mark = self.mark
        before = Positions.joined([Positions.of(lambda _: mark(), 1), block.positions])
        self._chunks[self.read] = chunk = _Chunk(rows, numbers, before)
        self.numbers = np.concatenate([self.numbers, numbers])
        return chunk

    def advance(self, block: Block) -> None:
        """Count the input's next rows."""
        self.read, self.mark = self.read + len(block), block.positions.mark(len(block) - 1)

    def add(self, block: Block, buckets: Indices) -> None:
        """Let the input's next rows wait."""
        self._keep(block, block, np.arange(self.read, self.read + len(block)))
        self.buckets = np.concatenate([self.buckets, buckets])
        self.advance(block)

    def _edges(self) -> Indices:
        """Where each chunk's rows begin in `numbers`, and where the last one's end."""
        return self.numbers.searchsorted([*self._chunks, self.read])

    def rows(self, places: Indices) -> Block:
        """Return the rows at these places in `numbers`."""
        wanted, chunks = self.numbers[places], list(self._chunks.values())
        owners = np.arange(len(chunks), dtype=np.min_scalar_type(len(chunks)))
        owners = owners.repeat(np.diff(self._edges()))[places]
        return rows_by_owner(owners, wanted, lambda owner, numbers: chunks[owner].rows(numbers))

    def remove(self, places: Indices) -> Indices:
        """Forget the rows at these places, and return the places that the others had."""
        waits = np.ones(len(self.numbers), bool)
        waits[places] = False
        kept = waits.nonzero()[0]
        self.numbers, self.buckets = self.numbers[kept], self.buckets[kept]
        return kept

    def tidy(self, *, spare_last: bool = False) -> None:
        """Copy the waiting rows out of the blocks that are mostly gone."""
        edges = self._edges().tolist()
        for (start, chunk), low, high in zip(list(self._chunks.items()), edges, edges[1:], strict=False):
            if low == high:
                del self._chunks[start]
            elif spare_last and start == next(reversed(self._chunks)):
                break
            elif not chunk.compact or 2 * (high - low) <= len(chunk.numbers):
                live = self.numbers[low:high].copy()
                self._chunks[start] = _Chunk(chunk.rows(live).detached(), live, chunk.before, compact=True)

    def passed(self, failed: Block) -> Block:
        """Count the input's next row, which does not wait, and return it with its position."""
        self.advance(failed)
        nothing = np.empty(0, np.int64)
        return failed.at(self.positions(nothing, np.zeros(1, np.int64), nothing, None, 0))

    def positions(
        self, gone: Indices, counts: Indices, closers: Indices, latest: Positions | None, first: int
    ) -> Positions:
        """After result i, the rows at `gone[: counts[i]]` have left, and the one at `closers[i]` has been read.

        `latest` is of the input's rows from `first` on. Without it, all the rows so far count as read.
        """
        describe, read, mark, numbers = self.describer(), self.read, self.mark, self.numbers
        # A shuffle downstream keeps these for long, so they are stored small.
        small = 0 <= self.buckets.min(initial=0) <= self.buckets.max(initial=0) < 256
        buckets, last = self.buckets.astype(np.uint8) if small else self.buckets, numbers[closers]
        gone = gone.astype(np.min_scalar_type(len(numbers)))

        def state_after(row: int) -> State:
            end = read if latest is None else int(last[row]) + 1
            left = numbers < end
            left[gone[: counts[row]]] = False
            return describe(numbers[left], buckets[left], end, latest.mark(end - 1 - first) if latest else mark)

        return Positions.of(state_after, len(counts))

    def describer(self) -> Describe:
        """Return a function that makes states for the rows that wait now, without holding on to those rows."""
        starts, long_gap, listed = list(self._chunks), self._long_gap, self._listed
        befores = [chunk.before for chunk in self._chunks.values()]

        def describe(numbers: Indices, buckets: Array, read: int, mark: LazyState) -> State:
            points = np.append(numbers, read)
            gaps = np.diff(points)
            widest = (-gaps).argsort(kind="stable")[: _MOST_STRETCHES - 1]
            stretches = []
            for stretch in np.split(points, np.sort(widest[gaps[widest] > long_gap]) + 1):
                first = int(stretch[0])
                owner = bisect_right(starts, first) - 1
                before = mark() if first == read else befores[owner].after(first - starts[owner])
                stretches.append([before, first, listed(np.diff(stretch))])
            return [stretches, listed(buckets)]

        return describe
