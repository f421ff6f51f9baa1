"""Reading an input ahead, on a thread of its own."""

from collections.abc import Generator
from typing import Any

from infeed.block.positions import State
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties
from infeed.plan.stream import Stream
from infeed.runtime.threads.task_queue import ParallelTaskQueue, Task

# Small blocks ride out a hiccup only if there are several. Two full ones spare a wait at each hand-over.
_BLOCKS, _FULL_BLOCKS = 4, 1.25


class Prefetch(Operator):
    kind = "prefetch"
    forwards_blocks = True
    is_passthrough = is_pure_map = is_mergeable = True

    buffer_size: int

    def hints(self) -> dict[str, Any]:
        return {"buffer_size": "AUTOTUNE" if self.buffer_size == AUTOTUNE else self.buffer_size}

    def properties(self) -> Properties:
        return self.like_input()

    def stream(self, context: Context, state: State) -> Stream:
        def tasks() -> Generator[Task, None, None]:
            with context._replace(changes_thread=False).open(
                self.input, state, group_rows=context.group_rows, numpy=context.numpy
            ) as reader:
                yield from map(Task, reader)

        if context.probing:
            yield from (task.block for task in tasks())
            return
        enough = _FULL_BLOCKS * context.block_bytes
        with ParallelTaskQueue(
            context, tasks(), min_rows=self.buffer_size, depth=_BLOCKS, enough_bytes=enough
        ) as task_queue:
            yield from (task.block for task in task_queue)
