"""The resources of one iterator, and the one routine that ends them.

`close` signals everything, then waits against one deadline. Each thread closes the streams that it was
reading as it leaves. A thread stuck in a user's function is a daemon, and is left behind.
"""

import atexit
import os
import queue
import sys
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise
from typing import Any

from infeed.block.arrays import Array
from infeed.block.memory import Memory, release_idle_buffers
from infeed.options import Options
from infeed.plan.context import Executor
from infeed.plan.stream import Cancelled
from infeed.runtime.budget import default_cpu_budget, default_ram_budget
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.owner import OWNER

_CLOSE_SECONDS = 1.0
_BYTES_PER_COPIER = 8 << 20
# While the stages have fewer threads than there are cores, a smaller share is worth waking one for.
_BYTES_PER_IDLE_COPIER = 2 << 20
_OPEN_RUNS: "weakref.WeakSet[IteratorResources]" = weakref.WeakSet()


class IteratorResources:
    def __init__(
        self,
        options: Options,
        idle_workers: IdleWorkers | None = None,
        allocate: Callable[[int], Array] | None = None,
    ) -> None:
        self.cpu_budget = options.cpu_budget or default_cpu_budget()
        self.ram_budget = options.ram_budget or default_ram_budget()
        self.memory: Memory = _ThreadedMemory(self, allocate)
        self.labels: dict[int, str] = {}
        self.closed = False
        self.finished = False
        self.idle_workers = idle_workers or IdleWorkers()
        self._threads: set[threading.Thread] = set()
        self._callbacks: dict[object, Callable[[], None]] = {}
        self._pid = os.getpid()
        _OPEN_RUNS.add(self)

    @property
    def thread_count(self) -> int:
        return len(self._threads)

    def executor(self, kind: str, function: Callable[[Any], Any], stage: str) -> Executor:
        if kind == "ray":
            from infeed.runtime.executors.ray_pool import RayPool

            return RayPool(self, function, stage)
        from infeed.runtime.executors.process_pool import ProcessPool

        return ProcessPool(self, self.idle_workers, function, stage)

    def spawn(self, name: str, target: Callable[[], None]) -> None:
        def main() -> None:
            OWNER.run = self
            try:
                target()
            except Cancelled:
                pass
            finally:
                # While closing, the entry stays so that `close` can wait for the thread's very end.
                if not self.closed:
                    self._threads.discard(thread)

        thread = threading.Thread(target=main, name=f"infeed {name}", daemon=True)
        self._threads.add(thread)
        thread.start()

    def on_close(self, callback: Callable[[], None]) -> Callable[[], None]:
        """Have `close` call `callback`, which must not block. Returns a function that takes this back."""
        key = object()
        self._callbacks[key] = callback
        if self.closed:
            callback()

        def forget() -> None:
            self._callbacks.pop(key, None)

        return forget

    def wait(self, condition: threading.Condition, timeout: float | None = None) -> None:
        """Wait on a held condition, which some `on_close` callback must notify."""
        if not self.closed:
            condition.wait(timeout)
        if self.closed:
            raise Cancelled

    def close(self, close_streams: Callable[[], None] = lambda: None) -> None:
        # A forked child has copies of these objects, but none of the threads or workers.
        if self.closed or os.getpid() != self._pid:
            return
        self.closed = True
        for callback in list(self._callbacks.values()):
            callback()
        try:
            close_streams()
        finally:
            deadline = time.monotonic() + _CLOSE_SECONDS
            while self._threads and not sys.is_finalizing():
                thread = self._threads.pop()
                if thread is not threading.current_thread() and thread.is_alive():
                    thread.join(max(deadline - time.monotonic(), 0))
            if not self.finished:
                self.idle_workers.clear()
            self._callbacks.clear()
            release_idle_buffers(self.finished)


@atexit.register
def _close_open_runs() -> None:
    for run in list(_OPEN_RUNS):
        run.close()


class _ThreadedMemory(Memory):
    """Spreads large copies over helper threads; the caller takes the parts that no helper has."""

    def __init__(self, run: IteratorResources, allocate: Callable[[int], Array] | None) -> None:
        super().__init__(allocate)
        self._run = weakref.proxy(run)
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._helpers = 0

    def copy(self, work: Callable[[int, int], None], rows: int, nbytes: int, parallel: bool | None) -> None:
        cores_idle = self._run.thread_count - self._helpers < self._run.cpu_budget
        share = _BYTES_PER_IDLE_COPIER if cores_idle else _BYTES_PER_COPIER
        wanted = nbytes // share if parallel is None else rows * parallel
        count = min(wanted, rows, self._run.cpu_budget)
        if count < 2:
            return work(0, rows)
        while self._helpers < count - 1:
            self._helpers += 1
            self._run.on_close(lambda: self._jobs.put(None))
            self._run.spawn("copy", self._help)
        parts = [(Future[None](), span) for span in pairwise(rows * part // count for part in range(count + 1))]
        unclaimed = iter(parts)

        def copy_parts() -> None:
            for future, span in unclaimed:
                try:
                    work(*span)
                    future.set_result(None)
                except BaseException as error:
                    future.set_exception(error)

        for _ in range(count - 1):
            self._jobs.put(copy_parts)
        copy_parts()
        for future, _span in parts:
            future.result()
        return None

    def _help(self) -> None:
        while job := self._jobs.get():
            job()
            # The job holds a batch, which must not outlive its receiver.
            del job
