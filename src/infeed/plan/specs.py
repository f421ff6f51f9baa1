"""Working out the element spec of a plan, without recursion and once for each node."""

import weakref
from collections.abc import Callable
from typing import Any

from infeed.block.spec import Spec
from infeed.plan.node import Node, SpecUnknown

# None stands for a spec that is unknown.
_STATIC: "weakref.WeakKeyDictionary[Node, Spec | None]" = weakref.WeakKeyDictionary()


class _InputsFirst(Exception):
    """A node has asked for the spec of an input, which must be worked out first."""


def _spec(plan: Node, known: Any, unknown: Callable[[Node], Spec | None]) -> Spec | None:
    def of(node: Node) -> Spec:
        if node not in known:
            raise _InputsFirst
        if known[node] is None:
            raise SpecUnknown
        return known[node]

    stack = [plan]
    while stack:
        node = stack.pop()
        try:
            if node not in known:
                known[node] = node.spec(of)
        except _InputsFirst:
            stack += [node, *node.inputs]
        except SpecUnknown:
            known[node] = unknown(node)
    return known[plan]


def static_spec(plan: Node) -> Spec | None:
    """Return the element spec, if it is known without running anything."""
    return _spec(plan, _STATIC, lambda _: None)


def probed_spec(plan: Node, probe: Callable[[Node], Spec]) -> Spec:
    """Return the element spec, and call `probe` on each stage whose spec is needed and unknown."""
    return _spec(plan, {}, probe)
