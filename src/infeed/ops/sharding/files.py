"""Keeping one worker's file names, dealt by size so that the workers end close together."""

import heapq
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, inverse
from infeed.block.block import Block
from infeed.block.hashing import hash_counters
from infeed.block.origins import RECORD, SUB
from infeed.block.positions import State
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, counted
from infeed.plan.storage import Inherited, inheriting
from infeed.plan.stream import Stream

_MOST_SWAPS = 200
_CLOSE_ENOUGH = 0.005


def deal(sizes: Indices, workers: int, key: int) -> Indices:
    """A worker for each file. The key varies the deal among those that balance about as well."""
    noise = hash_counters(key, np.arange(len(sizes) + workers)) / 2.0**63
    loads = [(0, rank, worker) for rank, worker in enumerate(noise[len(sizes) :].argsort().tolist())]
    owners = np.empty(len(sizes), np.int64)
    for file in (-(sizes + 1.0) * (1 + noise[: len(sizes)] / 4)).argsort(kind="stable").tolist():
        load, rank, owners[file] = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[file]) + 1, rank, int(owners[file])))
    for _ in range(_MOST_SWAPS):
        if not _swap(sizes, owners, workers):
            break
    return owners


def _swap(sizes: Indices, owners: Indices, workers: int) -> bool:
    """Exchange the pair of files that brings the fullest and the emptiest worker closest."""
    loads = np.bincount(owners, sizes, workers)
    full, empty = loads.argmax(), loads.argmin()
    gap = loads[full] - loads[empty]
    given, taken = np.flatnonzero(owners == full)[:256], np.flatnonzero(owners == empty)[:256]
    if gap <= _CLOSE_ENOUGH * loads[full] or not len(taken):
        return False
    gaps = np.abs(gap - 2 * (sizes[given, None] - sizes[taken]))
    row, column = np.unravel_index(gaps.argmin(), gaps.shape)
    if gaps[row, column] >= gap:
        return False
    owners[given[row]], owners[taken[column]] = empty, full
    return True


def all_rows(plan: Node, context: Context) -> Block | None:
    """Return the rows of a small plan, as every shard sees them."""
    with context._replace(requires_determinism=True, shard_key=0).open(plan) as reader:
        blocks = list(reader)
    return Block.join(blocks) if blocks else None


class ShardFiles(Operator):
    """Every worker reads all the names. The state is the number of its own that have gone."""

    kind = "shard_files"

    workers: int
    worker: int
    size_of: Callable[[Any], int | None]
    storage: Inherited
    # Each file is read in this many parts. A name's part is in the SUB column of its origin.
    parts: int = 1

    @property
    def share(self) -> tuple[int, ...]:
        return (self.worker, self.workers) if self.parts == 1 else (self.worker, self.workers, self.parts)

    def arguments(self) -> dict[str, Any]:
        return {"worker": self.worker, "workers": self.workers, "parts": self.parts if self.parts > 1 else None}

    def sizes(self, names: Block) -> Sequence[int | None]:
        with inheriting(self.storage):
            return [self.size_of(name) for name in names.shared().rows()]

    def owners(self, names: Block, pass_key: int = 0) -> Indices:
        """Return the worker of each part of each file."""
        # The order of the names keys the deal, so each shuffled pass has its own. So does the pass: a
        # worker that kept its files in an endless repeat would serve them too often if they had few rows.
        key = int(hash_counters(pass_key, names.origins[:, RECORD] + (np.arange(len(names)) << 32)).sum())
        sizes = np.array([1 if size is None else size for size in self.sizes(names)])
        if self.parts == 1:
            return deal(sizes, self.workers, key)
        # The largest first, and round the workers, so that each gets files of every size and no file twice.
        order = (-sizes * (1 + hash_counters(key, np.arange(len(sizes))) / 2.0**67)).argsort(kind="stable")
        places = inverse(order)[:, None] * self.parts + np.arange(self.parts)
        laps, turns = np.divmod(places.ravel(), self.workers)
        owners: Indices = turns + key % self.workers + laps * (self.workers % self.parts == 0)
        return owners % self.workers

    def stream(self, context: Context, state: State) -> Stream:
        if (names := all_rows(self.input, context)) is not None:
            files, parts = np.divmod(
                np.flatnonzero(self.owners(names, context.pass_key) == self.worker), self.parts
            )
            own = counted(names.take(files), 0)
            if self.parts > 1:
                own.origins[:, SUB] = parts
            yield own.slice(state or 0, len(own))
