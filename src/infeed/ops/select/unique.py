"""Keeping the first row with each value. The state counts the rows read, which a restore reads again."""

import numpy as np

from infeed.block.block import Block
from infeed.block.columns import Dense, Objects
from infeed.block.positions import State
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import LEAF
from infeed.errors import never_skipped
from infeed.plan.context import Context
from infeed.plan.node import Operator, SpecOf, counted
from infeed.plan.stream import Stream

_KINDS = (str, bytes, int, np.integer, np.bool_)


class Unique(Operator):
    kind = "unique"

    def spec(self, of: SpecOf) -> Spec:
        spec = of(self.input)
        if not isinstance(spec, TensorSpec) or spec.shape or getattr(spec.dtype, "kind", "i") not in "biu":
            raise _refusal(spec)
        return spec

    def stream(self, context: Context, state: State) -> Stream:
        seen: set[object] = set()
        read = 0
        with context._replace(replayed=True, order_log=None).open(self.input, drops=True) as reader:
            while read < (state or 0):
                read += len(block := reader.replay(state - read))
                seen.update(_values(block))
            for block in reader:
                wanted = np.ones(len(block), bool)
                new = [value not in seen and not seen.add(value) for value in _values(block)]  # type: ignore[func-returns-value]
                wanted[block.good_rows()] = new
                yield counted(block, read).select(wanted)
                read += len(block)


def _values(block: Block) -> list[object]:
    """Return the good rows as Python values."""
    if not len(block := block.without_errors()):
        return []
    block = block.uniform()
    column = block.columns[0] if block.structure == LEAF else None
    numbers = isinstance(column, Dense) and column.array.ndim == 1 and column.array.dtype.kind in "biu"
    if isinstance(column, Dense | Objects) and (numbers or getattr(column, "text", False)):
        return list(column.array.tolist())
    for row in (rows := block.rows()):
        if not isinstance(row, _KINDS):
            raise _refusal(row)
    return rows


def _refusal(found: object) -> TypeError:
    return never_skipped(TypeError(f"unique needs rows that are each one integer or one text, not {found!r}"))
