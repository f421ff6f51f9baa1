"""The rows of several inputs side by side. The state is the list of their states."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from infeed.block.block import Block
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.block.spec import Spec
from infeed.block.structure import LEAF, MIXED, Structure
from infeed.ops.combine.concatenate import common_batch_size
from infeed.plan.context import Context
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Fetch, Operator, Properties, SpecOf
from infeed.plan.stream import Stream


def side_by_side(structure: Structure, blocks: Sequence[Block]) -> Block:
    """Equally long blocks as the leaves of `structure`. A row fails if any of its parts does."""
    inner = [block.positions for block in blocks]
    positions = Positions.of(lambda row: [each.after(row) for each in inner], len(blocks[0]))
    errors: dict[int, RowError] = {}
    for block in blocks:
        for row, error in block.error_map().items():
            errors[row] = error if error.marks_lost_rows else errors.get(row, error)
    row_errors = list(map(errors.get, range(len(blocks[0])))) if errors else None
    parts = [LEAF if block.structure == MIXED else block.structure for block in blocks]
    columns = [column for block in blocks for column in block.columns]
    zipped = Block(structure.grafted(iter(parts)), columns, blocks[0].origins, positions, row_errors)
    if any(block.structure == MIXED for block in blocks):
        return Block.of_rows(zipped.rows(), zipped.origins, positions)
    return zipped


class Zip(Operator):
    """Joins one row of each input into an element. `structure` has an input at each leaf."""

    kind = "zip"
    forwards_blocks = True

    structure: Structure

    def arguments(self) -> dict[str, Any]:
        return {"fields": ", ".join(self.structure.paths())}

    def properties(self) -> Properties:
        lengths = [each.cardinality for each in self.inputs]
        shortest = min((length for length in lengths if length >= 0), default=INFINITE_CARDINALITY)
        return Properties(
            UNKNOWN_CARDINALITY if UNKNOWN_CARDINALITY in lengths else shortest,
            common_batch_size(self.inputs),
            indexable=all(each.indexable for each in self.inputs),
            seekable=all(each.seekable for each in self.inputs),
        )

    def spec(self, of: SpecOf) -> Spec:
        return self.structure.build(map(of, self.inputs))

    def index(self, context: Context) -> Fetch:
        fetches = [each.index(context) for each in self.inputs]
        return lambda indices: side_by_side(self.structure, [fetch(indices) for fetch in fetches])

    def state_at(self, row: int) -> State:
        return [each.state_at(row) for each in self.inputs]

    def stream(self, context: Context, state: State) -> Stream:
        with ExitStack() as stack:
            pairs = enumerate(zip(self.inputs, state or [None] * len(self.inputs), strict=True))
            readers = [stack.enter_context(context.open(*pair, slot)) for slot, pair in pairs]
            while True:
                heads = []
                for reader in readers:
                    if (head := reader.peek()) is None:
                        return
                    heads.append(head)
                count = min(map(len, heads))
                for reader in readers:
                    reader.advance(count)
                yield side_by_side(self.structure, [head.slice(0, count) for head in heads])
