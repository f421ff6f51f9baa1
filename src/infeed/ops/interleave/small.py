"""Small inner datasets that only pick and map numbers or rows in memory. They need no stream."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from time import perf_counter

import numpy as np

from infeed.block.arrays import Indices, counting
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.hashing import hash_each
from infeed.block.origins import KEY, new_origins
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.structure import LEAF
from infeed.ops.combine.repeat import Repeat
from infeed.ops.map.draws import Draws
from infeed.ops.map.map import Map
from infeed.ops.select.counting import Skip, Take
from infeed.ops.sources.range import Range
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.stream import Stream

MOST_ROWS = 256
_MOST_SECONDS = 0.05

# Does what `fetched` does for other kinds of plans, as many of the first as it can. Its last argument runs
# plan i in the usual way.
FetchMany = Callable[[Sequence[Node | RowError], Indices, Callable[[int], Stream]], list[Block | None]]


def without_maps(plan: Node | RowError) -> tuple[Node | RowError, list[Map]]:
    """Return what lies under the plan's last sequential maps, and those in the order in which they run."""
    maps: list[Map] = []
    while type(plan) is Map and plan.parallelism is None and plan.executor is None:
        maps.insert(0, plan)
        plan = plan.input
    return plan, maps


def mapped(
    context: Context, first_number: int, blocks: Sequence[Block | None], maps: Sequence[Sequence[Map]]
) -> list[Block | None]:
    """Return the first blocks after their maps: as many as are quick, light and free of errors and draws.

    `first_number` is the `draw_number` of an inner dataset's first map.
    """
    if not (depth := max(map(len, maps), default=0)):
        return list(blocks)
    stages = [Draws.of(context, first_number + place) for place in range(depth)]
    if any(draws.used or draws.suspects or not draws.rows for draws in stages):
        return []
    inside = context._replace(numpy=False, group_rows=0)
    done, look = stages[0].watched(lambda: list(_each_mapped(inside, blocks, maps)))
    for draws in stages:
        draws.suspect(look)
    return [] if look.moved else done


def _each_mapped(
    context: Context, blocks: Sequence[Block | None], maps: Sequence[Sequence[Map]]
) -> Iterator[Block | None]:
    room, deadline = context.block_bytes, perf_counter() + _MOST_SECONDS
    for block, stages in zip(blocks, maps, strict=True):
        if block is not None:
            rows = block
            for stage in stages:
                block = stage.step(context)(block)
                if len(block) < len(rows) or block.row_errors:
                    return
            block, room = block.at(rows.positions), room - block.nbytes
        yield block
        if room < 0 or perf_counter() > deadline:
            return


def is_small(plan: Node | RowError) -> bool:
    if type(plan) is Range:
        return plan.cardinality <= MOST_ROWS and abs(plan.values.start) + abs(plan.values.step) < 2**62
    if isinstance(plan, RowError) or not (plan.indexable and plan.seekable and plan.cardinality <= MOST_ROWS):
        return False
    return all(
        isinstance(node, Range | TensorSlices | Repeat | Take | Skip) and not node.files for node in plan.walk()
    )


def _state_after(plan: Node, rows: int) -> State:
    return [plan.state_at(rows), 0, 0]


def fetched(context: Context, plans: Sequence[Node], keys: Indices) -> list[Block | None]:
    """Return each plan's rows, or None if it has none. `keys` are those of the outer rows' origins."""
    pass_keys = hash_each(keys)
    ranges = [plan for plan in plans if type(plan) is Range and plan.dtype is np.int64]
    if len(ranges) == len(plans):
        return _ranges(context, ranges, pass_keys)
    blocks: list[Block | None] = []
    for plan, pass_key in zip(plans, pass_keys.tolist(), strict=True):
        count = plan.cardinality
        block = plan.index(context._replace(pass_key=pass_key))(np.arange(count)) if count else None
        blocks.append(block and block.at(Positions.of(partial(_state_after, plan), count, 1)))
    return blocks


def _ranges(context: Context, plans: Sequence[Range], pass_keys: Indices) -> list[Block | None]:
    sizes, firsts, steps = np.array(
        [(each.cardinality, each.values.start, each.values.step) for each in plans]
    ).T
    records = counting(sizes)
    values = firsts.repeat(sizes) + records * steps.repeat(sizes)
    origins = new_origins(context.label(Range.source), records, 0)
    origins[:, KEY] += pass_keys.repeat(sizes)
    # A range's state is the same whatever its numbers.
    state_after, ends = partial(_state_after, plans[0]), sizes.cumsum().tolist()
    positions = {size: Positions.of(state_after, size, 1) for size in set(sizes.tolist())}
    return [
        Block(LEAF, [Dense(values[a:b])], origins[a:b], positions[b - a], None, 8 * (b - a)) if a < b else None
        for a, b in pairwise([0, *ends])
    ]
