"""One running epoch. The threads see only its `IteratorResources`, so dropping the handle ends them."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeVar

from infeed.block.arrays import Array
from infeed.block.block import Block
from infeed.block.spec import Spec, observed_spec
from infeed.execution.pipeline import Pipeline
from infeed.plan.context import Context
from infeed.plan.metrics import ACCOUNTED, Metrics, delivered
from infeed.plan.node import Node, SpecUnknown
from infeed.plan.order_log import OrderLog
from infeed.plan.stream import Cancelled
from infeed.planner.rules.optimize import optimize
from infeed.runtime.executors.idle_workers import IdleWorkers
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
        epoch: int,
        seeds: list[int],
        produce: Callable[[Context], Generator[T, None, None]],
        allocate: Callable[[int], Array] | None = None,
        *,
        restored: bool = False,
    ) -> None:
        self._run = IteratorResources(pipeline.options, pipeline.idle_workers, allocate)
        self._metrics, self._pid = Metrics("consumer"), os.getpid()
        seed_of = dict(zip(pipeline.auto_seeds(), seeds, strict=True))
        deterministic = pipeline.options.deterministic is not False
        self._items = produce(
            Context(
                self._run,
                optimize,
                self._metrics,
                epoch,
                seed_of,
                deterministic,
                order_log=OrderLog(restored=restored),
            )
        )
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
        accounted, start = ACCOUNTED.seconds, perf_counter()
        self._span.started = self._span.started or start
        try:
            with self._lock:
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


def interrupted(_: Context) -> Generator[Any, None, None]:
    """Takes the place of a pipeline that cannot go on."""
    yield from ()
    raise RuntimeError("the iteration was interrupted, and a stateful map or an iterable in it cannot go back")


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

    # With a shed of its own, so that ending early spares the dataset's idle workers.
    execution = Execution(pipeline._replace(idle_workers=IdleWorkers()), 0, seeds or pipeline.seeds(), produce)
    try:
        return (execution.next() or [])[0]
    finally:
        execution.close()


def element_spec(pipeline: Pipeline) -> Spec:
    """From the plan where it tells, and otherwise from the first good row of the stage that does not."""

    def first_row(context: Context, node: Node) -> Spec:
        row_error = None
        with context.open(optimize(node)) as reader:
            for _, block in zip(range(_MOST_PROBED_ROWS), iter(lambda: reader.read(1), None), strict=False):
                if block.row_errors is None:
                    return observed_spec(block.rows()[0])
                row_error = row_error or block.row_errors[0]
        if row_error:
            raise row_error.release()
        raise ValueError(
            f"{node.label} gives no row from which to learn the element_spec: pass output_signature"
        )

    def of(node: Node) -> Spec:
        try:
            return node.spec(of)
        except SpecUnknown:
            return evaluate(pipeline, lambda context: first_row(context, node))

    return of(pipeline.plan)
