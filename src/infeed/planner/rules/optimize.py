"""The rules that make a plan faster. None changes the rows, or the shape of a state."""

from collections.abc import Callable

from infeed.ops.interleave.node import Interleave
from infeed.ops.map.node import MapNode
from infeed.plan.node import Node
from infeed.planner.traversal import rebuilt, run_of, stacked

Rule = Callable[[Node], Node]


def fuse_into_remote_interleave(plan: Node) -> Node:
    """Run a stage where its rows are read, so that only its results travel."""

    def fused(node: Node) -> Node:
        if not isinstance(node, MapNode) or not isinstance(source := node.input, Interleave):
            return node
        follows = node.executor == source.executor or (node.executor is None and node.releases_gil)
        if source.executor not in ("processes", "ray") or not follows:
            return node
        return source.replace(
            fused=(*source.fused, node.detached(parallelism=None, executor=None, unopened=()))
        )

    return rebuilt(plan, fused)


def run_maps_late(plan: Node) -> Node:
    """Move one-to-one stages after those that only pick or reorder rows, so that only wanted rows are made."""

    def moved(node: Node) -> Node:
        if not node.ignores_values:
            return node
        source, maps = run_of(node.input, lambda each: each.is_pure_map)
        return stacked(node.over(source), maps)

    return rebuilt(plan, moved)


def fuse_maps(plan: Node) -> Node:
    """Let adjacent functions with the same settings share their tasks, and so their trips to a worker."""

    def fused(node: Node) -> Node:
        stages, last = [], node
        while isinstance(last, MapNode) and isinstance(last.input, MapNode) and _joins(last.input, last):
            stages.append(last.input.detached())
            last = last.input
        return node.replace(inputs=last.inputs, fused=tuple(stages[::-1])) if stages else node

    return rebuilt(plan, lambda node: node, fused)


def _joins(first: MapNode, second: MapNode) -> bool:
    settings = [
        (each.parallelism, each.executor, each.deterministic, each.releases_gil, each.is_serial)
        for each in (first, second)
    ]
    follows = second.executor in ("processes", "ray") and first.releases_gil and first.parallelism
    return settings[0] == settings[1] or bool(follows)


RULES: list[Rule] = [
    # First: moved later, a stage would no longer be next to the interleave.
    fuse_into_remote_interleave,
    run_maps_late,
    # Last: moving has made more stages adjacent.
    fuse_maps,
]
