"""Worker threads that start on demand."""

import threading
from collections.abc import Callable
from typing import Generic, Self, TypeVar

from infeed.plan.context import Runtime

Job = TypeVar("Job")


class WorkerThreads(Generic[Job]):
    """Starts, wakes and stops the threads that run a subclass's jobs. Both conditions share one lock."""

    # Whether a woken thread must have begun before the next one is woken.
    _wakes_singly = False

    def __init__(self, run: Runtime, name: str) -> None:
        self._run, self._name, lock = run, name, threading.RLock()
        self._work_available, self._result_available = threading.Condition(lock), threading.Condition(lock)
        self._threads = self._idle = 0
        self._waking = self._stopped = False

    def _most_threads(self) -> int:
        raise NotImplementedError

    def _next_job(self) -> Job | None:
        """The job that a free thread should start now, if any. Called with the lock."""
        raise NotImplementedError

    def _claim(self, job: Job) -> Callable[[], None]:
        """Mark a job as taken, with the lock, and return what does it, without the lock."""
        raise NotImplementedError

    def __enter__(self) -> Self:
        self._forget = self._run.on_close(self._stop)
        with self._work_available:
            self._wake_worker()
        return self

    def __exit__(self, *_: object) -> None:
        self._forget()
        self._stop()

    def _stop(self) -> None:
        with self._work_available:
            self._stopped = True
            self._work_available.notify_all()
            self._result_available.notify_all()

    def _wake_worker(self) -> None:
        """Wake or start one thread if there is a job. It wakes the next in its turn."""
        if self._waking or self._stopped or self._next_job() is None:
            return
        if self._idle:
            self._waking, self._idle = self._wakes_singly, self._idle - 1
            self._work_available.notify()
        elif self._threads < self._most_threads():
            self._waking, self._threads = self._wakes_singly, self._threads + 1
            self._run.spawn(self._name, self._serve)

    def _serve(self) -> None:
        starting = True
        while work := self._wait_for_job(starting):
            work()
            # A job may hold a batch, which must not outlive its receiver.
            starting, work = False, None

    def _wait_for_job(self, starting: bool) -> Callable[[], None] | None:
        with self._work_available:
            self._waking &= not starting
            while not self._stopped and self._threads <= self._most_threads():
                if (job := self._next_job()) is not None:
                    work = self._claim(job)
                    self._wake_worker()
                    return work
                self._idle += 1
                self._work_available.wait()
                self._waking = False
            self._threads -= 1
            self._wake_worker()
            return None
