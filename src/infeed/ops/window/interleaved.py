"""Inner datasets that only pick, stack and zip the rows of windows. Those that are alike run together."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.stacking import BadRow
from infeed.block.structure import Structure
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import Stack
from infeed.ops.combine.zip import Zip
from infeed.ops.interleave.small import MOST_ROWS
from infeed.ops.select.counting import Shard, Skip, Take
from infeed.ops.window.recipes import Recipe, recipe_of
from infeed.ops.window.windows import WindowRows, Windows
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.stream import Stream

_MOST_RECIPES = 256
# An empty dataset of only these stages need not run, since it can raise nothing.
_SILENT = WindowRows, Take, Skip, Shard, Batch, Zip


class WindowDatasets:
    """A `FetchMany` for such datasets. Their states follow from the recipe, so one stream shows them all."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._positions: dict[Recipe, Positions] = {}

    def __call__(
        self, plans: Sequence[Node | RowError], keys: Indices, stream: Callable[[int], Stream]
    ) -> list[Block | None]:
        alike: dict[tuple[Recipe, *tuple[Structure, ...]], dict[int, list[WindowRows]]] = defaultdict(dict)
        blocks: list[Block | None] = []
        room = self._context.block_bytes
        for index, plan in enumerate(plans):
            if isinstance(plan, RowError) or plan.cardinality > MOST_ROWS:
                break
            sources: list[WindowRows] = []
            if recipe := recipe_of(plan, partial(_numbered, sources)):
                if (room := room - sum([source.rows.nbytes for source in sources])) < 0:
                    break
                alike[recipe, *[source.rows.structure for source in sources]][index] = sources
            elif plan.cardinality or not all(type(node) in _SILENT for node in plan.walk()):
                break
            blocks.append(None)
        for (recipe, *_), members in alike.items():
            indices = list(members)
            if not _is_plain(recipe):
                return []
            try:
                rows = recipe.rows(self._context, partial(_source_rows, list(members.values()), keys[indices]))
            except BadRow:
                return []
            positions, length = self._learnt(recipe, partial(stream, indices[0])), recipe.length
            for index, start in zip(indices, range(0, len(rows), length), strict=True):
                columns = [column.slice(start, start + length) for column in rows.columns]
                blocks[index] = Block(rows.structure, columns, rows.origins[start : start + length], positions)
        return blocks

    def _learnt(self, recipe: Recipe, stream: Callable[[], Stream]) -> Positions:
        if recipe not in self._positions:
            if len(self._positions) > _MOST_RECIPES:
                self._positions.clear()
            states: list[State] = [
                block.positions.after(row) for block in stream() for row in range(len(block))
            ]
            self._positions[recipe] = Positions.of(states.__getitem__, len(states))
        return self._positions[recipe]


def _numbered(sources: list[WindowRows], source: WindowRows) -> Recipe:
    sources.append(source)
    return Recipe(len(sources) - 1, source.cardinality)


def _is_plain(recipe: Recipe) -> bool:
    """Whether it calls no function, and has no stage that is only ever equal to itself."""
    plain = type(recipe.step) in (int, range, Structure, Stack)
    return plain and all(map(_is_plain, recipe.inputs))


def _source_rows(members: Sequence[Sequence[WindowRows]], keys: Indices, number: int | None) -> Block:
    sources = [each[number or 0] for each in members]
    for source in sources:
        source.reads.append(None)
    parts = [
        source.rows if source.stride == 1 else source.rows.take(np.arange(0, len(source.rows), source.stride))
        for source in sources
    ]
    sizes = np.full(len(parts), sources[0].cardinality)
    return Windows(Block.join(parts), starts_of(sizes), sizes).field_rows(None, keys)
