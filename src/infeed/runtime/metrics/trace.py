"""A timeline of every iterator in this process, in Chrome's trace format."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, time
from typing import Any, TextIO

from infeed.plan.metrics import RECORDERS, Span

# Above every process id, so that the row of a worker on another host is never taken for this process.
_FIRST_WORKER_ID = 1 << 23


class _Writer:
    """Writes each span as it ends, so that memory does not grow with the trace."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._lock = threading.RLock()
        self._pid, self._start, self._wall_start = os.getpid(), perf_counter(), time()
        self._named = threading.local()
        self._workers: dict[str, int] = {}
        self._finished = False
        self._error: OSError | None = None
        file.write('{"traceEvents":[\n' + _name("process", "trainer", self._pid, 0))

    def __call__(self, span: Span) -> None:
        start = span.start - (self._wall_start if span.worker else self._start)
        # In whole microseconds, with each end rounded alone, spans that nest still do.
        begin, end = round(max(start, 0) * 1e6), round((start + span.seconds) * 1e6)
        event: dict[str, Any] = {"ph": "X", "name": span.name, "cat": span.category, "ts": begin}
        event |= {"dur": end - begin, "args": {"rows": span.rows} if span.rows else {}}
        with self._lock:
            if not self._finished and not self._error and end >= begin:
                try:
                    event["pid"], event["tid"] = self._track(span.worker)
                    self._file.write(",\n" + json.dumps(event))
                except OSError as error:
                    # Raised here, it would pass for a failure of the stage.
                    self._error = error

    def _track(self, worker: str) -> tuple[int, int]:
        if worker:
            if worker not in self._workers:
                self._workers[worker] = number = _FIRST_WORKER_ID + len(self._workers)
                self._file.write(",\n" + _name("process", worker, number, 0))
            return self._workers[worker], self._workers[worker]
        thread = threading.get_native_id()
        if not vars(self._named):
            self._named.done = True
            self._file.write(",\n" + _name("thread", threading.current_thread().name, self._pid, thread))
        return self._pid, thread

    def finish(self) -> None:
        with self._lock:
            self._finished = True
        if self._error:
            raise self._error
        self._file.write("\n]}\n")


def _name(kind: str, name: str, process: int, thread: int) -> str:
    event = {"ph": "M", "name": f"{kind}_name", "pid": process, "tid": thread, "args": {"name": name}}
    return json.dumps(event)


@contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Write a timeline of what this process's iterators do in the `with` block. Perfetto opens the file.

    It has a span for each block of each stage on its thread, for each task of a worker, and for each wait of
    the training loop. Iterators that are running already are included.
    """
    with open(path, "w", encoding="ascii") as file:
        RECORDERS.append(writer := _Writer(file))
        try:
            yield
        finally:
            RECORDERS.remove(writer)
            writer.finish()


# A forked child, such as a DataLoader's worker, must not write into its parent's trace.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=RECORDERS.clear)
