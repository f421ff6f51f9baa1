"""Files as a source that can be read by index: a range of row numbers, and a stage that reads their records.

The stage is a pure map, so it runs after any shuffle and after a rank has picked its rows. A state is a row
number, and so does not depend on how the records are found.
"""

from collections.abc import Callable, Sequence
from dataclasses import field
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.block import Block
from infeed.block.columns import Dense
from infeed.block.origins import KEY, LABEL, RECORD, new_origins
from infeed.block.spec import Spec
from infeed.block.structure import LEAF
from infeed.formats.common.source import FileSource
from infeed.io.paths import shown
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.ops.sources.range import Range
from infeed.options import AUTOTUNE
from infeed.plan.context import Context
from infeed.plan.node import Fetch, File, Node, SpecOf

# Gets each row's file, by its place among the sources, its record number and its origin. It must pickle.
ReadRecords = Callable[[Indices, Indices, Indices], Block]


class RandomAccess(Protocol):
    """Reads any records of some files that have one format and the same arguments."""

    # The record numbers that each file gives.
    ranges: list[range]

    def reader(self, context: Context) -> ReadRecords:
        """Return the function that reads for one epoch. Several threads may call it at once."""


class IndexableFile(FileSource):
    """A format whose records can be read by number, unless `why_no_index` says otherwise of a file."""

    # Its reader holds the GIL throughout, so threads would only get in each other's way.
    holds_gil: ClassVar[bool] = False

    def why_no_index(self) -> str | None:
        return None

    @classmethod
    def random_access(cls, sources: Sequence[Self]) -> RandomAccess:
        """Count these files' records, which may take a scan."""
        raise NotImplementedError


class FileRows(Range):
    """A (file, record) pair for each row of some files, with the origin that streaming them would give it."""

    paths: tuple[str, ...]
    # For each file: its first row's number here, that row's record number, and the key of its record 0.
    starts: Indices
    firsts: Indices
    keys: Indices

    def arguments(self) -> dict[str, Any]:
        skipped = {number: int(self.firsts[number]) for number in self.firsts.nonzero()[0].tolist()}
        return {**super().arguments(), "first_records": skipped or None}

    def index(self, context: Context) -> Fetch:
        labels, is_labelled = np.zeros(len(self.paths), np.int64), np.zeros(len(self.paths), bool)
        shifts = self.firsts - self.starts

        def fetch(indices: Indices) -> Block:
            files = self.starts.searchsorted(indices, "right") - 1
            for file in np.unique(files[~is_labelled[files]]).tolist():
                labels[file], is_labelled[file] = context.label(self.paths[file]), True
            origins = new_origins(0, indices + shifts[files], context.pass_key)
            origins[:, LABEL] = labels[files]
            origins[:, KEY] += self.keys[files]
            return Block(LEAF, [Dense(np.stack([files, origins[:, RECORD]], axis=1))], origins)

        return fetch


class IndexedFiles(MapNode):
    """Reads the records that a `FileRows` names."""

    releases_gil = True

    sources: tuple[IndexableFile, ...]
    access: RandomAccess = field(compare=False)

    def choices(self) -> dict[str, Any]:
        return {"kind": self.sources[0].kind}

    def arguments(self) -> dict[str, Any]:
        return self.sources[0].arguments()

    def hints(self) -> dict[str, Any]:
        return {"indexed": True}

    @property
    def files(self) -> tuple[File, ...]:
        return tuple(source.file for source in self.sources)

    def spec(self, of: SpecOf) -> Spec:
        return self.sources[0].spec(of)

    def step(self, context: Context) -> BlockFunction:
        return partial(_read, self.access.reader(context))


def _read(read: ReadRecords, block: Block) -> Block:
    (pairs,) = block.columns
    assert isinstance(pairs, Dense)
    files, records = np.ascontiguousarray(pairs.array.T)
    return read(files, records, block.origins)


class Indexed(NamedTuple):
    """An indexable plan, and the number of rows that each of its parts gives."""

    plan: Node
    lengths: list[int]


def indexed_files(sources: Sequence[IndexableFile], keys: Sequence[int], skip: int = 0) -> Indexed:
    """Return the rows of files that have one format and the same arguments, one file after another.

    The first `skip` rows of each are left out.
    """
    access = type(sources[0]).random_access(sources)
    ranges = [each[skip:] for each in access.ranges]
    lengths = list(map(len, ranges))
    rows = FileRows(
        values=range(sum(lengths)),
        paths=tuple(shown(source.file.path) for source in sources),
        starts=starts_of(np.array(lengths, np.int64)),
        firsts=np.array([each.start for each in ranges], np.int64),
        keys=np.array(keys, np.int64),
    )
    plan = IndexedFiles(
        inputs=(rows,),
        sources=tuple(sources),
        access=access,
        parallelism=None if sources[0].holds_gil else AUTOTUNE,
        deterministic=True,
        name=sources[0].name,
    )
    return Indexed(plan, lengths)
