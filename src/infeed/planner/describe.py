"""Plans as text."""

from collections.abc import Callable
from typing import Any

from infeed.plan.node import Node
from infeed.planner.traversal import run_of


def _call(name: str, arguments: dict[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items() if value is not None)})"


def signature(plan: Node) -> list[str]:
    """Return what a state must agree on: each operator that decides the rows, without names and hints."""
    return [_call(node.kind, node.arguments()) for node in plan.walk() if not node.is_passthrough]


def _line(node: Node) -> str:
    own = _call(node.label, {**node.arguments(), **node.hints(), "files": len(node.files) or None})
    fused = [_call(stage.label, stage.arguments()) for stage in getattr(node, "fused", ())]
    # A chain's earlier stages run before it, and an interleave's run on what it reads.
    return " + ".join([*fused, own] if node.is_pure_map else [own, *fused])


def _remarked_line(node: Node) -> str:
    return f"{_line(node)}  # {remark}" if (remark := getattr(node, "remark", None)) else _line(node)


def outline(plan: Node, line_of: Callable[[Node], str] = _line) -> list[str]:
    """Return a line for each stage, from the source down. The inputs of a stage with several are indented."""
    source, run = run_of(plan, lambda node: len(node.inputs) == 1)
    branches = [outline(each, line_of) for each in source.inputs]
    above = [("  " if index else "- ") + line for lines in branches for index, line in enumerate(lines)]
    return [*above, *map(line_of, [source, *run])]


def before_and_after(written: Node, run: Node) -> str:
    """Return the text of `explain`: the plan as it was written, and as it runs."""
    return "\n  ".join(["As written:", *outline(written, _remarked_line)]) + "\n  ".join(
        ["\nAs run:", *outline(run)]
    )
