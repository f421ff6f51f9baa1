"""Calling a user's function on every row of an input, in order, on the reading thread."""

from collections.abc import Callable, Iterator
from typing import Any

from infeed.block.block import Block
from infeed.ops.chain import Chain
from infeed.ops.chain_runner import ChainRunner
from infeed.ops.map import EachRow
from infeed.plan.context import Context
from infeed.plan.stream import Reader
from infeed.runtime.pump import Task


def results_in_order(
    context: Context, reader: Reader, function: Callable[..., Any], take: Callable[[Any], Any]
) -> Iterator[tuple[Block, Block]]:
    """Pairs of input rows, which the function has not changed, and their results."""
    stage = context.meter.name
    runner = ChainRunner(context, Chain([EachRow(function, take, stage)], [stage]))
    while (rows := reader.peek(runner.task_rows())) is not None:
        task = Task(rows.shared())
        runner.work(task)
        reader.advance(len(task.block))
        yield rows.slice(0, len(task.block)), task.block
