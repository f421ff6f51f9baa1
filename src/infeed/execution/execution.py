"""One running epoch. The threads see only its `IteratorResources`, so dropping the handle ends them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar

from infeed.block.arrays import Array
from infeed.block.block import Block
from infeed.block.spec import Spec, observed_spec
from infeed.devices.pausing import check_not_paused
from infeed.execution.dataloader_workers import check_dataloader_worker
from infeed.execution.pipeline import Pipeline
from infeed.execution.state import StateSerializer
from infeed.plan.context import Context
from infeed.plan.metrics import ACCOUNTED, Metrics, delivered
from infeed.plan.node import STATE_VERSION, Node
from infeed.plan.order_log import OrderLog
from infeed.plan.specs import probed_spec
from infeed.plan.stream import Cancelled
from infeed.planner.analysis import Analysis
from infeed.planner.physical import for_inner_dataset
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.generators import NAMES
from infeed.runtime.metrics.stats import Stats
from infeed.runtime.resources import IteratorResources

T = TypeVar("T")
_MOST_PROBED_ROWS = 100


class _Span:
    started = ended = 0.0

    def stats(self, metrics: Metrics) -> Stats:
        return Stats(metrics, (self.ended or perf_counter()) - self.started if self.started else 0.0)


class Execution(Generic[T]):
    """Runs `produce`, which must hold no reference to the iterator that owns this object."""

    def __init__(
        self,
        pipeline: Pipeline,
        version: int,
        epoch: int,
        seeds: list[int],
        produce: Callable[[Context], Generator[T, None, None]],
        allocate: Callable[[int], Array] | None = None,
        *,
        restored: bool = False,
    ) -> None:
        self._run = IteratorResources(pipeline.options, pipeline.idle_workers, allocate)
        self._metrics, self._pid = Metrics("consumer"), os.getpid()
        self._is_for_cuda = allocate is not None
        seed_of = dict(zip(pipeline.auto_seeds(), seeds, strict=True))
        deterministic = pipeline.options.deterministic is not False
        planner = partial(for_inner_dataset, version)
        context = Context(
            self._run, planner, self._metrics, epoch, seed_of, tuple(seeds[-len(NAMES) :]), deterministic
        )
        self._items = produce(context._replace(order_log=OrderLog(restored=restored)))
        self._lock = threading.Lock()
        # Apart from this object, so that whoever keeps `stats` does not keep the threads running.
        self._span = span = _Span()
        self.stats = partial(span.stats, self._metrics)
        self.close = weakref.finalize(self, _close, self._run, self._items, span)

    def next(self) -> T | None:
        """The next item; None at the end, or once closed. An exception closes the execution."""
        if self._span.started and os.getpid() != self._pid:
            raise RuntimeError(
                "this iterator's threads are in the process that was forked: make a new iterator"
            )
        if self._is_for_cuda:
            check_not_paused()
        accounted, start = ACCOUNTED.seconds, perf_counter()
        self._span.started = self._span.started or start
        try:
            with self._lock, self._run.gate:
                item = next(self._items, None)
        except Cancelled:
            return None
        except BaseException:
            self.close()
            raise
        finally:
            delivered(self._metrics, start, accounted)
        if item is None:
            self._run.finished = not self._run.closed
            self.close()
        return item


def _close(run: IteratorResources, items: Generator[Any, None, None], span: _Span) -> None:
    span.ended = perf_counter()

    def close_streams() -> None:
        # If another thread is inside the generator, it is being cancelled and will unwind it.
        with contextlib.suppress(ValueError):
            items.close()

    run.close(close_streams)


def _interrupted(_: Context) -> Generator[Any, None, None]:
    """Takes the place of a pipeline that cannot go on."""
    yield from ()
    raise RuntimeError("the iteration was interrupted, and a stateful map or an iterable in it cannot go back")


class Cursor(Generic[T]):
    """One epoch of a pipeline, which can be saved, loaded, and opened again at any position."""

    def __init__(self, pipeline: Pipeline, kind: str, allocate: Callable[[int], Array] | None = None) -> None:
        check_dataloader_worker(pipeline.plan)
        self.pipeline, self._allocate = pipeline, allocate
        self._serializer = StateSerializer(pipeline, kind)
        self.execution: Execution[T]

    @property
    def analysis(self) -> Analysis:
        return self._serializer.analysis

    def begin_epoch(self, epoch: int | None = None) -> None:
        self._epoch, self._seeds = self.pipeline.begin_epoch(epoch), self.pipeline.seeds()

    def open(
        self, produce: Callable[[Context], Generator[T, None, None]], restored: bool, again: bool = False
    ) -> None:
        """Start running. `again` says that an interrupt has ended the run before this one."""
        if hasattr(self, "execution"):
            self.execution.close()
        produce = _interrupted if again and not self.pipeline.restartable else produce
        where = self.analysis.version, self._epoch, self._seeds
        self.execution = Execution(self.pipeline, *where, produce, self._allocate, restored=restored)

    def save(self, **place: Any) -> dict[str, str]:
        return self._serializer.write({"epoch": self._epoch, "seeds": self._seeds, **place})

    def load(
        self, state: Mapping[str, Any], check: Callable[[dict[str, Any]], None] | None = None
    ) -> dict[str, Any]:
        """Return what `save` was given, and make the saved epoch the current one."""
        content = self._serializer.read(state, check=check)
        self.execution.close()
        self.begin_epoch(content["epoch"])
        return content

    def close(self) -> None:
        self.execution.close()
        self.pipeline.idle_workers.clear()


def split_at_errors(block: Block) -> Iterator[Block]:
    """Runs of good rows, and each error row alone."""
    start = 0
    for index in block.error_rows().tolist():
        if start < index:
            yield block.slice(start, index)
        yield block.slice(index, start := index + 1)
    if start < len(block):
        yield block.slice(start, len(block))


def evaluate(pipeline: Pipeline, function: Callable[[Context], T], seeds: list[int] | None = None) -> T:
    """Run something once, as in epoch 0, without counting an epoch."""

    def produce(context: Context) -> Generator[list[T], None, None]:
        yield [function(context._replace(probing=True))]

    # Ending early must spare the dataset's idle workers.
    execution = Execution(
        pipeline._replace(idle_workers=IdleWorkers()), STATE_VERSION, 0, seeds or pipeline.seeds(), produce
    )
    try:
        return (execution.next() or [])[0]
    finally:
        execution.close()


def element_spec(pipeline: Pipeline) -> Spec:
    """From the plan where it tells, and otherwise from the first good row of the stage that does not."""

    def first_row(context: Context, node: Node) -> Spec:
        row_error = None
        with context.open(context.planner(node)) as reader:
            for _, block in zip(range(_MOST_PROBED_ROWS), iter(lambda: reader.read(1), None), strict=False):
                if block.row_errors is None:
                    return observed_spec(block.uniform().rows()[0])
                row_error = row_error or block.row_errors[0]
        if row_error:
            raise row_error.release()
        raise ValueError(
            f"{node.label} gives no row from which to learn the element_spec: pass output_signature"
        )

    return probed_spec(pipeline.plan, lambda node: evaluate(pipeline, partial(first_row, node=node)))
