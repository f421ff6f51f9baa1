"""Runs a chain's tasks here or on an executor, and learns from each how to size and place the next."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator
from contextlib import closing
from time import perf_counter
from typing import Self

from infeed.block.block import Block
from infeed.errors import WorkerError
from infeed.ops.map.chain import TASK, Chain, Outcome
from infeed.ops.map.draws import Seeded
from infeed.ops.map.worker_check import agrees
from infeed.plan import sizing
from infeed.plan.context import Context, Executor
from infeed.plan.metrics import ACCOUNTED, RECORDERS, Span, record
from infeed.plan.sizing import Sizer
from infeed.runtime.owner import OWNER
from infeed.runtime.threads.task_queue import BUDGET_SHARE, Task
from infeed.runtime.tuning import TunedParallelism, Tuner

# A task for another process is longer, so that its round trip stays a small part.
_REMOTE_TASK_FACTOR = 3
# So is one among very many threads, which would otherwise queue for the GIL just to fetch their tasks.
_THREADS_PER_FACTOR, _LARGEST_FACTOR = 32, 7
_WORTH_A_PROCESS_SECONDS = 0.2
_MOST_PROCESSES_PER_CORE = 4

Tasks = Generator[Task, None, None]


class ChainRunner:
    """Moves to processes by itself if the chain is `serial` and one thread is too slow, or if it draws.

    A serial chain gets one call at a time in each process. Calls go on here until the processes are up, and for
    good if those cannot start.
    """

    def __init__(
        self,
        context: Context,
        chain: Chain,
        parallelism: int | None = None,
        executor: str | None = None,
        choice: TunedParallelism | None = None,
        sizer: Sizer | None = None,
        task_factor: int = 1,
        serial: bool = False,
    ) -> None:
        self._run, self._metrics, self._chain = context.run, context.metrics, chain
        # A stage that reads by index, such as a shuffle, runs chains of which it is no step.
        own = chain.labels[-1] == self._metrics.name
        fused = chain.labels[: len(chain.labels) - own]
        self._fused_metrics = [self._metrics.input(("fused", i, name), name) for i, name in enumerate(fused)]
        self._stage_metrics = self._fused_metrics + [self._metrics] * own
        self._sizer, self._task_factor, self._group_rows = (
            sizer or context.sizer(),
            task_factor,
            context.group_rows,
        )
        self._lock = threading.RLock()
        self._kind = None if executor == "threads" else executor
        self._executor: Executor | None = None
        self._remote = self._all_up = self._agreed = self._closed = False
        self._tuner: Tuner | None = None
        self._workers, self.is_parallel, self._serial = 1, parallelism is not None, serial
        self._is_tuned, count = choice is not None, parallelism or 1
        self._may_switch = (
            executor is None and os.name == "posix" and not context.nested and not context.probing
        )
        self._choice = choice or TunedParallelism(count, serial and count > 1 and self._may_switch)
        self._draws = [step.draws for step in chain.steps if isinstance(step, Seeded)]
        self._entered, self._seconds = False, 0.0
        self.on_resize: Callable[[int], None] = lambda _: None

    def __enter__(self) -> Self:
        self._entered = True
        if self._kind:
            self._executor = self._run.executor(self._kind, self._chain, self._metrics.name)
            self._remote = self._choice.processes = True
        if self._is_tuned:
            cores = self._executor.cores if self._executor else self._run.cpu_budget
            self._tuner = Tuner(self._choice, cores, self._run.ram_budget // BUDGET_SHARE, self._serial)
            self._tuner.may_switch &= self._may_switch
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

    def task_rows(self, start: int) -> int:
        return self._sizer.whole_groups(start, self._group_rows)

    def work(self, task: Task) -> list[Task]:
        whole, executor = task.block, self._placement()
        # Workers that are still starting say nothing about the rate.
        steady = not self._executor or self._all_up
        accounted, start = ACCOUNTED.seconds, perf_counter()
        TASK.start = task.start
        outcome = self._outcome(executor, (whole, task.step))
        seconds = perf_counter() - start
        ACCOUNTED.seconds = accounted + seconds
        if RECORDERS:
            self._trace(outcome, None if executor else start)
        done = len(outcome.block)
        task.block = outcome.block.at(whole.positions.slice(0, done))
        for index, row_error in task.block.error_map().items():
            row_error.locate(task.block.origins[index], self._run.labels)
        rest = []
        for block, step in outcome.rest:
            rest.append(Task(block.at(whole.positions.slice(done, done + len(block))), task.start + done, step))
            done += len(block)
        with self._lock:
            self._count(outcome, seconds / executor.depth if executor and steady else 0.0)
            self._learn(outcome, steady)
        return rest

    def _outcome(self, executor: Executor | None, work: tuple[Block, int]) -> Outcome:
        if executor is None:
            return self._chain(work)
        if self._kind:
            remote: Outcome = executor.call(work)
            return remote
        # The user has not asked for processes, so whatever goes wrong in them is tried again here.
        outcome: Outcome | None = None
        if self._agreed or agrees(self._chain, executor.call, *work):
            self._agreed = True
            try:
                outcome = executor.call(work)
            except WorkerError:
                if self._executor is executor:
                    raise
            except Exception:
                outcome = None
        if outcome and len(outcome.block.error_rows()) == len(
            work[0].slice(0, len(outcome.block)).error_rows()
        ):
            return outcome
        local = self._chain(work)
        count = min(len(local.block), len(outcome.block)) if outcome else 0
        if (
            not outcome
            or local.block.slice(0, count).error_map().keys()
            != outcome.block.slice(0, count).error_map().keys()
        ):
            with self._lock:
                if self._executor is executor and not self._closed:
                    self._stay_here("it gives other results in a worker process")
                    self._apply_choice()
        return local

    def _trace(self, outcome: Outcome, local_start: float | None) -> None:
        worker, start = outcome.began if local_start is None else ("", local_start)
        for cost in outcome.costs:
            record(Span(self._chain.labels[cost.step], "task", start, cost.seconds, cost.rows, worker))
            start += cost.seconds

    def _count(self, outcome: Outcome, occupied: float) -> None:
        """A task `occupied` a worker process for longer than its steps took if moving its rows was slow."""
        stretch = max(1.0, occupied / (sum([cost.seconds for cost in outcome.costs]) or 1.0))
        for cost in outcome.costs:
            metrics = self._stage_metrics[cost.step]
            metrics.work += cost.seconds
            metrics.load += cost.seconds * stretch / self._workers
            metrics.cpu += cost.cpu_seconds
            if metrics is not self._metrics:
                metrics.rows += cost.rows
                metrics.nbytes += cost.nbytes

    def _learn(self, outcome: Outcome, steady: bool) -> None:
        rows = len(outcome.block)
        nbytes = int(rows * outcome.largest_row_bytes)
        cpu = sum([cost.cpu_seconds for cost in outcome.costs])
        wall = sum([cost.seconds for cost in outcome.costs])
        self._sizer.update(rows, nbytes, max(cpu * self._chain.measures_cpu, outcome.function_seconds))
        # A short task of infeed's own code is all CPU time, and is sized by its bytes.
        self._chain.measures_cpu = (
            bool(self._tuner or outcome.function_seconds) or wall > self._sizer.seconds / 2
        )
        self._seconds += outcome.function_seconds
        if self._closed or not self._entered:
            return
        if self._may_switch and not self._choice.processes and self._holds_up_the_loop():
            self._choice.processes = True
            if self._tuner:
                self._choice.workers, self._tuner.may_switch = self._run.cpu_budget, False
            self._choice.workers = min(self._choice.workers, _MOST_PROCESSES_PER_CORE * self._run.cpu_budget)
            self._apply_choice()
        elif self._tuner and steady and self._tuner.record(rows, nbytes, wall, cpu):
            self._apply_choice()

    def _holds_up_the_loop(self) -> bool:
        """Whether it draws from the global generators, so that it runs only while the loop waits."""
        in_background = OWNER.run is not None and self._seconds > _WORTH_A_PROCESS_SECONDS
        return in_background and any(draws.used for draws in self._draws)

    def _apply_choice(self) -> None:
        choice = self._choice
        if choice.processes and not self._executor:
            try:
                self._executor = self._run.executor("automatic", self._chain, self._metrics.name)
            except (TypeError, OSError) as error:
                self._stay_here(f"it cannot go to a worker process ({error.__cause__ or error})")
        self._remote &= choice.processes
        self._workers = 1 if self._serial and not self._remote else choice.workers
        if self._executor:
            self._all_up = False
            # Back in this process, one worker stays for the calls that are on their way to it.
            self._executor.resize(choice.workers if choice.processes else 1)
        factor = max(
            _REMOTE_TASK_FACTOR if self._remote else self._task_factor, self.threads / _THREADS_PER_FACTOR
        )
        self._sizer.seconds = sizing.BLOCK_SECONDS * min(factor, _LARGEST_FACTOR)
        for metrics in self._stage_metrics:
            metrics.parallelism = self._workers
            metrics.executor = (self._kind or "processes") if self._remote else "threads" * (self._workers > 1)
        self.on_resize(self.threads)

    def _stay_here(self, reason: str) -> None:
        self._may_switch = self._choice.processes = False
        if self._tuner and self._serial:
            self._tuner.may_switch, self._choice.workers = False, 1
        for metrics in self._stage_metrics:
            metrics.serial_because = reason
        executor, self._executor, self._remote = self._executor, None, False
        if executor:
            executor.close()

    def _placement(self) -> Executor | None:
        if self._executor and not self._all_up:
            with self._lock:
                self._check_workers()
        return self._executor if self._remote else None

    def _check_workers(self) -> None:
        if self._closed or self._all_up or not self._executor:
            return
        try:
            if not self._executor.ready():
                return
        except Exception as error:
            if self._remote:
                raise
            self._stay_here(f"a worker process cannot load it ({error})")
        self._remote = self._choice.processes
        if self._tuner:
            self._tuner.restart()
            if self._executor:
                fitting = self._run.ram_budget // self._executor.worker_bytes()
                self._tuner.most_processes = max(self._executor.cores, fitting)
        self._apply_choice()
        self._all_up = True


def in_turn(runner: ChainRunner, tasks: Tasks) -> Tasks:
    """Do the tasks on this thread, in pieces of a good size."""
    with closing(tasks):
        for whole in tasks:
            queue = deque([whole])
            while queue:
                task = queue.popleft()
                queue.extendleft(task.split(runner.task_rows(task.start)))
                queue.extendleft(reversed(runner.work(task)))
                yield task
