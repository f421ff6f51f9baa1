"""tf.data's order: a ring of slots, each visited for up to `block_length` rows.

A visit to an empty slot opens the next input. Finding an input finished empties its slot and ends the visit.
Laps in which no input runs out are planned at once, so Python runs for each block and not for each row.
"""

from time import perf_counter

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.interleave.open_inputs import Merged, OpenInput, OpenInputs, Snapshot
from infeed.plan import sizing
from infeed.plan.stream import Stream


class _Round:
    """The plan for one output block."""

    def __init__(self, slots: list[OpenInput | None], following: int, most_bytes: int) -> None:
        self.rows = self.nbytes = 0
        self._most_bytes = most_bytes
        self._deadline = perf_counter() + sizing.BLOCK_SECONDS
        self._places: dict[OpenInput, int] = {}
        self._owners: list[Indices] = []
        self._visits: list[tuple[int, int]] = []
        self._following = following
        # Who is in which slot from which row on.
        self._changes: list[tuple[int, int, Snapshot | None]] = [
            (0, slot, open_input.snapshot()) for slot, open_input in enumerate(slots) if open_input
        ]

    @property
    def full(self) -> bool:
        return self.rows >= sizing.BLOCK_ROWS or self.nbytes >= self._most_bytes

    @property
    def overdue(self) -> bool:
        return self.rows > 0 and perf_counter() > self._deadline

    def room(self, rows: int, nbytes: int) -> int:
        """How many times that many rows and bytes still fit."""
        by_bytes = (self._most_bytes - self.nbytes) // max(nbytes, 1)
        return max(1, min((sizing.BLOCK_ROWS - self.rows) // rows, by_bytes))

    def change(self, slot: int, open_input: OpenInput | None) -> None:
        self._changes.append((self.rows, slot, open_input.snapshot() if open_input else None))

    def _claim(self, open_input: OpenInput, count: int) -> int:
        open_input.claim(count)
        self.rows += count
        self.nbytes += count * open_input.row_bytes
        return self._places.setdefault(open_input, len(self._places))

    def visit(self, open_input: OpenInput, count: int) -> None:
        self._visits.append((self._claim(open_input, count), count))

    def laps(self, open_inputs: list[OpenInput], block_length: int, count: int) -> None:
        self._flush()
        places = np.array(
            [self._claim(open_input, block_length * count) for open_input in open_inputs], np.int32
        )
        self._owners.append(np.tile(places.repeat(block_length), count))

    def _flush(self) -> None:
        if self._visits:
            places, counts = np.array(self._visits, np.int32).T
            self._owners.append(places.repeat(counts))
            self._visits = []

    def block(self, cycle_length: int, block_length: int) -> Block:
        owners = None
        if cycle_length > 1 and len(self._places) > 1:
            self._flush()
            owners = np.concatenate(self._owners) if len(self._owners) > 1 else self._owners[0]
        merged, changes, first_following = Merged(list(self._places), owners), self._changes, self._following

        def state_after(row: int) -> State:
            past = [(slot, snapshot) for at, slot, snapshot in changes if at <= row]
            following = max(first_following, *(snapshot.number + 1 for _, snapshot in past if snapshot))
            ring = {slot: snapshot for slot, snapshot in dict(past).items() if snapshot}
            given, owner = merged.given(row), merged.owner(row)
            slot = next(slot for slot, snapshot in ring.items() if snapshot.number == owner)
            # An input gives whole blocks until it ends, so its count tells how far the visit has got.
            used = (ring[slot].given + given[owner]) % block_length
            return {
                **merged.state(given, ring.values(), following),
                "slots": sorted([slot, snapshot.number] for slot, snapshot in ring.items()),
                "visit": [slot if used else (slot + 1) % cycle_length, used if cycle_length > 1 else 0],
            }

        return merged.block(state_after)


class _Ring:
    def __init__(self, open_inputs: OpenInputs, cycle_length: int, block_length: int, state: State) -> None:
        self._open_inputs, self._block_length = open_inputs, block_length
        self._slots: list[OpenInput | None] = [None] * cycle_length
        visit: list[int] = state["visit"] if state else [0, 0]
        self._cursor, self._used = visit
        for slot, number in state["slots"] if state else ():
            self._slots[slot] = open_input = open_inputs.restored.pop(number)
            open_input.given = self._used if slot == self._cursor else 0
        self._open = sum(open_input is not None for open_input in self._slots)
        self._input_ended = False

    def next_block(self) -> Block | None:
        plan = _Round(self._slots, self._open_inputs.next, self._open_inputs.block_bytes)
        while not plan.full and (self._open or not self._input_ended):
            open_input = self._slots[self._cursor]
            if (
                len(self._slots) == 1
                and open_input
                and 4 * open_input.available >= plan.room(1, open_input.row_bytes)
            ):
                # With nothing to merge, a sizeable block goes on as it is: neither cut nor joined.
                if not plan.rows:
                    plan.visit(open_input, open_input.available)
                break
            if self._cursor == 0 and not self._used and self._take_laps(plan):
                continue
            if open_input and open_input.available:
                count = min(
                    open_input.available, self._block_length - self._used, plan.room(1, open_input.row_bytes)
                )
                plan.visit(open_input, count)
                self._used += count
                if self._used == self._block_length:
                    self._advance()
            elif open_input is None and self._input_ended:
                self._advance()
            elif plan.rows and self._may_stall(open_input, plan):
                break
            elif open_input is None:
                self._fill_slot(plan)
            elif not self._open_inputs.refill(open_input):
                self._set_slot(plan, None)
                self._advance()
        return plan.block(len(self._slots), self._block_length) if plan.rows else None

    def _may_stall(self, open_input: OpenInput | None, plan: _Round) -> bool:
        """Whether to deliver the rows at hand rather than go on to get more."""
        ready = self._open_inputs.ready if open_input is None else open_input.buffer.ready
        return plan.overdue or not (ready or self._open_inputs.prefetcher.quick)

    def _fill_slot(self, plan: _Round) -> None:
        open_input = self._open_inputs.open()
        if open_input:
            self._set_slot(plan, open_input)
        else:
            self._input_ended = True

    def _set_slot(self, plan: _Round, open_input: OpenInput | None) -> None:
        self._slots[self._cursor] = open_input
        self._open += 1 if open_input else -1
        plan.change(self._cursor, open_input)

    def _advance(self) -> None:
        self._cursor, self._used = (self._cursor + 1) % len(self._slots), 0

    def _take_laps(self, plan: _Round) -> bool:
        if not self._open or (self._open < len(self._slots) and not self._input_ended):
            return False
        open_inputs = [open_input for open_input in self._slots if open_input]
        if min([open_input.block_rows for open_input in open_inputs]) < 2 * self._block_length:
            return False
        lap_bytes = sum([open_input.row_bytes for open_input in open_inputs]) * self._block_length
        laps = plan.room(len(open_inputs) * self._block_length, lap_bytes)
        for open_input in open_inputs:
            # Topping up first lets one plan cover the whole block.
            while open_input.available < laps * self._block_length and not self._may_stall(open_input, plan):
                if not self._open_inputs.refill(open_input):
                    break
            laps = min(laps, open_input.available // self._block_length)
        if laps < 2:
            return False
        plan.laps(open_inputs, self._block_length, laps)
        return True


def merge_in_order(open_inputs: OpenInputs, cycle_length: int, block_length: int, state: State) -> Stream:
    """Yield the open inputs' rows in tf.data's order, from `state` on."""
    ring = _Ring(open_inputs, cycle_length, block_length, state)
    yield from iter(ring.next_block, None)
