"""The rows of each batch, one by one."""

from infeed.block import cutting
from infeed.block.block import Block
from infeed.block.columns import Objects
from infeed.block.positions import State
from infeed.block.spec import Spec, unbatched_spec
from infeed.block.values import columns_of
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.collate import ByFunction
from infeed.ops.batch.expanding import Parts, expanded
from infeed.plan.context import Context
from infeed.plan.node import Node, Operator, Properties, SpecOf, zero_or_endless
from infeed.plan.stream import Stream


def unbatched(batches: Block, _number: int = 0) -> Parts:
    """Return the rows of some batches as `Parts`."""
    sizes = cutting.batch_lengths(batches)
    if not sizes.any():
        return batches.structure, [], sizes
    structure, columns = batches.structure, [cutting.unstack(column, sizes) for column in batches.columns]
    objects = [column.array for column in columns if isinstance(column, Objects) and not column.text]
    if any(isinstance(value, dict | tuple) for array in objects for value in array):
        # A list of dicts has become rows that nest.
        structure, columns = columns_of(list(structure.build_many([column.rows() for column in columns])))
    return structure, columns, sizes


def unbatched_cardinality(source: Node) -> int:
    """Return the number of rows in all of a node's batches, as far as the plan tells it."""
    while source.is_passthrough:
        source = source.input
    if isinstance(source, Batch) and not isinstance(source.collate, ByFunction):
        rows = source.input.cardinality
        return rows - rows % source.size if rows > 0 and source.drop_remainder else rows
    return zero_or_endless(source.cardinality)


class Unbatch(Operator):
    kind = "unbatch"

    def properties(self) -> Properties:
        return Properties(unbatched_cardinality(self.input), is_shardable=True)

    def spec(self, of: SpecOf) -> Spec:
        return unbatched_spec(of(self.input))

    def stream(self, context: Context, state: State) -> Stream:
        return expanded(context, self.input, state, unbatched)
