"""The physical plan: applies the rules, and makes the choices that only affect speed."""

from typing import Any, cast

from infeed.ops.batch.batch import Batch
from infeed.ops.interleave.inner import Outer
from infeed.ops.map.node import MapNode
from infeed.ops.prefetch import Prefetch
from infeed.ops.select.filter import Filter
from infeed.ops.select.row_chain import RowChain
from infeed.options import AUTOTUNE
from infeed.plan.node import MAX_DEPTH, Node, checked_depth
from infeed.planner.analysis import Analysis, analyse
from infeed.planner.rules import optimize
from infeed.planner.traversal import depth, rebuilt, run_of


def physical(analysis: Analysis, prefetch: int | None = None) -> Node:
    """Return the plan that runs. It ends with a `prefetch` of that many rows, if one is given."""
    plan = analysis.plan
    for rule in optimize.RULES:
        plan = rule(plan)
    if analysis.version == 1:
        plan = rebuilt(plan, _with_format_1_tag)
    elif len(plan.walk()) > MAX_DEPTH // 3 and depth(plan) > MAX_DEPTH:
        plan = rebuilt(plan, lambda node: node, _chained)
        checked_depth(depth(plan))
    plan = rebuilt(plan, lambda node: node.lower())
    if prefetch is None:
        return plan
    if isinstance(plan, Prefetch):
        return plan.replace(buffer_size=max(plan.buffer_size, prefetch))
    return Prefetch(inputs=(plan,), buffer_size=prefetch)


def for_iterator(analysis: Analysis) -> Node:
    """As `physical`, making batches in the background if the user has asked for threads and nothing minds."""
    nodes = analysis.plan.walk()
    parallel = any(getattr(node, "parallelism", None) for node in nodes)
    bound = any(node.thread_bound or node.has_outside_state for node in nodes)
    plan = physical(analysis)
    background = isinstance(plan, Batch) and parallel and not bound
    return Prefetch(inputs=(plan,), buffer_size=AUTOTUNE) if background else plan


def for_inner_dataset(version: int, written: Node, outer: Outer | None = None) -> Node:
    """Plan a dataset that the function of `outer` has returned. A bare source of infeed's needs no planning."""
    bare = not written.inputs and written.user_function is None
    return written.lower() if bare else physical(analyse(written, version, outer))


def _chained(node: Node) -> Node:
    source, run = run_of(
        node, lambda each: isinstance(each, Filter | MapNode) and not getattr(each, "parallelism", 0)
    )
    return RowChain(inputs=(source,), stages=cast(Any, tuple(run))) if len(run) > 1 else node


def _with_format_1_tag(node: Node) -> Node:
    if not isinstance(node, MapNode):
        return node
    return node.replace(format_1_tag=sum(isinstance(each, MapNode) for each in node.walk()) + len(node.fused))
