"""The error rows that have gone out ahead of an unfinished group, and that a restore must not give again."""

from infeed.block.block import Block
from infeed.block.origins import KEY
from infeed.block.positions import LazyState, State


class DeliveredErrors:
    """Tracks errors raised while a batch fills, so a restore skips them.

    It saves a count, or the keys of their origins if the input is unordered.
    """

    def __init__(self, state: State, ordered: bool) -> None:
        self.counts = isinstance(state, int) and (ordered or state > 0)
        self._saved_count: int = state if self.counts else 0
        self._saved_keys = frozenset(() if isinstance(state, int) else state)
        self._keys: list[int] = []

    def is_new(self, failed: Block) -> bool:
        """Note the input's next error row, and say whether it is still to be given."""
        self._keys.append(key := int(failed.origins[0, KEY]))
        return len(self._keys) > self._saved_count and key not in self._saved_keys

    def later(self) -> State:
        """Return the state after this group: in another order, some of the saved rows come after it."""
        return sorted(self._saved_keys.difference(self._keys)) or 0

    def begin_group(self) -> None:
        self._saved_count, self._saved_keys, self._keys = 0, frozenset(self.later() or ()), []

    def mark(self) -> LazyState:
        """Return a function that gives the state as it is now."""
        keys, count, saved, counts = self._keys, len(self._keys), self._saved_keys, self.counts
        return lambda: count if counts else sorted(saved.union(keys[:count])) or 0
