"""Ending a stage that reads an endless repeat and drops every row, which would otherwise spin for ever."""

from collections.abc import Mapping
from contextlib import closing

from infeed.plan.metrics import Metrics
from infeed.plan.stream import Stream

MOST_DROPPED_ROWS = 200_000
# The first and the last may be partial.
_PASSES = 3


def unless_starved(stream: Stream, consumer: Metrics, passes: Mapping[object, int]) -> Stream:
    """Yield the stream's blocks until its consumer has made nothing of many rows and of whole passes.

    `passes` counts the passes of each repeat that the stream reads.
    """
    given, dropped, before = consumer.rows, 0, dict(passes)
    with closing(stream):
        for block in stream:
            if consumer.rows != given:
                given, dropped, before = consumer.rows, 0, dict(passes)
            elif dropped > MOST_DROPPED_ROWS:
                done = [count - before.get(repeat, 0) for repeat, count in dict(passes).items()]
                if min(done, default=0) >= _PASSES:
                    errors = [row_error.error for row_error in block.error_map().values()]
                    raise ValueError(
                        f"{consumer.name} has dropped {dropped} rows in a row of an endless repeat, and would "
                        "never give one" + (f": they fail with {errors[0]!r}" if errors else "")
                    ) from next(iter(errors), None)
            dropped += len(block)
            yield block
