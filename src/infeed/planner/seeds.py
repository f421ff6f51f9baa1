"""Making the random stages on one path independent, even where the user has given them one seed.

A stage is told apart by how many like it its rows have been through, and never by its place in the whole plan.
So equal shuffles in the branches of a `zip` stay aligned, and adding a stage changes none before it.
"""

import operator
from collections import Counter
from collections.abc import Hashable
from functools import reduce
from typing import Any, cast

from infeed.block.hashing import hash_ints
from infeed.ops.interleave.inner import Outer
from infeed.ops.interleave.node import Interleave
from infeed.ops.window.flat_map import FlatMapped
from infeed.plan.node import Node
from infeed.planner.traversal import rebuilt


class _Reused(int):
    """Another seed, which states and `explain` show as the one that the user gave."""

    given: int

    def __repr__(self) -> str:
        return repr(self.given)


def given_seed(node: Node) -> Hashable | None:
    """Return what stages that would draw alike have in common, if the node has a seed of the user's."""
    seed = getattr(node, "seed", None)
    each_epoch = getattr(node, "reshuffle", getattr(node, "rerandomize", True))
    return (node.kind, seed, each_epoch) if type(seed) is int else None


def with_independent_seeds(plan: Node, outer: Outer | None) -> Node:
    """Return the plan with other seeds for the stages that follow one of their kind with the same seed."""
    # An inner dataset's rows go on through the outer plan with the same origins, which key a map's draws.
    outside = outer.seeds if outer else frozenset()
    maps = outside | {given_seed(node) for node in plan.walk() if node.is_pure_map} - {None}
    done: list[Counter[Hashable]] = []

    def reseeded(node: Node) -> Node:
        first = len(done) - len(node.inputs)
        seen = done[-1] if len(node.inputs) == 1 else reduce(operator.or_, done[first:], Counter[Hashable]())
        if isinstance(node, Interleave | FlatMapped):
            node, seen = node.replace(outer_seeds=maps), Counter()
        elif key := given_seed(node):
            if count := seen[key] + (outer.draw_number << 32 if outer and key in outside else 0):
                seed = _Reused(hash_ints(given := cast(Any, node).seed, count))
                node, seed.given = node.replace(seed=seed), given
            seen = seen + Counter([key])
        done[first:] = [seen]
        return node

    return rebuilt(plan, reseeded)
