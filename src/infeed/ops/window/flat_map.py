"""Turning each window into a dataset with a user's function, and reading those one after another.

The function is pure. So if it makes one batch of a window without looking at its rows, it would do the same
with every window of that key, size and nesting, and those are batched together without a call. The state is the
windows' state, and the state within the dataset that follows it.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import field
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block, rows_by_owner
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec
from infeed.block.stacking import BadRow
from infeed.block.structure import Structure
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import ByFunction, Stack
from infeed.ops.batch.in_place import copies
from infeed.ops.combine.zip import Zip, side_by_side
from infeed.ops.interleave.inner import Inner, Input
from infeed.ops.map.calling import call_each
from infeed.ops.window.sliding import Window
from infeed.ops.window.windows import WindowRows, Windows, WindowStream, Wrap, field_of
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, SpecUnknown, function_name
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream

_MOST_RECIPES = 1 << 14
_STACK = Stack()


class _Recipe(NamedTuple):
    """How a function batches a window. A step picks a leaf (None for all), zips its inputs, or collates one."""

    step: int | Structure | Stack | None
    inputs: tuple["_Recipe", ...] = ()

    def made(self, context: Context, windows: Windows) -> Block:
        if not self.inputs:
            assert not isinstance(self.step, Structure | Stack)
            return copies(field_of(windows.rows, self.step), windows.indices)
        parts = [each.made(context, windows) for each in self.inputs]
        if isinstance(self.step, Stack):
            return self.step(context, parts[0], windows.sizes)
        assert isinstance(self.step, Structure)
        return side_by_side(self.step, parts)


def _recipe(plan: Any, reads: list[None], batched: bool = True) -> _Recipe | None:
    """Return how the plan makes one batch of the window that `reads` belongs to; None if it does more."""
    while isinstance(plan, Node) and plan.is_passthrough:
        plan = plan.input
    if isinstance(plan, WindowRows):
        return _Recipe(plan.leaf) if plan.reads is reads and not batched else None
    step: Structure | Stack
    if isinstance(plan, Zip):
        step = plan.structure
    elif batched and isinstance(plan, Batch) and not isinstance(plan.collate, ByFunction):
        if plan.cardinality != 1 or plan.size < plan.input.cardinality:
            return None
        step, batched = _STACK if type(plan.collate) is Stack else plan.collate, False
    else:
        return None
    inputs = [found for each in plan.inputs if (found := _recipe(each, reads, batched))]
    return _Recipe(step, tuple(inputs)) if len(inputs) == len(plan.inputs) else None


class FlatMapped(Operator):
    """A subclass provides `windows`. With keys, the function gets a key and one dataset for each window."""

    depth_weight = 3

    function: Callable[..., Any]
    wrap: Wrap
    # The input's spec, if the plan tells it.
    static: Spec | None
    # Unseeded operators in the function's datasets draw on this.
    seed: AutoSeed = field(default_factory=AutoSeed)

    def spec(self, of: SpecOf) -> Spec:
        raise SpecUnknown

    def windows(self, context: Context, state: State) -> WindowStream:
        raise NotImplementedError

    def stream(self, context: Context, state: State) -> Stream:
        outer, inner = state or (None, None)
        reading = _Reading(self, context, outer, inner)
        with closing(self.windows(context, outer)) as items:
            for item in items:
                if isinstance(item, Block):
                    yield reading.finished(item)
                    continue
                for windows in item.alike():
                    yield from reading.rows(windows)


class WindowFlatMap(FlatMapped):
    """`window` and the `flat_map` that follows it."""

    kind = "window.flat_map"

    # Without its input.
    window: Window

    def arguments(self) -> dict[str, Any]:
        return {**self.window.arguments(), "function": function_name(self.function)}

    def properties(self) -> Properties:
        return Properties()

    def windows(self, context: Context, state: State) -> WindowStream:
        return self.window.over(self.input).windows(context, state, drops=True)


def flat_mapped_windows(plan: Node, function: Callable[..., Any], name: str | None) -> Node | None:
    """Return the plan of a `flat_map` that follows a `window`, with only hints between them; else None."""
    if plan.is_passthrough:
        below = flat_mapped_windows(plan.input, function, name)
        return below and plan.over(below)
    if not isinstance(plan, Window):
        return None
    fields: dict[str, Any] = {
        "wrap": plan.wrap,
        "static": plan.static,
        "name": plan.name if name is None else name,
    }
    return WindowFlatMap(inputs=plan.inputs, window=plan.over(Node()), function=function, **fields)


class _Reading:
    def __init__(self, node: FlatMapped, context: Context, outer: State, inner: State) -> None:
        self._node, self._context = node, context._replace(order_log=None)
        self._inner = Inner(_itself, (), node.seed, (), node.label, {})
        self._before, self._state = fixed(outer), inner
        self._recipes: dict[tuple[Any, ...], _Recipe | None] = {}

    def finished(self, block: Block) -> Block:
        """Return rows that each stand for a whole window or an error, given the windows' positions."""
        outer = block.positions
        self._before = outer.mark(len(block) - 1)
        return block.at(Positions.of(lambda row: [outer.after(row), None], len(block)))

    def rows(self, windows: Windows) -> Iterator[Block]:
        if len(self._recipes) > _MOST_RECIPES:
            self._recipes.clear()
        keys = np.zeros_like(windows.sizes) if windows.keys is None else windows.keys
        ranks = np.unique(keys, return_inverse=True)[1] * (windows.sizes.max() + 1) + windows.sizes
        _, firsts, kinds = np.unique(ranks, return_index=True, return_inverse=True)
        recipes, results = [], {}
        for first in firsts.tolist():
            kind = int(keys[first]), int(windows.sizes[first]), windows.rows.structure
            if kind not in self._recipes:
                results[first], self._recipes[kind] = self._call(windows.take(np.array([first])))
            recipes.append(self._recipes[kind])
        numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys([None, *recipes]))}
        owners = np.array([numbers[recipe] for recipe in recipes])[kinds]
        for run in np.split(np.arange(len(owners)), np.flatnonzero(np.diff(owners > 0)) + 1):
            if block := self._batches(windows, run, owners, list(numbers)):
                yield block
                continue
            for number in run.tolist():
                if block := self._batches(windows, np.array([number]), owners, list(numbers)):
                    yield block
                else:
                    yield from self._read(windows.take(np.array([number])), results.pop(number, None))

    def _batches(self, windows: Windows, run: Indices, owners: Indices, recipes: list[Any]) -> Block | None:
        """Return the batch of each window in the run, if all have a recipe and rows that go together."""
        if not owners[run[0]]:
            return None
        try:
            block = rows_by_owner(
                owners[run], run, lambda n, own: recipes[n].made(self._context, windows.take(own))
            )
        except BadRow:
            return None
        return self.finished(block.at(windows.positions.take(run)))

    def _call(self, window: Windows) -> tuple[Any, _Recipe | None]:
        """Return the function's dataset or error for one window, and its recipe if it has one."""
        node, reads = self._node, list[None]()
        (row,) = window.datasets(node.wrap, node.static, reads, by_field=window.keys is None).rows()
        arguments = (window.keys[0], row) if window.keys is not None else row if type(row) is tuple else (row,)
        (result,) = call_each(node.function, [arguments], _itself, node.label)
        return result, None if reads else _recipe(getattr(result, "plan", None), reads)

    def _read(self, window: Windows, result: Any) -> Iterator[Block]:
        result = self._call(window)[0] if result is None else result
        row = Input(0, result if isinstance(result, RowError) else (result,), window.origins[0])
        state, self._state = self._state, None
        with closing(self._inner.stream(self._context, row, state)) as blocks:
            for block in blocks:
                yield block.at(_inner_positions(self._before, block.positions, len(block)))
        self._before = window.positions.mark(0)


def _inner_positions(before: LazyState, inner: Positions, count: int) -> Positions:
    return Positions.of(lambda row: [before(), inner.after(row)], count)


def _itself(value: Any) -> Any:
    return value
