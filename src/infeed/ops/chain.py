"""Fused one-to-one stages, as one function that can be sent to another process."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter, thread_time

from infeed.block.block import Block
from infeed.ops.calling import IN_FUNCTIONS

# Takes a fault-free block. Returns the results for its first rows: all of them, unless time ran out.
# The caller restores the positions, and locates the new faults.
Step = Callable[[Block], Block]


@dataclass
class Outcome:
    """`block` has the first rows' results; `rest` has the other rows in order, each with its next step."""

    block: Block
    rest: list[tuple[Block, int]]
    step_seconds: list[float]
    largest_row_bytes: float
    cpu_seconds: float
    function_seconds: float


@dataclass(frozen=True)
class Chain:
    steps: Sequence[Step]
    labels: Sequence[str]

    def __call__(self, work: tuple[Block, int]) -> Outcome:
        block, first = work
        rest: list[tuple[Block, int]] = []
        seconds = [0.0] * len(self.steps)
        row_bytes = block.nbytes / len(block)
        cpu, in_functions = thread_time(), IN_FUNCTIONS.seconds
        for index in range(first, len(self.steps)):
            start = perf_counter()
            result = _around_faults(self.steps[index], block)
            seconds[index] = perf_counter() - start
            if len(result) < len(block):
                rest.insert(0, (block.slice(len(result), len(block)), index))
            block = result
            row_bytes = max(row_bytes, block.nbytes / len(block))
        return Outcome(
            block, rest, seconds, row_bytes, thread_time() - cpu, IN_FUNCTIONS.seconds - in_functions
        )


def _around_faults(step: Step, block: Block) -> Block:
    """Run a step on the good rows, and leave the poison rows in their places."""
    if block.faults is None:
        return step(block)
    places = (~block.faults.astype(bool)).nonzero()[0]
    if not len(places):
        return block
    result = step(block.take(places))
    count = len(block) if len(result) == len(places) else int(places[len(result)])
    faults = {index: fault for index, fault in block.fault_map().items() if index < count}
    faults |= {int(places[index]): fault for index, fault in result.fault_map().items()}
    good = result.without_faults()
    return Block.around_faults(good.values if len(good) else None, faults, block.origins[:count])
