"""One worker's steps, as it sees them before any agreement with the others."""

import copy
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from infeed.block.block import Block
from infeed.block.positions import LazyState, State
from infeed.execution.execution import split_at_errors
from infeed.ops.batch.collate import ByFunction
from infeed.ops.sharding.layout import COUNT, DIGEST, Layout
from infeed.ops.sharding.replicas import CollateReplicas
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.planner.rules.sharding import counting_only


@dataclass(slots=True)
class LocalStep:
    """For each replica a batch, its real rows and all its rows. `count` spans the layout's workers."""

    batches: tuple[Any, ...]
    real: list[int]
    rows: list[int]
    count: int
    digest: int
    mark: LazyState
    # The positions of all the shards at some earlier step, packed.
    snapshot: str = ""


@dataclass(frozen=True)
class LocalSteps:
    """`plan` gives steps. If they are for one replica each, `per_step` of them in a row make a step here."""

    plan: Node
    layout: Layout
    per_step: int = 1
    # Whether the steps get masks, which must fit their batches.
    masked: bool = False

    @cached_property
    def _checks_rows(self) -> bool:
        collates = [node.collate for node in self.plan.walk() if isinstance(node, CollateReplicas)]
        return self.masked and any(isinstance(collate, ByFunction) for collate in collates)

    def read(self, context: Context, state: State) -> Generator[list[LocalStep], None, None]:
        """Some steps at a time. A failed step is raised, after those before it."""
        held: list[LocalStep] = []
        with context.open(self.plan, state) as reader:
            for block in (part for whole in reader for part in split_at_errors(whole)):
                if self.per_step == 1:
                    yield self.steps(block)
                    continue
                held += self.steps(block)
                if whole := len(held) - len(held) % self.per_step:
                    yield [_joined(held[i : i + self.per_step]) for i in range(0, whole, self.per_step)]
                    held = held[whole:]
        if held:
            yield [_joined([*held, *(emptied(held[-1]) for _ in range(self.per_step - len(held)))])]

    def steps(self, block: Block) -> list[LocalStep]:
        """Return the steps in a block of `plan`, or raise its error if it is an error row."""
        for row_error in block.error_map().values():
            raise row_error.release()
        counts, digests = block.origins[:, COUNT].tolist(), block.origins[:, DIGEST].tolist()
        real, rows = self.layout.all_pieces(counts)
        marks = map(block.positions.mark, range(len(block)))
        steps = list(map(LocalStep, block.rows(), real, rows, counts, digests, marks))
        for step in steps if self._checks_rows else ():
            for batch, given in zip(step.batches, step.rows, strict=True):
                _check_rows(batch, given)
        return steps

    def state_after(self, context: Context, state: State, steps: int) -> State:
        """Return the state that is this many steps after `state`, found without making their batches."""
        wanted = steps * self.per_step
        if state is None and self.plan.seekable:
            return self.plan.state_at(wanted)
        with context._replace(requires_determinism=True).open(
            counting_only(self.plan), state, "seek"
        ) as reader:
            while wanted and (block := reader.read(wanted)):
                wanted -= len(block)
            return reader.mark()


def _shapes(batch: Any, given: int) -> Iterator[tuple[int, ...]]:
    """The first two axes of a batch's arrays, and the lengths of those lists that may have an item a row."""
    if isinstance(batch, Mapping):
        batch = batch.values()
    elif not isinstance(batch, list | tuple):
        yield tuple(getattr(batch, "shape", ()))[:2]
        return
    elif len(batch) == given or (
        isinstance(batch, list) and all(isinstance(x, str | bytes | int | float) for x in batch)
    ):
        yield (len(batch),)
        return
    for part in batch:
        yield from _shapes(part, given)


def _check_rows(batch: Any, given: int) -> None:
    """Raise if a `collate_fn` has left rows out. It may put them on axis 1, or join them into one sequence."""
    shapes = list(filter(None, _shapes(batch, given)))
    if len({shape[0] for shape in shapes}) != 1 or (rows := shapes[0][0]) >= given:
        return
    if not any(given in shape for shape in shapes) and (rows != 1 or any(len(shape) == 1 for shape in shapes)):
        raise ValueError(
            f"collate_fn made a batch of {rows} rows from {given}, so step.mask and step.count would be wrong. "
            "Drop rows with filter or ignore_errors before batching, or take bare batches from loader.batches()"
        )


def emptied(step: LocalStep, mark: LazyState | None = None) -> LocalStep:
    """A copy in which no row is real."""
    return LocalStep(copy.deepcopy(step.batches), [0] * len(step.real), step.rows, 0, 0, mark or step.mark)


def _joined(steps: list[LocalStep]) -> LocalStep:
    """Steps for one replica each, as one."""
    real, rows = [step.real[0] for step in steps], [step.rows[0] for step in steps]
    return LocalStep(tuple(step.batches[0] for step in steps), real, rows, sum(real), 0, steps[-1].mark)
