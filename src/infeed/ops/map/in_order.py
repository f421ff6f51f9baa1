"""Calling a user's function on every row of an input, in order, on the reading thread."""

from collections.abc import Iterable, Iterator
from typing import Any

from infeed.block.block import Block
from infeed.block.results import Take
from infeed.block.spec import Signature, Spec
from infeed.ops.map.calling import EachRow
from infeed.ops.map.chain import Chain
from infeed.ops.map.chain_runner import ChainRunner
from infeed.ops.map.draws import Draws, Seeded
from infeed.ops.map.read_only import ReadOnlyRows
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, SpecUnknown
from infeed.runtime.threads.task_queue import Task


class InOrderMap(Operator):
    """Gives one row for each row, from a function whose results depend on the rows before."""

    function: Any
    signature: Signature | None = None

    def properties(self) -> Properties:
        return Properties(self.input.cardinality, self.input.batch_size)

    def spec(self, of: SpecOf) -> Spec:
        if self.signature is None:
            raise SpecUnknown
        return self.signature.spec


class InOrder:
    """Calls a node's function, or another, on the rows of successive blocks.

    `take` makes a row of each result. Only a `pure` function may be called twice for a row.
    """

    def __init__(
        self, context: Context, node: Node, take: Take | None, function: Any = None, pure: bool = True
    ) -> None:
        stage, function = context.metrics.name, function or node.user_function
        step = EachRow.within(context._replace(numpy=False), function, take, stage)
        draws = Draws.of(context, node.draw_number)
        seeded = Seeded(step, draws, not context.nested, pure, ReadOnlyRows(function, pure))
        self._runner, self._done = ChainRunner(context, Chain([seeded], [stage])), 0

    def results(self, blocks: Iterable[Block]) -> Iterator[tuple[Block, Block]]:
        """Yield pairs of input rows, which the function has not changed, and their results."""
        for block in blocks:
            start = 0
            while start < len(block):
                task = Task(block.slice(start, start + self._runner.task_rows(self._done)).lent())
                self._runner.work(task)
                self._done += len(task.block)
                yield block.slice(start, start := start + len(task.block)), task.block
