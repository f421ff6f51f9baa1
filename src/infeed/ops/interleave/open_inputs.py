"""The open inner datasets of an interleave, and how their rows become one block.

The state holds the input's state before the oldest open inner dataset, that one's number, the number of
the next, and each open one's number and state. A restore reads those few input rows again.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from time import perf_counter
from typing import Any, NamedTuple, cast

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block, places_in_groups
from infeed.block.origins import KEY
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.ops.interleave import small
from infeed.ops.interleave.inner import Inner, Input, OpenInner
from infeed.ops.map.read_only import with_row_views
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.stream import Reader, Stream
from infeed.runtime.threads.prefetcher import StreamBuffer, StreamPrefetcher

_MOST_AT_ONCE, _SLOW_CALL_SECONDS = 512, 0.001
# The buffer of an inner dataset that has been fetched whole.
_ENDED = StreamBuffer(block for block in list[Block]())
_ENDED.ended = True
_START = fixed(None)


class Snapshot(NamedTuple):
    """What a position needs of an open input, as it was before a block."""

    number: int
    before: LazyState
    mark: LazyState
    given: int


class OpenInput:
    """An open inner dataset. Rows are first claimed, and then cut off all at once."""

    __slots__ = (
        "_blocks",
        "available",
        "before",
        "block_rows",
        "buffer",
        "claimed",
        "given",
        "mark",
        "number",
        "row_bytes",
    )

    def __init__(self, number: int, before: LazyState, buffer: StreamBuffer, state: State) -> None:
        self.number, self.before, self.buffer = number, before, buffer
        self.mark = _START if state is None else fixed(state)
        self._blocks: list[Block] = []
        self.available = self.claimed = self.given = self.block_rows = self.row_bytes = 0

    def add(self, block: Block) -> None:
        self._blocks.append(block)
        self.available += len(block)
        self.block_rows, self.row_bytes = len(block), block.nbytes // len(block)

    def claim(self, count: int) -> None:
        self.available -= count
        self.claimed += count

    def snapshot(self) -> Snapshot:
        return Snapshot(self.number, self.before, self.mark, self.given)

    def cut(self) -> list[Block]:
        """Remove the claimed rows, and return them."""
        pieces = []
        self.given += self.claimed
        while self.claimed:
            block = self._blocks.pop(0)
            if len(block) > self.claimed:
                self._blocks.insert(0, block.slice(self.claimed, len(block)))
                block = block.slice(0, self.claimed)
            pieces.append(block)
            self.claimed -= len(block)
        self.mark = pieces[-1].positions.mark(len(pieces[-1]) - 1)
        return pieces


def _owning(reader: Reader) -> Stream:
    with reader:
        yield from reader


class OpenInputs:
    """Opens the inner datasets in order, and `ahead` more than were asked for."""

    def __init__(
        self,
        context: Context,
        source: Node,
        prefetcher: StreamPrefetcher,
        open_inner: OpenInner,
        ahead: int,
        state: State,
        local: Inner | None,
        fetch_many: small.FetchMany | None,
    ) -> None:
        # `local` is the function, if its datasets run here as they are. `_bulk` calls are made at once.
        self._context, self._local, self._bulk = context, local, 0
        self._fetch_many, self._gives_views = fetch_many, bool(local and local.only_slices)
        self.prefetcher, self._open_inner, self._ahead = prefetcher, open_inner, ahead
        self.block_bytes = context.block_bytes
        self._count: int = state["first"] if state else 0
        reader = context._replace(replayed=True).open(
            source, state["input"] if state else None, slot=0, drops=True
        )
        self._mark = reader.mark
        self._rows: deque[tuple[Input, LazyState]] = deque()
        self._opened: deque[OpenInput] = deque()
        self.restored: dict[int, OpenInput] = {}
        # The number of the input that `open` gives next.
        self.next = state["next"] if state else 0
        wanted = dict(state["open"]) if state else {}
        while self._count < self.next:
            self._queue(reader.replay(self.next - self._count))
            self.restored |= {
                row.number: self._open_input(row, before, wanted[row.number])
                for row, before in self._rows
                if row.number in wanted
            }
            self._rows.clear()
        for open_input in self.restored.values():
            prefetcher.hurry(open_input.buffer)
        self.input = prefetcher.add(_owning(reader))
        prefetcher.hurry(self.input)

    def _queue(self, block: Block) -> None:
        for index, value in enumerate((with_row_views(block) if self._gives_views else block).rows()):
            self._rows.append((Input.of(self._count + index, value, block.origins[index]), self._mark))
            self._mark = block.positions.mark(index)
        self._count += len(block)

    def _open_input(self, row: Input, before: LazyState, state: State = None) -> OpenInput:
        return OpenInput(row.number, before, self.prefetcher.add(self._open_inner(row, state)), state)

    @property
    def ready(self) -> bool:
        """Whether `open` would return at once."""
        return bool(self._opened or self._rows) or self.input.ready

    def _open_one(self) -> bool:
        if not self._rows and (block := self.prefetcher.take(self.input)):
            self._queue(block)
        if not self._rows:
            return False
        if self._local and self._bulk and (self.prefetcher.quick or not self._ahead):
            self._open_small(self._local)
        else:
            self._opened.append(self._open_input(*self._rows.popleft()))
        return True

    def _open_small(self, inner: Inner) -> None:
        """Open many inner datasets at once, for as long as they turn out to be small and quick to make."""
        start, rows = perf_counter(), [row for row, _ in islice(self._rows, self._bulk)]
        plans = inner.plans(self._context, rows)
        sources, maps = zip(*map(small.without_maps, plans), strict=True)
        blocks: list[Block | None] = []
        # Maps are the work that a parallel interleave is there to share out.
        if not (self._ahead and any(maps)):
            keys = np.array([row.origin for row in rows[: len(plans)]])[:, KEY]
            if all(map(small.is_small, sources)):
                blocks = small.fetched(self._context, cast(list[Node], sources), keys)
            elif self._fetch_many:
                blocks = self._fetch_many(
                    sources,
                    keys,
                    lambda index: self._open_inner(rows[index]._replace(plan=sources[index]), None),
                )
            blocks = small.mapped(self._context, inner.outer.first_draw_number, blocks, maps[: len(blocks)])
        quick = perf_counter() - start < _SLOW_CALL_SECONDS * len(plans)
        self._bulk = min(2 * self._bulk, _MOST_AT_ONCE) * (quick and len(blocks) == len(plans))
        for block in blocks:
            row, before = self._rows.popleft()
            self._opened.append(open_input := OpenInput(row.number, before, _ENDED, None))
            if block is not None:
                open_input.add(block)
        for plan in plans[len(blocks) :]:
            row, before = self._rows.popleft()
            self._opened.append(self._open_input(row._replace(plan=plan), before))
        # Maps that fail, draw or take long would otherwise be begun here, in vain, for every dataset.
        if not blocks:
            self._local = None

    def open(self) -> OpenInput | None:
        """Return the next inner dataset, or None if the input has ended."""
        if not self._opened and not self._open_one():
            return None
        open_input = self._opened.popleft()
        self.next += 1
        if self._ahead and open_input.buffer is not _ENDED:
            self.prefetcher.hurry(open_input.buffer)
            while len(self._opened) < self._ahead and (self._rows or self.input.blocks) and self._open_one():
                pass
        return open_input

    def refill(self, open_input: OpenInput) -> bool:
        """Wait for more of an input's rows; False at its end."""
        if open_input.buffer is _ENDED:
            return False
        if block := self.prefetcher.take(open_input.buffer):
            open_input.add(block)
        elif open_input.given + open_input.claimed <= small.MOST_ROWS:
            self._bulk = self._bulk or 1
        return block is not None


class Merged:
    """The claimed rows of some inputs. Row i comes from `open_inputs[owners[i]]`; with None, in order."""

    def __init__(self, open_inputs: Sequence[OpenInput], owners: Indices | None) -> None:
        self._sizes = np.array([open_input.claimed for open_input in open_inputs])
        self._places = {open_input.number: place for place, open_input in enumerate(open_inputs)}
        self._owners = owners
        pieces = [piece for open_input in open_inputs for piece in open_input.cut()]
        self._block: Block | None = Block.join(pieces)
        self._inner = self._block.positions

    def block(self, state_after: Any) -> Block:
        """Return the rows, once. From here on this object holds no payload."""
        block, self._block = self._block, None
        assert block is not None
        if self._owners is not None:
            block = block.take(places_in_groups(self._owners, self._sizes))
        return block.at(Positions.of(state_after, len(block)))

    def owner(self, row: int) -> int:
        """Return the number of the input that `row` came from."""
        place = self._sizes.cumsum().searchsorted(row, "right") if self._owners is None else self._owners[row]
        return list(self._places)[place]

    def given(self, row: int) -> dict[int, int]:
        """Return how many rows each input has given, up to and including `row`."""
        if self._owners is None:
            counts = (row + 1 - self._sizes.cumsum() + self._sizes).clip(0, self._sizes)
        else:
            counts = np.bincount(self._owners[: row + 1], minlength=len(self._sizes))
        return dict(zip(self._places, counts.tolist(), strict=True))

    def state(self, given: dict[int, int], snapshots: Iterable[Snapshot], following: int) -> dict[str, Any]:
        """Return the part of the state that does not depend on how the inputs are merged."""
        starts = (self._sizes.cumsum() - self._sizes).tolist()
        opened = sorted(snapshots, key=lambda snapshot: snapshot.number)
        states = []
        for each in opened:
            count = given.get(each.number, 0)
            state = self._inner.after(starts[self._places[each.number]] + count - 1) if count else each.mark()
            states.append([each.number, state])
        return {"input": opened[0].before(), "first": opened[0].number, "next": following, "open": states}
