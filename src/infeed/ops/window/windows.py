"""Windows over the rows of a block, and the datasets that users get for them."""

from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.hashing import hash_each
from infeed.block.origins import BATCH, KEY, SUB
from infeed.block.positions import NO_POSITIONS, Positions
from infeed.block.spec import Spec
from infeed.block.structure import LEAF, MIXED, Structure, flatten
from infeed.ops.batch.in_place import copies, spread
from infeed.plan.context import Context
from infeed.plan.node import Fetch, Node, Properties, Source, SpecOf, SpecUnknown

# Makes a user's dataset, which builds its plan when it is first used.
Wrap = Callable[[Callable[[], Node]], Any]


def field_of(rows: Block, leaf: int | None) -> Block:
    """Return one leaf of the rows, or all of them for None."""
    if leaf is None:
        return rows
    tag = rows.structure.tags()[leaf]
    return rows.with_values(LEAF if tag is None else Structure(None, (tag,)), [rows.columns[leaf]])


class Windows(NamedTuple):
    """Window i has `sizes[i]` of the fault-free `rows`, `stride` apart, from `starts[i]` on."""

    rows: Block
    starts: Indices
    sizes: Indices
    stride: int = 1
    positions: Positions = NO_POSITIONS
    keys: Indices | None = None

    @property
    def indices(self) -> Indices:
        """The rows of all the windows, one window after another."""
        return spread(self.starts, self.sizes, self.stride)

    @property
    def origins(self) -> Indices:
        origins = self.rows.origins[self.starts]
        origins[:, SUB] = BATCH
        return origins

    def field_rows(self, leaf: int | None, keys: Indices | None = None) -> Block:
        """Return one leaf of the windows' rows, or all for None, as inner datasets would give them.

        `keys` are those of the outer rows' origins, if those rows are not the windows themselves.
        """
        rows = copies(field_of(self.rows, leaf), self.indices)
        rows.origins[:, KEY] += hash_each(self.origins[:, KEY] if keys is None else keys).repeat(self.sizes)
        return rows

    def take(self, numbers: Indices) -> "Windows":
        keys = None if self.keys is None else self.keys[numbers]
        positions = self.positions.take(numbers)
        return Windows(self.rows, self.starts[numbers], self.sizes[numbers], self.stride, positions, keys)

    def each(self) -> Iterator["Windows"]:
        return map(self.take, np.arange(len(self.sizes))[:, None])

    def alike(self) -> Iterator["Windows"]:
        """Yield the windows together if all their rows nest alike, and otherwise one by one."""
        if (rows := self.rows.with_dicts()).structure != MIXED:
            yield self._replace(rows=rows)
            return
        for window in self.each():
            rows = copies(self.rows, window.indices).with_dicts()
            yield window._replace(rows=rows, starts=np.zeros(1, np.int64), stride=1)

    def datasets(self, wrap: Wrap, spec: Spec | None, reads: list[None], *, by_field: bool) -> Block:
        """Return a row for each window: one dataset, or with `by_field` a dataset in place of each leaf."""
        rows, specs = self.rows.at(NO_POSITIONS), {}
        structure = rows.structure.grafted(repeat(LEAF)) if by_field else LEAF
        if spec is not None and structure != LEAF:
            specs = dict(zip(flatten(spec)[0].paths(), flatten(spec)[1], strict=True))
        spans = [
            range(start, start + size * self.stride, self.stride)
            for start, size in zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        ]
        columns = []
        for number, path in enumerate(structure.paths()):
            leaf, known = (None, spec) if structure == LEAF else (number, specs.get(path))
            make = partial(_window_rows, field_of(rows, leaf), leaf, known, reads)
            columns.append(Objects([wrap(partial(make, span)) for span in spans]))
        return Block(structure, columns, self.origins, self.positions)


# Error rows go out alone, as blocks, between the windows.
WindowStream = Generator[Windows | Block, None, None]


class WindowRows(Source):
    """The rows of one window. `reads` gets an item whenever someone looks at them."""

    kind = "window"

    rows: Block
    stride: int
    leaf: int | None
    known: Spec | None
    reads: list[None]

    def properties(self) -> Properties:
        return Properties(-(-len(self.rows) // self.stride), indexable=True, seekable=True)

    def spec(self, of: SpecOf) -> Spec:
        if self.known is None:
            raise SpecUnknown
        return self.known

    def index(self, context: Context) -> Fetch:
        self.reads.append(None)

        def fetch(indices: Indices) -> Block:
            rows = copies(self.rows, indices * self.stride)
            # Windows overlap, and each has a pass key of its own.
            rows.origins[:, KEY] += context.pass_key
            return rows

        return fetch


def _window_rows(rows: Block, leaf: int | None, known: Spec | None, reads: list[None], span: range) -> Node:
    own = rows.slice(span[0], span[-1] + 1)
    return WindowRows(rows=own, stride=span.step, leaf=leaf, known=known, reads=reads)
