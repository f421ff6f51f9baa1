"""Map-style datasets: a stage that asks an object for the rows at some indices."""

from dataclasses import dataclass
from typing import Any

from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.values import capture, with_own_objects
from infeed.ops.calling import call_each
from infeed.ops.chain import Step
from infeed.ops.map import Map
from infeed.plan.context import Context


@dataclass(frozen=True, eq=False, kw_only=True)
class Items(Map):
    """`function` is the sequence."""

    kind = "from_sequence"

    def arguments(self) -> dict[str, Any]:
        return {}

    @property
    def batch_size(self) -> None:
        return None

    def step(self, context: Context) -> Step:
        return _GetItems(self.function, self.signature or capture, self.label)


@dataclass(frozen=True)
class _GetItems:
    sequence: Any
    take: Any
    stage: str

    def __call__(self, block: Block) -> Block:
        (column,) = block.columns
        assert isinstance(column, Dense)
        indices = column.array.tolist()
        rows: Any = None
        if getattr(self.sequence, "__getitems__", None):
            (rows,) = call_each(self.sequence.__getitems__, [(indices,)], self._take_all, self.stage)
        # If the bulk call fails, asking for each row finds the culprit and spares the others.
        if not isinstance(rows, list) or len(rows) != len(indices):
            rows = call_each(self.sequence.__getitem__, zip(indices), self.take, self.stage)
        block = Block.of_rows(rows, block.origins[: len(rows)])
        rows.clear()
        return block.with_values(block.structure, with_own_objects(block.columns))

    def _take_all(self, rows: Any) -> list[Any] | None:
        return [self.take(row) for row in rows] if isinstance(rows, list) else None
