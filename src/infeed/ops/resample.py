"""Dropping rows at random, so that their classes come in given shares.

A row's draw is a hash of its origin. The state is the input's state and, where the input's shares are
estimated, the number of rows of each class so far.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.hashing import hash_counters
from infeed.block.origins import KEY
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec, TensorSpec
from infeed.ops.bucket.waiting import integer_runs
from infeed.ops.map.in_order import InOrder
from infeed.ops.map.random_map import row_stream_key
from infeed.ops.select.counting import paired
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, SpecOf, function_name
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream

# The estimate begins as if each class had been seen this often, as in tf.data.
_SMOOTHING = 10


def checked_shares(
    target: Iterable[float], initial: Iterable[float] | None
) -> tuple[tuple[float, ...], tuple[float, ...] | None]:
    """Return `target_dist` and `initial_dist` as tuples, if the one can be made from the other."""
    wanted = tuple(map(float, target))
    given = None if initial is None else tuple(map(float, initial))
    for name, shares in [("target_dist", wanted), ("initial_dist", given)]:
        if shares is not None and not (any(shares) and all(0 <= share < np.inf for share in shares)):
            raise ValueError(f"{name} needs finite shares, none below 0 and one above, not {list(shares)}")
    if given is not None and len(given) != len(wanted):
        raise ValueError(f"target_dist has {len(wanted)} classes, but initial_dist has {len(given)}")
    for number, share in enumerate(given or ()):
        if wanted[number] and not share:
            raise ValueError(f"target_dist wants rows of class {number}, but initial_dist says there are none")
    return wanted, given


class RejectionResample(Operator):
    """`initial` has the input's shares, or is None if they are to be estimated."""

    kind = "rejection_resample"

    function: Callable[..., Any]
    target: tuple[float, ...]
    initial: tuple[float, ...] | None
    seed: int | AutoSeed

    def arguments(self) -> dict[str, Any]:
        return {
            "class_func": function_name(self.function),
            "target_dist": list(self.target),
            "initial_dist": self.initial and list(self.initial),
            "seed": self.seed,
        }

    def properties(self) -> Properties:
        return Properties(is_shardable=self.initial is not None and self.input.batch_size is None)

    def spec(self, of: SpecOf) -> Spec:
        return TensorSpec((), np.int64), of(self.input)

    def _class(self, value: Any) -> int:
        number = int(value) if isinstance(value, np.bool_) else operator.index(value)
        if not 0 <= number < len(self.target):
            raise ValueError(f"class_func gave {number}, but target_dist has {len(self.target)} classes")
        return int(number)

    def _chances(self, classes: Indices, counts: list[int]) -> Array:
        """Return each row's chance to stay. Without `initial`, this adds the rows to `counts`."""
        target = self.target
        ratios = [
            wanted and wanted / share for wanted, share in zip(target, self.initial or counts, strict=True)
        ]
        most, chances = max(ratios), []
        if self.initial:
            return np.divide(ratios, most).take(classes)
        for number in classes.tolist():
            counts[number] += 1
            was_most, ratios[number] = ratios[number] == most, target[number] / counts[number]
            most = max(ratios) if was_most else most
            chances.append(ratios[number] / most)
        return np.array(chances)

    def stream(self, context: Context, state: State) -> Stream:
        input_state, saved = state or (None, [] if self.initial else [_SMOOTHING] * len(self.target))
        counts, key = list(saved), row_stream_key(context, self.seed, self.kind)
        with context.open(self.input, input_state, drops=True) as reader:
            for rows, classes in integer_runs(InOrder(context, self, self._class).results(reader)):
                rows = rows.at(_positions(rows.positions, list(counts), classes, len(rows)))
                if classes is None:
                    yield rows
                    continue
                draws = (hash_counters(key, rows.origins[:, KEY]).view(np.uint64) >> np.uint64(11)) * 2.0**-53
                yield paired(classes.copy(), rows).select(draws < self._chances(classes, counts))


def _positions(inner: Positions, before: list[int], classes: Indices | None, count: int) -> Positions:
    def state_after(row: int) -> State:
        if classes is None or not before:
            return [inner.after(row), before]
        return [inner.after(row), (np.bincount(classes[: row + 1], minlength=len(before)) + before).tolist()]

    return Positions.of(state_after, count)
