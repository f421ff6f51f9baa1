"""`from_iterable`: a user's iterable, which may be good for one reading only, or may save its own state."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from infeed.block.values import capture, fields_as_tuple
from infeed.ops.sources import foreign_state
from infeed.ops.sources.generator import GeneratorSource
from infeed.plan.context import Context
from infeed.plan.node import Node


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


class Source:
    """`start` is the object's own state before this epoch's first pass, for positions that say "the start"."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self.start: Any = None
        # Such a dataset keeps a loaded state for every later pass, so each pass reads a copy of it.
        self._by_copy = _is_hugging_face(iterable)
        self._stateful = _has_state(iterable) and not _drops_rows_on_load(
            getattr(iterable, "_ex_iterable", None)
        )
        self._once = isinstance(iterable, Iterator) and not self._stateful
        self._used = False
        self._seen: list[Any] = []

    def snapshot(self) -> Any:
        return foreign_state.snapshot(self.iterable) if self._stateful and not self._by_copy else None

    def load(self, saved: Any) -> None:
        if saved is not None:
            self.iterable.load_state_dict(foreign_state.decode(saved))

    def begin(self, saved: Any, probing: bool) -> tuple[Iterator[Any], Any]:
        if self._once:
            return self._once_only(probing), None
        target = _twin(self.iterable) if self._by_copy else self.iterable
        if probing:
            return self._probe(target), None
        self.start = self.snapshot() if self.start is None else self.start
        if saved is not None:
            target.load_state_dict(foreign_state.decode(saved))
        # `chain` has no `close`: the iterator may be an open file that is the user's to close.
        return chain(iter(target)), target if self._stateful else None

    def _probe(self, target: Any) -> Iterator[Any]:
        saved = self.snapshot()
        try:
            yield from chain(target)
        finally:
            self.load(None if isinstance(saved, Exception) else saved)

    def _once_only(self, probing: bool) -> Iterator[Any]:
        """The rows that a probe has seen are kept for the real reading."""
        if self._used:
            raise ValueError(
                "from_iterable was given an iterator, which has been read already: for another epoch, pass "
                "something that can be iterated again, or use from_generator"
            )
        self._used = not probing
        yield from [capture(value) for value in self._seen]
        for value in self.iterable:
            if probing:
                self._seen.append(capture(fields_as_tuple(value)))
            yield value


@dataclass(frozen=True, eq=False, kw_only=True)
class IterableSource(GeneratorSource):
    kind = "from_iterable"
    has_outside_state = True

    make: Any

    def arguments(self) -> dict[str, Any]:
        return {}

    def begin(self, context: Context, saved: Any) -> tuple[Iterator[Any], Any]:
        source: Source = self.make
        return source.begin(saved, context.probing)


def sources_of(plan: Node) -> list[Source]:
    return [node.make for node in plan.walk() if isinstance(node, IterableSource)]
