"""One worker's steps, from the logical shards that fill its slots of each global batch.

With as many workers as shards, each runs one. On a smaller cluster a worker joins several, and on a larger one
it keeps a part of one. So the global batches are the same on any cluster.

A position is a dict with an entry for each shard that it knows of: a step, the shard's state after that step,
and where its sources start if the job has been changed. A restore goes on from there to the saved step.
"""

import base64
import itertools
import json
import zlib
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from time import perf_counter
from typing import Any, cast

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.positions import LazyState, Positions, fixed
from infeed.block.structure import LEAF
from infeed.distributed.changes import with_starts
from infeed.distributed.local_steps import LocalStep, LocalSteps, emptied
from infeed.ops.batch.collate import Pad, Stack, batch_origins
from infeed.ops.sharding.full_steps import FullSteps, is_short_only_at_end
from infeed.ops.sharding.layout import COUNT, Layout
from infeed.ops.sharding.replicas import CollateReplicas
from infeed.options import AUTOTUNE
from infeed.plan import sizing
from infeed.plan.context import Context, Scope
from infeed.plan.node import Node
from infeed.planner.analysis import Analysis
from infeed.planner.physical import physical
from infeed.planner.rules.sharding import Scheme, Sharder, shard_steps, steps_of
from infeed.planner.traversal import rebuilt, run_of

Position = dict[str, list[Any]]
_START: list[Any] = [0, None, None]


@dataclass(frozen=True, eq=False)
class _Uncollated(Stack):
    """Keeps each step's rows as they are, with the collate that is to batch them."""

    collate: Stack

    def __call__(self, context: Context, rows: Block, sizes: Indices) -> Block:
        groups = [(rows.slice(*span), self.collate) for span in pairwise([0, *sizes.cumsum().tolist()])]
        return Block(LEAF, [Objects(groups)], batch_origins(rows, sizes))


class Shards:
    """Plans and reads the shards of one worker. `layout` is that of the cluster."""

    def __init__(
        self,
        analysis: Analysis,
        sharder: Sharder,
        scheme: Scheme,
        layout: Layout,
        drop: bool,
        per_step: int = 1,
    ) -> None:
        self.analysis, self.sharder, self.scheme, self.drop = analysis, sharder, scheme, drop
        self.size, self.per_step, self.masked = analysis.plan.batch_size, per_step, False
        self._cluster = replace(layout, width=-(-(self.size or 0) // (layout.workers * layout.replicas)))
        self.layout = self._cluster if scheme.policy == "DATA" else replace(self._cluster, workers=1, worker=0)
        self._joins = scheme.policy != "DATA" and (scheme.shards, scheme.replicas) != (
            layout.workers,
            layout.replicas,
        )
        self.own = self._own_shards()
        if scheme.shards > 1 and self.size is not None and self.size < scheme.shards * scheme.replicas:
            raise ValueError(
                f"the batch size, {self.size}, is too small for the state's {scheme.shards} shards"
            )

    @property
    def reads_ahead(self) -> bool:
        """Whether the steps are made on a thread of their own."""
        return not self._joins

    def _own_shards(self) -> range:
        shards, (start, stop, whole) = self.scheme.shards, self._slots(self.size)
        if not self._joins:
            return range(shard := self._cluster.worker % shards, shard + 1)
        if self._is_uneven:
            return range(shards)
        return range(
            first := min(start * shards // whole, shards - 1), max(-(-stop * shards // whole), first + 1)
        )

    @property
    def _is_uneven(self) -> bool:
        """Whether the shards take turns at the larger shares, so that their slots move from step to step."""
        return bool(self.size and self.size % (self.scheme.shards * self.scheme.replicas))

    def _slots(self, rows: int | None) -> tuple[int, int, int]:
        """This worker's run of slots in a step, and the number of all. With no one size, they are shares."""
        cluster = self._cluster
        if rows is None:
            return cluster.worker, cluster.worker + 1, cluster.workers
        start = int(cluster.starts(counts := np.array([rows]))[0])
        return start, start + int(cluster.sizes(counts).sum()), rows

    def least_rows(self, shard: int = 0) -> int:
        """Return the fewest rows that a shard gives to a full step."""
        if self.scheme.policy == "DATA":
            return self.size or self._cluster.workers * self._cluster.replicas
        return min(self.scheme.layout(shard).quotas(self.size)) if self.size else self.scheme.replicas

    def steps_plan(self, rows: Node, shard: int) -> LocalSteps:
        """Return the steps of one shard, given the plan of its batches."""
        layout = Layout(1, 0, 1, padded=False) if self._joins else self.layout
        plan = (
            steps_of(rows, layout)
            if self.scheme.policy == "DATA"
            else shard_steps(rows, self.scheme, shard, layout)
        )
        if self.drop and not is_short_only_at_end(self.analysis.plan):
            plan = FullSteps(inputs=(plan,), rows=self.least_rows(shard))
        if self._joins:
            plan = rebuilt(plan, partial(_uncollated, _padding(rows)))
        planned = physical(self.analysis._replace(plan=plan), None if self._joins else AUTOTUNE)
        return LocalSteps(planned, layout, self.per_step, self.masked and not self._joins)

    def planned(self, shard: int, starts: Any = None) -> LocalSteps:
        return self.steps_plan(with_starts(self.sharder.rows(self.scheme, shard), starts), shard)

    def within(self, context: Context, shard: int) -> Context:
        """Return the context in which a shard runs."""
        own = context._replace(shard_key=shard + 1) if self.scheme.policy == "PIECES" else context
        return own._replace(siblings=len(self.own), order_log=None) if self._joins else own

    def own_part(self, position: Position) -> Position:
        return {str(shard): position.get(str(shard), _START) for shard in self.own}

    def _read(
        self, context: Context, shard: int, entry: list[Any], first: int
    ) -> Generator[list[LocalStep], None, None]:
        """One shard's steps from step `first` on, each with its entry of the position."""
        (step, state, starts), name = entry, str(shard)
        local, context = self.planned(shard, starts), self.within(context, shard)
        if state is None and step < first:
            step, state = first, local.state_after(context, None, first - step)
        with closing(local.read(context, state)) as blocks:
            for steps in blocks:
                for number, each in enumerate(steps, step + 1):
                    each.mark = partial(_entry, name, number, each.mark, starts)
                passed, step = max(first - step, 0), step + len(steps)
                if passed < len(steps):
                    yield steps[passed:]

    def read(self, context: Context, position: Position, first: int) -> Generator[list[LocalStep], None, None]:
        """Yield some steps at a time, from step `first` on. Their marks give this worker's entries."""
        own = self.own_part(position)
        readers = {shard: self._read(context, shard, own[str(shard)], first) for shard in self.own}
        if not self._joins:
            return readers[self.own[0]]
        return _in_lists(self._joined(context, readers, own))

    def _joined(
        self,
        context: Context,
        readers: Mapping[int, Generator[list[LocalStep], None, None]],
        position: Position,
    ) -> Generator[LocalStep, None, None]:
        marks = {shard: fixed({str(shard): position[str(shard)]}) for shard in readers}
        with Scope() as scope:
            each = [chain.from_iterable(scope.enter_context(closing(reader))) for reader in readers.values()]
            context = context._replace(scope=scope, metrics=context.metrics.input("join", "batch"))
            for steps in zip(*each, strict=False) if self.drop else itertools.zip_longest(*each):
                parts = {shard: step for shard, step in zip(readers, steps, strict=True) if step}
                marks |= {shard: step.mark for shard, step in parts.items()}
                yield self._step(context, parts, partial(_merged, list(marks.values())))

    def _step(self, context: Context, parts: Mapping[int, LocalStep], mark: LazyState) -> LocalStep:
        """Batch this worker's rows of one step."""
        groups: list[tuple[Block, Stack]] = [step.batches[0] for step in parts.values()]
        if self._is_uneven:
            rows = Block.join([rows for rows, _ in groups])
            own = [rows.slice(*self._slots(len(rows))[:2])]
        else:
            start, stop, whole = self._slots(self.size)
            own = []
            for shard, (rows, _) in zip(parts, groups, strict=True):
                share = max(whole // self.scheme.shards, len(rows)) if self.size else len(rows)
                edges = [
                    max(edge * self.scheme.shards - shard * whole, 0) * share // whole for edge in (start, stop)
                ]
                own.append(rows.slice(*edges))
        rows = Block.join([part for part in own if len(part)] or [groups[0][0].slice(0, 1)])
        count = sum(map(len, own))
        origins = rows.origins.copy()
        origins[0, COUNT] = count
        collate = CollateReplicas(inputs=(Node(),), layout=self.layout, collate=groups[0][1])
        block = collate.steps(context, rows.with_origins(origins), np.array([len(rows)]))
        (step,) = LocalSteps(collate, self.layout, masked=self.masked).steps(
            block.at(Positions.of(lambda _: mark(), 1))
        )
        return step

    def filler(self, context: Context) -> LocalStep | None:
        """Return a step with no real rows, made from this worker's first or another's, if there is any."""
        context = context._replace(metrics=context.metrics.input("filler", "filler"), order_log=None)
        others = range(self.scheme.shards) if self.scheme.policy == "PIECES" or self._joins else ()
        for shard in dict.fromkeys([*self.own, *others]):
            with closing(self._read(context, shard, _START, 0)) as blocks, Scope() as scope:
                for first, *_ in blocks:
                    if self._joins:
                        first = self._step(context._replace(scope=scope), {shard: first}, first.mark)
                    return emptied(first)
        return None


def _in_lists(steps: Generator[LocalStep, None, None]) -> Generator[list[LocalStep], None, None]:
    """The steps that come in a short time together, since the ranks agree on each list in one round."""
    ready, deadline = [], 0.0
    with closing(steps):
        try:
            for step in steps:
                ready.append(step)
                if perf_counter() > deadline:
                    yield ready
                    ready, deadline = [], perf_counter() + sizing.BLOCK_SECONDS
        except Exception:
            yield from filter(None, [ready])
            raise
    yield from filter(None, [ready])


def _entry(shard: str, step: int, mark: LazyState, starts: Any) -> Position:
    return {shard: [step, mark(), starts]}


def _merged(marks: Iterable[LazyState]) -> Position:
    return {shard: entry for mark in marks for shard, entry in mark().items()}


def _padding(plan: Node) -> Stack | None:
    """How to batch rows that several shards have padded, if nothing has changed them since."""
    node, _ = run_of(plan, lambda each: each.ignores_values or each.is_passthrough)
    collate = getattr(node, "collate", None)
    return replace(collate, static=None) if isinstance(collate, Pad) else None


def _uncollated(padding: Stack | None, node: Node) -> Node:
    if not isinstance(node, CollateReplicas) or node.collate is None:
        return node
    return node.replace(collate=_Uncollated(padding if padding and node.shown_as == "split" else node.collate))


def packed(position: Position) -> str:
    """Return a position as compressed text. The shards' entries are much alike."""
    return base64.b64encode(zlib.compress(json.dumps(position, separators=(",", ":")).encode())).decode()


def unpacked(text: str) -> Position:
    return cast(Position, json.loads(zlib.decompress(base64.b64decode(text))))
