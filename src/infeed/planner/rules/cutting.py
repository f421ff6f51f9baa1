"""Dividing a plan's sources among logical shards, so that each shard runs the rest on its own rows only.

Each source is cut on its own, as low in the plan as the operators allow. A stage that needs the global order
stays below the cut, and every shard runs it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.formats.common.pieces import LineFile, SeekableFile
from infeed.formats.common.source import FileSource
from infeed.io.paths import size_of
from infeed.ops.combine.repeat import Repeat
from infeed.ops.interleave.inner import Input
from infeed.ops.interleave.node import Interleave
from infeed.ops.row_digest import digest_of, is_digested
from infeed.ops.select.counting import Take
from infeed.ops.sharding.files import ShardFiles
from infeed.ops.sharding.pieces import ShardPieces, ShardStride, even_pieces
from infeed.ops.sources.range import Range
from infeed.ops.split import Split
from infeed.plan.node import Node
from infeed.planner.traversal import run_of, stacked
from infeed.runtime import generators

# How many pieces of a list of files each shard should get, if cutting a file costs nothing, needs its index, or
# makes each part read all of it. Equal numbers of rows matter more if the shards' last rows are dropped.
_FREE, _INDEXED, _REREAD = (32, 256), (8, 256), (8, 16)
# A repeat of less than this for each shard is cut after it, so that no shard's pass is empty.
_FEW_ROWS, _FEW_BYTES = 16, 1 << 10
_MANY_ROWS = 256

_COMPARED_ROWS = 256

# Returns all the rows of a small plan, with seeds that every rank knows.
ReadRows = Callable[[Node], Block | None]


def lists_files(plan: Node) -> bool:
    """Whether the plan's rows may be names of files, rather than what a file holds."""
    return not any(isinstance(node, Interleave) or (node.files and not node.inputs) for node in plan.walk())


@dataclass(frozen=True)
class Cutter:
    """Cuts plans into `shards` parts. With `even`, they get more and smaller pieces.

    Without `read_rows`, as in an inner dataset, lists of files are dealt whole.
    """

    shards: int
    even: bool = False
    read_rows: ReadRows | None = None
    # What is the same for all the shards: each file's pieces, and each list's number of parts.
    _known: dict[Node, Any] = field(default_factory=dict)
    # Of the first rows of each interleave whose function several shards call. The ranks must compare them.
    digests: list[str] = field(default_factory=list)

    def part(self, plan: Node, shard: int, endless: bool = False, keyed: bool = False) -> Node:
        """Return the plan of one shard's rows. With `keyed`, their origins must be those of the whole."""
        node, run = run_of(plan, self._passes)
        endless |= any(isinstance(each, Repeat) and each.count is None for each in run)
        keyed |= any(isinstance(each, Split) for each in run)
        if isinstance(node, Interleave) and (dealt := self._with_names(node, shard, keyed)):
            return stacked(dealt, run)
        if len(node.inputs) > 1 and node.is_shardable:
            return stacked(node.over(*[self.part(each, shard, endless, keyed) for each in node.inputs]), run)
        if isinstance(node, Interleave):
            return stacked(node.over(self.part(node.input, shard, endless, keyed)), run)
        if isinstance(node, FileSource) and not (keyed and isinstance(node, LineFile)):
            if node not in self._known:
                self._known[node] = even_pieces(node, self.shards)
            if len(pieces := self._known[node]) > 1:
                return stacked(
                    ShardPieces(pieces=pieces, shards=self.shards, shard=shard, rotates=endless), run
                )
        return stacked(ShardStride(inputs=(node,), shards=self.shards, shard=shard, rotates=endless), run)

    def _passes(self, node: Node) -> bool:
        """Whether the cut can go below this node, which has one input."""
        if isinstance(node, Repeat) and node.count is None:
            nbytes = [file.size for each in node.walk() for file in each.files]
            few = (
                sum(nbytes) < _FEW_BYTES * self.shards
                if nbytes
                else 0 <= node.input.cardinality < _FEW_ROWS * self.shards
            )
            return not few or (node.input.cardinality >= 0 and bool(nbytes))
        return node.is_shardable and len(node.inputs) == 1 and not isinstance(node, Interleave)

    def _with_names(self, reader: Interleave, shard: int, keyed: bool) -> Node | None:
        """Deal the reader's input, below any repeat of it, if it is a list that each shard can read whole."""
        names, above = run_of(reader.input, lambda node: _keeps_parts(node) and _repeats(node))
        is_long = names.cardinality >= _MANY_ROWS * self.shards and not any(node.files for node in names.walk())
        is_listed = lists_files(names) and not any(node.thread_bound for node in names.walk())
        if is_long or names.endless or _repeats(names) or not is_listed:
            return None
        share = ShardFiles(
            inputs=(names,), workers=self.shards, worker=shard, size_of=size_of, storage=reader.storage
        )
        if reader not in self._known:
            self._known[reader] = self._parts(reader, share, direct=all(not each.is_pure_map for each in above))
        if (parts := self._known[reader]) > 1:
            reader = reader.replace(cut=partial(_inner_part, parts, keyed))
        return reader.over(stacked(share.replace(parts=parts), above))

    def _parts(self, reader: Interleave, share: ShardFiles, direct: bool) -> int:
        """In how many parts to read each file."""
        if self.read_rows is None or (names := self.read_rows(share.input)) is None:
            return 1
        first, wanted = names.slice(0, 1), _REREAD
        with generators.borrowed():
            row = Input.of(0, first.shared().rows()[0], first.origins[0])
            inner = reader.inner().plan(row) if direct else None
        for node in inner.walk() if isinstance(inner, Node) else ():
            if isinstance(node, FileSource) and len(node.pieces(2)) > 1:
                wanted = (
                    _INDEXED if isinstance(node, SeekableFile) and not isinstance(node, LineFile) else _FREE
                )
        sizes = np.array([size or 1 for size in share.sizes(names)], float)
        # No one part may be much of a shard's work, either.
        parts = self.shards * max(wanted[self.even] / len(sizes), 4 * sizes.max() / sizes.sum())
        is_plain = isinstance(inner, Node) and all(_is_cut_at_file(node) for node in inner.walk())
        if parts > 1 and not is_plain and not self._is_repeatable(reader, self.read_rows):
            return 1
        return min(math.ceil(parts), self.shards)

    def _is_repeatable(self, reader: Interleave, read_rows: ReadRows) -> bool:
        """Whether two calls of the function are seen to begin with the same rows, before any map of its own."""

        def source(plan: Node, _: int) -> Node:
            # Data in memory are a map over a range.
            return run_of(plan, lambda node: self._passes(node) and not isinstance(node.input, Range))[0]

        below_cut = reader.replace(cycle_length=1, executor=None, cut=source)
        blocks = [read_rows(Take(inputs=(below_cut,), count=_COMPARED_ROWS)) for _ in range(2)]
        samples = [block.shared().rows() if block else [] for block in blocks]
        if not all(map(is_digested, samples[0])) or (digest := digest_of(samples[:1])) != digest_of(
            samples[1:]
        ):
            return False
        self.digests.append(digest)
        return True


def _is_cut_at_file(node: Node) -> bool:
    return (
        node.is_shardable and not isinstance(node, Interleave) if node.inputs else isinstance(node, FileSource)
    )


def _repeats(plan: Node) -> bool:
    return any(isinstance(node, Repeat) for node in plan.walk())


def _keeps_parts(node: Node) -> bool:
    """Whether its rows keep their origins, which tell the part of a file that each stands for."""
    keeps = node.ignores_values or node.is_passthrough or node.is_pure_map
    return keeps and node.is_shardable and len(node.inputs) == 1


def _inner_part(parts: int, keyed: bool, plan: Node, part: int) -> Node:
    return Cutter(parts).part(plan, part, keyed=keyed)
