"""Pure stages that give one row for each row, and the stream that runs a chain of them."""

from collections import deque
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.map.chain import BlockFunction, Chain
from infeed.ops.map.chain_runner import ChainRunner
from infeed.ops.map.watermark import Watermark
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, RowForRow
from infeed.plan.stream import Stream
from infeed.runtime.owner import OWNER
from infeed.runtime.threads.task_queue import ParallelTaskQueue, Task
from infeed.runtime.tuning import TunedParallelism


@dataclass(frozen=True, eq=False, kw_only=True)
class MapNode(RowForRow):
    """A subclass provides `step`. It keeps no state, so rules may move it and fuse it."""

    # Its step is infeed's own code and releases the GIL: one thread for each core is right.
    releases_gil: ClassVar[bool] = False
    # Its tasks take this many times as long as others', because a row is slow and a task has a fixed cost.
    task_factor: ClassVar[int] = 1
    # Tasks in line for each worker. Fewer will do where all take much the same time.
    depth: ClassVar[float] = 2
    most_task_rows: ClassVar[int] = 1 << 62

    parallelism: int | None = None
    deterministic: bool | None = None
    executor: str | None = None
    # The stages fused into this one, which run before it.
    fused: tuple["MapNode", ...] = ()
    choice: TunedParallelism = field(default_factory=TunedParallelism)

    def first_task_rows(self, block_bytes: int) -> int:
        """How many rows are safe to begin with, when nothing has been measured yet."""
        return 1

    def step(self, context: Context) -> BlockFunction:
        raise NotImplementedError

    @property
    def stages(self) -> tuple["MapNode", ...]:
        return (*self.fused, self)

    @property
    def is_pure_map(self) -> bool:
        return True

    def state_at(self, row: int) -> State:
        return self.input.state_at(row)

    def hints(self) -> dict[str, Any]:
        return parallel_hints(self.parallelism, self.executor, self.deterministic)

    def index(self, context: Context) -> Fetch:
        fetch, chain = self.input.index(context), self.chain(context)

        def transformed(indices: Indices) -> Block:
            return Block.join(
                [task.block for task in _in_turn(ChainRunner(context, chain), [Task(fetch(indices))])]
            )

        return transformed

    def chain(self, context: Context) -> Chain:
        return Chain([stage.step(context) for stage in self.stages], [stage.label for stage in self.stages])

    def stream(self, context: Context, state: State) -> Stream:
        parallelism, executor = (None, None) if context.probing else (self.parallelism, self.executor)
        if self.releases_gil and not executor and parallelism == AUTOTUNE:
            inline = context.run.cpu_budget == 1 or any(node.thread_bound for node in self.input.walk())
            parallelism = None if inline or context.nested else context.run.cpu_budget
        # A watermark that a saved state brings is honoured even if this run keeps the order.
        watermark = Watermark(sum(isinstance(node, MapNode) for node in self.walk()) + len(self.fused), state)
        unordered = parallelism is not None and not context.replayed and context.may_reorder(self.deterministic)
        tracked = unordered or watermark.has_gaps
        moving = context.changes_thread if parallelism is None else True
        upstream = context._replace(replayed=context.replayed or tracked, changes_thread=moving)
        tasks = _tasks(upstream, self.input, watermark, tracked)
        sizer, factor = context.sizer(), max(stage.task_factor for stage in self.stages)
        sizer.rows = min(stage.first_task_rows(sizer.nbytes) for stage in self.stages)
        sizer.most = min(stage.most_task_rows for stage in self.stages)
        with ChainRunner(
            context, self.chain(context), parallelism, executor, self.choice, sizer, factor
        ) as runner:
            if parallelism is None:
                done = _in_turn(runner, tasks)
            else:
                done = _in_parallel(
                    context, runner, tasks, not unordered, self.depth, self.releases_gil and not executor
                )
            try:
                for task in done:
                    yield watermark.deliver(task.start, task.block) if tracked else task.block
            finally:
                done.close()
                if parallelism is None:
                    tasks.close()


def parallel_hints(parallelism: int | None, executor: str | None, deterministic: bool | None) -> dict[str, Any]:
    calls = "AUTOTUNE" if parallelism == AUTOTUNE else parallelism
    return {"num_parallel_calls": calls, "executor": executor, "deterministic": deterministic}


def _tasks(context: Context, source: Node, watermark: Watermark, tracked: bool) -> Generator[Task, None, None]:
    start = 0
    with context.open(source, watermark.input_state, group_rows=context.group_rows) as reader:
        if tracked:
            watermark.begin(reader.mark)
        for block in reader:
            if tracked:
                yield from (Task(part, first) for first, part in watermark.undelivered(block))
            else:
                yield Task(block, start)
                start += len(block)


def _in_turn(runner: ChainRunner, tasks: Iterable[Task]) -> Generator[Task, None, None]:
    for whole in tasks:
        queue = deque([whole])
        while queue:
            task = queue.popleft()
            queue.extendleft(task.split(runner.task_rows(task.start)))
            queue.extendleft(reversed(runner.work(task)))
            yield task


def _in_parallel(
    context: Context,
    runner: ChainRunner,
    tasks: Generator[Task, None, None],
    ordered: bool,
    depth: float,
    releases_gil: bool,
) -> Generator[Task, None, None]:
    task_queue = ParallelTaskQueue(
        context,
        tasks,
        runner.work,
        task_rows=runner.task_rows,
        workers=runner.threads,
        depth=depth,
        ordered=ordered,
        # One thread for each core, if that is what the consumer is, rather than the training loop.
        helped=releases_gil and runner.threads > 1 and OWNER.run is not None,
    )
    runner.on_resize = task_queue.resize
    try:
        with task_queue:
            yield from task_queue
    finally:
        # Left as a cycle, the two would hold their blocks until the garbage collector came.
        runner.on_resize = lambda _: None
