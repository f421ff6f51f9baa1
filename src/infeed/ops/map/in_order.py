"""Calling a user's function on every row of an input, in order, on the reading thread."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from infeed.block.block import Block
from infeed.block.results import Take
from infeed.ops.map.calling import EachRow
from infeed.ops.map.chain import Chain
from infeed.ops.map.chain_runner import ChainRunner
from infeed.plan.context import Context
from infeed.runtime.threads.task_queue import Task


class InOrder:
    """Calls a function on the rows of successive blocks. `take` makes a row of each result."""

    def __init__(self, context: Context, function: Callable[..., Any], take: Take | None) -> None:
        stage = context.metrics.name
        self._runner = ChainRunner(context, Chain([EachRow.within(context, function, take, stage)], [stage]))
        self._done = 0

    def results(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, Block]]:
        """Yield pairs of input rows, which the function has not changed, and their results."""
        for block in blocks:
            start = 0
            while start < len(block):
                task = Task(block.slice(start, start + self._runner.task_rows(self._done)).shared())
                self._runner.work(task)
                self._done += len(task.block)
                yield block.slice(start, start := start + len(task.block)), task.block
