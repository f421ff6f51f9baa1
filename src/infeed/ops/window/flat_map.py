"""Turning each window into a dataset with a user's function, and reading those one after another.

The function is pure. So if it draws no random number and does not look at a window's rows, it would make the
same plan of every window with that key, size and nesting. Where that plan has a `Recipe`, those windows need no
call.

The state is the windows' state, and the place in the next window's dataset: a number of rows under a recipe,
and otherwise that dataset's state.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import field
from typing import Any, cast

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block, rows_by_owner
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec
from infeed.block.stacking import BadRow
from infeed.ops.interleave.inner import Inner, Input, Outer
from infeed.ops.map.calling import IN_FUNCTIONS
from infeed.ops.map.draws import Draws
from infeed.ops.window.recipes import Recipe, recipe_of
from infeed.ops.window.sliding import Window
from infeed.ops.window.windows import WindowRows, Windows, WindowStream, Wrap
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, SpecUnknown, function_name
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream

_MOST_RECIPES = 1 << 14


class FlatMapped(Operator):
    """A subclass provides `windows`. With keys, the function gets a key and one dataset for each window."""

    depth_weight = 3

    function: Callable[..., Any]
    wrap: Wrap
    # The input's spec, if the plan tells it.
    static: Spec | None
    # Unseeded operators in the function's datasets draw on this.
    seed: AutoSeed = field(default_factory=AutoSeed)
    outer_seeds: frozenset[Any] = frozenset()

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
                    yield reading.at_ends(item, item.positions, np.ones(1, np.int64))
                    continue
                for windows in item.alike() if item.keys is None else [item]:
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
        self._node, self._context = node, context._replace(order_log=None, numpy=False, group_rows=0)
        self._inner = Inner(
            node.function, (), node.seed, (), node.label, {}, Outer(node.draw_number, node.outer_seeds)
        )
        # The state before the next window, and within it.
        self._before, self._state = fixed(outer), inner
        self._recipes: dict[tuple[Any, ...], Recipe | None] = {}
        # Counts windows, not rows.
        self._sizer = context.sizer()

    def at_ends(self, block: Block, outer: Positions, lengths: Indices) -> Block:
        """Give positions to the rows of whole windows, which have these lengths and positions."""
        before, self._before = self._before, outer.mark(len(lengths) - 1)
        return block.at(_counted_positions(before, outer, lengths))

    def rows(self, windows: Windows) -> Iterator[Block]:
        if len(self._recipes) > _MOST_RECIPES:
            self._recipes.clear()
        keys = np.zeros_like(windows.sizes) if windows.keys is None else windows.keys
        ranks = np.unique(keys, return_inverse=True)[1] * (windows.sizes.max() + 1) + windows.sizes
        _, firsts, kinds = np.unique(ranks, return_index=True, return_inverse=True)
        found, results = [], {}
        for first in firsts.tolist():
            kind = int(keys[first]), int(windows.sizes[first]), windows.rows.structure
            if kind not in self._recipes:
                result, self._recipes[kind] = self._call(windows.take(np.array([first])))
                if self._recipes[kind] is None:
                    results[first] = result
            found.append(self._recipes[kind])
        numbers = {recipe: number for number, recipe in enumerate(dict.fromkeys([None, *found]))}
        owners, recipes = np.array([numbers[recipe] for recipe in found])[kinds], list(numbers)
        done = 0
        while done < len(owners):
            # A window that was begun without its recipe, because of a passing fault, goes on in that way.
            by_recipe = owners[done] and isinstance(self._state, int | None)
            own = owners[done : done + (self._sizer.rows if by_recipe else 1)]
            own = own[: own.argmin()] if by_recipe and not own.all() else own
            some = windows.take(np.arange(done, done + len(own)))
            if by_recipe and (block := self._by_recipes(some, own, recipes)) is not None:
                yield block
            elif len(own) == 1:
                yield from self._read(some, results.pop(done, None))
            else:
                continue
            done += len(own)

    def _by_recipes(self, windows: Windows, owners: Indices, recipes: list[Any]) -> Block | None:
        """Return the rows of window i under `recipes[owners[i]]`, for each i; or None if any fails."""
        lengths = np.array([recipe.length if recipe else 0 for recipe in recipes])[owners]

        def made(owner: int, rows_windows: Indices) -> Block:
            recipe: Recipe = recipes[owner]
            return recipe.rows(self._context, windows.take(rows_windows[:: recipe.length]).field_rows)

        seconds = IN_FUNCTIONS.seconds
        try:
            block = rows_by_owner(owners.repeat(lengths), np.arange(len(owners)).repeat(lengths), made)
        except BadRow:
            self._sizer.rows = 1
            return None
        self._sizer.update(len(owners), block.nbytes, IN_FUNCTIONS.seconds - seconds)
        given, self._state = self._state or 0, None
        return self.at_ends(block, windows.positions, lengths).slice(given, len(block))

    def _call(self, window: Windows) -> tuple[Input, Recipe | None]:
        """Return one window with the plan that the function makes of it, and the plan's recipe if any."""
        node, context, reads = self._node, self._context, list[None]()
        (value,) = window.datasets(node.wrap, node.static, reads, by_field=window.keys is None).rows()
        row = Input.of(0, value if window.keys is None else (window.keys[0], value), window.origins[0])
        (plan,) = self._inner.plans(context, [row])
        row = row._replace(plan=plan)
        if isinstance(plan, RowError) or reads or Draws.of(context, node.draw_number).used:
            return row, None

        def source_of(rows: WindowRows) -> Recipe | None:
            return Recipe(rows.leaf, rows.cardinality) if rows.reads is reads else None

        if (recipe := recipe_of(plan, source_of)) and any(each.user_function for each in plan.walk()):
            # The planner numbers the functions, and their draws depend on that.
            recipe = recipe_of(cast(Node, context.planner(plan, self._inner.outer)), source_of)
        return row, recipe

    def _read(self, window: Windows, row: Input | None) -> Iterator[Block]:
        row = row or self._call(window)[0]
        state, self._state = self._state, None
        state = [None, state, 0] if isinstance(state, int) else state
        with closing(self._inner.stream(self._context, row, state)) as blocks:
            for block in blocks:
                yield block.at(_inner_positions(self._before, block.positions, len(block)))
        self._before = window.positions.mark(0)


def _counted_positions(before: LazyState, outer: Positions, lengths: Indices) -> Positions:
    ends = lengths.cumsum()

    def state_after(given: int) -> State:
        whole = int(ends.searchsorted(given, "right"))
        return [outer.after(whole - 1), (given - int(ends[whole - 1])) or None] if whole else [before(), given]

    return Positions.of(state_after, int(ends[-1]), 1)


def _inner_positions(before: LazyState, inner: Positions, count: int) -> Positions:
    return Positions.of(lambda row: [before(), inner.after(row)], count)
