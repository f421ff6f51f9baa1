"""Lets a pipeline's threads use the global random generators only while the training loop waits for data.

The consumer holds the gate open while it waits. One thread at a time may then take a turn, and the consumer
does not go on until that turn has ended.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

from infeed.plan.metrics import apart
from infeed.plan.stream import Cancelled

# A function's first call may draw without anyone knowing yet, so the consumer waits this long for it.
_TRIAL_SECONDS = 0.25
# A function that waits for the training loop must not hang it.
_TURN_SECONDS = 30.0
# Iterators on different threads take turns too, but one may be waiting for the other's rows.
_AMONG_ITERATORS, _OTHER_ITERATOR_SECONDS = threading.RLock(), 1.0


class _InTurn(threading.local):
    depth = 0


_IN_TURN = _InTurn()


class Gate:
    """`window` counts the consumer's waits. Without a consumer, as in a worker process, it stays open."""

    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self.is_open, self.window, self._closed = True, 0, False
        self._turns = self._trials = 0
        self._exclusive, self._consumer_has_turn = threading.RLock(), False
        self._trial_deadline = 0.0
        # An iterator inside a function that has the turn shares that function's generators.
        self.is_nested = _IN_TURN.depth > 0
        # The generators' states from before any call of this window could draw.
        self.first_states: tuple[int, Any] = (-1, None)

    def __enter__(self) -> None:
        with self._changed:
            self.is_open, self.window = True, self.window + 1
            self._consumer_has_turn = _IN_TURN.depth > 0
            self._changed.notify_all()

    def __exit__(self, *_: object) -> None:
        with self._changed:
            try:
                if self._trials:
                    self._changed.wait_for(lambda: not self._trials, self._trial_deadline - perf_counter())
            finally:
                self.is_open = False
            if self._turns:
                self._changed.wait_for(lambda: not self._turns or self._closed, _TURN_SECONDS)

    def close(self) -> None:
        self._closed = True

    def _wait_until_open(self) -> None:
        with apart("the training loop"):
            while not self.is_open:
                if self._closed:
                    raise Cancelled
                self._changed.wait(0.05)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Run a first call, beside others, beginning while the consumer waits."""
        with self._changed:
            self._wait_until_open()
            self._trials, self._trial_deadline = self._trials + 1, perf_counter() + _TRIAL_SECONDS
        try:
            yield
        finally:
            with self._changed:
                self._trials -= 1
                self._changed.notify_all()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Have the generators to this thread alone. The caller puts their states back."""
        with self._changed:
            self._wait_until_open()
            self._turns += 1
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._trials, 20 * _TRIAL_SECONDS)
            with self._exclusive, ExitStack() as stack:
                if not self._consumer_has_turn and _AMONG_ITERATORS.acquire(timeout=_OTHER_ITERATOR_SECONDS):
                    stack.callback(_AMONG_ITERATORS.release)
                _IN_TURN.depth += 1
                try:
                    yield
                finally:
                    _IN_TURN.depth -= 1
        finally:
            with self._changed:
                self._turns -= 1
                self._changed.notify_all()
