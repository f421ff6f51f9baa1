"""The producer loop: threads that pull tasks from a source, work on them, and queue the results.

Tasks wait in one list, in input order. A thread pulls the next one from the source if no other is doing
so and none is waiting, and otherwise claims the first that is near the head. The consumer takes finished
tasks from the head, or from anywhere if order is free. A worker closes the source, never the consumer.

With `helped`, the consumer counts as a worker, and does a task rather than wait for one. No more threads
then run than there are cores, so none is preempted while it holds the GIL.
"""

import math
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from time import perf_counter, thread_time
from typing import Any, TypeVar

import numpy as np

from infeed.block.block import Block
from infeed.block.structure import LEAF
from infeed.plan.context import Context
from infeed.plan.metrics import waiting, working
from infeed.plan.stream import Cancelled
from infeed.runtime.threads.workers import WorkerThreads

# One stage may fill this share of the memory budget.
BUDGET_SHARE = 4


@dataclass(eq=False, slots=True)
class Task:
    """Rows from `start` on of a stage's input, that have been through its first `step` functions."""

    block: Block
    start: int = 0
    step: int = 0
    result: Any = None
    done: bool = False
    error: BaseException | None = None

    def split(self, rows: int) -> "list[Task]":
        """Keep the first `rows` rows, and return a task for the others, unless they are very few."""
        whole = self.block
        if len(whole) <= rows + rows // 8:
            return []
        self.block = whole.slice(0, rows)
        return [Task(whole.slice(rows, len(whole)), self.start + rows, self.step)]


# Changes a task's block or result, and returns tasks for the rows that it did not get to.
Work = Callable[[Task], list[Task]]


class ParallelTaskQueue(WorkerThreads[int]):
    """Runs `work` on the source's tasks on threads, ahead of the consumer, inside a `with` block.

    It holds `depth` tasks for each worker or `enough_bytes`, and more up to `min_rows`, within the budget.
    """

    def __init__(
        self,
        context: Context,
        source: Generator[Task, None, None],
        work: Work | None = None,
        *,
        task_rows: Callable[[int], int] | None = None,
        workers: int = 1,
        min_rows: int = 0,
        depth: float = 2,
        enough_bytes: float = math.inf,
        ordered: bool = True,
        helped: bool = False,
    ) -> None:
        super().__init__(context.run, context.metrics.name)
        self._metrics = context.metrics
        self._source, self._work, self._task_rows = source, work, task_rows
        self._workers, self._min_rows, self._depth, self._ordered = workers, min_rows, depth, ordered
        self._enough_bytes, self._helped = enough_bytes, helped
        self._tasks: list[Task] = []
        self._unclaimed: set[Task] = set()
        self._working = self._done_rows = self._done_bytes = 0
        self._pulling = self._pull_waits = self._exhausted = False
        self._source_error: BaseException | None = None

    def __iter__(self) -> Iterator[Task]:
        return iter(self.get, None)

    def resize(self, workers: int) -> None:
        with self._work_available:
            self._workers = workers
            self._wake_worker()

    def get(self) -> Task | None:
        """The next finished task, or None at the end."""
        with self._result_available:
            done = sum(task.done for task in self._tasks[:8])
            self._metrics.fill += done / min(self._depth * self._workers, 8)
            self._metrics.fills += 1
            while (task := self._finished()) is None:
                if self._exhausted and not self._tasks:
                    if self._source_error:
                        raise self._take_source_error()
                    return None
                with waiting(self._metrics):
                    if self._helped and not self._stopped and (place := self._next_to_claim()) is not None:
                        self._help(place)
                    else:
                        self._run.wait(self._result_available)
            self._tasks.remove(task)
            self._count(task, -1)
            self._wake_worker()
        if task.error:
            raise task.error
        return task

    def _help(self, place: int) -> None:
        work = self._claim(place)
        self._wake_worker()
        self._result_available.release()
        try:
            work()
        finally:
            self._result_available.acquire()

    def _take_source_error(self) -> BaseException:
        error, self._source_error = self._source_error, Cancelled()
        assert error is not None
        return error

    def _finished(self) -> Task | None:
        candidates = self._tasks[:1] if self._ordered else self._tasks
        return next((task for task in candidates if task.done), None)

    def _count(self, task: Task, sign: int) -> None:
        self._done_rows += sign * len(task.block)
        self._done_bytes += sign * task.block.nbytes

    def _has_room(self, place: int) -> bool:
        """Whether to start on the task at this place in the list."""
        if place == 0:
            return True
        if self._done_bytes >= self._run.ram_budget // BUDGET_SHARE:
            return False
        wanted = place < self._depth * self._workers and self._done_bytes < self._enough_bytes
        return wanted or self._done_rows < self._min_rows

    def _next_job(self) -> int | None:
        """The end of the list to pull a task, the place of the task to claim, or None."""
        enough = len(self._unclaimed) > self._helped
        if not (self._pulling or self._exhausted or enough) and self._has_room(len(self._tasks)):
            return len(self._tasks)
        return self._next_to_claim()

    def _next_to_claim(self) -> int | None:
        if not self._unclaimed or self._working >= self._workers:
            return None
        place = min(map(self._tasks.index, self._unclaimed))
        return place if self._has_room(place) else None

    def _most_threads(self) -> int:
        """One more than the workers, so that pulling goes on while they work, unless it takes a core too."""
        return self._workers - 1 + self._pull_waits if self._helped else self._workers + bool(self._work)

    def _serve(self) -> None:
        try:
            super()._serve()
        finally:
            with self._work_available:
                closes = self._stopped and not self._pulling
                self._pulling |= closes
            if closes:
                self._source.close()

    def _claim(self, place: int) -> Callable[[], None]:
        if place == len(self._tasks):
            self._pulling = True
            return self._pull
        task = self._tasks[place]
        self._unclaimed.remove(task)
        self._working += 1
        if self._task_rows:
            self._insert_after(task, task.split(self._task_rows(task.start)))
        return partial(self._complete, task)

    def _insert_after(self, task: Task, rest: list[Task]) -> None:
        if rest:
            place = self._tasks.index(task) + 1
            self._tasks[place:place] = rest
            self._unclaimed.update(rest)

    def _pull(self) -> None:
        task, start, cpu = None, perf_counter(), thread_time() if self._helped else 0.0
        try:
            task = next(self._source, None)
        except BaseException as error:
            self._source_error = error
        waited = self._helped and thread_time() - cpu < (perf_counter() - start) / 4
        with self._work_available:
            self._pull_waits = waited
            self._pulling = False
            if task is None:
                self._exhausted = True
                self._result_available.notify_all()
                return
            self._tasks.append(task)
            if self._work:
                self._unclaimed.add(task)
                if self._helped:
                    self._result_available.notify_all()
            else:
                self._publish(task)

    def _complete(self, task: Task) -> None:
        assert self._work is not None
        rest = []
        try:
            rest = self._work(task)
        except BaseException as error:
            task.error = error
        with self._work_available:
            self._working -= 1
            self._insert_after(task, rest)
            self._publish(task)

    def _publish(self, task: Task) -> None:
        task.done = True
        self._count(task, 1)
        if not self._ordered or task is self._tasks[0]:
            self._result_available.notify_all()


_NO_ROWS = Block(LEAF, [], np.empty((0, 4), np.int64))
T = TypeVar("T")


def ahead(context: Context, items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    """The same items, made on another thread, up to `depth` before they are wanted."""

    def tasks() -> Generator[Task, None, None]:
        with closing(items):
            while True:
                with working(context.metrics):
                    task = next((Task(_NO_ROWS, result=item) for item in items), None)
                if task is None:
                    return
                yield task
                del task

    with ParallelTaskQueue(context, tasks(), depth=depth) as queue:
        yield from (task.result for task in queue)
