"""Numbered slots that hold rows for long, as a shuffle buffer does.

Origins are overwritten in their slots. Values stay in the chunks in which they came. A chunk is merged with the
newer ones, dropping its dead rows, once they are about as many. So each row is copied a logarithmic number of
times, and the dead never outweigh the live by much.
"""

from dataclasses import dataclass

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.block import Block, rows_by_owner


@dataclass(slots=True)
class _Chunk:
    start: int
    block: Block
    slots: Array


class RowStore:
    """Holds up to `capacity` rows."""

    def __init__(self, capacity: int) -> None:
        # Where each slot's row lies, counting through all the chunks.
        self._places: Indices = np.empty(0, np.int64)
        self._origins: Indices = np.empty((0, 0), np.int64)
        self._chunks: list[_Chunk] = []
        self._capacity, self._size, self._end = capacity, 0, 0
        self._slot_type = np.int32 if capacity < 2**31 else np.int64

    def put(self, block: Block, slots: Indices) -> None:
        """Store rows in distinct, empty slots."""
        self._size = max(self._size, int(slots.max()) + 1)
        if self._size > len(self._places):
            size = min(max(self._size, 2 * len(self._places)), self._capacity)
            self._places.resize(size, refcheck=False)
            self._origins.resize((size, block.origins.shape[1]), refcheck=False)
        self._places[slots], self._origins[slots] = (
            self._append(block, slots) + np.arange(len(block)),
            block.origins,
        )
        self._tidy()

    def exchange(self, block: Block, slots: Indices) -> Block:
        """Let each row in turn replace the row in its slot, and return the rows that were pushed out."""
        from infeed.block import kernels

        places, origins, size = np.empty(len(block), np.int64), np.array(block.origins, order="C"), self._size
        kernels.swap_in(self._places, self._origins, slots, self._append(block, slots), places, origins)
        if self._end > 4 * len(block):
            rows = self._rows_at(places)
            self._tidy()
            return rows.with_origins(origins)
        # The block is about as large as the store, so everything would be merged anyway.
        whole = Block.join([chunk.block for chunk in self._chunks])
        rows, kept = whole.take(places), whole.take(self._places[:size]).detached()
        self._places[:size] = every = np.arange(size)
        self._chunks, self._end = [_Chunk(0, kept, every.astype(self._slot_type))], size
        return rows.with_origins(origins)

    def take(self, slots: Indices) -> Block:
        """Return the rows in these slots, each of which is read once at most."""
        return self._rows_at(self._places[slots]).with_origins(self._origins[slots])

    def _append(self, block: Block, slots: Array) -> int:
        """Add a chunk, and return its first place."""
        values = Block(*block.values, np.empty((len(block), 0), np.int64), row_errors=block.row_errors)
        self._chunks.append(_Chunk(self._end, values, slots.astype(self._slot_type, copy=False)))
        self._end += len(block)
        return self._end - len(block)

    def _rows_at(self, places: Indices) -> Block:
        chunks, owners = self._chunks, np.zeros(len(places), np.uint8)
        for chunk in chunks[1:]:
            owners += places >= chunk.start
        return rows_by_owner(owners, places, lambda n, own: chunks[n].block.take(own - chunks[n].start))

    def _live(self, chunk: _Chunk) -> tuple[Block, Array]:
        offsets = self._places[chunk.slots]
        offsets -= np.arange(chunk.start, chunk.start + len(offsets))
        live = (offsets == 0).nonzero()[0]
        return (
            (chunk.block, chunk.slots)
            if len(live) == len(offsets)
            else (chunk.block.take(live), chunk.slots[live])
        )

    def _tidy(self) -> None:
        """Copy the newest chunk's live rows out of whatever they were part of, and merge."""
        parts, rows = list[tuple[Block, Array]](), 0
        while self._chunks and (not parts or len(self._chunks[-1].block) <= 2 * rows):
            self._end, rows = self._chunks[-1].start, rows + len(self._chunks[-1].block)
            parts.append(self._live(self._chunks.pop()))
        block = Block.join([block for block, _ in reversed(parts) if len(block)])
        slots = np.concatenate([slots for _, slots in reversed(parts)])
        del parts
        first = self._append(block.detached(), slots)
        self._places[slots] = np.arange(first, first + len(slots))
