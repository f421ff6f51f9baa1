"""A user's function that remembers: it sees every row, in order, and a restore shows them to it again."""

from typing import Any

from infeed.block.positions import State
from infeed.ops.map.in_order import InOrder, InOrderMap
from infeed.plan.context import Context
from infeed.plan.node import counted, function_name
from infeed.plan.stream import Stream


class StatefulMap(InOrderMap):
    kind = "map"
    has_outside_state = True

    def arguments(self) -> dict[str, Any]:
        return {"function": function_name(self.function), "stateful": True}

    def stream(self, context: Context, state: State) -> Stream:
        delivered, seen = state or 0, 0
        with context._replace(replayed=True, requires_determinism=True).open(self.input) as reader:
            for _, results in InOrder(context, self, self.signature, pure=False).results(reader):
                if seen + len(results) > delivered:
                    yield counted(results, seen).slice(max(delivered - seen, 0), len(results))
                seen += len(results)
