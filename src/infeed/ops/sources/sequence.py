"""Map-style datasets: a stage that asks an object for the rows at some indices."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.results import column_of_small_arrays
from infeed.block.structure import LEAF
from infeed.ops.map.calling import BEFORE_ROW, EachRow, call_each
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.map import Map
from infeed.plan.context import Context
from infeed.runtime.executors.handles import unopened


class SequenceSource(Map):
    """`function` is the sequence."""

    kind = "from_sequence"

    length: int

    def arguments(self) -> dict[str, Any]:
        return {}

    @property
    def is_serial(self) -> bool:
        return self.parallelism is not None and self.executor is None

    def choices(self) -> dict[str, Any]:
        # Even a sequential stage runs ahead on a thread, while the loop may read another over the same object.
        return {"unopened": unopened(self.function)} if self.executor is None else super().choices()

    def step(self, context: Context) -> BlockFunction:
        if (length := len(self.function)) != self.length:
            raise ValueError(
                f"the sequence's length was {self.length} when from_sequence was called, and is now {length}: "
                "build the dataset again"
            )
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
        return self._at_once(indices, block) or self.one_by_one.on(zip(indices), block)

    def _at_once(self, indices: list[int], block: Block) -> Block | None:
        is_plain = type(self.sequence) in (list, tuple) and self.one_by_one.take is None
        # The list may have become shorter, and that is an error of the rows that are gone.
        with suppress(IndexError):
            if is_plain and (column := column_of_small_arrays(list(map(self.sequence.__getitem__, indices)))):
                return Block(LEAF, [column], block.origins)
        if BEFORE_ROW.call or not getattr(self.sequence, "__getitems__", None):
            return None
        (rows,) = call_each(self.sequence.__getitems__, [(indices,)], _unpacked, self.one_by_one.stage)
        if type(rows) is not list or len(rows) != len(indices):
            return None
        return replace(self.one_by_one, function=rows.pop).on([()] * len(rows), block)


def _unpacked(rows: Any) -> list[Any] | None:
    """The rows in reverse, to be popped: no list must hold an object that was made for its row."""
    return rows[::-1] if isinstance(rows, list) else None


def by_position(sequence: Any) -> Any:
    """Return something whose item i is the sequence's row i. pandas goes by labels, and by columns."""
    if not hasattr(sequence, "iloc"):
        return sequence
    return sequence.to_dict("records") if hasattr(sequence, "columns") else sequence.array
