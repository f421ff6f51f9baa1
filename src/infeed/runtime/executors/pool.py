"""What the process and Ray executors share: which worker gets a call, and what becomes of workers at the end.

Each worker has `depth` slots. A caller takes a free slot, blocks until its reply has come, and gives the
slot back. A worker's slots become free once it has loaded the function. Loading may outlast an epoch, since
a worker that imports torch takes seconds, and epochs that are shorter than that would never get to use one.
"""

import threading
import weakref
from contextlib import suppress
from typing import Any, Generic

from infeed.plan.context import Runtime
from infeed.plan.metrics import apart
from infeed.plan.stream import Cancelled
from infeed.runtime.executors.idle_workers import IdleWorkers, W

_DRAIN_SECONDS, _POLL_SECONDS = 0.5, 0.05
_USUAL_WORKER_BYTES = 1 << 27


class Pool(Generic[W]):
    """An `Executor` over workers that a subclass starts, loads with the function, calls and unloads."""

    depth = 2

    def __init__(self, run: Runtime, idle_workers: IdleWorkers, stage: str) -> None:
        self.run, self.idle_workers, self.stage = run, idle_workers, stage
        self.cores = run.cpu_budget
        self._changed = threading.Condition()
        self._workers: list[W] = []
        self._free_slots: dict[W, list[int]] = {}
        self._loaders: list[threading.Thread] = []
        self._size = 0
        self._error: BaseException | None = None
        self._closed = False
        self._forget = run.on_close(self._abort)

    def start_worker(self) -> W:
        raise NotImplementedError

    def load(self, worker: W) -> None:
        raise NotImplementedError

    def call_worker(self, worker: W, slot: int, argument: Any) -> Any:
        raise NotImplementedError

    def unload(self, worker: W) -> None:
        raise NotImplementedError

    def worker_bytes(self) -> int:
        return _USUAL_WORKER_BYTES

    def resize(self, workers: int) -> None:
        with self._changed:
            self._size = workers
            while len(self._workers) < workers and not self._closed:
                self._workers.append(worker := self.start_worker())
                worker.stage, name = self.stage, f"infeed {self.stage} start"
                self._loaders.append(threading.Thread(None, self._load_worker, name, (worker,), daemon=True))
                self._loaders[-1].start()
            self._stop_surplus()

    def _stop_surplus(self) -> None:
        while len(self._workers) > self._size and self._is_idle(self._workers[-1]):
            del self._free_slots[self._workers[-1]]
            self._workers.pop().kill()

    def _is_idle(self, worker: W) -> bool:
        return len(self._free_slots.get(worker, ())) == self.depth

    def _load_worker(self, worker: W) -> None:
        while not worker.loading.acquire(timeout=_POLL_SECONDS):
            if self._closed:
                return
        try:
            if self._closed:
                return
            self.load(worker)
            with self._changed:
                if not (is_late := self._closed):
                    self._free_slots[worker] = list(range(self.depth))
            if is_late:
                self.unload(worker)
        except Cancelled:
            pass
        except Exception as error:
            self._error = error
        finally:
            worker.loading.release()
        with self._changed:
            self._changed.notify_all()

    def ready(self) -> bool:
        if self._error:
            raise self._error
        return len(self._free_slots) >= self._size

    def call(self, argument: Any, affinity: int | None = None) -> Any:
        with apart(f"a worker of {self.stage}"):
            with self._changed:
                while (worker := self._least_busy(affinity)) is None:
                    self.ready()
                    self.run.wait(self._changed)
                slot = self._free_slots[worker].pop()
            try:
                return self.call_worker(worker, slot, argument)
            finally:
                with self._changed:
                    self._free_slots[worker].append(slot)
                    self._stop_surplus()
                    self._changed.notify_all()

    def _least_busy(self, affinity: int | None) -> W | None:
        if self._closed:
            raise RuntimeError(f"the workers of {self.stage} have been closed")
        workers = self._workers[: self._size] if affinity is None else [self._workers[affinity % self._size]]
        best = max(workers, key=lambda worker: len(self._free_slots.get(worker, ())))
        return best if self._free_slots.get(best) else None

    def _abort(self) -> None:
        with self._changed:
            self._changed.notify_all()
            abandoned = [] if self.run.finished else list(self._workers)
        for worker in abandoned:
            worker.kill()

    def close(self) -> None:
        """Keep the workers that are loading or come free soon, unless the iterator was abandoned."""
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
            if not self._abandoned():
                self._changed.wait_for(lambda: all(map(self._is_idle, self._free_slots)), _DRAIN_SECONDS)
            workers, self._workers = self._workers, []
        for worker in workers:
            if not self._abandoned() and self._may_keep(worker):
                self.idle_workers.release(worker)
            else:
                worker.kill()
        if self._abandoned():
            self.idle_workers.clear()
        if self._abandoned() or self._error:
            for thread in self._loaders:
                thread.join(_DRAIN_SECONDS)
        self._forget()
        # A thread that is still loading holds this pool, and must not keep a dropped dataset's workers alive.
        self.run, self.idle_workers = weakref.proxy(self.run), weakref.proxy(self.idle_workers)
        del self._forget

    def _abandoned(self) -> bool:
        return self.run.closed and not self.run.finished

    def _may_keep(self, worker: W) -> bool:
        if worker not in self._free_slots:
            return not self._error
        with suppress(Exception):
            if self._is_idle(worker):
                self.unload(worker)
                return True
        return False
