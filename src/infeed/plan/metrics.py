"""What is measured about each stage, once a block."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter, time
from typing import NamedTuple

_COUNTERS = ("rows", "nbytes", "skipped", "elapsed", "busy", "waiting", "work", "load", "cpu", "fill", "fills")
_HOST = socket.gethostname()


class Span(NamedTuple):
    """A stretch of this thread's time by `perf_counter`, or of a `worker` process's by the wall clock."""

    name: str
    category: str
    start: float
    seconds: float
    rows: int = 0
    worker: str = ""


# The open traces.
RECORDERS: list[Callable[[Span], None]] = []


def record(span: Span) -> None:
    """Add a span to every open trace."""
    for recorder in tuple(RECORDERS):
        recorder(span)


def stamp() -> tuple[str, float]:
    """This process and the wall clock, to place a task in another process's trace."""
    return f"worker {os.getpid()} on {_HOST}", time()


@dataclass(eq=False, slots=True)
class Metrics:
    """Counters for one stage. Threads update them without a lock, so they are close rather than exact."""

    name: str
    rows: int = 0
    nbytes: int = 0
    skipped: int = 0
    # The time that its consumer spent reading it; the part in its own code; the part waiting for its threads.
    elapsed: float = 0.0
    busy: float = 0.0
    waiting: float = 0.0
    # The time in its tasks, wherever they ran; the same, divided among the workers; and their CPU time.
    work: float = 0.0
    load: float = 0.0
    cpu: float = 0.0
    # The buffer's fill, summed over `fills` deliveries.
    fill: float = 0.0
    fills: int = 0
    # How many threads it uses at once, and how many processes they keep busy, if any.
    parallelism: int = 1
    processes: int = 0
    executor: str = ""
    # Why its function gets one call at a time, although more were wanted.
    serial_because: str = ""
    inputs: dict[object, "Metrics"] = field(default_factory=dict)
    # Of the training loop's metrics: a copy from when the first item came.
    at_first_item: "Metrics | None" = None
    # Of a drained copy: where and when it was made.
    origin: tuple[str, float] = ("", 0.0)

    def input(self, key: object, name: str) -> "Metrics":
        """Return the metrics of one of this stage's inputs."""
        return self.inputs.get(key) or self.inputs.setdefault(key, Metrics(name))

    def copy(self) -> "Metrics":
        return replace(self, inputs={key: metrics.copy() for key, metrics in self.inputs.copy().items()})

    def add(self, other: "Metrics", sign: int = 1) -> None:
        """Add the counts of another stage and of its inputs, or take them away."""
        for counter in _COUNTERS:
            setattr(self, counter, getattr(self, counter) + sign * getattr(other, counter))
        for key, theirs in other.inputs.items():
            self.input(key, theirs.name).add(theirs, sign)

    def drained(self) -> "Metrics":
        """Return a copy, to send to another process; this one starts counting anew."""
        copy = self.copy()
        copy.origin = stamp()
        self.add(copy, -1)
        return copy

    def absorb(self, drained: "Metrics") -> None:
        """Count what one of this stage's worker processes did."""
        drained.load /= self.processes or 1
        self.add(drained)
        if RECORDERS:
            worker, end = drained.origin
            seconds = drained.work + sum(metrics.elapsed for metrics in drained.inputs.values())
            rows = sum(metrics.rows for metrics in drained.inputs.values())
            record(Span(self.name, "task", end - seconds, seconds, rows, worker))


class _Accounted(threading.local):
    """The seconds of this thread that some stage has been charged with already."""

    seconds = 0.0


ACCOUNTED = _Accounted()


@contextmanager
def apart(name: str, category: str = "wait") -> Iterator[None]:
    """Do not count the time as the enclosing stage's work."""
    accounted, start = ACCOUNTED.seconds, perf_counter()
    try:
        yield
    finally:
        elapsed = perf_counter() - start
        ACCOUNTED.seconds = accounted + elapsed
        if RECORDERS:
            record(Span(f"wait for {name}" if category == "wait" else name, category, start, elapsed))


@contextmanager
def waiting(metrics: Metrics) -> Iterator[None]:
    """Count the time as spent waiting for the stage's threads."""
    start = perf_counter()
    try:
        with apart(metrics.name):
            yield
    finally:
        metrics.waiting += perf_counter() - start


@contextmanager
def working(metrics: Metrics) -> Iterator[None]:
    """Count the time, less that of the stages read meanwhile, as a task of this stage, on whichever thread."""
    accounted, start = ACCOUNTED.seconds, perf_counter()
    with apart(metrics.name, "task"):
        yield
        seconds = perf_counter() - start - (ACCOUNTED.seconds - accounted)
    metrics.work += seconds
    metrics.load += seconds / metrics.parallelism


def delivered(root: Metrics, start: float, accounted: float) -> None:
    """Count the training loop's wait for an item, given the clock and `ACCOUNTED` from before it."""
    elapsed = perf_counter() - start
    root.waiting += elapsed
    # To a stage whose function reads this iterator, all of it is that function's work.
    ACCOUNTED.seconds = accounted
    if root.at_first_item is None:
        root.at_first_item = root.copy()
    if RECORDERS:
        record(Span("training loop waits", "loop", start, elapsed))
