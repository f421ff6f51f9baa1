"""Dropping error rows. The state is the input's, and the number dropped so far."""

import logging
import traceback
from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.positions import Positions, State
from infeed.errors import is_bad_data
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties
from infeed.plan.stream import Stream

_LOGGER = logging.getLogger("infeed")


def _positions(inner: Positions, before: int, dropped: Indices, count: int) -> Positions:
    return Positions.of(lambda row: [inner.after(row), before + int(dropped[row])], count)


def _described(error: Exception) -> str:
    """An error's `repr` would lack an OSError's file name, and any message that its class puts together."""
    return " ".join(line.strip() for line in traceback.format_exception_only(error))


class IgnoreErrors(Operator):
    kind = "ignore_errors"
    forwards_blocks = True

    log_warning: bool
    max_errors: int | None

    def hints(self) -> dict[str, Any]:
        return {"max_errors": self.max_errors}

    def properties(self) -> Properties:
        return Properties(batch_size=self.input.batch_size, is_shardable=True)

    def stream(self, context: Context, state: State) -> Stream:
        input_state, skipped = state or (None, 0)
        with context.open(self.input, input_state, drops=True) as reader:
            for block in reader:
                before, dropped = skipped, np.zeros(len(block), bool)
                for index, row_error in block.error_map().items():
                    if not is_bad_data(row_error.error):
                        row_error.note("not skipped, because it is not caused by bad data")
                    elif context.requires_determinism and row_error.transient:
                        row_error.note("not skipped, because other workers may have read this row")
                    elif self.max_errors is not None and skipped >= self.max_errors:
                        row_error.note(f"not skipped, because max_errors={self.max_errors} is used up")
                    else:
                        dropped[index], skipped = True, skipped + 1
                        context.metrics.skipped += 1
                        if context.provenance:
                            context.provenance.skipped(row_error.error)
                        if self.log_warning:
                            _LOGGER.warning("skipped a row: %s", _described(row_error.error))
                block = block.at(_positions(block.positions, before, dropped.cumsum(), len(block)))
                yield block if skipped == before else block.take(np.flatnonzero(~dropped))
