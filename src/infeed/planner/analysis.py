"""The analysis: gives the plan as written the one form that decides its rows and the shape of its states.

Names and `prefetch` are hints, so they make no difference to that form.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from infeed.ops.cache.node import Cache
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.interleave.inner import Outer
from infeed.ops.select.counting import Skip
from infeed.ops.select.filter import Filter
from infeed.plan.node import MAX_DEPTH, STATE_VERSION, Node
from infeed.planner.seeds import given_seed, with_independent_seeds
from infeed.planner.traversal import depth, rebuilt, run_of, stacked


class Analysis(NamedTuple):
    """`plan` has its chains of concatenates flattened, and an id on each node that is not a pure map.

    `version` is the state format whose rules it follows: that of a loaded state, or else the newest.
    """

    plan: Node
    version: int


def analyse(written: Node, version: int = STATE_VERSION, outer: Outer | None = None) -> Analysis:
    """Analyse a plan. `outer` is the interleave whose function returned it, if any."""
    ids, callers = itertools.count(), itertools.count(outer.first_draw_number if outer else 1)

    def numbered(node: Node) -> Node:
        numbers = {} if node.is_pure_map else {"id": next(ids)}
        if node.user_function is not None and not node.draw_number:
            numbers["draw_number"] = next(callers)
        return node.replace(**numbers) if numbers else node

    plan = rebuilt(written, numbered, _flattened if version > 1 else _in_format_1)
    if version == 1:
        return Analysis(plan, version)
    if len(nodes := plan.walk()) > MAX_DEPTH // 3:
        nesting = depth(plan, lambda node: not node.is_pure_map and not isinstance(node, Filter))
        plan = rebuilt(plan, lambda node: node, _merged) if nesting > MAX_DEPTH else plan
    return Analysis(
        with_independent_seeds(plan, outer) if (outer and outer.seeds) or any(map(given_seed, nodes)) else plan,
        version,
    )


def _flattened(node: Node, nested: bool = False) -> Node:
    """Give a concatenate the inputs of the one that it extends; or, if `nested`, of all that it reads."""
    if not isinstance(node, Concatenate):
        return node
    inputs: list[Node] = []
    stack: list[tuple[Node, Sequence[Node]]] = [(node, ())]
    while stack:
        each, outer = stack.pop()
        source, hints = run_of(each, lambda node: node.is_passthrough)
        if isinstance(source, Concatenate) and (nested or not inputs):
            stack += [(part, hints or outer) for part in reversed(source.inputs)]
        else:
            inputs.append(each if hints else stacked(each, outer))
    return node.over(*inputs)


def _in_format_1(node: Node) -> Node:
    if isinstance(node, Cache):
        return node.replace(in_format_1=True)
    later: list[Node] = []
    first = node
    while isinstance(first, Concatenate) and first.name == node.name:
        later, first = [*first.inputs[1:], *later], first.input
    return node.over(first, *later) if later else node


def _merged(node: Node) -> Node:
    """Join nested concatenates, and skips with only maps between them. Their states would nest too deeply."""
    if not isinstance(node, Skip):
        return _flattened(node, nested=True)
    source, run = run_of(node, lambda each: each.is_pure_map or isinstance(each, Skip))
    counts = [each.count for each in run if isinstance(each, Skip)]
    if len(counts) == 1:
        return node
    return stacked(
        node.replace(inputs=(source,), count=sum(counts)), [each for each in run if each.is_pure_map]
    )
