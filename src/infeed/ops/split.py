"""Dividing a dataset's rows into parts that never overlap, and refusing `take` and `skip` that would."""

import math
import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from infeed.block.hashing import hash_counters, hash_ints, hash_text
from infeed.block.origins import KEY, rekeyed
from infeed.block.positions import State
from infeed.ops.cache.node import Cache
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.combine.sample import Sample
from infeed.ops.interleave.indexed import IndexedInterleave
from infeed.ops.interleave.node import Interleave
from infeed.ops.map.stateful_map import StatefulMap
from infeed.ops.select.by_index import Slice
from infeed.ops.select.counting import Enumerate, Skip, Take
from infeed.ops.select.filter import Filter, TakeWhile
from infeed.ops.select.ignore_errors import IgnoreErrors
from infeed.ops.shuffle.node import Shuffle
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties
from infeed.plan.stream import Stream

_BITS = 52


class Split(Operator):
    """Keeps the rows whose origin's key hashes into `start:stop`, of 0 to 1. Its state is its input's.

    Whatever reads its input must give each row the key that a plain pass gives it.
    """

    kind = "split"

    start: float
    stop: float
    seed: int

    def arguments(self) -> dict[str, Any]:
        return {"start": self.start, "stop": self.stop, "seed": self.seed}

    def properties(self) -> Properties:
        # Batches hold other rows when the files are divided.
        shardable = not any(_regroups(node) for node in self.input.walk())
        return Properties(batch_size=self.input.batch_size, is_shardable=shardable)

    def stream(self, context: Context, state: State) -> Stream:
        key, pass_key = hash_ints(self.seed, hash_text(self.kind)), context.pass_key
        if pass_key:
            # Keys must not depend on a later repeat's pass. The input still draws anew, as in another epoch.
            epoch = hash_ints(context.epoch, pass_key) % 2**_BITS
            context = context._replace(pass_key=0, epoch=epoch, order_log=None)
        with context.open(self.input, state, drops=True) as reader:
            for block in reader:
                places = hash_counters(key, block.origins[:, KEY]) % 2**_BITS / 2**_BITS
                kept = block.select((self.start <= places) & (places < self.stop))
                yield kept.with_origins(rekeyed(kept.origins, pass_key))


# The key of each row that these give does not depend on the order of their input's rows.
_KEEP_KEYS = (
    Filter,
    TakeWhile,
    IgnoreErrors,
    Interleave,
    IndexedInterleave,
    Concatenate,
    Sample,
    Enumerate,
    StatefulMap,
    Cache,
    Split,
)


def _regroups(node: Node) -> bool:
    return bool(node.inputs) and not (node.is_pure_map or node.ignores_values or isinstance(node, _KEEP_KEYS))


def _reorders(node: Node) -> bool:
    return bool(node.inputs) and not node.is_pure_map and "seed" in node.arguments() and node.kind != Split.kind


def _changes_each_epoch(node: Node) -> bool:
    fixed = (node.arguments().get(f"{verb}_each_iteration") is False for verb in ("reshuffle", "rerandomize"))
    return _reorders(node) and not any(fixed)


def _varying(plan: Node, cached: bool = False) -> Node | None:
    """Return a stage whose order differs between epochs or between runs."""
    stack = [(plan, cached)]
    while stack:
        node, cached = stack.pop()
        if _reorders(node) and (node.auto_seed or (not cached and _changes_each_epoch(node))):
            return node
        stack += [(each, cached or isinstance(node, Cache)) for each in node.inputs]
    return None


def split(plan: Node, shares: Sequence[float], seed: int) -> list[Node]:
    """Return a plan for each part. `shares` are fractions, or numbers of rows."""
    # Below these, a row has one place in every epoch. Each part is then shuffled and repeated on its own.
    above = []
    while plan.is_pure_map or isinstance(plan, Shuffle | Repeat):
        above.append(plan)
        plan = plan.input
    if any(isinstance(node, Repeat) for node in plan.walk()):
        raise ValueError("the passes of a repeat would put one row in several parts: split before repeat")
    by_index, total = plan.indexable and not _varying(plan), sum(shares)
    are_counts = by_index and total == plan.cardinality and not any(share % 1 for share in shares)
    if not are_counts and not math.isclose(total, 1, abs_tol=1e-6):
        counts = f", or to the {plan.cardinality} rows as whole numbers" * by_index
        raise ValueError(f"fractions must add up to 1{counts}, but they add up to {total:g}")
    edges = [0.0, *(edge / (total or 1) for edge in accumulate(shares[:-1])), 1.0]
    parts: list[Node]
    if by_index:
        order = Shuffle(inputs=(plan,), buffer_size=None, seed=seed, reshuffle=False)
        spans = pairwise(round(edge * plan.cardinality) for edge in edges)
        parts = [Take(inputs=(Skip(inputs=(order,), count=a),), count=b - a) for a, b in spans]
    else:
        _check_keys(plan)
        parts = [Split(inputs=(plan,), start=a, stop=b, seed=seed) for a, b in pairwise(edges)]
    for stage in reversed(above):
        parts = [stage.over(part) for part in parts]
    return parts


def _check_keys(plan: Node) -> None:
    stack = [(plan, False)]
    while stack:
        node, cached = stack.pop()
        if not _regroups(node):
            stack += [(each, cached or isinstance(node, Cache)) for each in node.inputs]
        elif culprit := _varying(node, cached):
            raise ValueError(
                f"{node.label} comes after {culprit.label}, so it makes other elements in each epoch or run, "
                f"and the parts would overlap: split before {node.label}"
            )


class _Window(NamedTuple):
    """The places that a `take` or a `skip` keeps, and the epoch that it ran in, if the user chose that."""

    start: int
    stop: float
    epoch: int | None

    def is_other_part(self, other: "_Window") -> bool:
        apart = self.stop <= other.start or other.stop <= self.start or bool(self.start) != bool(other.start)
        return apart and (self.epoch is None or self.epoch != other.epoch)


_WINDOWS: "weakref.WeakKeyDictionary[Node, set[_Window]]" = weakref.WeakKeyDictionary()


def check_overlap(plan: Node, epoch: int | None) -> None:
    """Note that the plan runs. Raise if it and an earlier plan have split one changing order by place."""
    own: dict[Node, set[_Window]] = {}
    for shuffle, window in _windows(plan, epoch):
        own.setdefault(shuffle, set()).add(window)
    for shuffle, windows in own.items():
        # The windows of one plan see one epoch's order.
        places = {(window.start, window.stop) for window in windows}
        others = [each for each in _WINDOWS.setdefault(shuffle, set()) if (each.start, each.stop) not in places]
        if any(window.is_other_part(other) for other in others for window in windows):
            raise ValueError(
                f"take and skip, or slices, divide a {shuffle.label} whose order changes in each epoch, so the "
                "parts would overlap: use split, as in `train, test = dataset.split([0.8, 0.2])`"
            )
    for shuffle, windows in own.items():
        _WINDOWS[shuffle] |= windows


def _windows(plan: Node, epoch: int | None) -> Iterator[tuple[Node, _Window]]:
    """Each stage whose order changes, with the window of the first `take`, `skip` or slice after it."""
    stack: list[tuple[Node, _Window | None]] = [(plan, None)]
    while stack:
        node, window = stack.pop()
        if isinstance(node, Take):
            window = _Window(0, node.count, epoch) if node.count else None
        elif isinstance(node, Skip) and node.count:
            length = window.stop if window and not window.start else math.inf
            window = _Window(node.count, node.count + length, epoch)
        elif isinstance(node, Slice) and node.rows.step == 1:
            window = _Window(node.rows.start, node.rows.stop, epoch) if node.rows else None
        elif node.endless or isinstance(node, Cache | Split):
            window = None
        elif window and _changes_each_epoch(node):
            yield node, window
        stack += [(each, window) for each in node.inputs]
