"""Which of a loader's iterators its state follows."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from infeed.block.positions import LazyState, State


class Start(NamedTuple):
    """A place in an epoch. `position` has what is known of each shard's place, or is a `Change`."""

    epoch: int = 0
    step: int = 0
    position: State = None


@dataclass(slots=True, eq=False)
class Progress:
    """How far an iterator has got. The loader keeps it, without keeping the iterator."""

    iterator: Callable[[], object]
    epoch: int
    step: int
    mark: LazyState
    # It has been asked for a second step, so it is no peek.
    entered: bool = False
    ended: bool = False
    stopped: bool = False

    @classmethod
    def of(cls, iterator: object, start: Start) -> "Progress":
        return cls(weakref.ref(iterator), start.epoch, start.step, lambda: start.position)

    @property
    def is_open(self) -> bool:
        return not (self.ended or self.stopped) and self.iterator() is not None

    def place(self) -> Start:
        return Start(self.epoch, self.step, self.mark())


class Followed:
    """A loader's own progress: that of its latest iterator, unless an earlier one is still running."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._current: Progress | None = None
        self._newest: Progress | None = None

    def begin(self, progress: Progress) -> None:
        self._newest = progress
        if not (self._current and self._current.is_open):
            self._current = progress

    def advance(self, progress: Progress) -> None:
        """An iterator has delivered a step, or has ended."""
        current = self._current
        if current is not progress and (
            progress.entered or not (current and current.entered and current.is_open)
        ):
            self._current = progress

    def place(self) -> Start | None:
        """None between epochs."""
        progress, newest = self._current, self._newest
        if progress and not (progress.is_open or progress.ended) and newest and newest.is_open:
            progress = newest
        return progress.place() if progress and not progress.ended else None
