"""The stages through which a changed job finds where its sources were, and then starts them there."""

import math
from dataclasses import dataclass, field

import numpy as np

from infeed.block.positions import LazyState, State, fixed
from infeed.block.row_errors import RowError
from infeed.plan.context import Context
from infeed.plan.node import Operator, Properties, Source
from infeed.plan.stream import Stream

# A tap hands out one row at a time, until that is less than this share of all that it has handed out.
_ROWS_PER_SKIPPED_ROW = 1000
# After this many rows in a row of removed sources, the others have ended.
_MOST_ABSENT = 100_000


class StartAt(Operator):
    """Begins its input at `start`, in the one pass of a later repeat that has `pass_key`."""

    kind = "start_at"
    ignores_values = True

    pass_key: int
    start: State

    def properties(self) -> Properties:
        return Properties(batch_size=self.input.batch_size, is_shardable=True)

    def stream(self, context: Context, state: State) -> Stream:
        with context.open(
            self.input, self.start if state is None and context.pass_key == self.pass_key else state
        ) as reader:
            yield from reader


@dataclass
class Reached:
    """How far a tap has been read, and how many of those rows stood for a source that is gone."""

    pass_key: int = 0
    opened: State = None
    mark: LazyState = field(default_factory=lambda: fixed(None))
    absent: int = 0
    # The tap ends after this many rows.
    most: float = math.inf


class Tap(Operator):
    """Notes how far its input has been read. It hands out so few rows at once that none is read ahead."""

    kind = "tap"
    ignores_values = True

    reached: Reached

    def properties(self) -> Properties:
        return Properties(batch_size=self.input.batch_size)

    def stream(self, context: Context, state: State) -> Stream:
        reached, count, last_real = self.reached, 0, 0
        with context.open(self.input, state) as reader:
            reached.pass_key, reached.opened, reached.mark = context.pass_key, state, reader.mark
            while count - last_real < _MOST_ABSENT and count - reached.absent < reached.most:
                if not (block := reader.read(1 + count // _ROWS_PER_SKIPPED_ROW)):
                    return
                reached.mark, count = reader.mark, count + len(block)
                wanted = np.array([error is not _ABSENT for error in block.row_errors or [None] * len(block)])
                reached.absent += len(block) - int(wanted.sum())
                last_real = count if wanted.any() else last_real
                yield block.select(wanted)


_ABSENT = RowError(LookupError("the source has been removed"))


class Absent(Source):
    """Takes the place of a source that has been removed, so that the mixture draws as it did."""

    kind = "absent"

    def stream(self, context: Context, state: State) -> Stream:
        while True:
            yield self.block(context, [_ABSENT] * 64, range(64))
