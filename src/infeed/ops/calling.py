"""The one loop in which users' functions are called."""

import threading
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any

from infeed.block.block import Block
from infeed.block.faults import Fault
from infeed.block.structure import MIXED
from infeed.plan import sizing

# The loop gives up the rest of a block after this many times the time that a block should take.
_PATIENCE = 8


class _Clock(threading.local):
    """This thread's time inside the loop. Unlike the time around it, waiting for the GIL hardly adds to it."""

    seconds = 0.0


IN_FUNCTIONS = _Clock()


def arguments_of(block: Block) -> Iterable[tuple[Any, ...]]:
    """The arguments for each row of a fault-free block: a plain tuple is unpacked."""
    rows = block.rows()
    if block.structure == MIXED:
        return [row if type(row) is tuple else (row,) for row in rows]
    return rows if block.structure.kind is tuple else zip(rows)


def call_each(
    function: Callable[..., Any], arguments: Iterable[tuple[Any, ...]], take: Callable[[Any], Any], stage: str
) -> list[Any]:
    """`take(function(*each))`, or a `Fault`, for as many arguments as there is time for, and at least one."""
    results: list[Any] = []
    append, now = results.append, perf_counter
    start = now()
    deadline = start + _PATIENCE * sizing.BLOCK_SECONDS
    for each in arguments:
        try:
            append(take(function(*each)))
        except Exception as error:
            append(Fault(error, stage))
        if now() > deadline:
            break
    IN_FUNCTIONS.seconds += now() - start
    return results
