"""The one loop in which users' functions are called."""

import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from time import perf_counter
from typing import Any, Self

from infeed.block.block import Block
from infeed.block.results import BatchCapacity, Results, Take
from infeed.block.row_errors import RowError
from infeed.block.structure import MIXED
from infeed.plan import sizing
from infeed.plan.context import Context

Arguments = Iterable[tuple[Any, ...]]
# The loop gives up the rest of a block after this many times the time that a block should take.
_PATIENCE = 8


class _Clock(threading.local):
    """This thread's time inside the loop. Unlike the time around it, waiting for the GIL hardly adds to it."""

    seconds = 0.0


class _BeforeRow(threading.local):
    """What seeds the global generators for a row, given its number in the block, while a step needs that."""

    call: Callable[[int], None] | None = None


IN_FUNCTIONS, BEFORE_ROW = _Clock(), _BeforeRow()


def arguments_of(block: Block) -> Arguments:
    """The arguments for each row of a fault-free block: a plain tuple is unpacked."""
    rows = block.each_row()
    if block.structure == MIXED:
        return [row if type(row) is tuple else (row,) for row in rows]
    return rows if block.structure.kind is tuple else zip(rows)


def _announced(arguments: Arguments, before_row: Callable[[int], None]) -> Iterator[tuple[Any, ...]]:
    for row, each in enumerate(arguments):
        before_row(row)
        # A dataset that the function reads has rows of its own.
        BEFORE_ROW.call = None
        yield each


def _values(function: Callable[..., Any], arguments: Arguments) -> Iterator[Any]:
    # `starmap` is quicker, but would take a StopIteration for its own end. A list's methods raise none.
    if type(getattr(function, "__self__", None)) in (list, tuple):
        return starmap(function, arguments)
    return (function(*each) for each in arguments)


def _call(function: Callable[..., Any], arguments: Arguments, results: Results, stage: str) -> None:
    remaining, start = iter(arguments), perf_counter()
    if before_row := BEFORE_ROW.call:
        remaining = _announced(remaining, before_row)
    deadline = start + _PATIENCE * sizing.BLOCK_SECONDS
    while True:
        try:
            results.extend(_values(function, remaining), deadline)
            break
        except Exception as error:
            results.append(RowError(error, stage))
        if perf_counter() > deadline:
            break
    IN_FUNCTIONS.seconds += perf_counter() - start


def call_each(function: Callable[..., Any], arguments: Arguments, take: Take, stage: str) -> list[Any]:
    """`take(function(*each))`, or a `RowError`, for as many arguments as time allows, and at least one."""
    results = Results(take, stage)
    _call(function, arguments, results, stage)
    return results.rows


@dataclass(frozen=True)
class EachRow:
    """A step that calls a function on each row."""

    function: Callable[..., Any]
    take: Take | None
    stage: str
    room: BatchCapacity

    @classmethod
    def within(cls, context: Context, function: Any, take: Take | None, stage: str, **more: Any) -> Self:
        return cls(function, take, stage, context.room, **more)

    def __call__(self, block: Block) -> Block:
        return self.on(arguments_of(block), block)

    def on(self, arguments: Arguments, block: Block) -> Block:
        results = Results(self.take, self.stage, given=block)
        results.expect(len(block), self.room)
        _call(self.function, arguments, results, self.stage)
        return results.block(block.origins)
