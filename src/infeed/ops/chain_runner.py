"""Runs a chain's tasks here or on an executor, and learns from each how to size and place the next."""

import os
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Self

from infeed.ops.chain import Chain, Outcome
from infeed.options import AUTOTUNE
from infeed.plan.context import Context, Executor
from infeed.plan.meter import ACCOUNTED
from infeed.plan.sizing import Sizer
from infeed.runtime.pump import BUDGET_SHARE, Task
from infeed.runtime.tuning import Choice, Tuner

# A task for another process is longer, so that its round trip stays a small part.
_REMOTE_TASK_FACTOR = 3


class ChainRunner:
    """Under AUTOTUNE, threads carry on until the processes are up, and for good if those cannot start."""

    def __init__(
        self,
        context: Context,
        chain: Chain,
        parallelism: int | None = None,
        executor: str | None = None,
        choice: Choice | None = None,
    ) -> None:
        self._run, self._meter, self._chain = context.run, context.meter, chain
        self._fused_meters = [
            context.meter.input(("fused", i), name) for i, name in enumerate(chain.labels[:-1])
        ]
        self.sizer = Sizer()
        self._lock = threading.RLock()
        self._kind = None if executor == "threads" else executor
        self._executor: Executor | None = None
        self._remote = self._closed = False
        self._tuner = None
        self._workers = parallelism or 1
        self.on_resize: Callable[[int], None] = lambda _: None
        if parallelism == AUTOTUNE:
            assert choice is not None
            may_switch = executor is None and os.name == "posix" and not context.nested
            self._tuner = Tuner(choice, self._run.cpu_budget, self._run.ram_budget // BUDGET_SHARE, may_switch)
            choice.processes |= self._kind is not None

    def __enter__(self) -> Self:
        if self._kind:
            self._executor = self._run.executor(self._kind, self._chain, self._meter.name)
            self._go_remote()
        self._apply_choice()
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._closed = True
        if self._executor:
            self._executor.close()

    @property
    def threads(self) -> int:
        return self._workers * (self._executor.depth if self._executor and self._remote else 1)

    def task_rows(self) -> int:
        return self.sizer.rows

    def work(self, task: Task) -> list[Task]:
        whole, executor = task.block, self._placement()
        start = perf_counter()
        outcome: Outcome = executor.call((whole, task.step)) if executor else self._chain((whole, task.step))
        ACCOUNTED.seconds += perf_counter() - start
        done = len(outcome.block)
        task.block = outcome.block.at(whole.positions.slice(0, done))
        for index, fault in task.block.fault_map().items():
            fault.locate(task.block.origins[index], self._run.labels)
        rest = []
        for block, step in outcome.rest:
            rest.append(Task(block.at(whole.positions.slice(done, done + len(block))), task.start + done, step))
            done += len(block)
        self._learn(outcome)
        return rest

    def _learn(self, outcome: Outcome) -> None:
        rows = len(outcome.block)
        nbytes = int(rows * outcome.largest_row_bytes)
        with self._lock:
            self.sizer.update(rows, nbytes, max(outcome.cpu_seconds, outcome.function_seconds))
            for meter, seconds in zip([*self._fused_meters, self._meter], outcome.step_seconds, strict=True):
                meter.busy += seconds
            for meter in self._fused_meters:
                meter.rows += rows
            starting = self._executor and not self._remote
            if self._tuner and not starting and not self._closed:
                if self._tuner.record(rows, nbytes, sum(outcome.step_seconds), outcome.cpu_seconds):
                    self._apply_choice()

    def _apply_choice(self) -> None:
        if self._tuner:
            self._workers = self._tuner.choice.workers
            if self._tuner.choice.processes and not self._executor:
                try:
                    self._executor = self._run.executor("processes", self._chain, self._meter.name)
                except (TypeError, OSError):
                    self._stay_on_threads()
        if self._executor:
            self._executor.resize(self._workers)
        for meter in (*self._fused_meters, self._meter):
            meter.parallelism = self._workers
            meter.executor = (self._kind or "processes") if self._remote else "threads" * (self._workers > 1)
        self.on_resize(self.threads)

    def _go_remote(self) -> None:
        self._remote = True
        self.sizer.seconds *= _REMOTE_TASK_FACTOR

    def _stay_on_threads(self) -> None:
        assert self._tuner is not None
        self._tuner.may_switch = self._tuner.choice.processes = False
        executor, self._executor, self._remote = self._executor, None, False
        if executor:
            executor.close()

    def _placement(self) -> Executor | None:
        if self._executor and not self._remote:
            with self._lock:
                self._switch_if_ready()
        return self._executor if self._remote else None

    def _switch_if_ready(self) -> None:
        if self._closed or self._remote or not self._executor or not self._tuner:
            return
        try:
            if not self._executor.ready():
                return
            self._go_remote()
        except Exception:
            self._stay_on_threads()
        self._tuner.restart()
        self._apply_choice()
