"""Map-style datasets: a stage that asks an object for the rows at some indices."""

from dataclasses import dataclass
from typing import Any

from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.values import capture, with_own_objects
from infeed.ops.map.calling import EachRow, call_each
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.map import Map
from infeed.plan.context import Context


class SequenceSource(Map):
    """`function` is the sequence."""

    kind = "from_sequence"

    def arguments(self) -> dict[str, Any]:
        return {}

    def step(self, context: Context) -> BlockFunction:
        return _GetItems(
            self.function, EachRow.within(context, self.function.__getitem__, self.signature, self.label)
        )


@dataclass(frozen=True)
class _GetItems:
    sequence: Any
    one_by_one: EachRow

    def __call__(self, block: Block) -> Block:
        (column,) = block.columns
        assert isinstance(column, Dense)
        indices = column.array.tolist()
        # If the bulk call fails, asking for each row finds the culprit and spares the others.
        rows = self._at_once(indices, block) or self.one_by_one.on(zip(indices), block)
        return rows.with_values(rows.structure, with_own_objects(rows.columns))

    def _at_once(self, indices: list[int], block: Block) -> Block | None:
        if not getattr(self.sequence, "__getitems__", None):
            return None
        (rows,) = call_each(self.sequence.__getitems__, [(indices,)], self._take_all, self.one_by_one.stage)
        return Block.of_rows(rows, block.origins) if type(rows) is list and len(rows) == len(indices) else None

    def _take_all(self, rows: Any) -> list[Any] | None:
        return list(map(self.one_by_one.take or capture, rows)) if isinstance(rows, list) else None
