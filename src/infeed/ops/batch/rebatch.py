"""Cutting batches anew: by a cycle of sizes, or into a fixed number of pieces each."""

from bisect import bisect_right
from itertools import accumulate, takewhile
from typing import Any

import numpy as np

from infeed.block import cutting
from infeed.block.arrays import Indices, counting
from infeed.block.block import Block
from infeed.block.origins import new_origins
from infeed.block.positions import Positions, State
from infeed.block.spec import Spec, TensorSpec, batched_spec, map_spec, unbatched_spec
from infeed.block.stacking import BadRow
from infeed.block.structure import MIXED, flatten
from infeed.ops.batch.collate import Stack
from infeed.ops.batch.expanding import Parts, expanded
from infeed.ops.batch.grouping import GroupingNode
from infeed.ops.batch.unbatch import Unbatch, unbatched_cardinality
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, counted
from infeed.plan.specs import static_spec
from infeed.plan.stream import Stream


class Rebatch(GroupingNode):
    """Cuts its input's batches into batches whose `sizes` form a cycle."""

    kind = "rebatch"
    depth_weight = 3

    sizes: tuple[int, ...]
    # The input's spec, if some sizes are 0 and the plan tells it.
    static: Spec | None = None

    def arguments(self) -> dict[str, Any]:
        return {"batch_size": list(self.sizes), "drop_remainder": self.drop_remainder or None}

    def choices(self) -> dict[str, Any]:
        return {"static": static_spec(self.input) if 0 in self.sizes else None}

    def properties(self) -> Properties:
        length = unbatched_cardinality(self.input)
        if length >= 0:
            laps, left = divmod(length, sum(self.sizes))
            ends = [0, *accumulate(self.sizes)]
            whole = bisect_right(ends, left) - 1
            length = laps * len(self.sizes) + whole + (not self.drop_remainder and left > ends[whole])
        return Properties(length, self.sizes[0] if len(set(self.sizes)) == 1 else None, not self.drop_remainder)

    def spec(self, of: SpecOf) -> Spec:
        batches = of(self.input)
        rows, size = unbatched_spec(batches), self.batch_size
        before = next((leaf.shape[0] for leaf in flatten(batches)[1] if leaf.shape), None)
        known = size and (self.drop_remainder or (before is not None and before % size == 0))
        return batched_spec(rows, size if known else None)

    def stream(self, context: Context, state: State) -> Stream:
        if 0 in self.sizes:
            return self._with_zeros(context, state)

        def emit(rows: Block, sizes: Indices, positions: Positions) -> Block:
            return Stack()(context, rows, sizes).at(positions)

        rows = Unbatch(inputs=self.inputs, name=self.name)
        return self.grouped(context, state, rows, self.sizes, emit)

    def _zeros_from(self, turn: int) -> int:
        return len(list(takewhile(lambda size: size == 0, (self.sizes * 2)[turn:])))

    def _with_zeros(self, context: Context, state: State) -> Stream:
        """Empty batches are cut from their neighbours, or made from the spec if there is none."""
        alone = not isinstance(state, list)
        if not isinstance(state, int):
            filled = self.replace(sizes=tuple(size for size in self.sizes if size), id=None)
            for block in expanded(context, filled, state, self._with_empty_batches):
                alone = False
                yield block
        if alone and self.static is not None:
            structure, leaves = flatten(self.static)
            shapes = [[0, *(size or 0 for size in leaf.shape[1:])] for leaf in leaves]
            dtypes = [leaf.dtype if isinstance(leaf.dtype, np.dtype) else object for leaf in leaves]
            for number in range(state or 0, self._zeros_from(0)):
                origins = new_origins(context.label(self.label), np.array([number]), context.pass_key)
                yield counted(Block.of_rows([structure.build(map(np.empty, shapes, dtypes))], origins), number)

    def _with_empty_batches(self, batches: Block, first: int) -> Parts:
        """A size of 0 gives an empty batch if the cut before it was filled."""
        cycle = np.array([(size, self._zeros_from(turn + 1)) for turn, size in enumerate(self.sizes) if size])
        numbers = np.arange(first, first + len(batches))
        full, zeros_after = cycle[numbers % len(cycle)].T
        lengths = cutting.batch_lengths(batches)
        zeros_before = self._zeros_from(0) * (numbers == 0)
        counts = zeros_before + 1 + zeros_after * (lengths == full)
        owners = np.arange(len(batches)).repeat(counts)
        sizes = lengths[owners] * (counting(counts) == zeros_before[owners])
        columns = [cutting.cut(column, owners, 0 * sizes, sizes) for column in batches.columns]
        return batches.structure, columns, counts


class SplitBatches(Operator):
    """The legacy form. Each field is cut on its own, in pieces of ceil(rows / replicas)."""

    kind = "rebatch"

    replicas: int

    def arguments(self) -> dict[str, Any]:
        return {"num_replicas": self.replicas}

    def properties(self) -> Properties:
        batches, size = self.input.cardinality, self.input.batch_size
        piece = size // self.replicas if size and size % self.replicas == 0 else None
        return Properties(batches * self.replicas if batches > 0 else batches, piece, True)

    def spec(self, of: SpecOf) -> Spec:
        def piece(leaf: TensorSpec) -> TensorSpec:
            size = leaf.shape[0] if leaf.shape else None
            divided = size // self.replicas if size is not None and size % self.replicas == 0 else None
            return TensorSpec((divided, *leaf.shape[1:]), leaf.dtype)

        batches = of(self.input)
        unbatched_spec(batches)
        return map_spec(piece, batches)

    def stream(self, context: Context, state: State) -> Stream:
        return expanded(context, self.input, state, self._pieces)

    def _pieces(self, batches: Block, _first: int) -> Parts:
        if batches.structure == MIXED:
            raise BadRow(0, ValueError("the batches nest differently"))
        owners, pieces = np.divmod(np.arange(len(batches) * self.replicas), self.replicas)
        each = np.array(list(map(cutting.lengths, batches.columns, batches.structure.fields())))
        columns = []
        for column, own in zip(batches.columns, each, strict=True):
            # A field that is None is as long as the longest.
            lengths = np.where(own < 0, each.max(axis=0, initial=0), own)[owners]
            step = -(-lengths // self.replicas)
            starts = np.minimum(pieces * step, lengths)
            columns.append(cutting.cut(column, owners, starts, np.minimum(step, lengths - starts)))
        return batches.structure, columns, np.full(len(batches), self.replicas)


def may_make_empty_batches(plan: Node) -> bool:
    """Return whether a stage of the plan can give a batch without rows."""
    return any(isinstance(n, SplitBatches) or (isinstance(n, Rebatch) and 0 in n.sizes) for n in plan.walk())
