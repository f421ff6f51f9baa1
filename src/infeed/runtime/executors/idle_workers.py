"""Where a dataset's idle workers wait for its next epoch."""

import os
import threading
import weakref
from typing import Any, Protocol

_IDLE_SECONDS = 600.0


class Worker(Protocol):
    kind: str

    def kill(self) -> None: ...


class _Idle:
    """Kept apart from the shed, so that the timer does not keep the shed alive."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.workers: list[Worker] = []
        self.timer: threading.Timer | None = None
        self.pid = os.getpid()

    def stop_timer(self) -> None:
        if self.timer:
            self.timer.cancel()
            self.timer = None

    def clear(self) -> None:
        if os.getpid() != self.pid:
            return
        with self.lock:
            self.stop_timer()
            workers, self.workers = self.workers, []
        for worker in workers:
            worker.kill()


class IdleWorkers:
    """Its workers end when an iterator is closed early, when the dataset is collected, or after idling."""

    def __init__(self) -> None:
        self._idle: _Idle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return IdleWorkers, ()

    def release(self, worker: Worker) -> None:
        if self._idle is None or self._idle.pid != os.getpid():
            self._idle = _Idle()
            weakref.finalize(self, self._idle.clear)
        idle = self._idle
        with idle.lock:
            idle.workers.append(worker)
            idle.stop_timer()
            idle.timer = threading.Timer(_IDLE_SECONDS, idle.clear)
            idle.timer.name, idle.timer.daemon = "infeed idle workers", True
            idle.timer.start()

    def take(self, kind: str) -> Any:
        """An idle worker of this kind, or None."""
        idle = self._idle
        if idle is None or idle.pid != os.getpid():
            return None
        with idle.lock:
            worker = next((worker for worker in idle.workers if worker.kind == kind), None)
            if worker:
                idle.workers.remove(worker)
            if not idle.workers:
                idle.stop_timer()
            return worker

    def clear(self) -> None:
        if self._idle:
            self._idle.clear()
