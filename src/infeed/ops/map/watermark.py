"""The position of a stage that delivers its input's rows out of order: a watermark, and the runs beyond it."""

from collections.abc import Iterator

from infeed.block.block import Block
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.plan.position_history import PositionHistory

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
    """With no gap, the state is just the input's, so it does not depend on the stage's parallelism.

    Otherwise it is wrapped, with a `tag` that tells this stage from the others that may wrap it.
    """

    def __init__(self, tag: int, state: State) -> None:
        self._tag = tag
        self.has_gaps = isinstance(state, dict) and state.get("unordered") == tag
        self.input_state = state["input"] if self.has_gaps else state
        self._skipped: Runs = [(a, b) for a, b in state["delivered"]] if self.has_gaps else []
        # The first run ends at the watermark.
        self._delivered: Runs = _with_run(self._skipped, -1, 0)
        self._history = PositionHistory(0, fixed(self.input_state))

    def begin(self, before: LazyState) -> None:
        self._history = PositionHistory(0, before)

    def undelivered(self, block: Block) -> Iterator[tuple[int, Block]]:
        """The parts of the input's next block that are still to do, each with its first row's number."""
        first = start = self._history.end
        history = self._history.since(self._delivered[0][1])
        history.append(block)
        self._history = history
        for a, b in [*self._skipped, (history.end, history.end)]:
            if start < min(a, history.end):
                yield start, block.slice(start - first, min(a, history.end) - first)
            start = max(start, b)

    def deliver(self, start: int, block: Block) -> Block:
        before, history, tag = self._delivered, self._history, self._tag
        self._delivered = _with_run(before, start, start + len(block))

        def state_after(row: int) -> State:
            (_, watermark), *beyond = _with_run(before, start, start + row + 1)
            # After a restore, the input may not have been read as far as a delivered run reaches.
            known = min(watermark, history.end)
            runs = [[a - known, b - known] for a, b in [(known, watermark), *beyond] if a < b]
            state = history.state_before(known)
            return {"unordered": tag, "input": state, "delivered": runs} if runs else state

        return block.at(Positions.of(state_after, len(block)))
