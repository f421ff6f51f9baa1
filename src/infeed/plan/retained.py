"""What operators remember from one epoch to the next, such as a drawn seed or a cache's rows.

Nodes are immutable, so they hold only a `Key`. The planner's copies of a node, and every dataset derived from
it, have the same key. The values go away with it, and are not sent to other processes.
"""

import secrets
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


class Key:
    """Stands for one operator that a user made."""


_STORE: "weakref.WeakKeyDictionary[Key, Any]" = weakref.WeakKeyDictionary()


def retained(key: Key, make: Callable[[], T]) -> T:
    """Return the key's value, which is `make()` at first."""
    value: T = _STORE[key] if key in _STORE else _STORE.setdefault(key, make())
    return value


class AutoSeed(Key):
    """The seed of an unseeded operator. Loading a state, or agreeing with other workers, replaces it."""

    @property
    def seed(self) -> int:
        return retained(self, lambda: secrets.randbits(48))

    @property
    def is_set(self) -> bool:
        return self in _STORE

    def adopt(self, seed: int) -> None:
        _STORE[self] = seed

    def __getstate__(self) -> Any:
        return vars(self), _STORE.get(self)

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state[0])
        if state[1] is not None:
            self.adopt(state[1])

    def __repr__(self) -> str:
        return "None"
