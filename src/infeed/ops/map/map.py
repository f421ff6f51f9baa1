"""A user's function on each row, or on whole columns."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.capturing import as_array, capture
from infeed.block.columns import Column, Dense, Objects, Ragged, each_row
from infeed.block.copying import is_tensor
from infeed.block.ownership import unshared_arrays
from infeed.block.row_errors import RowError
from infeed.block.spec import Signature, Spec
from infeed.block.structure import LEAF, MIXED, Structure, flatten
from infeed.block.values import as_made, tagged_column, with_numpy_numbers
from infeed.ops.map.calling import BEFORE_ROW, EachRow, call_each
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.ops.map.read_only import ReadOnlyRows, may_hide_views
from infeed.plan.context import Context
from infeed.plan.node import SpecOf, SpecUnknown, function_name


class Map(MapNode):
    kind = "map"

    function: Any
    signature: Signature | None = None

    def arguments(self) -> dict[str, Any]:
        return {"function": function_name(self.function)}

    def spec(self, of: SpecOf) -> Spec:
        if self.signature is None:
            raise SpecUnknown
        return self.signature.spec

    def step(self, context: Context) -> BlockFunction:
        return EachRow.within(context, self.function, self.signature, self.label)


class SignatureCheck(Map):
    """Holds the rows of an operator that has no loop of its own to its `output_signature`."""

    kind = "output_signature"

    def arguments(self) -> dict[str, Any]:
        return {}

    def step(self, context: Context) -> BlockFunction:
        return self._check

    def _check(self, block: Block) -> Block:
        assert self.signature is not None
        rows = call_each(self.signature, zip(block.rows()), _unchanged, self.label)
        return Block.of_rows(rows, block.origins[: len(rows)])


def _unchanged(value: Any) -> Any:
    return value


class BatchedMap(Map):
    """`ragged` says, by path, whether an input leaf's size is unknown, where the plan tells."""

    # Nothing can stop a call halfway, should its rows turn out to be large.
    most_task_rows = 2048

    ragged: Mapping[str, bool]

    def hints(self) -> dict[str, Any]:
        return {**super().hints(), "batched": True}

    def step(self, context: Context) -> BlockFunction:
        return _WholeColumns(
            self.function, self.signature, self.ragged, self.label, ReadOnlyRows(self.function)
        )


@dataclass(frozen=True)
class _WholeColumns:
    function: Callable[..., Any]
    signature: Signature | None
    ragged: Mapping[str, bool]
    stage: str
    read_only: ReadOnlyRows

    def __call__(self, block: Block) -> Block:
        # The draws of a function on whole columns would depend on which rows share its block.
        block = (block.slice(0, 1) if BEFORE_ROW.call else block).with_dicts()
        if block.structure != MIXED and not any(map(_has_several_dtypes, block.columns)):
            if views := self.read_only.whole_columns(block):
                if isinstance(result := self._result(views), Block) and not may_hide_views(result):
                    return result
                self.read_only.has_failed = True
            # The function may write to its columns, and a failure needs them again.
            if isinstance(result := self._result(block.shared()), Block):
                return result
            if len(block) == 1:
                return Block.of_rows([result], block.origins)
        # Halving finds the rows at fault, so that block boundaries do not decide which rows fail.
        middle = len(block) // 2
        return Block.join([self(block.slice(0, middle)), self(block.slice(middle, len(block)))])

    def _result(self, block: Block) -> Any:
        """The function's rows, or its `RowError`."""
        ragged = map(self.ragged.get, block.structure.paths())
        columns = block.structure.build(map(_as_argument, block.structure.tags(), block.columns, ragged))
        arguments = columns if type(columns) is tuple else (columns,)
        (result,) = call_each(self._call, [arguments], lambda made: self._take(block, *made), self.stage)
        return result

    def _call(self, *arguments: Any) -> tuple[set[int], Any]:
        held = [self.function(*arguments)]
        return unshared_arrays(held), held.pop()

    def _take(self, block: Block, unshared: set[int], value: Any) -> Block:
        structure, leaves = flatten(dict(value) if hasattr(value, "keys") else value)
        pairs = [
            _as_column(*leaf, len(block), unshared) for leaf in zip(leaves, structure.fields(), strict=True)
        ]
        result = Block(
            structure.grafted(leaf for leaf, _ in pairs), [column for _, column in pairs], block.origins
        )
        if self.signature is None:
            return result
        rows = [row if isinstance(row, RowError) else self.signature(row) for row in result.rows()]
        return Block.of_rows(rows, block.origins)


def _has_several_dtypes(column: Column) -> bool:
    """Such numbers would be promoted in one array, by whichever rows happen to share their block."""
    if not isinstance(column, Objects) or column.text:
        return False
    rows = list(map(with_numpy_numbers, column.array))
    return all(isinstance(row, np.generic) for row in rows) and len({row.dtype for row in rows}) > 1


def _as_argument(tag: Any, column: Column, ragged: bool | None) -> Any:
    """An array for rows of a known shape or scalars; a list for text and for rows whose sizes may vary."""
    if tag not in (None, "number"):
        return list(as_made(tag, column, each_row))
    if isinstance(column, Dense) and (column.array.ndim == 1 or ragged is False):
        return column.array
    if ragged is False and isinstance(column, Ragged) and not column.is_bytes:
        return column.gathered().reshape(len(column), *column.shapes[0])
    rows = list(column.rows())
    scalars = all(isinstance(row, np.generic) for row in rows)
    return np.array(rows) if scalars or (ragged is False and isinstance(rows[0], np.ndarray)) else rows


def _as_column(value: Any, field: str, count: int, unshared: set[int]) -> tuple[Structure, Column]:
    if value is None and field not in LEAF.fields():
        return LEAF, Objects([None] * count)
    array = np.asarray(value) if hasattr(value, "to_numpy") else as_array(value)
    has_rows = isinstance(value, list) or (array is not None and array.ndim > 0)
    if not has_rows or len(value) != count:
        found = f"{len(value)} rows" if has_rows else f"a {type(value).__name__}"
        raise ValueError(
            f"a batched function must return one row for each of its {count}, but {field} is {found}"
        )
    if array is not None and array.dtype.kind not in "OSUT":
        column = Dense(array if id(array) in unshared else array.copy())
        return Structure(None, (type(value),)) if is_tensor(value) else LEAF, column
    return tagged_column(list(map(capture, value)))
