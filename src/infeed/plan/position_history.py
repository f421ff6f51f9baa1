"""The recent positions of an input, for operators that resume by reading part of it again."""

from bisect import bisect_right

from infeed.block.block import Block
from infeed.block.positions import LazyState, Positions, State, fixed


class PositionHistory:
    """Numbers an input's rows from `start`, and knows the state before each.

    It only grows. `since` gives a shorter one and leaves this one whole, so a position may keep it.
    """

    def __init__(self, start: int, before: LazyState) -> None:
        self._starts = [start - 1]
        self._positions = [Positions.of(lambda _: before(), 1)]
        self.end = start

    def append(self, block: Block) -> None:
        self._positions.append(block.positions)
        self._starts.append(self.end)
        self.end += len(block)

    def state_before(self, row: int) -> State:
        """Return the state from which the input gives `row` next."""
        index = bisect_right(self._starts, row - 1) - 1
        return self._positions[index].after(row - 1 - self._starts[index])

    def since(self, row: int) -> "PositionHistory":
        """Return a history to go on with when no state before `row` will be wanted again."""
        index = bisect_right(self._starts, row - 1) - 1
        if 2 * index < len(self._starts):
            return self
        shorter = PositionHistory(self.end, fixed(None))
        shorter._starts, shorter._positions = self._starts[index:], self._positions[index:]
        return shorter
