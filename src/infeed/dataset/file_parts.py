"""Taking a plan apart into the plans that read its single files."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from infeed.block.hashing import hash_ints
from infeed.block.origins import KEY
from infeed.block.row_errors import RowError
from infeed.block.spec import Signature
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.indexed import FileRows, IndexedFiles
from infeed.formats.common.table import Table
from infeed.ops.interleave.inner import Input
from infeed.ops.interleave.node import Interleave
from infeed.ops.select.filter import Filter
from infeed.ops.select.ignore_errors import IgnoreErrors
from infeed.ops.shuffle.node import Shuffle
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.planner.traversal import rebuilt, run_of, stacked

_NOT_COMPARED = ("inputs", "key", "function")


class Part(NamedTuple):
    """A plan, its `pass_key`, and the `repr` of the row that an interleave made it from."""

    plan: Node
    key: int = 0
    name: str = ""


def is_map(node: Node) -> bool:
    return node.is_pure_map and not isinstance(node, IndexedFiles)


def ignores_order(node: Node) -> bool:
    """Whether the stage makes the same rows of its input's, in whatever order they come."""
    return is_map(node) or isinstance(node, Filter | IgnoreErrors | Shuffle)


def peeled(plan: Node) -> tuple[Node, list[Node]]:
    """Return what lies under the last stages that ignore the order, and those stages without any shuffle."""
    source, run = run_of(plan, ignores_order)
    return source, [node for node in run if not isinstance(node, Shuffle)]


def reads_files(plan: Node) -> bool:
    return any(node.files for node in plan.walk())


def indexed_parts(plan: Node) -> list[Part] | None:
    """Return the files of a plan that only reads all their rows by index, one after another."""
    if isinstance(plan, IndexedFiles) and isinstance(plan.input, FileRows):
        is_whole = plan.cardinality == sum(map(len, plan.access.ranges))
        return list(map(Part, plan.sources, plan.input.keys.tolist())) if is_whole else None
    return None


def inner_parts(node: Interleave, pipeline: Pipeline) -> list[Part] | None:
    """Return an interleave's inner plans, unshuffled; or None unless they read the same files in each epoch."""
    names = stacked(*peeled(node.input))
    for each in names.walk():
        if each.endless or each.thread_bound or each.arguments().get("seed") is not None:
            return None
    return evaluate(pipeline._replace(plan=names), partial(_inner_parts, node, names))


def _inner_parts(node: Interleave, names: Node, context: Context) -> list[Part] | None:
    parts: list[Part] = []
    inner, shared = node.inner(), partial(_with_shared_table, node.listed, {})
    with context.open(context.planner(names)) as reader:
        for block in reader:
            for value, origin in zip(block.rows(), block.origins, strict=True):
                row = Input.of(len(parts), value, origin)
                if isinstance(plan := inner.plan(row), RowError):
                    raise plan.locate(row.origin, context.run.labels).release()
                if not reads_files(plan):
                    return None
                if (files := indexed_parts(plan)) and len(files) == 1:
                    plan = files[0].plan
                parts.append(Part(rebuilt(plan, shared), hash_ints(int(row.origin[KEY])), repr(value)))
    return parts


def _with_shared_table(listed: Sequence[str], tables: dict[str, Table], node: Node) -> Node:
    """The tables that an interleave opens one at a time have the types of all the files that it lists."""
    own = getattr(node, "table", None)
    if not isinstance(own, Table) or not len(own.paths) <= 1 < len(listed):
        return node
    key = repr((node.kind, getattr(node, "compression", None), node.arguments()))
    table = tables.get(key) or tables.setdefault(key, Table(listed))
    return node.replace(table=table) if node.files[0].path in table.members else node


def _identity(function: Any) -> Any:
    """A lambda inside an interleave's function is made anew for each file, but may well be the same."""
    if type(function) is not FunctionType or function.__closure__ or function.__defaults__:
        return id(function)
    return id(function) if function.__kwdefaults__ else (id(function.__code__), id(function.__globals__))


def _stage_key(node: Node) -> Any:
    values = [getattr(node, each.name) for each in fields(node) if each.name not in _NOT_COMPARED]
    settings = repr([value.spec if isinstance(value, Signature) else value for value in values])
    return type(node), settings, _identity(node.user_function), node.auto_seed


def with_common_stages_apart(
    parts: Sequence[Part], may_move: Callable[[Node], bool]
) -> tuple[list[Part], list[Node]]:
    """Return the parts without the last stages that all of them have, and those stages."""
    common = []
    for layer in zip(*[run_of(part.plan, may_move)[1][::-1] for part in parts], strict=False):
        if len(set(map(_stage_key, layer))) > 1:
            break
        common.append(layer)
    if not common:
        return list(parts), []
    below = [part._replace(plan=node.input) for part, node in zip(parts, common[-1], strict=True)]
    return below, [layer[0] for layer in reversed(common)]
