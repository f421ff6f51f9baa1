"""Rows from whichever open inner datasets have some ready.

A later stage, such as a shuffle, may resume by reading these rows again, and must then meet them in the
same order. So a state also holds the order of the reads made after it, and a restore follows that first.
The order log has that order for the states from before this stream.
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
    """One block: for each input, its number and the span of turns that it takes. Linked to the next block."""

    __slots__ = ("next", "shares")

    def __init__(self, shares: list[list[int]]) -> None:
        self.shares = shares
        self.next: _Choice | None = None


def _order_after(choice: _Choice) -> ReadOrder:
    order, later = [], choice.next
    while later:
        order.append(later.shares)
        later = later.next
    return order


def _first_choice(context: Context, state: State) -> _Choice:
    """An empty choice, followed by those that a saved state dictates."""
    first = _Choice([])

    def begin(order: ReadOrder | None) -> Callable[[], ReadOrder]:
        last = first
        for shares in order or (state["script"] if state else ()):
            last.next = _Choice(shares)
            last = last.next
        return partial(_order_after, first)

    if context.order_log and context.replayed:
        context.order_log.record(context.pass_key, begin)
    else:
        begin(None)
    return first


def merge_as_ready(
    context: Context, open_inputs: OpenInputs, cycle_length: int, block_length: int, state: State
) -> Stream:
    """Yield the open inputs' rows as they become ready, after any reads that `state` dictates."""
    opened, open_inputs.restored = open_inputs.restored, {}
    last = _first_choice(context, state)
    # A state may go on where choices must repeat, as on several workers. Waiting for every input does that.
    waits = context.requires_determinism or (context.replayed and not context.order_log)
    input_ended = False
    while True:
        for each in list(opened.values()):
            if not each.available and (waits or each.buffer.ready) and not open_inputs.refill(each):
                del opened[each.number]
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
            ready = [each for each in opened.values() if each.available]
            if not ready:
                wants_input = not input_ended and len(opened) < cycle_length
                if not opened and not wants_input:
                    return
                buffers = [each.buffer for each in opened.values()]
                open_inputs.prefetcher.wait_for_any(buffers + [open_inputs.input] * wants_input)
                continue
            last.next = _Choice(_equal_shares(ready, block_length, open_inputs.block_bytes))
        last = last.next
        yield _block(last, opened, open_inputs.next, block_length)


def _equal_shares(ready: list[OpenInput], block_length: int, block_bytes: int) -> list[list[int]]:
    by_bytes = block_bytes // max(sum(each.row_bytes for each in ready), 1)
    share = min(min(each.available for each in ready), sizing.BLOCK_ROWS // len(ready), by_bytes)
    share = max(share - share % block_length, min(block_length, sizing.BLOCK_ROWS))
    return [[each.number, 0, min(share, each.available)] for each in ready]


def _fixed_shares(open_inputs: OpenInputs, opened: dict[int, OpenInput]) -> list[list[int]]:
    for open_input in opened.values():
        while open_input.available < _FIXED_SHARE and open_inputs.refill(open_input):
            pass
    counts = [(number, min(_FIXED_SHARE, each.available)) for number, each in sorted(opened.items())]
    return [[number, 0, count] for number, count in counts if count]


def _wait_for(choice: _Choice, open_inputs: OpenInputs, opened: dict[int, OpenInput]) -> None:
    for number, start, stop in choice.shares:
        while open_inputs.next <= number and (open_input := open_inputs.open()):
            opened[open_input.number] = open_input
        while number not in opened or opened[number].available < stop - start:
            if number not in opened or not open_inputs.refill(opened[number]):
                raise ValueError(f"the state does not fit the data: input {number} ends earlier than it did")


def _block(choice: _Choice, opened: dict[int, OpenInput], following: int, block_length: int) -> Block:
    snapshots = [each.snapshot() for each in opened.values()]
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
        order = ([rest] if rest else []) + _order_after(choice)
        return {**merged.state(given, snapshots, following), "script": order}

    return merged.block(state_after)
