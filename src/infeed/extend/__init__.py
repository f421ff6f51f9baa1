"""What a package needs in order to add a source or an operator. The built-in ones use the same classes."""

from typing import Any

from infeed.block.block import Block
from infeed.block.origins import RECORD
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.dataset.dataset import Dataset, derived
from infeed.ops.map.node import MapNode
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, Source
from infeed.plan.stream import Reader, Stream

__all__ = [
    "RECORD", "Block", "Context", "MapNode", "Operator", "Positions", "Properties", "Reader", "RowError",
    "Source", "State", "Stream", "dataset",
]  # fmt: skip


def dataset(node: type[Source | Operator], *inputs: Dataset, **fields: Any) -> Dataset:
    """Return the dataset that a source or an operator with these fields makes of its `inputs`.

    A node with a field named `seed` is random, so its dataset counts epochs.
    """
    return derived(node(inputs=tuple(each.plan for each in inputs), **fields), inputs, random="seed" in fields)
