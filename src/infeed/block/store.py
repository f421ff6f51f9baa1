"""Numbered slots that hold rows for long, as a shuffle buffer does.

Rows stay in the chunks in which they came. A chunk is merged with the newer ones, dropping its dead rows,
once they are about as many, so each row is copied a logarithmic number of times and the dead never
outweigh the live.
"""

from dataclasses import dataclass

import numpy as np

from infeed.block.arrays import Indices, inverse
from infeed.block.block import Block
from infeed.block.positions import NO_POSITIONS


@dataclass(slots=True)
class _Chunk:
    start: int
    block: Block
    slots: Indices


class RowStore:
    """`places[slot]` is where a slot's row lies, counting through all the chunks."""

    def __init__(self) -> None:
        self.places: Indices = np.empty(0, np.int64)
        self._chunks: list[_Chunk] = []
        self._size = self._end = 0

    def reserve(self, slots: int) -> None:
        if slots > len(self.places):
            grown = np.full(max(slots, 2 * len(self.places)), -1)
            grown[: len(self.places)] = self.places
            self.places = grown

    def put(self, block: Block, slots: Indices) -> None:
        """Store rows in distinct slots."""
        self._size = max(self._size, int(slots.max()) + 1)
        self.reserve(self._size)
        self.places[slots] = self.append(block, slots) + np.arange(len(block))
        self.tidy()

    def exchange(self, block: Block, slots: Indices) -> Block:
        """Each row in turn takes the place of the row in its slot. Returns the rows that were pushed out."""
        from infeed.block import kernels

        places, size = np.empty(len(block), np.int64), self._size
        kernels.swap_in(self.places, slots, self.append(block, slots), places)
        if self._end > 4 * len(block):
            rows = self.rows_at(places)
            self.tidy()
            return rows
        # The block is about as large as the store, so everything would be merged anyway.
        whole = Block.join([chunk.block for chunk in self._chunks])
        rows, kept = whole.take(places), whole.take(self.places[:size]).detached()
        self.places[:size] = every = np.arange(size)
        self._chunks, self._end = [_Chunk(0, kept, every)], size
        return rows

    def append(self, block: Block, slots: Indices) -> int:
        """Add a chunk, and return its first place. The caller updates `places`, and then calls `tidy`."""
        start = self._end
        self._chunks.append(_Chunk(start, block.at(NO_POSITIONS), slots))
        self._end += len(block)
        return start

    def rows_at(self, places: Indices) -> Block:
        """Each place is read once at most."""
        chunks = self._chunks
        if len(chunks) == 1:
            return chunks[0].block.take(places - chunks[0].start)
        owner = np.zeros(len(places), np.uint8)
        for chunk in chunks[1:]:
            owner += places >= chunk.start
        order = owner.argsort(kind="stable")
        groups = np.split(places[order], np.bincount(owner, minlength=len(chunks)).cumsum()[:-1])
        parts = [c.block.take(group - c.start) for c, group in zip(chunks, groups, strict=True) if len(group)]
        return parts[0] if len(parts) == 1 else Block.join(parts).take(inverse(order))

    def tidy(self) -> None:
        """Copy the newest chunk's live rows out of whatever they were part of, and merge."""
        merged = [self._chunks.pop()]
        rows = len(merged[0].block)
        while self._chunks and len(self._chunks[-1].block) <= 2 * rows:
            merged.insert(0, self._chunks.pop())
            rows += len(merged[0].block)
        blocks, slots = [], []
        for chunk in merged:
            live = (
                self.places[chunk.slots] == np.arange(chunk.start, chunk.start + len(chunk.block))
            ).nonzero()[0]
            if len(live):
                blocks.append(chunk.block if len(live) == len(chunk.block) else chunk.block.take(live))
                slots.append(chunk.slots[live])
        self._end = merged[0].start
        kept = np.concatenate(slots)
        self.places[kept] = self.append(Block.join(blocks).detached(), kept) + np.arange(len(kept))
