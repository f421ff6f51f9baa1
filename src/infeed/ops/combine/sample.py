"""Drawing each row from one of several inputs, at random.

Step t hashes t to pick an input, among those that no earlier step has found empty. The state is the step, the
inputs' states, and the numbers of the inputs that were found empty.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce
from time import perf_counter
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, starts_of
from infeed.block.block import Block, places_in_groups
from infeed.block.origins import rekeyed
from infeed.block.positions import LazyState, Positions, State, StateAfter
from infeed.block.spec import Spec, common_spec
from infeed.ops.combine.concatenate import common_batch_size, total_cardinality
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Node, Operator, Properties, SpecOf
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Reader, Stream

# Endless weights may favour only inputs that have ended for this many steps in a row.
_MOST_IDLE_STEPS = 1 << 22
# A round costs some Python steps for each input, so it takes at least this many rows of each, on average.
_ROWS_PER_INPUT = 256
# Each input holds a block, which is smaller where they would come to more rows than this.
_HELD_ROWS = 1 << 21


def checked_weights(count: int, *columns: Any) -> Array:
    """Weights for some steps as a matrix, from a column of vectors or a column for each input."""
    weights = np.array(columns[0] if len(columns) == 1 else np.transpose(columns), np.float64)
    if weights.shape[1:] != (count,):
        raise ValueError(f"there are {count} datasets, but the weights have shape {weights.shape[1:]}")
    if not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError(f"weights must be finite and at least 0, not {weights[0].tolist()}")
    return weights


class Sample(Operator):
    """Draws rows from its inputs by positive `weights`. Without them, the last input gives each step's."""

    kind = "sample_from_datasets"

    weights: tuple[float, ...] | None
    seed: int | AutoSeed
    stop_on_empty: bool
    rerandomize: bool
    # Whether rows of different inputs may share a key, and must be told apart by their input's place.
    rekeys: bool = True
    # The datasets of weight 0, and the keys of all if they came in a dict: a changed job needs them.
    unused: tuple[Node, ...] = ()
    keys: tuple[str, ...] = ()

    @property
    def sources(self) -> tuple[Node, ...]:
        return self.inputs if self.weights else self.inputs[:-1]

    def arguments(self) -> dict[str, Any]:
        return {
            "weights": list(self.weights) if self.weights else "dataset",
            "seed": self.seed,
            "stop_on_empty_dataset": self.stop_on_empty or None,
            "rerandomize_each_iteration": None if self.rerandomize else False,
        }

    def properties(self) -> Properties:
        endless = all(each.cardinality == INFINITE_CARDINALITY for each in self.inputs)
        length = INFINITE_CARDINALITY if endless else UNKNOWN_CARDINALITY
        if self.weights and (not self.stop_on_empty or len(self.inputs) == 1):
            length = total_cardinality(self.inputs)
        shardable = bool(self.weights) and (not self.stop_on_empty or length == INFINITE_CARDINALITY)
        return Properties(length, common_batch_size(self.sources), shardable)

    def spec(self, of: SpecOf) -> Spec:
        return reduce(common_spec, map(of, self.sources))

    def stream(self, context: Context, state: State) -> Stream:
        step, states, ended = state or (0, [None] * len(self.inputs), [])
        key = context.random_key(self.seed, self.kind, self.rerandomize)
        context = context._replace(most_rows=max(_HELD_ROWS // len(self.inputs), 4 * _ROWS_PER_INPUT))
        with ExitStack() as stack:
            pairs = enumerate(zip(self.inputs, states, strict=True))
            readers = [stack.enter_context(context.open(*pair, slot)) for slot, pair in pairs]
            yield from _Sampling(self, readers, key, step, ended, context.block_bytes).stream()


class _Sampling:
    """Works in rounds. A kernel draws until it picks an input that has no rows at hand, which is then read."""

    def __init__(
        self, node: Sample, readers: Sequence[Reader], key: int, step: int, ended: list[int], block_bytes: int
    ) -> None:
        self._node, self._readers, self._key, self._step = node, readers, key, step
        self._count, self._block_bytes = len(node.sources), block_bytes
        self._live = np.ones(self._count, bool)
        self._live[ended] = False
        # Each input's blocks, how many rows of the first are given out, and how many of the last are not drawn.
        self._held: list[list[Block]] = [[] for _ in node.sources]
        self._given = [0] * self._count
        self._available = np.zeros(self._count, np.int64)
        self._marks: list[LazyState] = [reader.mark for reader in readers]
        self._steps, self._stopped = 1, False

    def stream(self) -> Stream:
        node, idle = self._node, 0
        while self._live.any() and not self._stopped:
            given = None if node.weights else self._readers[-1].peek(self._steps)
            if not node.weights and given is None:
                return
            if given is not None and (given := given.first_run()).row_errors is not None:
                self._advance(1)
                yield given.at(Positions.of(self._state_now(), 1))
                continue
            first, block = self._step, self._round(given)
            idle = 0 if block else idle + self._step - first
            if block:
                for start in range(0, len(block), sizing.BLOCK_ROWS):
                    yield block.slice(start, start + sizing.BLOCK_ROWS)
            elif idle > _MOST_IDLE_STEPS and node.inputs[-1].cardinality == INFINITE_CARDINALITY:
                raise ValueError(f"for {_MOST_IDLE_STEPS} steps, no dataset with rows left has had a weight")

    def _advance(self, steps: int) -> None:
        self._step += steps
        if steps and not self._node.weights:
            self._readers[-1].advance(steps)
            self._marks[-1] = self._readers[-1].mark

    def _state_now(self) -> StateAfter:
        step, marks, ended = self._step, list(self._marks), np.flatnonzero(~self._live).tolist()
        return lambda _: [step, [mark() for mark in marks], ended]

    def _round(self, given: Block | None) -> Block | None:
        """Take some steps, with the `given` weights for each or else with the fixed ones."""
        from infeed.ops.combine.sample_kernels import draw

        weights = np.array([self._node.weights] if given is None else given.rows(), np.float64)
        # An input for each step; -1 where the step gives no row.
        picks = np.empty(self._steps if given is None else len(given), np.int32)
        ends = np.where(self._live, len(picks), -1)
        done, deadline = 0, perf_counter() + sizing.BLOCK_SECONDS * max(1, self._count / 64)
        edges, guide = np.empty(self._count), np.full(4 * self._count, -1, np.int32)
        while True:
            done = draw(self._key, self._step, done, weights, self._live, self._available, edges, guide, picks)
            if done == len(picks) or (done and perf_counter() > deadline):
                break
            number = int(picks[done])
            if block := self._readers[number].read():
                self._held[number].append(block)
                self._available[number] = len(block)
            elif self._node.stop_on_empty:
                self._stopped = True
                break
            else:
                self._live[number], ends[number], picks[done], guide[0] = False, done, -1, -1
                done += 1
        rows = self._rows(picks[:done], ends, given.positions if given else None)
        self._advance(done)
        most = max(sizing.BLOCK_ROWS, min(_ROWS_PER_INPUT, sizing.BLOCK_ROWS) * self._count)
        by_bytes = len(rows) * self._block_bytes // max(rows.nbytes, 1) if rows else most
        self._steps = max(1, min(64 * self._steps, by_bytes, most))
        return rows

    def _cut(self, number: int, left: int) -> list[Block]:
        """The rows that have been drawn from an input, which has `left` more at hand."""
        *whole, last = self._held[number]
        start, stop = self._given[number], len(last) - left
        self._held[number], self._given[number] = ([last], stop) if left else ([], 0)
        if not whole:
            return [last.slice(start, stop)]
        whole[0] = whole[0].slice(start, len(whole[0]))
        return [*whole, last.slice(0, stop)] if stop else whole

    def _rows(self, picks: Array, ends: Indices, given: Positions | None) -> Block | None:
        """The rows of these steps. `ends` has the step at which each input was found empty."""
        gaps = np.flatnonzero(picks < 0)
        owners = np.delete(picks, gaps) if len(gaps) else picks
        if not len(owners):
            return None
        sizes, marks, first = np.bincount(owners, minlength=self._count), list(self._marks), self._step
        pieces: list[Block] = []
        drawn_from = sizes.nonzero()[0]
        for number, left in zip(drawn_from.tolist(), self._available[drawn_from].tolist(), strict=True):
            pieces += self._cut(number, left)
            self._marks[number] = pieces[-1].positions.mark(len(pieces[-1]) - 1)
        rows = Block.join(pieces)
        inner, small = rows.positions, owners.astype(np.min_scalar_type(self._count))
        rows = rows.take(places_in_groups(owners, sizes))

        def state_after(row: int) -> State:
            step = row + int((gaps - np.arange(len(gaps))).searchsorted(row, "right"))
            drawn = np.bincount(small[: row + 1], minlength=len(sizes))
            lasts = zip(drawn.tolist(), (starts_of(sizes) + drawn - 1).tolist(), marks, strict=False)
            states = [inner.after(last) if count else mark() for count, last, mark in lasts]
            ended = np.flatnonzero(ends < step).tolist()
            return [first + step + 1, states + ([given.after(step)] if given else []), ended]

        origins = rekeyed(rows.origins, owners) if self._node.rekeys else rows.origins
        return rows.with_origins(origins).at(Positions.of(state_after, len(rows)))
