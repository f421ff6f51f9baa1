"""Seeding users' code that draws from the global random generators, without moving the trainer's.

Seeding costs microseconds, so only code that draws gets it. A block of rows runs unseeded, and a look at the
generators then shows whether one has moved. If so, the block runs again in a turn at the gate, where nobody
else can have moved it, and from then on the function's rows are seeded in such turns.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast

from infeed.block.block import Block
from infeed.block.capturing import capture
from infeed.block.columns import Column, Objects, Ragged, is_cheap_to_share
from infeed.block.hashing import hash_counters, hash_ints
from infeed.block.origins import KEY
from infeed.ops.map.calling import BEFORE_ROW
from infeed.ops.map.chain import BlockFunction
from infeed.plan.context import Context
from infeed.plan.gate import Gate
from infeed.runtime import generators
from infeed.runtime.generators import States
from infeed.runtime.owner import OWNER

T = TypeVar("T")
# For this many rows, even large inputs are kept so that their block can run again.
_TRIAL_ROWS = 64


class Draws:
    """What one iterator has learnt of one stage's code, and the keys of its seeds."""

    def __init__(self, keys: Mapping[str, int], gate: Gate) -> None:
        self.keys, self.gate = keys, gate
        # The generators that it draws from, and those that turned out to be moved by the trainer.
        self.used: set[str] = set()
        self.foreign: set[str] = set()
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

    def watched(self, call: Callable[[], T]) -> tuple[T, set[str], States | None]:
        """Make an unseeded call, and return its result and the generators that it may have moved.

        The last value is their states from before, if only the pipeline's code has run since.
        """
        gate = self.gate
        with gate.trial() if not self.rows else contextlib.nullcontext():
            window, before = gate.window if gate.is_open else None, generators.states()
            if window is not None and gate.first_states[0] != window:
                gate.first_states = window, before
            result, moved = call(), generators.moved(before)
        if gate.is_open and gate.window == window:
            return result, moved, gate.first_states[1]
        return result, moved - self.foreign, None

    def suspect(self, names: set[str], clean: States | None) -> None:
        """Note what `watched` has found, and undo it if the call alone can have done it."""
        self.suspects |= names
        if names and clean:
            window = self.gate.window
            with self.gate.turn():
                if window == self.gate.window:
                    generators.restore(clean)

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

    def __call__(self, block: Block) -> Block:
        draws = self.draws
        if draws.gate.is_nested:
            return self.step(block)
        if draws.used or draws.suspects:
            result = self._in_turn(block)
        elif self.alone and not draws.rows:
            result = self._first_row(block.slice(0, 1))
        else:
            spare = self._spare(block)
            result, moved, clean = draws.watched(partial(self.step, block))
            draws.suspect(moved, clean)
            if moved and spare is not None:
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
        with self.draws.gate.turn():
            saved = generators.states()
            try:
                for name in saved:
                    generators.seeder(name)(int(hash_counters(self.draws.keys[name], row.origins[:, KEY])[0]))
                seeded, result = generators.states(), self.step(row)
                self.draws.judge(generators.moved(seeded) & saved.keys())
            finally:
                generators.restore(saved)
        return result

    def _in_turn(self, block: Block) -> Block:
        with self.draws.gate.turn():
            saved = generators.states()
            try:
                while True:
                    spare, names = self._spare(block), set(self.draws.used)
                    result = self._seeded(block, names)
                    self.draws.judge(generators.moved(saved) & saved.keys())
                    if spare is None or self.draws.used == names:
                        return result
                    block = spare
            finally:
                generators.restore(saved)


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
            result, moved, clean = draws.watched(advance)
            draws.suspect(moved, clean)
        draws.rows += 1
        return result

    def _swapped(self, advance: Callable[[], T]) -> T:
        with self._draws.gate.turn():
            saved = generators.states()
            generators.restore(saved | self._states)
            for name in saved.keys() - self._states.keys():
                generators.seeder(name)(hash_ints(self._draws.keys[name], self._pass_key))
            before = generators.states()
            try:
                return advance()
            finally:
                self._states = generators.states()
                self._draws.judge({name for name, state in before.items() if state != self._states[name]})
                generators.restore(saved)
