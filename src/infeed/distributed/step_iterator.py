"""One epoch of a distributed loader."""

import copy
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, cast

from infeed.block.positions import LazyState
from infeed.distributed.changes import Change
from infeed.distributed.coordinator import FirstRound, StepCoordinator, StepPolicy, alone
from infeed.distributed.loader_state import LoaderState
from infeed.distributed.placement import Placement
from infeed.distributed.progress import Progress, Start
from infeed.distributed.shards import Position, Shards, unpacked
from infeed.execution.dataloader_workers import check_dataloader_worker
from infeed.execution.execution import Execution
from infeed.plan.context import Context
from infeed.runtime.metrics.stats import Stats
from infeed.runtime.threads.task_queue import ahead

_STEPS_ON_DEVICE = 3

# What the devices are getting, the step's count, and the position after it.
Sent = tuple[list[Any], Any, LazyState]


@dataclass(frozen=True)
class _Producer:
    """All that the background threads need, and nothing that would keep the loader alive."""

    local: Shards
    rules: StepPolicy
    placement: Placement
    start: Start
    first_round: FirstRound | None
    entered: Future[None]
    requires_determinism: bool
    masked: bool

    def __call__(self, context: Context) -> Generator[list[Sent], None, None]:
        steps = self._sent(context._replace(requires_determinism=self.requires_determinism))
        if self.placement.is_host and self.first_round is None and self.local.reads_ahead:
            return steps
        return ahead(
            context._replace(metrics=context.metrics.input("devices", "to devices")), steps, _STEPS_ON_DEVICE
        )

    def _sent(self, context: Context) -> Generator[list[Sent], None, None]:
        local, start, send = self.local, self.start, self.placement.send
        if is_changed := isinstance(start.position, Change):
            # With nobody to ask, each worker finds where all the shards start.
            shards = local.own if self.first_round else range(local.scheme.shards)
            start = start._replace(position=start.position.resolved(context, local, shards, start.step))
        start = start._replace(position=start.position or {})
        if self.first_round:
            coordinator = StepCoordinator(context, local, self.rules, self.first_round, self.entered)
            counted = coordinator.steps(start, may_peek=not is_changed)
        else:
            counted = alone(context, local, start, self.rules)
        try:
            with closing(counted):
                for steps in counted:
                    sent: Iterator[Sent] = (
                        (
                            send(step, local.layout.padded, self.masked),
                            count,
                            partial(_position, start.position, step.snapshot, step.mark),
                        )
                        for step, count in steps
                    )
                    # A device's memory is scarce, so it gets a step at a time.
                    yield from (
                        filter(None, [list(sent)]) if self.placement.is_host else ([each] for each in sent)
                    )
        finally:
            self.placement.settle()


def _position(loaded: Position, snapshot: str, mark: LazyState) -> Position:
    """This worker's own shards as they are now, and the others as it last heard of them."""
    return loaded | (unpacked(snapshot) if snapshot else {}) | cast(Position, mark())


class StepIterator(Iterator[Any]):
    """An error ends the epoch on every rank, and is raised again if another step is asked for."""

    def __init__(self, shared: LoaderState, masked: bool) -> None:
        check_dataloader_worker(shared.pipeline.plan, shared.workers, shared.worker)
        self._shared, self._masked = shared, masked
        shared.iterators.add(self)
        self._begin()

    def _begin(self) -> None:
        shared = self._shared
        self._start = start = shared.start
        self._progress = Progress.of(self, start)
        shared.followed.begin(self._progress)
        self._queue: deque[Sent] = deque()
        self._entered, self._failure = Future[None](), ""
        self._execution: Execution[list[Sent]] | None = None
        self._closed = False

    def _open(self) -> Execution[list[Sent]]:
        """Not before the first step is asked for, since a state may be loaded first."""
        shared = self._shared
        shared.pipeline.forget_starts()
        (local := copy.copy(shared.local)).masked = self._masked
        producer = _Producer(
            local,
            shared.rules,
            shared.placement,
            self._start,
            shared.first_round(self._start),
            self._entered,
            shared.requires_determinism,
            self._masked,
        )
        allocate = shared.placement.allocate
        execution = Execution(
            shared.pipeline,
            shared.serializer.analysis.version,
            self._start.epoch,
            shared.seeds(),
            producer,
            allocate,
            restored=self._start.step > 0,
        )
        shared.stats = execution.stats
        return execution

    def _enter(self) -> None:
        if not self._progress.entered:
            self._progress.entered = True
            self._shared.enter(self._start)
            self._entered.set_result(None)

    def _follow_loader(self) -> None:
        """Until its first step, an iterator starts wherever the loader says."""
        if self._execution is None and self._start is not self._shared.start and not self._closed:
            self._begin()

    def __next__(self) -> Any:
        if self._execution is None:
            self._follow_loader()
        progress = self._progress
        if not progress.entered and progress.step > self._start.step and not self._closed:
            self._enter()
        if not self._queue:
            self._refill()
        sent, count, progress.mark = self._queue.popleft()
        progress.step += 1
        self._shared.followed.advance(progress)
        return self._shared.placement.receive(sent, count, self._masked)

    def _refill(self) -> None:
        if self._failure:
            raise RuntimeError(f"this epoch has failed with {self._failure}; load a state to go on")
        if self._closed or self._progress.ended:
            raise StopIteration
        self._execution = self._execution or self._open()
        group = self._shared.group
        try:
            if group:
                # Waiting for a first step may be a peek, which must not be taken for a divergence.
                group.blocked, group.committed = True, self._progress.entered
            steps = self._execution.next()
        except BaseException as error:
            self._failure, self._progress.stopped = repr(error), True
            self._shared.give_up(self._progress.entered)
            raise
        finally:
            if group:
                group.blocked = group.committed = False
        if steps is None:
            if not self._closed:
                self._enter()
                self._progress.ended = True
                self._shared.followed.advance(self._progress)
            raise StopIteration
        self._queue.extend(steps)

    def state_dict(self) -> dict[str, str]:
        """The position after the last step delivered."""
        self._follow_loader()
        return self._shared.write(self._progress.place())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position. The loader's later epochs follow the saved one."""
        self._shared.load(state)
        if self._execution:
            self._execution.close()
        self._begin()

    def stats(self) -> Stats:
        """What each stage has done so far, and which limits the rate."""
        self._execution = self._execution or self._open()
        return self._execution.stats()

    def close(self) -> None:
        """End the threads and the worker processes. The state can still be saved."""
        self._closed = self._progress.stopped = True
        self._queue.clear()
        if self._execution:
            self._execution.close()
        self._shared.pipeline.idle_workers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
