"""Reading many pieces of files at once, for the shuffle of rows that cannot be read by index.

The pieces are laid end to end in the order of their files, and cut into groups of about equal size. Each group
reads its pieces in their shuffled order, and each row is drawn from a group in proportion to its size. So every
part of the data is being read at any time, however it is sorted. The state is that of `Sample`.
"""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.combine.sample import Sample
from infeed.ops.interleave.inner import Input, OpenInner
from infeed.ops.interleave.node import Interleave
from infeed.plan.context import Context
from infeed.plan.metrics import Metrics
from infeed.plan.node import Node, Source
from infeed.plan.retained import AutoSeed
from infeed.plan.stream import Stream
from infeed.runtime.threads.prefetcher import StreamPrefetcher

# Seeded orders depend on it.
GROUPS = 64


@dataclass(frozen=True)
class PieceName:
    """Stands for a piece, by its place in the files. As a path with a size, it can be dealt to a worker."""

    number: int
    path: str
    nbytes: int

    def __fspath__(self) -> str:
        return self.path


class _Piece(NamedTuple):
    plan: Node


@dataclass(frozen=True)
class OpenPiece:
    """The function from a piece's name to its rows."""

    plans: Sequence[Node]

    def __call__(self, name: PieceName) -> _Piece:
        return _Piece(self.plans[name.number])


class _Prefetched(Source):
    """A group that is being read ahead, from the state that `Sample` opens it with."""

    kind = "pieces"

    take: Callable[[], Block | None]

    def stream(self, context: Context, state: State) -> Stream:
        while block := self.take():
            yield block


class MixPieces(Interleave):
    """Its input is the pieces' names, in a random order. Any share of them will do."""

    kind = "mix"

    order_seed: int | AutoSeed
    reshuffle: bool

    def arguments(self) -> dict[str, Any]:
        return {"groups": GROUPS}

    def hints(self) -> dict[str, Any]:
        return {}

    def _groups(self, context: Context) -> tuple[list[list[Input]], tuple[float, ...]]:
        """Return each group's pieces, and its size."""
        with context._replace(requires_determinism=True).open(self.input, slot="names") as reader:
            pairs = [pair for block in reader for pair in zip(block.rows(), block.origins, strict=True)]
        sizes = np.array([name.nbytes + 1.0 for name, _ in pairs])
        owners = np.empty(len(pairs), np.int64)
        in_files = np.argsort([name.number for name, _ in pairs])
        owners[in_files] = _owners(sizes[in_files], [pairs[place][0].path for place in in_files])
        members = [np.flatnonzero(owners == owner) for owner in np.unique(owners)]
        groups = [[Input.of(n, *pairs[n]) for n in each.tolist()] for each in members]
        return groups, tuple(float(sizes[each].sum()) for each in members)

    def stream(self, context: Context, state: State) -> Stream:
        context = context._replace(order_log=None)
        groups, weights = self._groups(context)
        if not groups:
            return
        _, states, ended = state or (0, [None] * len(groups), [])
        threads = 0 if context.probing else max(context.run.cpu_budget, self.least_ahead)
        inside = context._replace(siblings=context.siblings * len(groups), nested=True, changes_thread=True)
        open_piece = self.inner().opener(inside)
        with StreamPrefetcher(context, min(threads, len(groups)), len(groups), 1) as prefetcher:
            buffers = [
                prefetcher.add(_in_turn(inside, open_piece, () if number in ended else group, states[number]))
                for number, group in enumerate(groups)
            ]
            inputs = tuple(_Prefetched(take=partial(prefetcher.take, each)) for each in buffers)
            draws = Sample(
                inputs=inputs,
                weights=weights,
                seed=self.order_seed,
                stop_on_empty=False,
                rerandomize=self.reshuffle,
                # A row's key must not depend on its group, which changes with the epoch and the sharding.
                rekeys=False,
            )
            # `stats()` shows the pieces' readers, and needs no line for each group.
            yield from draws.stream(context._replace(metrics=Metrics(self.label)), state)


def _owners(sizes: Array, paths: Sequence[str]) -> Indices:
    """Return each piece's group, given the pieces in order. If the files are few, no group spans two."""
    if len(sizes) <= GROUPS:
        return np.arange(len(sizes))
    edges = [place for place in range(1, len(paths)) if paths[place] != paths[place - 1]]
    runs = np.split(sizes, edges) if len(edges) < GROUPS else [sizes]
    owners = []
    for number, run in enumerate(runs):
        count = 1 + int((GROUPS - len(runs)) * run.sum() / sizes.sum())
        owners.append(number * GROUPS + ((run.cumsum() - run / 2) * count / run.sum()).astype(np.int64))
    return np.concatenate(owners)


def _in_turn(context: Context, open_piece: OpenInner, pieces: Sequence[Input], state: State) -> Stream:
    first, inner = state or (0, None)
    for number in range(first, len(pieces)):
        with closing(open_piece(pieces[number], inner if number == first else None)) as blocks:
            for block in blocks:
                yield context.in_turn(number, block)
