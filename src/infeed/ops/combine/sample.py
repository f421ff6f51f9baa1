"""Drawing each row from one of several inputs, at random.

Step t hashes t to pick an input, among those that no earlier step has found empty. The state is the step, the
inputs' states, and the numbers of the inputs that were found empty.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices, inverse
from infeed.block.block import Block
from infeed.block.hashing import hash_counters, hash_ints, hash_text
from infeed.block.origins import rekeyed
from infeed.block.positions import LazyState, Positions, State
from infeed.block.spec import Spec, common_spec
from infeed.ops.combine.concatenate import Concatenate
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, AutoSeed, Node, SpecOf
from infeed.plan.sizing import Sizer
from infeed.plan.stream import Reader, Stream

# Endless weights may favour only inputs that have ended for this many steps in a row.
_MOST_IDLE_STEPS = 1 << 22


def checked_weights(count: int, *columns: Any) -> Array:
    """Weights for some steps as a matrix, from a column of vectors or a column for each input."""
    weights = np.array(columns[0] if len(columns) == 1 else np.transpose(columns), np.float64)
    if weights.shape[1:] != (count,):
        raise ValueError(f"there are {count} datasets, but the weights have shape {weights.shape[1:]}")
    if not np.all((weights >= 0) & np.isfinite(weights)):
        raise ValueError(f"weights must be finite and at least 0, not {weights[0].tolist()}")
    return weights


@dataclass(frozen=True, eq=False, kw_only=True)
class Sample(Node):
    """`weights` are all above 0. Without them, the last input gives the weights of each step."""

    kind = "sample_from_datasets"

    weights: tuple[float, ...] | None
    seed: int | AutoSeed
    stop_on_empty: bool
    rerandomize: bool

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

    def cardinality(self) -> int:
        if self.weights and (not self.stop_on_empty or len(self.inputs) == 1):
            return Concatenate(inputs=self.inputs).cardinality()
        endless = all(each.cardinality() == INFINITE_CARDINALITY for each in self.inputs)
        return INFINITE_CARDINALITY if endless else UNKNOWN_CARDINALITY

    def spec(self, of: SpecOf) -> Spec:
        return reduce(common_spec, map(of, self.sources))

    @property
    def is_shardable(self) -> bool:
        return bool(self.weights) and (not self.stop_on_empty or self.cardinality() == INFINITE_CARDINALITY)

    @property
    def batch_size(self) -> int | None:
        return Concatenate(inputs=self.sources).batch_size

    def stream(self, context: Context, state: State) -> Stream:
        step, states, ended = state or (0, [None] * len(self.inputs), [])
        if self.rerandomize:
            key = context.random_key(self.seed, self.kind)
        else:
            key = hash_ints(context.seed(self.seed), hash_text(self.kind))
        with ExitStack() as stack:
            pairs = enumerate(zip(self.inputs, states, strict=True))
            readers = [stack.enter_context(context.open(*pair, slot)) for slot, pair in pairs]
            yield from _Sampling(self, readers, key, step, ended, context.sizer()).stream()


class _Sampling:
    def __init__(
        self, node: Sample, readers: Sequence[Reader], key: int, step: int, ended: list[int], sizer: Sizer
    ) -> None:
        self._node, self._readers, self._key, self._step, self._ended = node, readers, key, step, ended
        self._count = len(node.sources)
        self._sizer = sizer

    def stream(self) -> Stream:
        node, idle = self._node, 0
        while len(self._ended) < self._count:
            weights = np.array([node.weights or ()])
            loader_state = None if node.weights else self._readers[-1].peek(self._sizer.rows)
            if loader_state is not None and loader_state.row_errors is not None:
                loader_state = loader_state.slice(0, max(int(loader_state.error_rows()[0]), 1))
                if loader_state.row_errors is not None:
                    self._advance(1)
                    yield loader_state.at(self._positions(np.array([-1]), {}, None, self._step - 1))
                    continue
            if loader_state is not None:
                weights = np.array(loader_state.rows())
            elif not node.weights:
                return
            picks = self._picks(weights, self._sizer.rows if loader_state is None else len(loader_state))
            if picks[0] == self._count:
                skipped = int(np.append(picks < self._count, True).argmax())
                self._advance(skipped)
                self._sizer.update(skipped, 0)
                idle += skipped
                if idle > _MOST_IDLE_STEPS and node.inputs[-1].cardinality() == INFINITE_CARDINALITY:
                    raise ValueError(
                        f"for {_MOST_IDLE_STEPS} steps, no dataset with rows left has had a weight"
                    )
            elif block := self._drawn(picks, loader_state):
                idle = 0
                yield block
            elif node.stop_on_empty:
                return
            else:
                self._ended = sorted([*self._ended, int(picks[0])])
                self._advance(1)

    def _advance(self, steps: int) -> None:
        self._step += steps
        if not self._node.weights:
            self._readers[-1].advance(steps)

    def _picks(self, weights: Array, steps: int) -> Indices:
        """An input for each of the next steps; the number of inputs where none has a weight."""
        weights[:, self._ended] = 0
        largest = weights.max(axis=1, keepdims=True)
        edges = (weights / np.where(largest > 0, largest, 1)).cumsum(axis=1)
        bits = hash_counters(self._key, np.arange(self._step, self._step + steps)).view(np.uint64)
        draws = (bits >> np.uint64(12)) * 2.0**-52 * edges[:, -1]
        picks: Indices = edges[0].searchsorted(draws, "right") if len(edges) == 1 else (draws >= edges.T).sum(0)
        return picks

    def _drawn(self, picks: Indices, loader_state: Block | None) -> Block | None:
        """The rows of the first steps, as far as each input's block reaches. None if the first is empty."""
        order = picks.astype(np.min_scalar_type(self._count)).argsort(kind="stable")
        by_input = np.split(order, np.bincount(picks, minlength=self._count + 1).cumsum()[:-1])
        steps = int(by_input.pop().min(initial=len(picks)))
        heads = {}
        for number in sorted(range(self._count), key=lambda each: by_input[each].min(initial=steps)):
            own = by_input[number]
            if len(own) and own[0] < steps:
                heads[number] = head = self._readers[number].peek(len(own))
                if len(head or ()) < len(own):
                    steps = min(steps, int(own[len(head or ())]))
        if not steps:
            return None
        parts = {
            number: head.slice(0, int(by_input[number].searchsorted(steps)))
            for number, head in sorted(heads.items())
            if head and by_input[number][0] < steps
        }
        inner = {number: part.positions for number, part in parts.items()}
        positions = self._positions(
            picks[:steps], inner, loader_state.positions if loader_state else None, self._step
        )
        for number, part in parts.items():
            self._readers[number].advance(len(part))
        self._advance(steps)
        rows = Block.join([part.with_origins(rekeyed(part.origins, number)) for number, part in parts.items()])
        self._sizer.update(steps, rows.nbytes)
        return (rows if len(parts) == 1 else rows.take(inverse(order[order < steps]))).at(positions)

    def _positions(
        self, picks: Indices, inner: dict[int, Positions], loader_state: Positions | None, step: int
    ) -> Positions:
        marks: list[LazyState] = [reader.mark for reader in self._readers]
        ended, small = self._ended, picks.astype(np.min_scalar_type(-self._count))

        def state_after(row: int) -> State:
            latest = list(marks)
            for number, positions in inner.items():
                if drawn := int(np.count_nonzero(small[: row + 1] == number)):
                    latest[number] = positions.mark(drawn - 1)
            if loader_state is not None:
                latest[-1] = loader_state.mark(row)
            return [step + row + 1, [mark() for mark in latest], ended]

        return Positions.of(state_after, len(picks))
