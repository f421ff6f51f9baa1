"""Pure stages that give one row for each row, and the stream that runs a chain of them."""

from contextlib import closing
from dataclasses import field
from functools import partial
from typing import Any, ClassVar, Self

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.map.calling import EachRow
from infeed.ops.map.chain import BlockFunction, Chain
from infeed.ops.map.chain_runner import ChainRunner, Tasks, in_turn
from infeed.ops.map.draws import Draws, Seeded
from infeed.ops.map.read_only import ReadOnlyRows
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, Operator, Properties
from infeed.plan.retained import Key, retained
from infeed.plan.stream import Stream
from infeed.plan.watermark import Watermark
from infeed.runtime.executors.handles import OneAtATime, Unopened, unopened
from infeed.runtime.owner import OWNER
from infeed.runtime.threads.task_queue import ParallelTaskQueue, Task
from infeed.runtime.tuning import TunedParallelism

_NO_INPUT = Node()


class MapNode(Operator):
    """A subclass provides `step`. It keeps no state, so rules may move it and fuse it."""

    is_pure_map = is_mergeable = True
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
    key: Key = field(default_factory=Key)
    # What its function had not opened when the node was made.
    unopened: Unopened = ()
    # Set by `lower`: the node whose rows it gets, and whether that must stay on one thread.
    input_id: int | None = None
    input_thread_bound: bool = False
    # What a state of format 1 calls this stage.
    format_1_tag: int | None = None

    def first_task_rows(self, block_bytes: int) -> int:
        """How many rows are safe to begin with, when nothing has been measured yet."""
        return 1

    def step(self, context: Context) -> BlockFunction:
        """Return the function that makes this stage's rows. It may be sent to another process."""
        raise NotImplementedError

    @property
    def stages(self) -> tuple["MapNode", ...]:
        return (*self.fused, self)

    @property
    def is_serial(self) -> bool:
        """Whether it is to scale with processes, because the user has not said that threads are safe."""
        return self.parallelism == AUTOTUNE and self.executor is None and not self.releases_gil

    def choices(self) -> dict[str, Any]:
        guarded = self.is_serial or self.executor == "processes"
        return {"unopened": unopened(self.user_function)} if guarded else {}

    def _guarded_step(self, context: Context, alone: bool) -> BlockFunction:
        step, function = self.step(context), self.user_function
        if function is None:
            return step
        read_only = ReadOnlyRows(function) if isinstance(step, EachRow) else None
        if self.is_serial or (self.unopened and not context.nested):
            step = OneAtATime(step, function, self.unopened)
        return Seeded(step, Draws.of(context, self.draw_number), alone, read_only=read_only)

    def detached(self, **changes: Any) -> Self:
        """Return a copy without its input, to be fused, so that workers are not sent the whole plan."""
        return self.replace(inputs=(_NO_INPUT,), **changes)

    def properties(self) -> Properties:
        return self.like_input()

    def lower(self) -> Node:
        source = self.input
        while source.is_pure_map:
            source = source.input
        if self.parallelism is None:
            return self.replace(input_id=source.id)
        return self.replace(input_id=source.id, input_thread_bound=any(n.thread_bound for n in source.walk()))

    def hints(self) -> dict[str, Any]:
        return parallel_hints(self.parallelism, self.executor, self.deterministic)

    def index(self, context: Context) -> Fetch:
        context = context._replace(numpy=False)
        fetch, scope = self.input.index(context), context.scope
        assert scope is not None

        def transformed(indices: Indices) -> Block:
            runner = scope.hold(self, partial(self.runner, context))
            tasks = (Task(block) for block in [fetch(indices)])
            return Block.join([task.block for task in self._done(context, runner, tasks)])

        return transformed

    def runner(self, context: Context) -> ChainRunner:
        """Return what runs the fused stages on blocks, once it has been entered."""
        parallelism, executor = (None, None) if context.probing else (self.parallelism, self.executor)
        if self.releases_gil and not executor and parallelism == AUTOTUNE:
            inline = context.run.cpu_budget == 1 or self.input_thread_bound or context.nested
            parallelism = None if inline else context.run.cpu_budget
        stages, sizer = self.stages, context.sizer()
        sizer.rows = min([stage.first_task_rows(sizer.nbytes) for stage in stages])
        sizer.most = min([stage.most_task_rows for stage in stages])
        earlier = context._replace(numpy=False)
        in_worker = executor in ("processes", "ray")
        alone = in_worker or ((parallelism is None or self.is_serial) and not context.nested)
        steps = [stage._guarded_step(context if stage is self else earlier, alone) for stage in stages]
        chain = Chain(steps, [stage.label for stage in stages])
        choice = retained(self.key, TunedParallelism) if parallelism == AUTOTUNE else None
        factor = max([stage.task_factor for stage in stages])
        return ChainRunner(context, chain, parallelism, executor, choice, sizer, factor, self.is_serial)

    def _done(self, context: Context, runner: ChainRunner, tasks: Tasks, ordered: bool = True) -> Tasks:
        if not runner.is_parallel:
            return in_turn(runner, tasks)
        return _in_parallel(
            context, runner, tasks, ordered, self.depth, self.releases_gil and not self.executor
        )

    def stream(self, context: Context, state: State) -> Stream:
        if type(state) is dict and "unordered" in state and state["unordered"] == self.format_1_tag:
            state = {"watermark": self.input_id, "input": state["input"], "delivered": state["delivered"]}
        with self.runner(context) as runner:
            unordered = runner.is_parallel and not context.replayed and context.may_reorder(self.deterministic)
            watermark = Watermark(self.input_id) if unordered else None
            moving = context.changes_thread or runner.is_parallel
            upstream = context._replace(replayed=context.replayed or unordered, changes_thread=moving)
            tasks = _tasks(upstream, self.input, state, watermark)
            with closing(self._done(context, runner, tasks, not unordered)) as done:
                for task in done:
                    yield watermark.deliver(task.start, task.block) if watermark else task.block


def parallel_hints(parallelism: int | None, executor: str | None, deterministic: bool | None) -> dict[str, Any]:
    calls = "AUTOTUNE" if parallelism == AUTOTUNE else parallelism
    return {"num_parallel_calls": calls, "executor": executor, "deterministic": deterministic}


def _tasks(context: Context, source: Node, state: State, watermark: Watermark | None) -> Tasks:
    start = 0
    with context.open(source, state, group_rows=context.group_rows) as reader:
        if watermark:
            yield from (Task(part, first) for first, part in watermark.read(reader))
            return
        for block in reader:
            yield Task(block, start)
            start += len(block)


def _in_parallel(
    context: Context,
    runner: ChainRunner,
    tasks: Tasks,
    ordered: bool,
    depth: float,
    releases_gil: bool,
) -> Tasks:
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
