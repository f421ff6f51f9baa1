"""Automatic sharding: from a plan of global batches to the plan of one logical shard's steps.

A job has a fixed number of shards, each of which gives a fixed share of every step. Under DATA there is one,
and each worker picks its rows of that shard's steps.
"""

import functools
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from infeed.block.arrays import Array
from infeed.formats.common.source import FileSource
from infeed.io.paths import size_of
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import Stack
from infeed.ops.cache.node import Cache
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.interleave.node import Interleave
from infeed.ops.map.node import MapNode
from infeed.ops.pack.node import Pack
from infeed.ops.sharding.files import ShardFiles
from infeed.ops.sharding.layout import Layout
from infeed.ops.sharding.pieces import ShardStride
from infeed.ops.sharding.replicas import CollateReplicas
from infeed.ops.sharding.rows import RebatchForWorker, ShardBatches, ShardRows
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.options import AutoShardPolicy
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Node
from infeed.planner.rules import optimize
from infeed.planner.rules.cutting import Cutter, ReadRows, lists_files
from infeed.planner.traversal import run_of, stacked

# AUTO takes FILE if the fullest worker has at most this much more than the mean.
_IMBALANCE = 0.05


class Scheme(NamedTuple):
    """How a job's rows are divided. It decides their order, so a state records it.

    `policy` is "DATA", "OFF", "FILE" for whole files, or "PIECES" for any source. `replicas` is the number
    that each shard's steps were first sized for, and `even` asks for smaller pieces.
    """

    policy: str
    shards: int = 1
    replicas: int = 1
    even: bool = False

    def layout(self, shard: int) -> Layout:
        return Layout(self.shards, shard, self.replicas, padded=False)


class _CannotDivide(ValueError):
    pass


class Sharder:
    """Chooses a scheme for a plan, and makes its shards' plans."""

    def __init__(self, plan: Node, read_rows: ReadRows) -> None:
        self._plan, self._read_rows = plan, read_rows
        self._cutter = functools.cache(partial(Cutter, read_rows=read_rows))

    def choose(self, policy: AutoShardPolicy, wanted: Scheme, is_asked_for: bool) -> tuple[Scheme, str]:
        """Return the scheme, and why. `wanted` has the sizes, and `is_asked_for` if the user gave them."""
        size, data = self._plan.batch_size, Scheme("DATA")
        if wanted.shards == 1:
            return data, "one shard was asked for" if is_asked_for else "there is one worker"
        if policy is AutoShardPolicy.DATA:
            return data, "it was asked for"
        try:
            if size is not None and size < (replicas := wanted.shards * wanted.replicas):
                what = "shards" if is_asked_for and wanted.replicas == 1 else "replicas"
                raise _CannotDivide(f"the batch size, {size}, is below the number of {what}, {replicas}")
            if policy is AutoShardPolicy.AUTO:
                return self._automatic(wanted, is_asked_for)
            scheme = wanted._replace(policy=policy.name)
            if policy is AutoShardPolicy.FILE:
                _check_files(self.rows(scheme, 0), self._read_rows, automatic=False)
            return scheme, "it was asked for"
        except _CannotDivide as why:
            if policy is AutoShardPolicy.AUTO and not is_asked_for:
                return data, str(why)
            what, cure = f"AutoShardPolicy.{policy.name}", "use DATA or AUTO"
            if policy is AutoShardPolicy.AUTO:
                what, cure = f"num_shards={wanted.shards}", "leave it out, or lower it"
            raise ValueError(f"{what} cannot be used, because {why}: {cure}") from None

    def _automatic(self, wanted: Scheme, is_asked_for: bool) -> tuple[Scheme, str]:
        plan = self._plan
        if culprit := next((node for node in plan.walk() if node.has_outside_state), None):
            raise _CannotDivide(f"{culprit.label} keeps a state of its own, which shards cannot share")
        # Files of equal bytes may hold unequal rows, and those beyond the shortest shard's would be dropped.
        if not wanted.even or plan.endless:
            with suppress(_CannotDivide):
                whole = wanted._replace(policy="FILE")
                return whole, _check_files(self.rows(whole, 0), self._read_rows, automatic=True)
        if culprit := next((n.input for n in plan.walk() if isinstance(n, Batch) and n.input.batch_size), None):
            raise _CannotDivide(_needs_all(culprit))
        scheme = wanted._replace(policy="PIECES")
        rows = self.rows(scheme, 0)
        strides = [node for node in rows.walk() if isinstance(node, ShardStride)]
        if culprit := next((each.input for each in strides if each.input.batch_size), None):
            raise _CannotDivide(_needs_all(culprit))
        if not is_asked_for:
            if len(repeated_work(rows)) >= len(repeated_work(steps_of(plan, wanted.layout(0)))):
                culprit = next(
                    (each.input for each in strides if each.input.inputs and repeated_work(each)), None
                )
                raise _CannotDivide(
                    _needs_all(culprit) if culprit else "each worker can pick its own rows at no cost"
                )
            if plan.cardinality >= 0 > self.length(scheme):
                raise _CannotDivide("the number of steps would be unknown")
        return scheme, "each shard then does only its share of the work"

    def rows(self, scheme: Scheme, shard: int) -> Node:
        """Return the plan of the batches that one shard's rows make."""
        if scheme.policy == "FILE":
            return _divide_files(self._plan, scheme.layout(shard))
        return (
            self._cutter(scheme.shards, scheme.even).part(self._plan, shard)
            if scheme.policy == "PIECES"
            else self._plan
        )

    def inner_digests(self, scheme: Scheme) -> list[str]:
        """Return a digest for each interleave function that must give the same rows in every shard."""
        self.rows(scheme, 0)
        return self._cutter(scheme.shards, scheme.even).digests if scheme.policy == "PIECES" else []

    def length(self, scheme: Scheme, drop: bool = False) -> int:
        """Return the number of steps of several shards together, where the plan tells it."""
        steps = []
        for shard in range(scheme.shards if scheme.policy == "PIECES" else 0):
            batch, _ = run_of(self.rows(scheme, shard), lambda node: node.is_pure_map)
            if not isinstance(batch, Batch) or batch.input.cardinality < 0:
                return UNKNOWN_CARDINALITY
            ends = [0, *accumulate(scheme.layout(shard).quotas(batch.size))]
            laps, left = divmod(batch.input.cardinality, ends[-1])
            steps.append(
                laps * (len(ends) - 1) + (bisect_right(ends, left) - 1 if drop else bisect_left(ends, left))
            )
        return (min if drop else max)(steps, default=UNKNOWN_CARDINALITY)


def _needs_all(node: Node) -> str:
    drops = " with drop_remainder (tail='drop' does that over all workers)" * getattr(
        node, "drop_remainder", False
    )
    return f"{node.label}{drops} would give other rows if each worker ran it on its own files"


def _at_batch(node: Node, change: Callable[[Batch], Node]) -> Node | None:
    """Replace the batching, if all that comes after it leaves the batches as they are."""
    source, above = run_of(node, lambda each: each.ignores_values or each.is_passthrough)
    if any(each.seekable for each in above):
        # Batches cannot seek, so this stage reads them by index, which steps cannot give.
        return None
    if isinstance(source, Batch):
        return stacked(change(source), above)
    if not isinstance(source, Concatenate):
        return None
    inputs = [changed for each in source.inputs if (changed := _at_batch(each, change))]
    return stacked(source.over(*inputs), above) if len(inputs) == len(source.inputs) else None


def _dealt(batch: Batch, layout: Layout, sizes: tuple[int, ...]) -> Node:
    deal = ShardRows(inputs=batch.inputs, layout=layout, sizes=sizes, drop_remainder=batch.drop_remainder)
    return CollateReplicas(inputs=(deal,), layout=layout, collate=batch.numbered_collate, shown_as=batch.label)


def _split(plan: Node, layout: Layout) -> Node:
    deal = ShardBatches(inputs=(plan,), layout=layout)
    return CollateReplicas(inputs=(deal,), layout=layout, collate=Stack(), shown_as="split")


def steps_of(plan: Node, layout: Layout) -> Node:
    """Return one worker's steps of the plan's batches. Rows are picked before they are batched, where exact."""
    return _at_batch(plan, lambda batch: _dealt(batch, layout, (batch.size,))) or _split(plan, layout)


def shard_steps(rows: Node, scheme: Scheme, shard: int, own: Layout) -> Node:
    """Return a shard's part of each step, for the replicas of `own`. `rows` is the plan of its batches."""
    everyone = scheme.layout(shard)
    pushes = scheme.policy != "OFF" and rows.batch_size
    pushed = _at_batch(rows, lambda batch: _dealt(batch, own, everyone.quotas(batch.size))) if pushes else None
    return pushed or _split(RebatchForWorker(inputs=(rows,), layout=everyone), own)


def _divide_files(node: Node, layout: Layout, reader: Interleave | None = None) -> Node:
    """Put a `ShardFiles` on the names that the lowest interleave reads, below any repeat of them."""
    if not reader:
        source, run = run_of(
            node, lambda each: each.is_mergeable and each.is_shardable and len(each.inputs) == 1
        )
        if run:
            return stacked(_divide_files(source, layout), run)
    repeated = any(isinstance(each, Repeat) for each in node.walk())
    if reader and not (repeated and node.is_shardable):
        if node.cardinality == INFINITE_CARDINALITY or any(each.thread_bound for each in node.walk()):
            raise _CannotDivide(f"the file names come from {node.label}, and may never end")
        return ShardFiles(
            inputs=(node,),
            workers=layout.workers,
            worker=layout.worker,
            size_of=size_of,
            storage=reader.storage,
        )
    if not node.inputs:
        raise _CannotDivide(f"{node.label} reads " + ("a single file" if node.files else "no list of files"))
    if not node.is_shardable:
        raise _CannotDivide(_needs_all(node))
    if not reader and isinstance(node, Interleave) and lists_files(node.input):
        reader = node
    return node.over(*[_divide_files(each, layout, reader) for each in node.inputs])


def _check_files(plan: Node, read_rows: ReadRows, automatic: bool) -> str:
    shares = [node for node in plan.walk() if isinstance(node, ShardFiles)]
    dealt = [_files_and_bytes(share, read_rows, automatic) for share in shares]
    counts, loads = sum(dealt[1:], dealt[0])
    # A worker that mixes sources must have some of each, or the mixture's weights would change.
    mixes = any(len(node.inputs) > 1 and not isinstance(node, Concatenate) for node in plan.walk())
    for each in [files for files, _ in dealt] if mixes else [counts]:
        if not each.all():
            raise _CannotDivide(f"there are {int(each.sum())} files for {len(each)} workers")
    if not automatic:
        return "it was asked for"
    if plan.batch_size is None:
        raise _CannotDivide("the batches have no one size")
    balanced = [nbytes for _, nbytes in dealt] if mixes else [loads]
    imbalance = max(each.max() / each.mean() - 1 if each.all() else 1.0 for each in balanced)
    if imbalance > _IMBALANCE:
        raise _CannotDivide(
            f"the files do not balance: one worker would get {imbalance:.0%} more than the mean"
        )
    return f"the {int(counts.sum())} files balance within {imbalance:.1%}"


def _files_and_bytes(share: ShardFiles, read_rows: ReadRows, automatic: bool) -> Array:
    """What each worker gets in the first pass."""
    if (names := read_rows(share.input)) is None:
        return np.zeros((2, share.workers))
    sizes = share.sizes(names)
    if automatic and None in sizes:
        raise _CannotDivide("the rows that the interleave reads are not the names of files")
    owners, nbytes = share.owners(names), [size or 0 for size in sizes]
    return np.array([np.bincount(owners, weights, share.workers) for weights in (None, nbytes)], float)


def counting_only(plan: Node) -> Node:
    """The same steps and states, without making the batches."""
    if not isinstance(plan, CollateReplicas):
        return plan.over(*map(counting_only, plan.inputs))
    return plan.replace(inputs=(run_of(plan.input, lambda node: node.is_pure_map)[0],), collate=None)


def repeated_work(plan: Node) -> list[Node]:
    """Return the costly stages that every worker or shard runs on all the rows."""
    found: dict[Node, None] = {}
    for node in optimize.run_maps_late(plan).walk():
        if isinstance(node, ShardRows | ShardBatches | ShardStride):
            below = node.input.walk()
            by_index = isinstance(node, ShardStride) and node.input.indexable and node.input.seekable
            if not by_index or any(isinstance(each, Cache) for each in below):
                found |= dict.fromkeys(filter(_is_costly, below))
    return list(found)


def _is_costly(node: Node) -> bool:
    if isinstance(node, MapNode):
        return not isinstance(node, TensorSlices)
    return isinstance(node, FileSource | Pack) or (node.user_function is not None and bool(node.inputs))
