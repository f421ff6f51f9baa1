"""Automatic sharding: from a plan of global batches to a plan of one worker's steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from infeed.block.arrays import Array
from infeed.block.block import Block
from infeed.io.paths import size_of
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import Stack
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.interleave.node import Interleave
from infeed.ops.sharding.files import ShardFiles
from infeed.ops.sharding.layout import Layout
from infeed.ops.sharding.replicas import CollateReplicas
from infeed.ops.sharding.rows import RebatchForWorker, ShardBatches, ShardRows
from infeed.options import AutoShardPolicy
from infeed.plan.node import INFINITE_CARDINALITY, Node, function_name
from infeed.planner.traversal import run_of, stacked

# AUTO takes FILE if the fullest worker has at most this much more than the mean.
_IMBALANCE = 0.05

ReadNames = Callable[[ShardFiles], Block | None]


@dataclass(frozen=True)
class Sharded:
    """`layout` spans all the workers under DATA, and this one alone otherwise."""

    plan: Node
    policy: AutoShardPolicy
    reason: str
    layout: Layout


class _NotByFile(Exception):
    pass


def shard(
    plan: Node, policy: AutoShardPolicy, layout: Layout, has_group: bool, read_names: ReadNames
) -> Sharded:
    """Return the plan of one worker's steps, under the given policy or the one that AUTO picks."""
    size, replicas = plan.batch_size, layout.workers * layout.replicas
    layout = replace(layout, width=-(-(size or 0) // replicas))

    def by_data(reason: str) -> Sharded:
        return Sharded(_steps_of(plan, layout), AutoShardPolicy.DATA, reason, layout)

    if layout.workers == 1:
        return by_data("there is one worker")
    if policy is AutoShardPolicy.DATA:
        return by_data("it was asked for")
    if policy is AutoShardPolicy.AUTO and not has_group:
        return by_data("there is no process group in which to agree on the end")
    own = replace(layout, workers=1, worker=0)
    try:
        if size is not None and size < replicas:
            raise _NotByFile(f"the batch size, {size}, is below the number of replicas, {replicas}")
        if policy is AutoShardPolicy.OFF:
            return Sharded(_own_steps(plan, layout, own, push_down=False), policy, "it was asked for", own)
        divided = _divide_files(plan, layout)
        reason = _check_files(divided, read_names, automatic=policy is AutoShardPolicy.AUTO)
    except _NotByFile as why:
        if policy is AutoShardPolicy.AUTO:
            return by_data(str(why))
        raise ValueError(
            f"AutoShardPolicy.{policy.name} cannot be used, because {why}: use DATA or AUTO"
        ) from None
    return Sharded(_own_steps(divided, layout, own, push_down=True), AutoShardPolicy.FILE, reason, own)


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


def _steps_of(plan: Node, layout: Layout) -> Node:
    """Each batch becomes a step. Rows are picked before they are batched, where that is exact."""
    return _at_batch(plan, lambda batch: _dealt(batch, layout, (batch.size,))) or _split(plan, layout)


def _own_steps(plan: Node, everyone: Layout, own: Layout, push_down: bool) -> Node:
    pushed = (
        _at_batch(plan, lambda batch: _dealt(batch, own, everyone.quotas(batch.size)))
        if push_down and plan.batch_size
        else None
    )
    return pushed or _split(RebatchForWorker(inputs=(plan,), layout=everyone), own)


def _lists_files(plan: Node) -> bool:
    return not any(isinstance(node, Interleave) for node in plan.walk()) and bool(plan.inputs or not plan.files)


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
            raise _NotByFile(f"the file names come from {node.label}, and may never end")
        return ShardFiles(
            inputs=(node,),
            workers=layout.workers,
            worker=layout.worker,
            size_of=size_of,
            storage=reader.storage,
        )
    if not node.inputs:
        raise _NotByFile(f"{node.label} reads " + ("a single file" if node.files else "no list of files"))
    if not node.is_shardable:
        drops = " with drop_remainder (tail='drop' does that over all workers)" * getattr(
            node, "drop_remainder", False
        )
        raise _NotByFile(f"{node.label}{drops} would give other rows if each worker ran it on its own files")
    if not reader and isinstance(node, Interleave) and _lists_files(node.input):
        reader = node
    return node.over(*[_divide_files(each, layout, reader) for each in node.inputs])


def _check_files(plan: Node, read_names: ReadNames, automatic: bool) -> str:
    shares = [node for node in plan.walk() if isinstance(node, ShardFiles)]
    dealt = [_files_and_bytes(share, read_names, automatic) for share in shares]
    counts, loads = sum(dealt[1:], dealt[0])
    # A worker that mixes sources must have some of each, or the mixture's weights would change.
    mixes = any(len(node.inputs) > 1 and not isinstance(node, Concatenate) for node in plan.walk())
    for each in [files for files, _ in dealt] if mixes else [counts]:
        if not each.all():
            raise _NotByFile(f"there are {int(each.sum())} files for {len(each)} workers")
    if not automatic:
        return "it was asked for"
    if plan.batch_size is None:
        raise _NotByFile("the batches have no one size")
    balanced = [nbytes for _, nbytes in dealt] if mixes else [loads]
    imbalance = max(each.max() / each.mean() - 1 if each.all() else 1.0 for each in balanced)
    if imbalance > _IMBALANCE:
        raise _NotByFile(f"the files do not balance: one worker would get {imbalance:.0%} more than the mean")
    return f"the {int(counts.sum())} files balance within {imbalance:.1%}"


def _files_and_bytes(share: ShardFiles, read_names: ReadNames, automatic: bool) -> Array:
    """What each worker gets in the first pass."""
    if (names := read_names(share)) is None:
        return np.zeros((2, share.workers))
    sizes = share.sizes(names)
    if automatic and None in sizes:
        raise _NotByFile("the rows that the interleave reads are not the names of files")
    owners, nbytes = share.owners(names), [size or 0 for size in sizes]
    return np.array([np.bincount(owners, weights, share.workers) for weights in (None, nbytes)], float)


def counting_only(plan: Node) -> Node:
    """The same steps and states, without making the batches."""
    if not isinstance(plan, CollateReplicas):
        return plan.over(*map(counting_only, plan.inputs))
    return plan.replace(inputs=(run_of(plan.input, lambda node: node.is_pure_map)[0],), collate=None)


def run_on_every_row(plan: Node) -> list[str]:
    """Return the users' functions that every worker calls on all the rows, under DATA."""
    below = [
        node for each in plan.walk() if isinstance(each, ShardRows | ShardBatches) for node in each.input.walk()
    ]
    stages = [stage for node in below for stage in (*getattr(node, "fused", ()), node)]
    return [
        f"{stage.label}({function_name(stage.user_function)})"
        for stage in stages
        if stage.user_function is not None
    ]
