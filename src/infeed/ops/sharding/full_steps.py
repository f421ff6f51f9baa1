"""`tail="drop"`: which batches are short, and leaving out their steps."""

from typing import Any

from infeed.block.positions import State
from infeed.ops.batch.batch import Batch
from infeed.ops.batch.rebatch import Rebatch
from infeed.ops.batch.unbatch import unbatched_cardinality
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.sharding.layout import COUNT
from infeed.ops.shuffle.node import Shuffle
from infeed.plan.context import Context
from infeed.plan.node import UNKNOWN_CARDINALITY, Node, Operator
from infeed.plan.stream import Stream

_MOST_SHORT_STEPS = 1000


class FullSteps(Operator):
    """Keeps the steps that have at least `rows` real rows, and the failed ones. Its state is its input's."""

    kind = "drop_short"
    forwards_blocks = True

    rows: int

    def arguments(self) -> dict[str, Any]:
        return {"rows": self.rows}

    def stream(self, context: Context, state: State) -> Stream:
        short = 0
        with context.open(self.input, state) as reader:
            for block in reader:
                wanted = block.origins[:, COUNT] >= self.rows
                wanted[block.error_rows()] = True
                short = 0 if wanted.any() else short + len(block)
                if short > _MOST_SHORT_STEPS and self.input.endless:
                    raise ValueError(
                        f"tail='drop' has dropped {short} steps in a row of an endless dataset, since none "
                        f"had {self.rows} rows: repeat the rows before batching them"
                    )
                yield block.select(wanted)


def is_short_only_at_end(plan: Node) -> bool:
    """Whether every batch but the last is sure to be full."""
    while plan.is_passthrough:
        plan = plan.input
    if isinstance(plan, Batch | Rebatch):
        return plan.batch_size is not None
    while plan.is_passthrough or plan.ignores_values:
        plan = plan.input
    return isinstance(plan, Batch) and (plan.drop_remainder or plan.input.endless)


def full_batches(plan: Node) -> int:
    """Return the number of full batches, or a negative number if it is unknown or infinite."""
    while plan.is_pure_map or isinstance(plan, Shuffle):
        plan = plan.input
    if plan.cardinality <= 0:
        return plan.cardinality
    if plan.batch_size is None:
        return UNKNOWN_CARDINALITY
    if isinstance(plan, Batch):
        return plan.input.cardinality // plan.size
    if isinstance(plan, Rebatch):
        return unbatched_cardinality(plan.input) // plan.batch_size
    inputs = [full_batches(each) for each in plan.inputs]
    if min(inputs, default=-1) < 0:
        return UNKNOWN_CARDINALITY
    if isinstance(plan, Concatenate):
        return sum(inputs)
    if isinstance(plan, Repeat):
        return inputs[0] * (plan.count or 0)
    # Where a short batch comes is unknown once the batches have been picked.
    return (
        plan.cardinality if plan.ignores_values and inputs[0] == plan.input.cardinality else UNKNOWN_CARDINALITY
    )
