"""Running the dataset that a function has made of one window on many windows of that size at once.

That works for the stages whose rows follow from the window's size alone: `take`, `skip`, `shard`, batching,
`zip`, and a `map` that cannot have kept the window.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.capturing import IMMUTABLE
from infeed.block.stacking import BadRow
from infeed.block.structure import Structure
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import ByFunction, Stack
from infeed.ops.combine.zip import Zip, side_by_side
from infeed.ops.map.map import Map
from infeed.ops.select.counting import Shard, Skip, Take
from infeed.ops.window.windows import WindowRows
from infeed.plan.context import Context, Scope
from infeed.plan.node import Node

_STACK = Stack()
_MOST_STAGES = 16

# Gives the rows of a recipe's source, one window after another.
Sources = Callable[[int | None], Block]


class Recipe(NamedTuple):
    """A stage that makes `length` rows of each window. Stages that do the same compare equal where they can.

    `step` names a source, or is a structure to zip, a way to collate `size` rows, a range of
    rows to keep, or a map.
    """

    step: int | Structure | Stack | range | Map | None
    length: int
    inputs: tuple["Recipe", ...] = ()
    size: int = 0

    def rows(self, context: Context, sources: Sources) -> Block:
        """Return the rows of one window after another. Raises `BadRow` if any fails."""
        step = self.step
        if step is None or isinstance(step, int):
            return sources(step)
        if isinstance(step, Structure):
            return side_by_side(step, [each.kept(context, sources, range(self.length)) for each in self.inputs])
        (source,) = self.inputs
        if isinstance(step, range):
            return source.kept(context, sources, step)
        if isinstance(step, Stack):
            sizes: Indices = np.minimum(source.length - np.arange(self.length) * self.size, self.size)
            rows = source.kept(context, sources, range(sizes.sum()))
            return step(context, rows, np.tile(sizes, len(rows) // sizes.sum()))
        given = WindowRows(rows=source.rows(context, sources), stride=1, leaf=None, known=None, reads=[])
        with Scope() as scope:
            fetch = step.over(given).index(context._replace(scope=scope, pass_key=0))
            rows = fetch(np.arange(given.cardinality))
        for index, row_error in rows.error_map().items():
            raise BadRow(index, row_error.error)
        return rows

    def kept(self, context: Context, sources: Sources, wanted: range) -> Block:
        """Return these rows of each window."""
        rows = self.rows(context, sources)
        if len(wanted) == self.length:
            return rows
        return rows.take(np.ravel(np.arange(0, len(rows), self.length)[:, None] + np.array(wanted)))


def recipe_of(plan: Node, source_of: Callable[[WindowRows], Recipe | None], depth: int = 0) -> Recipe | None:
    """Return the recipe of a plan, given those of its windows, or None if it has none."""
    while plan.is_passthrough:
        plan = plan.input
    length = plan.cardinality
    if isinstance(plan, WindowRows):
        return source_of(plan)
    if length <= 0 or depth > _MOST_STAGES:
        return None
    inputs = tuple(found for each in plan.inputs if (found := recipe_of(each, source_of, depth + 1)))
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
