"""Rebuilding a plan so that it can be read by index, or shuffled as a whole."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from infeed.block.block import Block
from infeed.block.hashing import hash_ints
from infeed.block.row_errors import RowError
from infeed.dataset.file_parts import (
    Part,
    ignores_order,
    indexed_parts,
    inner_parts,
    is_map,
    peeled,
    reads_files,
    with_common_stages_apart,
)
from infeed.dataset.mixed_shuffle import mixed
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.indexed import IndexableFile, Indexed, IndexedFiles, indexed_files
from infeed.formats.common.source import FileSource
from infeed.io.paths import shown
from infeed.ops.cache.node import Cache
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.interleave.indexed import IndexedInterleave
from infeed.ops.interleave.node import Interleave
from infeed.ops.select.counting import Skip
from infeed.ops.shuffle.mixing import MixPieces
from infeed.ops.shuffle.node import Shuffle
from infeed.ops.sources.range import Range
from infeed.ops.split import Split
from infeed.plan.context import Context, Scope
from infeed.plan.node import Node
from infeed.planner.traversal import rebuilt, run_of, stacked

_STAND_IN = Range(values=range(1))


class _Finished(Node):
    """Keeps `rebuilt` out of a plan."""

    plan: Node


class _Indexer:
    """It first tries a plan with stand-ins for the files, so that nothing is scanned in vain."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self.inner_parts = cache(partial(inner_parts, pipeline=pipeline))

    def obstacle(self, plan: Node) -> Node | None:
        """Return the first stage that keeps the plan from being read by index, if any."""
        tried = self._rebuilt(plan, lambda _: _STAND_IN)
        return None if tried.indexable else next(node for node in tried.walk() if not node.indexable)

    def cause(self, obstacle: Node) -> str:
        """Say why a stage cannot be read by index. For an interleave, that may be one of its files."""
        if isinstance(obstacle, MixPieces):
            return "shuffle() mixes files that have no index in a buffer"
        if isinstance(obstacle, Interleave):
            for part in self.inner_parts(obstacle) or ():
                if inner := self.obstacle(part.plan):
                    return self.cause(inner)
            return f"{obstacle.label} has an index only if it reads files, and the same files in each epoch"
        if isinstance(obstacle, FileSource):
            return f"the file {shown(obstacle.file.path)} {obstacle.why_no_index()}"
        if obstacle.endless:
            return f"{obstacle.label} never ends"
        if obstacle.inputs:
            return f"the rows that {obstacle.label} gives are known only once it has read all its input"
        return f"{obstacle.label} gives its rows only in order"

    def refusal(self, plan: Node, obstacle: Node, wanted: str, call: str, other: str = "") -> str:
        """Word an error. `call` is what would work after a cache, and `other` is another remedy."""
        remedy = (
            f"write .cache().{call}, which reads every row once and keeps it in memory (or on disk, with "
            "cache(filename))"
        )
        if plan.endless:
            repeats = any(node.kind == "repeat" and node.endless for node in plan.walk())
            remedy = f"put {call} before repeat()" if repeats else f"write .take(n).cache().{call}"
        return f"{wanted} needs rows by index, but {self.cause(obstacle)}. Instead, {other}{remedy}"

    def indexed(self, plan: Node) -> Node:
        """Return the plan with its files indexed and its caches filled."""
        return self._rebuilt(plan, self._with_index)

    def _rebuilt(self, plan: Node, with_index: Callable[[Node], Node]) -> Node:
        def down(node: Node) -> Node:
            if not node.indexable and self._may_get_index(node):
                return _Finished(plan=with_index(node))
            is_last = node.indexable or not node.inputs or isinstance(node, Interleave)
            return _Finished(plan=node) if is_last else node

        return rebuilt(plan, lambda node: node.plan if isinstance(node, _Finished) else node, down)

    def _may_get_index(self, node: Node) -> bool:
        if isinstance(node, Interleave):
            parts = self.inner_parts(node)
            return bool(parts) and not any(self.obstacle(part.plan) for part in parts or ())
        if isinstance(node, IndexableFile):
            return not node.why_no_index()
        return isinstance(node, Cache) and not node.endless

    def _with_index(self, node: Node) -> Node:
        if isinstance(node, Cache):
            return node.replace(length=evaluate(self._pipeline._replace(plan=node), partial(_filled, node)))
        if not isinstance(node, Interleave):
            return self.joined([Part(node)]).plan
        parts, maps = with_common_stages_apart(self.inner_parts(node) or (), is_map)
        plan, lengths = self.joined(parts)
        is_shuffled = any(isinstance(each, Shuffle) for each in run_of(node.input, ignores_order)[1])
        if len(parts) > 1 and (node.cycle_length > 1 or is_shuffled):
            rows, reading = run_of(plan, lambda each: each.is_pure_map)
            order = IndexedInterleave(
                inputs=(rows, node.input) if is_shuffled else (rows,),
                lengths=tuple(lengths),
                names=tuple(part.name for part in parts),
                cycle_length=node.cycle_length,
                block_length=node.block_length,
            )
            plan = stacked(order, reading)
        return stacked(plan, maps)

    def joined(self, parts: Sequence[Part]) -> Indexed:
        """Return the parts' rows end to end. Files that are read alike share one source."""
        plans, lengths = [], []
        for alike, run in groupby(parts, lambda part: _reading(part.plan)):
            group = list(run)
            if alike:
                files: list[Any] = [_under_skip(part.plan) for part in group]
                found = [indexed_files(files, [part.key for part in group], alike.skip)]
            else:
                found = [Indexed(plan := self.indexed(part.plan), [plan.cardinality]) for part in group]
            plans += [each.plan for each in found]
            lengths += [length for each in found for length in each.lengths]
        if len(plans) == 1:
            return Indexed(plans[0], lengths)
        # Each input gets only a few rows of a block, which are not worth starting threads for.
        return Indexed(Concatenate(inputs=tuple(rebuilt(plan, _unthreaded) for plan in plans)), lengths)

    def keeps_keys(self, source: Node) -> bool:
        """Whether the keys of its `parts` are the ones that streaming it gives."""
        if isinstance(source, MixPieces) or not isinstance(source, Interleave):
            return isinstance(source, FileSource | Cache) or indexed_parts(source) is not None
        inner = [_under_skip(peeled(part.plan)[0]) for part in self.inner_parts(source) or ()]
        return all(isinstance(each, FileSource) for each in inner)

    def parts(self, whole: Part) -> list[Part] | None:
        """Return plans that between them give the same rows, each from one file where that is possible."""
        source, run = peeled(whole.plan)
        children = indexed_parts(source)
        if isinstance(source, Interleave):
            children = self.inner_parts(source)
        elif isinstance(source, Concatenate):
            first, chain = run_of(source, lambda node: isinstance(node, Concatenate))
            inputs = [first, *(each for node in chain for each in node.inputs[1:])]
            children = [Part(each, hash_ints(number)) for number, each in enumerate(inputs)]
        if not children:
            first = run_of(source, lambda node: ignores_order(node) or node.ignores_values)[0]
            is_one_file = isinstance(first, FileSource) and not source.endless
            will_do = is_one_file or not self.obstacle(source)
            return [whole._replace(plan=stacked(source, run))] if will_do else None
        found = []
        for child in children:
            key = hash_ints(whole.key, child.key) if whole.key else child.key
            if (own := self.parts(child._replace(key=key))) is None:
                return None
            found += [part._replace(plan=stacked(part.plan, run)) for part in own]
        return found


class _Reading(NamedTuple):
    """What files must have in common to share a source."""

    format: type
    arguments: str
    table: object
    skip: int


def _under_skip(plan: Node) -> Node:
    return plan.input if isinstance(plan, Skip) else plan


def _reading(plan: Node) -> _Reading | None:
    """Return None unless the plan is just a file, whose header may be skipped."""
    if not isinstance(file := _under_skip(plan), IndexableFile):
        return None
    skip = plan.count if isinstance(plan, Skip) else 0
    return _Reading(type(file), repr(file.arguments()), getattr(file, "table", None), skip)


def _unthreaded(node: Node) -> Node:
    return node.replace(parallelism=None) if isinstance(node, IndexedFiles) else node


def _filled(cache: Cache, context: Context) -> int:
    planned = context.planner(cache)
    assert isinstance(planned, Cache)
    return int(planned.completed(context).edges[-1])


def indexed(pipeline: Pipeline, call: str) -> Node:
    """Return an indexable plan with the same rows in the same order. `call` is named in an error."""
    plan, indexer = pipeline.plan, _Indexer(pipeline)
    if obstacle := indexer.obstacle(plan):
        raise ValueError(indexer.refusal(plan, obstacle, call, call))
    return indexer.indexed(plan)


def subscript_error(pipeline: Pipeline) -> TypeError:
    """Return the error of `[]` on a plan that is not indexable. It advises only what would work."""
    plan, indexer = pipeline.plan, _Indexer(pipeline)
    if obstacle := indexer.obstacle(plan):
        return TypeError(indexer.refusal(plan, obstacle, "dataset[i]", "indexed()"))
    return TypeError(
        "dataset[i] needs the files to be indexed, or the cache to be filled, which may take long: use "
        "indexed() once, as in rows = dataset.indexed(), and then rows[i]"
    )


def shuffled(pipeline: Pipeline, shuffle: Callable[..., Shuffle]) -> Node:
    """Return a plan with all the rows in a random order. `shuffle` makes a node from its inputs and size."""
    plan, indexer = pipeline.plan, _Indexer(pipeline)
    if plan.indexable:
        return shuffle(inputs=(plan,), buffer_size=None)
    (source, run), keeps_keys = peeled(plan), False
    # A split keeps rows by their keys, so it can come after the shuffle if those stay as they are.
    while isinstance(source, Split):
        split, (source, below) = source, peeled(source.input)
        run, keeps_keys = [*below, split, *run], True
    parts = indexer.parts(Part(source))
    if parts is None or (source.indexable and not reads_files(source)):
        obstacle = indexer.obstacle(plan) or source
        # Files alone need no index to be shuffled.
        wanted = "a full shuffle" if obstacle.kind == source.kind else f"a full shuffle after {source.label}"
        raise ValueError(indexer.refusal(plan, obstacle, wanted, "shuffle()", "pass buffer_size, or "))
    if keeps_keys and not indexer.keeps_keys(source):
        raise ValueError(
            f"a full shuffle cannot follow a split of {source.label}: shuffle before split, or pass buffer_size"
        )
    parts, common = with_common_stages_apart(parts, ignores_order)
    readings = {_reading(part.plan) or part.plan for part in parts}
    if any(indexer.obstacle(part.plan) for part in parts) or (keeps_keys and len(readings) > 1):
        source = mixed(parts, shuffle, pipeline, keeps_keys)
    else:
        source = shuffle(inputs=(indexer.joined(parts).plan,), buffer_size=None)
    return stacked(source, [*common, *run])


def row_at(pipeline: Pipeline, index: int) -> Any:
    """Return one row of an indexable pipeline's epoch 0, or raise its error."""

    def read(context: Context) -> Block:
        plan = context.planner(pipeline.plan)
        assert isinstance(plan, Node)
        with Scope() as scope:
            return plan.index(context._replace(scope=scope))(np.array([index]))

    (row,) = evaluate(pipeline, read).separate_rows()
    if isinstance(row, RowError):
        raise row.release()
    return row
