"""The state from which a stream resumes, for each row of a block, worked out only when someone asks.

The functions in here outlive their blocks, so they must not hold on to payload, or to earlier positions.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from infeed.block.arrays import Indices

# Plain JSON data. None is the start of any stream.
State = Any
LazyState = Callable[[], State]
StateAfter = Callable[[int], State]


def fixed(state: State) -> LazyState:
    return lambda: state


class Positions:
    """Gives the state after each row of a block."""

    __slots__ = ("_parts",)

    def __init__(self, parts: Sequence[tuple[StateAfter, range]]) -> None:
        self._parts = parts

    @classmethod
    def of(cls, state_after: StateAfter, count: int, start: int = 0) -> "Positions":
        """Row i has the state `state_after(start + i)`."""
        return cls([(state_after, range(start, start + count))])

    @classmethod
    def joined(cls, positions: Sequence["Positions"]) -> "Positions":
        return cls([part for each in positions for part in each._parts])

    def mark(self, row: int) -> LazyState:
        """The state just after `row`, for later."""
        for state_after, rows in self._parts:
            if row < len(rows):
                return partial(state_after, rows[row])
            row -= len(rows)
        raise IndexError("these rows have no position")

    def after(self, row: int) -> State:
        """Return the state from which a stream goes on after `row`."""
        return self.mark(row)()

    def slice(self, start: int, stop: int) -> "Positions":
        if len(self._parts) == 1:
            state_after, rows = self._parts[0]
            return Positions([(state_after, rows[start:stop])])
        parts = []
        for state_after, rows in self._parts:
            if start < len(rows) and stop > 0:
                parts.append((state_after, rows[max(start, 0) : stop]))
            start, stop = start - len(rows), stop - len(rows)
        return Positions(parts)

    def take(self, indices: Indices) -> "Positions":
        return Positions.of(lambda row: self.after(int(indices[row])), len(indices))

    def __reduce__(self) -> tuple[Any, ...]:
        # A block goes to another process without its positions.
        return Positions, ((),)


NO_POSITIONS = Positions(())
