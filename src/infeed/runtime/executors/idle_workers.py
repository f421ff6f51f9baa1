"""Where a dataset's idle workers wait for its next epoch."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

_IDLE_SECONDS = 600.0


class Worker(Protocol):
    """A process or an actor."""

    # Held while it loads a function, which may be that of an epoch that has ended.
    loading: threading.Lock
    # The stage that it last served.
    stage: str

    def kill(self) -> None: ...


W = TypeVar("W", bound=Worker)


class _Idle:
    """Kept apart from `IdleWorkers`, so that the timer does not keep that alive."""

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
    """Keeps workers between epochs, until an iterator closes early, the dataset is collected or time is up."""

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

    def take(self, kind: type[W], stage: str, is_usable: Callable[[W], bool]) -> W | None:
        """An idle worker of this class, if there is one. Those that are no longer usable are ended."""
        idle = self._idle
        if idle is None or idle.pid != os.getpid():
            return None
        with idle.lock:
            for worker in [each for each in idle.workers if isinstance(each, kind)]:
                if worker.loading.locked() and worker.stage != stage:
                    continue
                idle.workers.remove(worker)
                if not idle.workers:
                    idle.stop_timer()
                if is_usable(worker):
                    return worker
                worker.kill()
        return None

    def clear(self) -> None:
        if self._idle:
            self._idle.clear()
