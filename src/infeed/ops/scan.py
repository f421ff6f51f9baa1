"""A user's function that carries an accumulator from row to row.

The state is the input's state at a recent row, the accumulator there, and the number of rows since, which a
restore shows to the function again. An accumulator that is not plain data is never saved, so those are all the
rows.
"""

from contextlib import suppress
from time import perf_counter
from typing import Any

from infeed.block.block import Block
from infeed.block.copying import copy_of
from infeed.block.positions import LazyState, Positions, State, fixed
from infeed.block.structure import LEAF, MIXED, tuple_of
from infeed.errors import never_skipped
from infeed.ops.encoding import Unstorable, decode_value, encode_value
from infeed.ops.map.in_order import InOrder, InOrderMap
from infeed.plan.context import Context
from infeed.plan.node import function_name
from infeed.plan.stream import Stream

# Copying a large accumulator may take about this share of the time.
_SAVING_SHARE = 0.05


class Scan(InOrderMap):
    kind = "scan"

    initial: Any

    def arguments(self) -> dict[str, Any]:
        return {"function": function_name(self.function)}

    def stream(self, context: Context, state: State) -> Stream:
        # `saved` is empty for the initial accumulator.
        input_state, saved, delivered = state or (None, [], 0)
        accumulator = decode_value(saved[0]) if saved else copy_of(self.initial)

        def step(row: Any) -> Any:
            nonlocal accumulator
            result = self.function(accumulator, row)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise never_skipped(TypeError(f"scan_func must return (new_state, output), not {result!r}"))
            accumulator, output = result
            return output

        mark, since, due = fixed(input_state), 0, 0.0
        with context._replace(replayed=True, order_log=None).open(self.input, input_state) as reader:
            for rows, results in InOrder(context, self, self.signature, step, pure=False).results(
                map(_as_one_argument, reader)
            ):
                block = results.at(_positions(mark, saved, since, len(results)))
                block, since = block.slice(delivered, len(block)), since + len(block)
                delivered = max(delivered - len(results), 0)
                if not delivered and (start := perf_counter()) >= due:
                    with suppress(Unstorable, RecursionError):
                        saved = [encode_value(accumulator)]
                        mark, since = rows.positions.mark(len(rows) - 1), 0
                    due = start + (perf_counter() - start) / _SAVING_SHARE
                yield block
        if delivered:
            raise ValueError(f"the state does not fit the data: {self.label} ends earlier than it did")


def _as_one_argument(block: Block) -> Block:
    return block.with_values(tuple_of([LEAF if block.structure == MIXED else block.structure]), block.columns)


def _positions(mark: LazyState, saved: list[Any], since: int, count: int) -> Positions:
    return Positions.of(lambda rows: [mark(), saved, rows], count, since + 1)
