"""Keeping the rows that a predicate accepts: all of them, or those before its first refusal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.positions import State
from infeed.ops.map.in_order import results_in_order
from infeed.plan.context import Context
from infeed.plan.node import Node, function_name
from infeed.plan.stream import Reader, Stream


@dataclass(frozen=True, eq=False, kw_only=True)
class _PredicateNode(Node):
    predicate: Callable[..., Any]

    def arguments(self) -> dict[str, Any]:
        return {"predicate": function_name(self.predicate)}

    @property
    def batch_size(self) -> int | None:
        return self.input.batch_size

    def judged(self, context: Context, reader: Reader) -> Iterator[tuple[Block, Array]]:
        """Rows, and whether each is accepted. A row whose predicate failed is poison, and is accepted."""
        for rows, verdicts in results_in_order(context, reader, self.predicate, bool):
            failed, accepted = verdicts.error_rows(), np.ones(len(rows), bool)
            if len(failed) < len(rows):
                (column,) = verdicts.columns
                assert isinstance(column, Dense)
                accepted = column.array
                accepted[failed] = True
            yield Block(*rows.values, rows.origins, rows.positions, verdicts.row_errors), accepted


@dataclass(frozen=True, eq=False, kw_only=True)
class Filter(_PredicateNode):
    kind = "filter"

    @property
    def is_shardable(self) -> bool:
        # Batches hold other rows when the files are divided.
        return self.batch_size is None

    def stream(self, context: Context, state: State) -> Stream:
        with context.open(self.input, state) as reader:
            for rows, accepted in self.judged(context, reader):
                yield rows.select(accepted)


@dataclass(frozen=True, eq=False, kw_only=True)
class TakeWhile(_PredicateNode):
    kind = "take_while"

    def stream(self, context: Context, state: State) -> Stream:
        # Out of order, a restore could meet other rows before the one that ended it.
        with context._replace(requires_determinism=True).open(self.input, state) as reader:
            for rows, accepted in self.judged(context, reader):
                if not accepted.all():
                    yield rows.slice(0, int(accepted.argmin()))
                    return
                yield rows
