"""The rules that make a plan faster. None changes the rows, or the shape of a state."""

from collections.abc import Callable
from dataclasses import replace

from infeed.ops.batch.batch import Batch
from infeed.ops.interleave.node import Interleave
from infeed.ops.map.node import MapNode
from infeed.ops.map.stateful_map import StatefulMap
from infeed.ops.prefetch import Prefetch
from infeed.options import AUTOTUNE
from infeed.plan.node import Node

# Gets a node whose inputs the rule has been applied to already.
Rule = Callable[[Node], Node]


def bottom_up(rule: Rule, plan: Node) -> Node:
    return rule(plan.over(*[bottom_up(rule, each) for each in plan.inputs])) if plan.inputs else plan


def fuse_into_remote_interleave(node: Node) -> Node:
    """Run a stage where its rows are read, so that only its results travel."""
    if not isinstance(node, MapNode) or not isinstance(source := node.input, Interleave):
        return node
    follows = node.executor == source.executor or (node.executor is None and node.releases_gil)
    if source.executor not in ("processes", "ray") or not follows:
        return node
    # Without its input, so that the workers are not sent the whole plan.
    return replace(source, fused=(*source.fused, replace(node, inputs=(), parallelism=None, executor=None)))


def run_maps_late(node: Node) -> Node:
    """Move one-to-one stages after those that only pick or reorder rows, so that only wanted rows are made."""
    if node.ignores_values and node.input.is_pure_map:
        stage = node.input
        return stage.over(run_maps_late(node.over(stage.input)))
    return node


def fuse_maps(node: Node) -> Node:
    """Adjacent functions with the same settings share their tasks, and so their trips to a worker."""
    if not isinstance(node, MapNode) or not isinstance(source := node.input, MapNode):
        return node
    settings = [
        (each.parallelism, each.executor, each.deterministic, each.releases_gil) for each in (source, node)
    ]
    if settings[0] != settings[1] and not (
        node.executor in ("processes", "ray") and source.releases_gil and source.parallelism
    ):
        return node
    return replace(node, inputs=source.inputs, fused=(*source.fused, replace(source, inputs=(), fused=())))


RULES: list[Rule] = [
    # First: moved later, a stage would no longer be next to the interleave.
    fuse_into_remote_interleave,
    run_maps_late,
    # Last: moving has made more stages adjacent.
    fuse_maps,
]


def optimize(plan: Node) -> Node:
    if plan.inputs:
        for rule in RULES:
            plan = bottom_up(rule, plan)
    return plan


def prefetched(plan: Node, rows: int = AUTOTUNE) -> Node:
    if isinstance(plan, Prefetch):
        return replace(plan, buffer_size=max(plan.buffer_size, rows))
    return Prefetch(inputs=(plan,), buffer_size=rows)


def prefetched_if_parallel(plan: Node) -> Node:
    """Make batches in the background too, when the user has asked for threads and nothing minds its thread."""
    nodes = list(plan.walk())
    parallel = any(getattr(node, "parallelism", None) for node in nodes)
    bound = any(node.thread_bound or isinstance(node, StatefulMap) for node in nodes)
    return prefetched(plan) if isinstance(plan, Batch) and parallel and not bound else plan
