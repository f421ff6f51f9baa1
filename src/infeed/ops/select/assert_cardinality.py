"""Declaring a dataset's length, and checking it as the rows pass."""

from typing import Any

from infeed.block.positions import State
from infeed.ops.select.counting import Counting
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, Properties
from infeed.plan.stream import Stream


class AssertCardinality(Counting):
    kind = "assert_cardinality"
    ignores_values = True

    count: int

    def arguments(self) -> dict[str, Any]:
        return {"expected_cardinality": self.count}

    def properties(self) -> Properties:
        return Properties(self.count, self.input.batch_size)

    def stream(self, context: Context, state: State) -> Stream:
        seen: int = state[1] if state else 0
        for block, _ in self.numbered(context, state):
            if INFINITE_CARDINALITY != self.count < seen + len(block):
                yield block.slice(0, self.count - seen)
                raise self.mismatch("more")
            seen += len(block)
            yield block
        if seen != self.count:
            raise self.mismatch(seen)

    def mismatch(self, found: int | str) -> ValueError:
        expected, found = ["endless" if each == INFINITE_CARDINALITY else each for each in (self.count, found)]
        return ValueError(f"{self.label} expects {expected} rows, but the dataset has {found}")
