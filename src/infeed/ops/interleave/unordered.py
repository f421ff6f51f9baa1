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
from infeed.ops.interleave.open_inputs import Feed, Feeds, Merged
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.order_log import Script
from infeed.plan.stream import Stream

_FIXED_SHARE = 32


class _Choice:
    """One block: for each feed, its number and the span of turns that it takes. Linked to the next block."""

    __slots__ = ("next", "shares")

    def __init__(self, shares: list[list[int]]) -> None:
        self.shares = shares
        self.next: _Choice | None = None


def _script_after(choice: _Choice) -> Script:
    script, later = [], choice.next
    while later:
        script.append(later.shares)
        later = later.next
    return script


def _first_choice(context: Context, state: State) -> _Choice:
    """An empty choice, followed by those that a saved state dictates."""
    first = _Choice([])

    def begin(script: Script | None) -> Callable[[], Script]:
        last = first
        for shares in script or (state["script"] if state else ()):
            last.next = _Choice(shares)
            last = last.next
        return partial(_script_after, first)

    if context.tape and context.replayed:
        context.tape.record(context.salt, begin)
    else:
        begin(None)
    return first


def merge_as_ready(
    context: Context, feeds: Feeds, cycle_length: int, block_length: int, state: State
) -> Stream:
    opened, feeds.restored = feeds.restored, {}
    last = _first_choice(context, state)
    # A state may go on where choices must repeat, as on several workers. Waiting for every input does that.
    waits = context.partitioned or (context.replayed and not context.tape)
    input_ended = False
    while True:
        for feed in list(opened.values()):
            if not feed.available and (waits or feed.lane.ready) and not feeds.refill(feed):
                del opened[feed.number]
        if last.next:
            _wait_for(last.next, feeds, opened)
        else:
            while not input_ended and len(opened) < cycle_length and (waits or feeds.ready):
                new = feeds.open()
                input_ended = new is None
                opened |= {new.number: new} if new else {}
            if waits and (shares := _fixed_shares(feeds, opened)):
                last.next = _Choice(shares)
                continue
            ready = [feed for feed in opened.values() if feed.available]
            if not ready:
                wants_input = not input_ended and len(opened) < cycle_length
                if not opened and not wants_input:
                    return
                feeds.lanes.wait_for_any([feed.lane for feed in opened.values()] + [feeds.input] * wants_input)
                continue
            last.next = _Choice(_equal_shares(ready, block_length, feeds.block_bytes))
        last = last.next
        yield _block(last, opened, feeds.next, block_length)


def _equal_shares(ready: list[Feed], block_length: int, block_bytes: int) -> list[list[int]]:
    by_bytes = block_bytes // max(sum(feed.row_bytes for feed in ready), 1)
    share = min(min(feed.available for feed in ready), sizing.BLOCK_ROWS // len(ready), by_bytes)
    share = max(share - share % block_length, min(block_length, sizing.BLOCK_ROWS))
    return [[feed.number, 0, min(share, feed.available)] for feed in ready]


def _fixed_shares(feeds: Feeds, opened: dict[int, Feed]) -> list[list[int]]:
    for feed in opened.values():
        while feed.available < _FIXED_SHARE and feeds.refill(feed):
            pass
    return [
        [number, 0, min(_FIXED_SHARE, feed.available)]
        for number, feed in sorted(opened.items())
        if feed.available
    ]


def _wait_for(choice: _Choice, feeds: Feeds, opened: dict[int, Feed]) -> None:
    for number, start, stop in choice.shares:
        while feeds.next <= number and (feed := feeds.open()):
            opened[feed.number] = feed
        while number not in opened or opened[number].available < stop - start:
            if number not in opened or not feeds.refill(opened[number]):
                raise ValueError(f"the state does not fit the data: input {number} ends earlier than it did")


def _block(choice: _Choice, opened: dict[int, Feed], following: int, block_length: int) -> Block:
    snapshots = [feed.snapshot() for feed in opened.values()]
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
