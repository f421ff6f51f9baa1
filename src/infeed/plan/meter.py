"""What is measured about each stage, once a block."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter


@dataclass(eq=False, slots=True)
class Meter:
    """Counters for one stage. Threads update them without a lock, so they are close rather than exact.

    `busy` is the time in the stage's own work, summed over its workers, and `waiting` the time that its
    consumer waited for those workers. `fill` sums the buffer's fill at each of `fills` deliveries.
    """

    name: str
    rows: int = 0
    nbytes: int = 0
    busy: float = 0.0
    waiting: float = 0.0
    parallelism: int = 1
    executor: str = ""
    fill: float = 0.0
    fills: int = 0
    skipped: int = 0
    inputs: dict[object, "Meter"] = field(default_factory=dict)

    def input(self, key: object, name: str) -> "Meter":
        """The meter of a stage that feeds this one."""
        return self.inputs.get(key) or self.inputs.setdefault(key, Meter(name))

    def drained(self) -> "Meter":
        """A copy, to send to another process; this one starts counting anew."""
        copy = replace(self, inputs={key: meter.drained() for key, meter in self.inputs.items()})
        self.rows = self.nbytes = self.skipped = 0
        self.busy = self.waiting = 0.0
        return copy

    def absorb(self, other: "Meter") -> None:
        """Add the counts of the stages that feed `other` to those that feed this one."""
        for key, theirs in other.inputs.items():
            ours = self.input(key, theirs.name)
            ours.rows += theirs.rows
            ours.nbytes += theirs.nbytes
            ours.busy += theirs.busy
            ours.skipped += theirs.skipped
            ours.absorb(theirs)


class _Accounted(threading.local):
    """The seconds of this thread that some stage has been charged with already."""

    seconds = 0.0


ACCOUNTED = _Accounted()


@contextmanager
def waiting(meter: Meter) -> Iterator[None]:
    """Count the time as spent waiting for other threads, not as the enclosing stage's work."""
    start = perf_counter()
    try:
        yield
    finally:
        elapsed = perf_counter() - start
        meter.waiting += elapsed
        ACCOUNTED.seconds += elapsed
