"""`from_iterable`: a user's iterable, which may be good for one reading only, or may save its own state."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from infeed.block.capturing import capture, fields_as_tuple
from infeed.errors import never_skipped
from infeed.ops.sources import foreign_state
from infeed.ops.sources.generator import GeneratorSource
from infeed.ops.sources.spent import unread
from infeed.plan.context import Context
from infeed.plan.retained import retained


def _has_state(candidate: object) -> bool:
    return hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")


def _is_hugging_face(candidate: object) -> bool:
    return isinstance(candidate, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _twin(dataset: Any) -> Any:
    """A shallow copy. `copy.copy` would give one with the very same attribute dict."""
    twin = object.__new__(type(dataset))
    vars(twin).update(vars(dataset))
    return twin


def _drops_rows_on_load(stage: Any) -> bool:
    """Hugging Face's shuffle buffer is not part of its state."""
    inputs = [*getattr(stage, "ex_iterables", ()), getattr(stage, "ex_iterable", None)]
    return "BufferShuffled" in type(stage).__name__ or any(map(_drops_rows_on_load, filter(None, inputs)))


@dataclass
class _Reading:
    """`start` is the iterable's state before this epoch's first pass, for positions that say "the start"."""

    start: Any = None
    used: bool = False
    probed: list[Any] = field(default_factory=list)


class IterableSource(GeneratorSource):
    """`make` is the iterable."""

    kind = "from_iterable"
    has_outside_state = True

    make: Any

    def arguments(self) -> dict[str, Any]:
        return {}

    @property
    def reading(self) -> _Reading:
        return retained(self.key, _Reading)

    @property
    def _stateful(self) -> bool:
        return _has_state(self.make) and not _drops_rows_on_load(getattr(self.make, "_ex_iterable", None))

    def snapshot(self) -> Any:
        """Return the iterable's own state, if a restore must rewind it."""
        return foreign_state.snapshot(self.make) if self._stateful and not _is_hugging_face(self.make) else None

    def load(self, saved: Any) -> None:
        if saved is not None:
            self.make.load_state_dict(foreign_state.decode(saved))

    def begin(self, context: Context, saved: Any) -> tuple[Iterator[Any], Any]:
        if isinstance(self.make, Iterator) and not self._stateful:
            return self._once_only(context.probing), None
        # Hugging Face's datasets keep a loaded state for every later pass, so each pass reads a copy.
        target = _twin(self.make) if _is_hugging_face(self.make) else self.make
        if context.probing:
            return self._probe(target), None
        if self.reading.start is None:
            self.reading.start = self.snapshot()
        if saved is not None:
            target.load_state_dict(foreign_state.decode(saved))
        # `chain` has no `close`: the iterator may be an open file that is the user's to close.
        return chain(
            iter(target) if self._stateful else unread(iter(target))
        ), target if self._stateful else None

    def _probe(self, target: Any) -> Iterator[Any]:
        saved = self.snapshot()
        try:
            yield from chain(target if self._stateful else unread(iter(target)))
        finally:
            self.load(None if isinstance(saved, Exception) else saved)

    def _once_only(self, probing: bool) -> Iterator[Any]:
        """The rows that a probe has seen are kept for the real reading."""
        reading = self.reading
        if reading.used:
            raise never_skipped(
                ValueError(
                    "from_iterable was given an iterator, which has been read already: for another epoch, pass "
                    "something that can be iterated again, or use from_generator"
                )
            )
        reading.used = not probing
        yield from [capture(value) for value in reading.probed]
        for value in self.make:
            if probing:
                reading.probed.append(capture(fields_as_tuple(value)))
            yield value
