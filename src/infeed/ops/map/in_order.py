"""Calling a user's function on every row of an input, in order, on the reading thread."""

from collections.abc import Callable, Iterator
from typing import Any

from infeed.block.block import Block
from infeed.block.results import Take
from infeed.ops.map.calling import EachRow
from infeed.ops.map.chain import Chain
from infeed.ops.map.chain_runner import ChainRunner
from infeed.plan.context import Context
from infeed.plan.stream import Reader
from infeed.runtime.threads.task_queue import Task


def results_in_order(
    context: Context, reader: Reader, function: Callable[..., Any], take: Take | None
) -> Iterator[tuple[Block, Block]]:
    """Pairs of input rows, which the function has not changed, and their results."""
    stage = context.metrics.name
    runner = ChainRunner(context, Chain([EachRow.within(context, function, take, stage)], [stage]))
    done = 0
    while (rows := reader.peek(runner.task_rows(done))) is not None:
        task = Task(rows.shared())
        runner.work(task)
        reader.advance(len(task.block))
        done += len(task.block)
        yield rows.slice(0, len(task.block)), task.block
