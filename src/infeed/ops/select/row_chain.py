"""A very long run of sequential maps and filters, in one loop, since nested streams would exhaust the stack."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import numpy as np

from infeed.block.block import Block
from infeed.block.positions import NO_POSITIONS, State
from infeed.ops.map.chain_runner import in_turn
from infeed.ops.map.node import MapNode
from infeed.ops.select.filter import Filter
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Operator, Properties
from infeed.plan.stream import Stream
from infeed.plan.watermark import watermark_of
from infeed.runtime.threads.task_queue import Task


class RowChain(Operator):
    """Runs its `stages` in order. None keeps a state, so the state is the input's."""

    kind = "maps and filters"

    stages: tuple[MapNode | Filter, ...]

    def properties(self) -> Properties:
        last = self.stages[-1] if self.stages else self.input
        return Properties(last.cardinality, last.batch_size, last.is_shardable, last.indexable, last.seekable)

    def hints(self) -> dict[str, Any]:
        return {"stages": len(self.stages)}

    def index(self, context: Context) -> Fetch:
        fetch, run = self.input.index(context), self._function(context)
        return lambda indices: Block.join(list(run(fetch(indices))))

    def stream(self, context: Context, state: State) -> Stream:
        ids, gaps = [stage.id for stage in self.stages], watermark_of(state)
        if gaps is not None and gaps in ids:
            # The state is from a run in which a parallel map followed one of these filters.
            cut = ids.index(gaps) + 1
            below = self.replace(stages=self.stages[:cut], id=gaps)
            source, run = below, self.replace(stages=self.stages[cut:])._function(context)
        else:
            source, run = cast(RowChain, self.input), self._function(context)
        with context.open(source, state, drops=True) as reader:
            for block in reader:
                yield from run(block)

    def _function(self, context: Context) -> Callable[[Block], Iterator[Block]]:
        steps = [
            _step(stage, context._replace(metrics=context.metrics.input(number, stage.label), numpy=False))
            for number, stage in enumerate(self.stages)
        ]

        def run(block: Block) -> Iterator[Block]:
            # One more column of the origins finds each row's position at the end.
            numbered = block.with_origins(np.column_stack([block.origins, np.arange(len(block))]))
            stack = [iter([numbered])]
            while stack:
                rows = next(filter(None, stack[-1]), None)
                if rows is None:
                    stack.pop()
                elif len(stack) <= len(steps):
                    stack.append(steps[len(stack) - 1]([rows.at(NO_POSITIONS)]))
                else:
                    positions = block.positions.take(rows.origins[:, -1].copy())
                    yield rows.with_origins(rows.origins[:, :-1].copy()).at(positions)

        return run


def _step(stage: MapNode | Filter, context: Context) -> Callable[[Iterable[Block]], Iterator[Block]]:
    if isinstance(stage, Filter):
        return stage.selector(context)
    runner = stage.runner(context)
    return lambda blocks: (task.block for task in in_turn(runner, (Task(block) for block in blocks)))
