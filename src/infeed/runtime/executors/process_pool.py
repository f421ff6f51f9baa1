"""The process executor."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from infeed.plan.context import Runtime
from infeed.runtime.executors import pickling
from infeed.runtime.executors.channel import memory_file, write_buffers
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.executors.pool import Pool
from infeed.runtime.executors.worker_process import CHANNELS, WorkerProcess, worker_environment


def pickled_function(
    function: Callable[[Any], Any], stage: str, same_host: bool = False, asked_for: bool = True
) -> tuple[bytes, list[memoryview]]:
    """Pickle a stage's function with its captures, or say why it cannot run in other processes."""
    try:
        data, buffers, left = pickling.dumps_function(function, same_host)
    except Exception as error:
        raise TypeError(
            f"{stage} cannot run in other processes, because its function cannot be pickled ({error}): "
            "use executor='threads'"
        ) from error
    if left:
        problem = (
            f"the workers of {stage} get {', '.join(left)} as it is at import, because it cannot be pickled"
        )
        if not asked_for:
            raise TypeError(problem)
        warnings.warn(
            f"{problem}: use executor='threads' if it has changed since", RuntimeWarning, stacklevel=1
        )
    return data, buffers


class ProcessPool(Pool[WorkerProcess]):
    """Runs a function in processes. Its captured arrays are written once, to a file that they all map."""

    depth = CHANNELS

    def __init__(
        self,
        run: Runtime,
        idle_workers: IdleWorkers,
        function: Callable[[Any], Any],
        stage: str,
        asked_for: bool,
    ) -> None:
        self._data, buffers = pickled_function(function, stage, True, asked_for)
        self._captures = memory_file()
        self._close_captures = weakref.finalize(self, os.close, self._captures)
        self._spans = list(zip(write_buffers(self._captures, buffers), map(len, buffers), strict=True))
        super().__init__(run, idle_workers, stage)

    def start_worker(self) -> WorkerProcess:
        return self.idle_workers.take(WorkerProcess, self.stage, lambda each: each.alive) or WorkerProcess()

    def worker_bytes(self) -> int:
        return (
            max([worker.private_bytes() for worker in self._workers[:1]], default=0) or super().worker_bytes()
        )

    def load(self, worker: WorkerProcess) -> None:
        argument = (list(sys.path), os.getcwd(), worker_environment(), self._data, self._spans)
        worker.request(0, "load", argument, self.stage, self._captures if self._spans else None)

    def call_worker(self, worker: WorkerProcess, slot: int, argument: Any) -> Any:
        return worker.request(slot, "call", argument, self.stage)

    def unload(self, worker: WorkerProcess) -> None:
        worker.request(0, "unload", None, self.stage)

    def close(self) -> None:
        super().close()
        # A worker that is loading may still need the file, which is then closed when this pool is collected.
        if not any(thread.is_alive() for thread in self._loaders):
            self._close_captures()
