"""The paths that a plan lists, so that a reader which is opened on one of them can know of the others."""

from collections.abc import Sequence

from infeed.block.columns import Objects
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.plan.node import Node


def listed_paths(plan: Node) -> Sequence[str]:
    """The first column of text that the plan holds, as `list_files` and `from_tensor_slices` do; else none."""
    for node in plan.walk():
        for column in node.columns if isinstance(node, TensorSlices) else ():
            if isinstance(column, Objects) and column.text:
                return column.rows()
    return ()
