"""The plan node of `interleave` and `flat_map`."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import field
from typing import Any

from infeed.block.positions import State
from infeed.block.spec import Spec
from infeed.io.paths import is_url
from infeed.ops.interleave.inner import Inner, Outer, RemoteInner
from infeed.ops.interleave.open_inputs import OpenInputs
from infeed.ops.interleave.ordered import merge_in_order
from infeed.ops.interleave.small import FetchMany
from infeed.ops.interleave.unordered import merge_as_ready
from infeed.ops.map.node import MapNode, parallel_hints
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, SpecUnknown, function_name
from infeed.plan.retained import AutoSeed, Key, retained
from infeed.plan.storage import Inherited, passed_on
from infeed.plan.stream import Stream
from infeed.runtime.threads.prefetcher import ReadLatency, StreamPrefetcher

DEFAULT_CYCLE_LENGTH = 16
_MOST_AUTOTUNE_THREADS = 256


class Interleave(Operator):
    """Makes a dataset from each row, and takes rows from several of those datasets in turn."""

    kind = "interleave"
    depth_weight = 3

    function: Callable[..., Any]
    cycle_length: int = 1
    block_length: int = 1
    parallelism: int | None = None
    deterministic: bool | None = None
    other_arguments: tuple[Any, ...] = ()
    executor: str | None = None
    # Unseeded operators in the inner datasets draw on this.
    seed: AutoSeed = field(default_factory=AutoSeed)
    # The inner datasets' spec, for infeed's own readers.
    inner_spec: Callable[[], Spec] | None = None
    # Stages that a rule has moved into the inner datasets.
    fused: tuple[MapNode, ...] = ()
    # The paths in its input, where the plan tells them.
    listed: Sequence[str] = ()
    # How many inputs to open early, if that is more than a cycle.
    least_ahead: int = 0
    # The options of the readers that the function makes: these, and those of the files that its input lists.
    storage: Inherited = field(default_factory=dict)
    # The kinds and seeds of the random maps in the plans around its inner datasets.
    outer_seeds: frozenset[Any] = frozenset()
    # Returns one part of an inner dataset, if several shards read each.
    cut: Callable[[Node, int], Node] | None = None
    # Makes what runs many small inner datasets at once, besides those that `small` knows.
    fetcher: Callable[[Context], FetchMany] | None = None
    key: Key = field(default_factory=Key)

    def choices(self) -> dict[str, Any]:
        files = (file for node in self.input.walk() for file in node.files)
        return {"storage": {**passed_on((f.path, f.storage) for f in files if f.storage), **self.storage}}

    def arguments(self) -> dict[str, Any]:
        cycle = {"cycle_length": self.cycle_length, "block_length": self.block_length}
        return {"function": function_name(self.function), **(cycle if self.cycle_length > 1 else {})}

    def hints(self) -> dict[str, Any]:
        return parallel_hints(self.parallelism, self.executor, self.deterministic)

    def spec(self, of: SpecOf) -> Spec:
        if self.inner_spec is None:
            raise SpecUnknown
        return self.inner_spec()

    def properties(self) -> Properties:
        return Properties(is_shardable=True)

    def inner(self) -> Inner:
        outer = Outer(self.draw_number, self.outer_seeds)
        return Inner(
            self.function,
            self.other_arguments,
            self.seed,
            self.fused,
            self.label,
            self.storage,
            outer,
            self.cut,
        )

    def stream(self, context: Context, state: State) -> Stream:
        parallel = self.parallelism is not None and not context.probing
        unordered = _is_unordered(context, parallel and context.may_reorder(self.deterministic), state)
        ahead = max(self.cycle_length, self.least_ahead) if parallel or unordered else 0
        tuned = self.parallelism in (None, AUTOTUNE)
        threads = min(2 * ahead, _MOST_AUTOTUNE_THREADS) if tuned or not ahead else self.parallelism or 0
        inner = self.inner()
        context = context._replace(
            listed=self.listed or context.listed, changes_thread=context.changes_thread or bool(threads)
        )
        context.metrics.executor = self.executor or "threads" * bool(threads)
        with ExitStack() as stack:
            most_streams, least_rows = self.cycle_length + ahead + 1, 2 * self.block_length + 1
            inside = context._replace(
                siblings=context.siblings * (most_streams - 1), order_log=None, on_first_row=None
            )
            open_inner = inner.opener(inside._replace(nested=context.nested or bool(threads)))
            # Reads of a URL look quick while its read-ahead lasts, but each opening waits.
            remote_files = self.least_ahead or (len(self.listed) and is_url(os.fsdecode(self.listed[0])))
            latency = retained(self.key, ReadLatency) if tuned and not unordered and not remote_files else None
            local = None if self.fused or self.cut or self.executor in ("processes", "ray") else inner
            if threads and self.executor in ("processes", "ray"):
                remote = stack.enter_context(RemoteInner(inner, inside, self.executor, threads, tuned))
                open_inner, threads, latency = remote.stream, remote.threads, None
            prefetcher = StreamPrefetcher(context, threads, most_streams, least_rows, latency)
            stack.enter_context(prefetcher)
            many = self.fetcher(context) if self.fetcher else None
            open_inputs = OpenInputs(context, self.input, prefetcher, open_inner, ahead, state, local, many)
            # With one open input, the block length decides nothing.
            block_length = self.block_length if self.cycle_length > 1 else 1 << 62
            if unordered:
                yield from merge_as_ready(context, open_inputs, self.cycle_length, block_length, state)
            else:
                yield from merge_in_order(open_inputs, self.cycle_length, block_length, state)


def _is_unordered(context: Context, wanted: bool, state: State) -> bool:
    """A state goes on in the manner in which it was made."""
    saved = "script" in state if state else None
    if context.order_log and context.replayed:
        return context.order_log.is_unordered(wanted, saved)
    return wanted and not context.replayed if saved is None else saved


class FlatMap(Interleave):
    kind = "flat_map"
