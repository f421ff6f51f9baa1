"""Running the dataset that a function has made of one window on many windows of that size at once.

That works for the stages whose rows follow from the window's size alone: `take`, `skip`, `shard`, batching,
`zip`, and a `map` that cannot have kept the window.
"""

from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.capturing import IMMUTABLE
from infeed.block.hashing import hash_each
from infeed.block.origins import KEY
from infeed.block.stacking import BadRow
from infeed.block.structure import Structure
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import ByFunction, Stack
from infeed.ops.batch.in_place import copies
from infeed.ops.combine.zip import Zip, side_by_side
from infeed.ops.map.map import Map
from infeed.ops.select.counting import Shard, Skip, Take
from infeed.ops.window.windows import WindowRows, Windows, field_of
from infeed.plan.context import Context, Scope
from infeed.plan.node import Node

_STACK = Stack()
_MOST_STAGES = 16


class Recipe(NamedTuple):
    """A stage that makes `length` rows of each window. Stages that do the same compare equal where they can.

    `step` is a leaf of the window (None for all), a structure to zip, a way to collate `size` rows, a range of
    rows to keep, or a map.
    """

    step: int | Structure | Stack | range | Map | None
    length: int
    inputs: tuple["Recipe", ...] = ()
    size: int = 0

    def rows(self, context: Context, windows: Windows) -> Block:
        """Return the rows of one window after another. Raises `BadRow` if any fails."""
        step, count = self.step, len(windows.sizes)
        if step is None or isinstance(step, int):
            rows = copies(field_of(windows.rows, step), windows.indices)
            # This is the pass key that a window's own dataset would have.
            rows.origins[:, KEY] += hash_each(windows.origins[:, KEY]).repeat(self.length)
            return rows
        if isinstance(step, Structure):
            return side_by_side(step, [each.kept(context, windows, range(self.length)) for each in self.inputs])
        (source,) = self.inputs
        if isinstance(step, range):
            return source.kept(context, windows, step)
        if isinstance(step, Stack):
            sizes: Indices = np.minimum(source.length - np.arange(self.length) * self.size, self.size)
            return step(context, source.kept(context, windows, range(sizes.sum())), np.tile(sizes, count))
        given = WindowRows(rows=source.rows(context, windows), stride=1, leaf=None, known=None, reads=[])
        with Scope() as scope:
            rows = step.over(given).index(context._replace(scope=scope, pass_key=0))(
                np.arange(count * self.length)
            )
        for index, row_error in rows.error_map().items():
            raise BadRow(index, row_error.error)
        return rows

    def kept(self, context: Context, windows: Windows, wanted: range) -> Block:
        """Return these rows of each window."""
        rows = self.rows(context, windows)
        if len(wanted) == self.length:
            return rows
        return rows.take(np.ravel(np.arange(0, len(rows), self.length)[:, None] + np.array(wanted)))


def recipe_of(plan: Node, reads: list[None], depth: int = 0) -> Recipe | None:
    """Return the recipe of a plan over the window that `reads` belongs to, or None if it has none."""
    while plan.is_passthrough:
        plan = plan.input
    length = plan.cardinality
    if isinstance(plan, WindowRows):
        return Recipe(plan.leaf, length) if plan.reads is reads else None
    if length <= 0 or depth > _MOST_STAGES:
        return None
    inputs = tuple(found for each in plan.inputs if (found := recipe_of(each, reads, depth + 1)))
    if len(inputs) < len(plan.inputs):
        return None
    if isinstance(plan, Zip):
        return Recipe(plan.structure, length, inputs)
    if isinstance(plan, Take | Skip | Shard):
        first, second, end = map(plan.input_row, (0, 1, length))
        return Recipe(range(first, end, second - first), length, inputs)
    if isinstance(plan, Batch) and not isinstance(plan.collate, ByFunction):
        collate = _STACK if type(plan.collate) is Stack else plan.collate
        return Recipe(collate, length, inputs, min(plan.size, plan.input.cardinality))
    if type(plan) is Map and all(map(_is_simple, plan.stages)):
        return Recipe(plan.detached(), length, inputs)
    return None


def _is_simple(stage: Node) -> bool:
    """Whether it is a sequential map whose function holds nothing but scalars."""
    if type(stage) is not Map or stage.parallelism is not None:
        return False
    function: Any = stage.function
    if not isinstance(function, FunctionType):
        return isinstance(function, np.ufunc)
    held = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), *vars(function).values()]
    try:
        held += [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A variable has no value yet.
        return False
    return all(type(value) in IMMUTABLE for value in held)
