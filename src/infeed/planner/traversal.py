"""Rebuilding a plan without recursion."""

from collections.abc import Callable, Iterable
from functools import reduce

from infeed.plan.node import Node


def rebuilt(plan: Node, up: Callable[[Node], Node], down: Callable[[Node], Node] | None = None) -> Node:
    """Return the plan with each node replaced: by `down` before its inputs have been, and by `up` after."""
    order, stack = [], [plan]
    while stack:
        order.append(node := down(stack.pop()) if down else stack.pop())
        stack += node.inputs
    done: list[Node] = []
    for node in reversed(order):
        first = len(done) - len(node.inputs)
        done[first:] = [up(node.over(*done[first:]))]
    return done[0]


def run_of(node: Node, belongs: Callable[[Node], bool]) -> tuple[Node, list[Node]]:
    """Go down from `node` while the nodes belong. Return the first that does not, and the run above it."""
    run = []
    while belongs(node):
        run.append(node)
        node = node.input
    return node, run[::-1]


def stacked(source: Node, stages: Iterable[Node]) -> Node:
    """Return the stages, one on top of the other, over `source`."""
    return reduce(lambda below, stage: stage.over(below), stages, source)


def depth(plan: Node, counts: Callable[[Node], bool] = lambda _: True) -> int:
    """Return the largest weight of the nodes that count on any path from a source."""
    depths: dict[Node, int] = {}
    for node in plan.walk():
        depths[node] = max(map(depths.__getitem__, node.inputs), default=0) + node.depth_weight * counts(node)
    return depths[plan]
