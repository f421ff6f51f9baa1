"""Logs each nondeterministic interleave's read order, so a restore can repeat it.

A stage such as a shuffle resumes by reading rows again, and must meet them in the same order. A position
inside an unordered interleave holds the order of its later reads. A position from before the interleave was
opened, such as the start or a row of an earlier `repeat` pass, gets the whole read order from this log.
"""

import threading
from collections.abc import Callable
from typing import Any

from infeed.block.positions import State

# Plain JSON data, which only the stream that made it understands.
ReadOrder = list[Any]
_INNER, _ORDERS = "before", "scripts"


class _Link:
    """The last link is empty, so that only earlier positions keep orders alive."""

    entry: "tuple[str, Callable[[], ReadOrder], _Link] | None" = None


class _Shared:
    def __init__(self, restored: bool) -> None:
        self.lock = threading.Lock()
        # Read orders from a saved state, for streams that have not been opened yet.
        self.waiting: dict[str, ReadOrder] = {}
        self.unordered: dict[str, bool] = {}
        self.restored = restored


class OrderLog:
    """The streams opened in one branch of a plan. Each input of an interleave or a zip, say, has a branch."""

    def __init__(self, parent: "OrderLog | None" = None, slot: int = 0, *, restored: bool = False) -> None:
        self._shared: _Shared = parent._shared if parent else _Shared(restored)
        self._path: str = f"{parent._path}{slot}/" if parent else "/"
        self._ancestors: list[OrderLog] = [parent, *parent._ancestors] if parent else []
        self._last = _Link()

    def load(self, state: State) -> State:
        """Take over the orders that have been attached to a state, and return the state without them."""
        while isinstance(state, dict) and _ORDERS in state:
            with self._shared.lock:
                # Those further out were added later, and reach further.
                self._shared.waiting = state[_ORDERS] | self._shared.waiting
                self._shared.unordered |= {key.rpartition(" ")[0]: True for key in state[_ORDERS]}
            state = state[_INNER]
        return state

    def is_unordered(self, wanted: bool, saved: bool | None) -> bool:
        """Return whether this branch's streams reorder in this run. `saved` is what the stream's state says.

        Rows that are read again must come as they did, so a restored stage reorders only if it did before.
        """
        with self._shared.lock:
            fresh = wanted and not self._shared.restored
            known = self._shared.unordered.setdefault(self._path, fresh if saved is None else saved)
        return known if saved is None else saved

    def record(self, pass_key: int, begin: Callable[[ReadOrder | None], Callable[[], ReadOrder]]) -> None:
        """`begin` gets a stream's saved order, if there is one, and returns what tells its order later."""
        key = f"{self._path} {pass_key}"
        with self._shared.lock:
            order = begin(self._shared.waiting.pop(key, None))
            for order_log in (self, *self._ancestors):
                order_log._last.entry = key, order, (last := _Link())
                order_log._last = last

    def attach_order_log(self) -> Callable[[State], State]:
        """Return a function that adds to a state the orders of the streams that are opened from now on."""
        first, shared, path = self._last, self._shared, self._path

        def with_orders(state: State) -> State:
            with shared.lock:
                link, orders = first, {k: v for k, v in shared.waiting.items() if k.startswith(path)}
                while link.entry:
                    key, order, link = link.entry
                    orders[key] = order()
            return {_INNER: state, _ORDERS: orders} if orders else state

        return with_orders
