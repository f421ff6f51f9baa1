"""The resources of one iterator, and the one routine that ends them.

`close` signals everything, then waits against one deadline. Each thread closes the streams that it was
reading as it leaves. A thread stuck in a user's function is a daemon, and is left behind.
"""

import atexit
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise
from typing import Any

from infeed.block.arrays import Array
from infeed.block.memory import Memory, release_idle_buffers
from infeed.options import Options
from infeed.plan.context import Executor
from infeed.plan.gate import Gate
from infeed.plan.stream import Cancelled
from infeed.runtime.budget import default_cpu_budget, default_ram_budget
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.owner import OWNER
from infeed.runtime.threads.workers import WorkerThreads

_CLOSE_SECONDS = 1.0
_BYTES_PER_COPIER = 8 << 20
# While the stages have fewer threads than there are cores, a smaller share is worth waking one for.
_BYTES_PER_IDLE_COPIER = 2 << 20
_OPEN_RUNS: "weakref.WeakSet[IteratorResources]" = weakref.WeakSet()


class IteratorResources:
    """Owns one iterator's threads, executors and memory. It implements `plan.context.Runtime`."""

    def __init__(
        self,
        options: Options,
        idle_workers: IdleWorkers | None = None,
        allocate: Callable[[int], Array] | None = None,
    ) -> None:
        self.cpu_budget = options.cpu_budget or default_cpu_budget()
        self.ram_budget = options.ram_budget or default_ram_budget()
        self.labels: dict[int, str] = {}
        self.closed = self.finished = False
        self.idle_workers = idle_workers or IdleWorkers()
        self._threads: set[threading.Thread] = set()
        self.gate, self.draws = Gate(), dict[Any, Any]()
        self._callbacks: dict[object, Callable[[], None]] = {}
        self._pid = os.getpid()
        self.memory: Memory = _ThreadedMemory(self)
        self.delivery_memory: Memory = _OtherMemory(self.memory, allocate) if allocate else self.memory
        _OPEN_RUNS.add(self)

    def executor(self, kind: str, function: Callable[[Any], Any], stage: str) -> Executor:
        if kind == "ray":
            from infeed.runtime.executors.ray_pool import RayPool

            return RayPool(self, self.idle_workers, function, stage)
        from infeed.runtime.executors.process_pool import ProcessPool

        return ProcessPool(self, self.idle_workers, function, stage, asked_for=kind == "processes")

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
        self.gate.close()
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


class _OtherMemory(Memory):
    """Buffers from `allocate`, which are filled on the threads of `copier`."""

    def __init__(self, copier: Memory, allocate: Callable[[int], Array]) -> None:
        super().__init__(allocate)
        self._copier = copier

    def copy(self, work: Callable[[int, int], None], rows: int, nbytes: int, parallel: bool | None) -> None:
        self._copier.copy(work, rows, nbytes, parallel)


class _ThreadedMemory(Memory, WorkerThreads[Callable[[], None]]):
    """Spreads large copies over helper threads; the caller takes the parts that no helper has."""

    def __init__(self, run: IteratorResources) -> None:
        Memory.__init__(self)
        WorkerThreads.__init__(self, weakref.proxy(run), "copy")
        self._run_threads, self._helpers = run._threads, 0
        self._jobs: deque[Callable[[], None]] = deque()
        run.on_close(self._stop)

    def copy(self, work: Callable[[int, int], None], rows: int, nbytes: int, parallel: bool | None) -> None:
        self.start_copy(work, rows, nbytes, parallel)()

    def start_copy(
        self, work: Callable[[int, int], None], rows: int, nbytes: int, parallel: bool | None = None
    ) -> Callable[[], None]:
        cores_idle = len(self._run_threads) - self._threads < self._run.cpu_budget
        share = _BYTES_PER_IDLE_COPIER if cores_idle else _BYTES_PER_COPIER
        wanted = nbytes // share if parallel is None else rows * parallel
        count = min(wanted, rows, self._run.cpu_budget)
        if count < 2:
            return super().start_copy(work, rows, nbytes)
        parts = [(Future[None](), span) for span in pairwise(rows * part // count for part in range(count + 1))]
        unclaimed, pid = iter(parts), os.getpid()

        def copy_parts() -> None:
            for future, span in unclaimed:
                try:
                    work(*span)
                    future.set_result(None)
                except BaseException as error:
                    future.set_exception(error)

        with self._work_available:
            self._helpers = max(self._helpers, count - 1)
            for _ in range(count - 1):
                self._jobs.append(copy_parts)
                self._wake_worker()

        def finish() -> None:
            if os.getpid() != pid:  # A forked child has none of the helpers.
                work(0, rows)
                return
            copy_parts()
            for future, _span in parts:
                future.result()

        return finish

    def _most_threads(self) -> int:
        return self._helpers

    def _next_job(self) -> Callable[[], None] | None:
        return self._jobs[0] if self._jobs else None

    def _claim(self, job: Callable[[], None]) -> Callable[[], None]:
        return self._jobs.popleft()
