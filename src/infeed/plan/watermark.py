"""The position of a stream whose rows are delivered out of order: a watermark, and the runs beyond it."""

from collections.abc import Callable, Iterator, Sequence

from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.plan.position_history import PositionHistory
from infeed.plan.stream import Reader, Stream

Runs = list[tuple[int, int]]


def _with_run(runs: Runs, start: int, stop: int) -> Runs:
    merged: Runs = []
    for a, b in sorted([*runs, (start, stop)]):
        if merged and merged[-1][1] == a:
            merged[-1] = (merged[-1][0], b)
        else:
            merged.append((a, b))
    return merged


class Watermark:
    """Tracks which rows of the node `id` have been delivered. `skipped` are runs that a saved state has.

    With no gap, the state is just that node's, so it does not depend on any stage's parallelism.
    """

    def __init__(self, id: int | None, skipped: Sequence[Sequence[int]] = ()) -> None:
        self._id, self._skipped = id, [(a, b) for a, b in skipped]
        # The first run ends at the watermark.
        self._delivered: Runs = _with_run(self._skipped, -1, 0)

    def read(self, reader: Reader) -> Iterator[tuple[int, Block]]:
        """Yield the rows that are still to be delivered, each run with its first row's number."""
        self._history = PositionHistory(0, reader.mark)
        for block in reader:
            yield from self._undelivered(block)

    def _undelivered(self, block: Block) -> Iterator[tuple[int, Block]]:
        first = start = self._history.end
        history = self._history.since(self._delivered[0][1])
        history.append(block)
        self._history = history
        for a, b in [*self._skipped, (history.end, history.end)]:
            if start < min(a, history.end):
                yield start, block.slice(start - first, min(a, history.end) - first)
            start = max(start, b)

    def deliver(self, start: int, block: Block) -> Block:
        """Note that these rows go out now, and give them their positions."""
        before, history, id = self._delivered, self._history, self._id
        self._delivered = _with_run(before, start, start + len(block))

        def state_after(row: int) -> State:
            (_, watermark), *beyond = _with_run(before, start, start + row + 1)
            # After a restore, the input may not have been read as far as a delivered run reaches.
            known = min(watermark, history.end)
            runs = [[a - known, b - known] for a, b in [(known, watermark), *beyond] if a < b]
            state = history.state_before(known)
            return {"watermark": id, "input": state, "delivered": runs} if runs else state

        return block.at(Positions.of(state_after, len(block)))


def watermark_of(state: State) -> int | None:
    """Return the id of the node whose rows the state has gaps in, or None."""
    return state.get("watermark") if type(state) is dict else None


def remaining_rows(open_input: Callable[[State], Reader], state: State) -> Stream:
    """Yield, in order, the rows that a state with gaps has not delivered."""
    watermark = Watermark(state["watermark"], state["delivered"])
    with open_input(state["input"]) as reader:
        for start, block in watermark.read(reader):
            yield watermark.deliver(start, block)
