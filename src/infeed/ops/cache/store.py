"""What a cache needs from the place that keeps its rows, and the place that is this process's memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import BORROWED_ROW_BYTES, Column, Dense, by_address, shared, take_borrowed
from infeed.block.positions import State
from infeed.plan import sizing
from infeed.plan.provenance import Provenance


class Variant(NamedTuple):
    """What decides the rows, besides the plan as it was written: this worker's files, and the drawn seeds."""

    shares: tuple[tuple[int, ...], ...]
    seeds: tuple[int, ...]


class Fingerprints(NamedTuple):
    """The digests that may name a cache's file, best first. State format 1 has other draws, so other files."""

    today: tuple[str, ...]
    format_1: tuple[str, ...]


class Contents(Protocol):
    """A complete cache. Its rows came in chunks: chunk i is rows `edges[i]:edges[i + 1]`."""

    edges: Indices
    labels: Mapping[int, str]
    provenance: Provenance

    def chunks(self, first: int) -> Iterator[tuple[Block, State]]:
        """Yield the chunks from `first` on, for the caller to own, each with the input's state before it."""

    def fetch(self, indices: Indices) -> Block: ...


class Writer(Protocol):
    """Stores the rows of one pass. They can be found only after `commit`."""

    def append(self, chunk: Block, before: State) -> None:
        """Take over rows that have no errors, and the input's state before them."""

    def commit(self, labels: Mapping[int, str], provenance: Provenance) -> None: ...

    def close(self) -> None:
        """Discard what has not been committed."""


class Store(Protocol):
    """Finds the complete cache of a variant, or begins to write one."""

    def find(self, variant: Variant) -> Contents | None: ...

    def writer(self, variant: Variant) -> Writer: ...


class MemoryStore:
    """Keeps one complete pass for each share of the files. Iterators fill their own, and the last one stays."""

    def __init__(self) -> None:
        self._complete: dict[object, tuple[Variant, Contents]] = {}

    def find(self, variant: Variant) -> Contents | None:
        found = self._complete.get(variant.shares)
        return found[1] if found and found[0] == variant else None

    def writer(self, variant: Variant) -> Writer:
        return _MemoryWriter(self._complete, variant)


class _MemoryWriter:
    def __init__(self, complete: dict[object, tuple[Variant, Contents]], variant: Variant) -> None:
        self._complete, self._variant = complete, variant
        self._chunks: list[Block] = []
        self._states: list[State] = []

    def append(self, chunk: Block, before: State) -> None:
        leaves = zip(chunk.structure.tags(), chunk.columns, strict=False)
        columns = [
            _joinable(column if tag in ("object", "mixed") else by_address(column)) for tag, column in leaves
        ]
        self._chunks.append(chunk.with_values(chunk.structure, columns))
        self._states.append(before)

    def commit(self, labels: Mapping[int, str], provenance: Provenance) -> None:
        contents = _InMemory(self._chunks, self._states, labels, provenance)
        self._complete[self._variant.shares] = self._variant, contents

    def close(self) -> None:
        self._chunks, self._states = [], []


def _joinable(column: Column) -> Column:
    """Large dense rows by address, so that joining the chunks does not need the memory twice."""
    if not isinstance(column, Dense) or column.array.ndim < 2 or column.array[:1].nbytes < BORROWED_ROW_BYTES:
        return column
    return column.ragged()


class _InMemory:
    def __init__(
        self,
        chunks: Sequence[Block],
        states: Sequence[State],
        labels: Mapping[int, str],
        provenance: Provenance,
    ) -> None:
        self.edges: Indices = np.cumsum([0, *map(len, chunks)])
        self.labels, self.provenance, self._states = labels, provenance, states
        self._rows = Block.join(chunks) if chunks else None

    def chunks(self, first: int) -> Iterator[tuple[Block, State]]:
        for number in range(first, len(self._states)):
            assert self._rows is not None
            rows = self._rows.slice(*self.edges[number : number + 2].tolist())
            yield Block(rows.structure, list(map(shared, rows.columns)), rows.origins), self._states[number]

    def fetch(self, indices: Indices) -> Block:
        assert self._rows is not None
        columns = [take_borrowed(column, indices) for column in self._rows.columns]
        return Block(self._rows.structure, columns, self._rows.origins[indices])


class Filling:
    """Copies the blocks of a pass to a writer, in chunks of a useful size."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._held: list[Block] = []
        self._before: State = None
        self._written = self._rows = self._nbytes = 0

    def add(self, block: Block) -> None:
        self._held.append(Block(block.structure, [c.copied() for c in block.columns], block.origins.copy()))
        self._rows, self._nbytes = self._rows + len(block), self._nbytes + block.nbytes
        # The first chunks are small, so that a value that cannot be stored is refused at once.
        if self._rows >= min(self._written, sizing.BLOCK_ROWS) or 2 * self._nbytes >= sizing.BLOCK_BYTES:
            self._flush()
            self._before = block.positions.after(len(block) - 1)

    def _flush(self) -> None:
        if self._held:
            self._writer.append(Block.join(self._held), self._before)
        self._held, self._written, self._rows, self._nbytes = [], self._written + self._rows, 0, 0

    def commit(self, labels: Mapping[int, str], provenance: Provenance) -> None:
        self._flush()
        self._writer.commit(dict(labels), provenance)

    def close(self) -> None:
        self._held = []
        self._writer.close()
