"""Seeding users' code that draws from the global random generators, without moving the trainer's.

Seeding costs microseconds, so only code that draws gets it. A block of rows runs unseeded, and a look at the
generators then shows whether one has moved. If so, the block runs again in a turn at the gate, where nobody
else can have moved it, and from then on the function's rows are seeded in such turns.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from infeed.block.block import Block
from infeed.block.capturing import capture
from infeed.block.columns import Column, Objects, Ragged, is_cheap_to_share
from infeed.block.hashing import hash_counters, hash_ints
from infeed.block.origins import KEY
from infeed.ops.map.calling import BEFORE_ROW
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.read_only import ReadOnlyRows, may_hide_views
from infeed.plan.context import Context
from infeed.plan.gate import Gate
from infeed.runtime import generators
from infeed.runtime.generators import States
from infeed.runtime.owner import OWNER

T = TypeVar("T")
# For this many rows, even large inputs are kept so that their block can run again.
_TRIAL_ROWS = 64


class Look(NamedTuple):
    """The generators that have moved during a call, and the states of all.

    `window` is the consumer's wait in which all that happened, or None if the trainer has run meanwhile.
    """

    moved: set[str]
    before: States
    after: States
    window: int | None


class Draws:
    """What one iterator has learnt of one stage's code, and the keys of its seeds."""

    def __init__(self, keys: Mapping[str, int], gate: Gate) -> None:
        self.keys, self.gate = keys, gate
        # The generators that it draws from, and those that turned out to be moved by the trainer.
        self.used: set[str] = set()
        self.foreign: set[str] = set()
        # Those that some other thread moves even while the consumer waits.
        self.restless: set[str] = set()
        # Those that moved during a call that could not be made again. The next call finds out who did it.
        self.suspects: set[str] = set()
        self.rows = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _in_worker, (self.keys, set(self.used))

    @staticmethod
    def of(context: Context, number: int) -> "Draws":
        """Return the record of the stage with this `Node.draw_number`, which all its streams share."""
        roots = zip(generators.NAMES, context.root_seeds, strict=True)
        where = number, context.epoch, context.root_seeds
        if where not in (known := context.run.draws):
            keys = {name: hash_ints(root, number, context.epoch) for name, root in roots}
            known.setdefault(where, Draws(keys, context.run.gate))
        return cast(Draws, known[where])

    def watched(self, call: Callable[[], T]) -> tuple[T, Look]:
        """Make an unseeded call, and return its result and what it may have done to the generators."""
        gate = self.gate
        with gate.trial() if not self.rows else contextlib.nullcontext():
            window, (first_window, before) = gate.window if gate.is_open else None, gate.first_states
            if window != first_window:
                before = generators.trainer_states()
                if window is not None and gate.first_states[0] != window:
                    gate.first_states = window, before
            result, after = call(), generators.trainer_states()
        moved = generators.moved(before, after) - self.restless
        if not (gate.is_open and gate.window == window):
            return result, Look(moved - self.foreign, before, after, None)
        before = gate.first_states[1]
        if moved:
            # What cannot be undone, such as the loading of torch, must not be found again.
            gate.first_states = window, after | before
        return result, Look(moved, before, after, window)

    def suspect(self, look: Look) -> None:
        """Note what `watched` has found, and undo it if the trainer cannot have done it."""
        self.suspects |= look.moved
        if look.moved and look.window is not None:
            with self.gate.turn(), generators.borrowed() as saved:
                if look.window == self.gate.window:
                    saved |= look.before
                else:
                    self.undo(look, look.moved, saved)

    def undo(self, look: Look, names: Iterable[str], saved: States) -> None:
        """In a turn, take the pipeline's draws out of the trainer's states, unless it has drawn since."""
        saved |= {n: look.before[n] for n in names if n in look.before and saved[n] == look.after[n]}
        self.gate.first_states = self.gate.window, saved

    def judge(self, moved: set[str]) -> None:
        """Note which generators a call has moved in its turn. The other suspects were the trainer's."""
        self.used |= moved
        self.foreign, self.suspects = self.foreign | (self.suspects - self.used), set()


def _unchanging(column: Column) -> Column:
    return (
        column if isinstance(column, Ragged) and (column.flat is None or column.is_bytes) else column.copied()
    )


def _in_worker(keys: Mapping[str, int], used: set[str]) -> Draws:
    (draws := Draws(keys, Gate())).used = used
    return draws


@dataclass(frozen=True)
class Seeded:
    """A step of a chain, whose function gets seeded generators for each row if it draws.

    `alone` says that nothing else needs to run while its first row does. Only a `pure` one may run twice.
    """

    step: BlockFunction
    draws: Draws
    alone: bool
    pure: bool = True
    read_only: ReadOnlyRows | None = None

    def __call__(self, block: Block) -> Block:
        draws = self.draws
        # A function that may get views cannot draw.
        if self.read_only and (views := self.read_only.of(block)):
            if (result := self.step(views)).row_errors is None and not may_hide_views(result):
                return result
            self.read_only.has_failed = True
        if draws.gate.is_nested:
            return self.step(block)
        if draws.used or draws.suspects:
            result = self._in_turn(block)
        elif self.alone and not draws.rows:
            result = self._first_row(block.slice(0, 1))
        else:
            spare = self._spare(block)
            result, look = draws.watched(partial(self.step, block))
            draws.suspect(look)
            # If someone else drew, the first results stand: a predicate may remember what it has seen.
            if look.moved and spare is not None and self._drew(spare.slice(0, len(result)), look):
                result = self._in_turn(spare)
        draws.rows += len(result)
        return result

    def _spare(self, block: Block) -> Block | None:
        """The rows as they are now, since the function may change them, unless that would cost too much."""
        if not self.pure:
            return None
        if self.draws.rows < _TRIAL_ROWS and any(isinstance(c, Objects) and not c.text for c in block.columns):
            return Block.of_rows(list(map(capture, block.rows())), block.origins)
        if self.draws.rows < _TRIAL_ROWS or all(map(is_cheap_to_share, block.columns)):
            return block.with_values(block.structure, list(map(_unchanging, block.columns)))
        return None

    def _seeded(self, block: Block, names: Iterable[str]) -> Block:
        seeds = [
            (generators.seeder(n), hash_counters(self.draws.keys[n], block.origins[:, KEY]).tolist())
            for n in names
        ]

        def before_row(row: int) -> None:
            for seed, values in seeds:
                seed(values[row])

        outer, BEFORE_ROW.call = BEFORE_ROW.call, before_row
        try:
            return self.step(block)
        finally:
            BEFORE_ROW.call = outer

    def _first_row(self, row: Block) -> Block:
        """Run it seeded, so that a function that always draws is never called twice for a row."""
        with self.draws.gate.turn(), generators.borrowed() as saved:
            for name in saved:
                generators.seeder(name)(int(hash_counters(self.draws.keys[name], row.origins[:, KEY])[0]))
            seeded, result = generators.states(), self.step(row)
            self.draws.judge(generators.moved(seeded, generators.states()) & saved.keys())
        return result

    def _drew(self, block: Block, look: Look) -> bool:
        """Run the rows again from the states that they had, to tell their draws from anyone else's."""
        draws, rest = self.draws, self._spare(block) or block
        with draws.gate.turn(), generators.borrowed() as saved:
            generators.restore(look.before)
            start = generators.states()
            while len(rest):
                rest = rest.slice(len(self.step(rest)), len(rest))
            end = generators.states()
            draws.judge(generators.moved(start, end))
            draws.undo(look, [name for name in look.moved if end[name] == look.after[name]], saved)
        if look.window is not None:
            draws.restless |= look.moved - draws.used
        return bool(draws.used)

    def _in_turn(self, block: Block) -> Block:
        with self.draws.gate.turn(), generators.borrowed() as saved:
            while True:
                spare, names = self._spare(block), set(self.draws.used)
                result = self._seeded(block, names)
                self.draws.judge(generators.moved(saved, generators.states()) & saved.keys())
                if spare is None or self.draws.used == names:
                    return result
                block = spare


class OwnGenerators:
    """Gives a Python generator states of the global random generators that are its own, from start to end."""

    def __init__(self, context: Context, number: int) -> None:
        self._draws, self._pass_key, self._alone = (
            Draws.of(context, number),
            context.pass_key,
            not context.nested,
        )
        self._on_consumer = not context.changes_thread and OWNER.run is None
        self._states: States = {}

    def call(self, advance: Callable[[], T]) -> T:
        draws = self._draws
        if draws.gate.is_nested:
            return advance()
        # A turn holds up the training loop, unless that loop is the caller or waits for this very row.
        early = draws.rows < _TRIAL_ROWS if self._on_consumer else self._alone and not draws.rows
        if draws.used or draws.suspects or early:
            result = self._swapped(advance)
        else:
            result, look = draws.watched(advance)
            draws.suspect(look)
        draws.rows += 1
        return result

    def _swapped(self, advance: Callable[[], T]) -> T:
        with self._draws.gate.turn(), generators.borrowed() as saved:
            generators.restore(saved | self._states)
            for name in saved.keys() - self._states.keys():
                generators.seeder(name)(hash_ints(self._draws.keys[name], self._pass_key))
            before = generators.states()
            try:
                return advance()
            finally:
                self._states = generators.states()
                self._draws.judge({name for name, state in before.items() if state != self._states[name]})
