"""Keeping the rows that a predicate accepts: all of them, or those before its first refusal."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.positions import State
from infeed.ops.map.in_order import InOrder
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, function_name
from infeed.plan.stream import Stream


class _PredicateNode(Operator):
    function: Callable[..., Any]

    def arguments(self) -> dict[str, Any]:
        return {"predicate": function_name(self.function)}


def _accepted(rows: Block, results: Block) -> tuple[Block, Array]:
    """The rows, and whether each is accepted. One whose predicate failed is an error row, and is accepted."""
    failed, accepted = results.error_rows(), np.ones(len(rows), bool)
    if len(failed) < len(rows):
        (column,) = results.columns
        assert isinstance(column, Dense)
        accepted = column.array
        accepted[failed] = True
    return Block(*rows.values, rows.origins, rows.positions, results.row_errors), accepted


class Filter(_PredicateNode):
    """Keeps the rows for which `function` is true."""

    kind = "filter"
    is_mergeable = True

    def properties(self) -> Properties:
        # Batches hold other rows when the files are divided.
        return Properties(batch_size=self.input.batch_size, is_shardable=self.input.batch_size is None)

    def selector(self, context: Context) -> Callable[[Iterable[Block]], Iterator[Block]]:
        """Return a function that yields the accepted rows of some blocks."""
        calls = InOrder(context, self, bool)
        return lambda blocks: (Block.select(*_accepted(*pair)) for pair in calls.results(blocks))

    def stream(self, context: Context, state: State) -> Stream:
        with context.open(self.input, state, drops=True) as reader:
            yield from self.selector(context)(reader)


class TakeWhile(_PredicateNode):
    kind = "take_while"

    def properties(self) -> Properties:
        return Properties(batch_size=self.input.batch_size)

    def stream(self, context: Context, state: State) -> Stream:
        # Out of order, a restore could meet other rows before the one that ended it.
        with context._replace(requires_determinism=True).open(self.input, state) as reader:
            for pair in InOrder(context, self, bool).results(reader):
                rows, accepted = _accepted(*pair)
                if not accepted.all():
                    yield rows.slice(0, int(accepted.argmin()))
                    return
                yield rows
