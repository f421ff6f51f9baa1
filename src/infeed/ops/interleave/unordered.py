"""Rows from whichever open inner datasets have some ready.

A later stage, such as a shuffle, may resume by reading these rows again, and must then meet them in the
same order. So a state also holds the script of the choices made after it, and a restore follows that first.
The tape has that script for the states from before this stream.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from infeed.block.arrays import counting
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.interleave.open_inputs import Merged, OpenInput, OpenInputs
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.order_log import ReadOrder
from infeed.plan.stream import Stream

_FIXED_SHARE = 32


class _Choice:
    """One block: for each feed, its number and the span of turns that it takes. Linked to the next block."""

    __slots__ = ("next", "shares")

    def __init__(self, shares: list[list[int]]) -> None:
        self.shares = shares
        self.next: _Choice | None = None


def _script_after(choice: _Choice) -> ReadOrder:
    script, later = [], choice.next
    while later:
        script.append(later.shares)
        later = later.next
    return script


def _first_choice(context: Context, state: State) -> _Choice:
    """An empty choice, followed by those that a saved state dictates."""
    first = _Choice([])

    def begin(script: ReadOrder | None) -> Callable[[], ReadOrder]:
        last = first
        for shares in script or (state["script"] if state else ()):
            last.next = _Choice(shares)
            last = last.next
        return partial(_script_after, first)

    if context.order_log and context.replayed:
        context.order_log.record(context.pass_key, begin)
    else:
        begin(None)
    return first


def merge_as_ready(
    context: Context, open_inputs: OpenInputs, cycle_length: int, block_length: int, state: State
) -> Stream:
    opened, open_inputs.restored = open_inputs.restored, {}
    last = _first_choice(context, state)
    # A state may go on where choices must repeat, as on several workers. Waiting for every input does that.
    waits = context.requires_determinism or (context.replayed and not context.order_log)
    input_ended = False
    while True:
        for open_input in list(opened.values()):
            if (
                not open_input.available
                and (waits or open_input.buffered.ready)
                and not open_inputs.refill(open_input)
            ):
                del opened[open_input.number]
        if last.next:
            _wait_for(last.next, open_inputs, opened)
        else:
            while not input_ended and len(opened) < cycle_length and (waits or open_inputs.ready):
                new = open_inputs.open()
                input_ended = new is None
                opened |= {new.number: new} if new else {}
            if waits and (shares := _fixed_shares(open_inputs, opened)):
                last.next = _Choice(shares)
                continue
            ready = [open_input for open_input in opened.values() if open_input.available]
            if not ready:
                wants_input = not input_ended and len(opened) < cycle_length
                if not opened and not wants_input:
                    return
                open_inputs.prefetcher.wait_for_any(
                    [open_input.buffered for open_input in opened.values()] + [open_inputs.input] * wants_input
                )
                continue
            last.next = _Choice(_equal_shares(ready, block_length, open_inputs.block_bytes))
        last = last.next
        yield _block(last, opened, open_inputs.next, block_length)


def _equal_shares(ready: list[OpenInput], block_length: int, block_bytes: int) -> list[list[int]]:
    by_bytes = block_bytes // max(sum(open_input.row_bytes for open_input in ready), 1)
    share = min(min(open_input.available for open_input in ready), sizing.BLOCK_ROWS // len(ready), by_bytes)
    share = max(share - share % block_length, min(block_length, sizing.BLOCK_ROWS))
    return [[open_input.number, 0, min(share, open_input.available)] for open_input in ready]


def _fixed_shares(open_inputs: OpenInputs, opened: dict[int, OpenInput]) -> list[list[int]]:
    for open_input in opened.values():
        while open_input.available < _FIXED_SHARE and open_inputs.refill(open_input):
            pass
    return [
        [number, 0, min(_FIXED_SHARE, open_input.available)]
        for number, open_input in sorted(opened.items())
        if open_input.available
    ]


def _wait_for(choice: _Choice, open_inputs: OpenInputs, opened: dict[int, OpenInput]) -> None:
    for number, start, stop in choice.shares:
        while open_inputs.next <= number and (open_input := open_inputs.open()):
            opened[open_input.number] = open_input
        while number not in opened or opened[number].available < stop - start:
            if number not in opened or not open_inputs.refill(opened[number]):
                raise ValueError(f"the state does not fit the data: input {number} ends earlier than it did")


def _block(choice: _Choice, opened: dict[int, OpenInput], following: int, block_length: int) -> Block:
    snapshots = [open_input.snapshot() for open_input in opened.values()]
    for number, start, stop in choice.shares:
        opened[number].claim(stop - start)
    owners = None
    if len(choice.shares) > 1:
        _, starts, stops = np.array(choice.shares).T
        laps = (counting(stops - starts) + starts.repeat(stops - starts)) // block_length
        order = laps.astype(np.min_scalar_type(laps.max())).argsort(kind="stable")
        owners = np.arange(len(starts)).repeat(stops - starts)[order]
    merged = Merged([opened[number] for number, _, _ in choice.shares], owners)

    def state_after(row: int) -> State:
        given = merged.given(row)
        rest = [[n, start + given[n], stop] for n, start, stop in choice.shares if start + given[n] < stop]
        script = ([rest] if rest else []) + _script_after(choice)
        return {**merged.state(given, snapshots, following), "script": script}

    return merged.block(state_after)
