"""What a package needs in order to add a source or an operator. The built-in ones use the same classes."""

from collections.abc import Iterable
from typing import Any

from infeed.block.block import Block
from infeed.block.capturing import capture
from infeed.block.origins import KEY, RECORD
from infeed.block.positions import Positions, State
from infeed.block.row_errors import RowError
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset, derived
from infeed.ops.map.node import MapNode
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, Source, SpecUnknown
from infeed.plan.stream import Reader, Stream

__all__ = [
    "KEY", "RECORD", "Block", "Context", "MapNode", "Operator", "Positions", "Properties", "Reader", "RowError",
    "Source", "SpecUnknown", "State", "Stream", "dataset", "with_rows",
]  # fmt: skip
_HINTS = {"name", "parallelism", "executor", "deterministic"}


def dataset(node: type[Source | Operator], *inputs: Dataset, **fields: Any) -> Dataset:
    """Return the dataset that a source or an operator with these fields makes of its `inputs`.

    A node that is given a `seed` is random, so its dataset counts epochs. For `seed=None`, a seed is drawn.
    """
    if issubclass(node, Operator) and not inputs:
        raise TypeError(f"{node.__name__} is an operator, so it needs a dataset as its input")
    if node.arguments is Source.arguments and fields.keys() - _HINTS:
        raise TypeError(f"{node.__name__} needs `arguments()`, or its states would load into other data")
    if random := "seed" in fields:
        fields["seed"] = checks.seed(fields["seed"])
    return derived(node(inputs=tuple(each.plan for each in inputs), **fields), inputs, random=random)


def with_rows(block: Block, rows: Iterable[Any]) -> Block:
    """Return a block in which these Python values, or `RowError`s, replace the rows of `block`, one for one."""
    values = [capture(row) for row in rows]
    if len(values) != len(block):
        raise ValueError(f"a block of {len(block)} rows cannot be replaced by {len(values)}")
    return Block.of_rows(values, block.origins, block.positions)
