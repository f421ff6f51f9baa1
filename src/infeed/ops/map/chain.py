"""Fused one-to-one stages, as one function that can be sent to another process."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, thread_time
from typing import NamedTuple

from infeed.block.block import Block
from infeed.ops.map.calling import IN_FUNCTIONS
from infeed.plan.metrics import stamp

# Takes a fault-free block. Returns the results for its first rows: all of them, unless time ran out.
# The caller restores the positions, and locates the new faults.
BlockFunction = Callable[[Block], Block]


class _Task(threading.local):
    """`start` numbers the first row of this thread's task in its stream. It must not affect any row."""

    start = 0


TASK = _Task()


class Cost(NamedTuple):
    """What one step took and gave."""

    step: int
    seconds: float
    cpu_seconds: float
    rows: int
    nbytes: int


@dataclass
class Outcome:
    """`block` has the first rows' results; `rest` has the other rows in order, each with its next step."""

    block: Block
    rest: list[tuple[Block, int]]
    costs: list[Cost]
    largest_row_bytes: float
    function_seconds: float
    began: tuple[str, float]


@dataclass
class Chain:
    steps: Sequence[BlockFunction]
    labels: Sequence[str]
    # Asking for a thread's CPU time invites the scheduler to switch while it holds the GIL.
    measures_cpu: bool = True

    def __call__(self, work: tuple[Block, int]) -> Outcome:
        block, first = work
        rest: list[tuple[Block, int]] = []
        costs = []
        row_bytes = block.nbytes / len(block)
        cpu_time = thread_time if self.measures_cpu else perf_counter
        began, in_functions = stamp(), IN_FUNCTIONS.seconds
        for index in range(first, len(self.steps)):
            cpu, start = cpu_time(), perf_counter()
            result = _around_errors(self.steps[index], block)
            costs.append(Cost(index, perf_counter() - start, cpu_time() - cpu, len(result), result.nbytes))
            if len(result) < len(block):
                rest.insert(0, (block.slice(len(result), len(block)), index))
            block = result
            row_bytes = max(row_bytes, block.nbytes / len(block))
        return Outcome(block, rest, costs, row_bytes, IN_FUNCTIONS.seconds - in_functions, began)


def _around_errors(step: BlockFunction, block: Block) -> Block:
    """Run a step on the good rows, and leave the error rows in their places."""
    if block.row_errors is None:
        return step(block)
    places = block.good_rows()
    if not len(places):
        return block
    result = step(block.take(places))
    count = len(block) if len(result) == len(places) else int(places[len(result)])
    row_errors = {index: row_error for index, row_error in block.error_map().items() if index < count}
    row_errors |= {int(places[index]): row_error for index, row_error in result.error_map().items()}
    good = result.without_errors()
    return Block.around_errors(good.values if len(good) else None, row_errors, block.origins[:count])
