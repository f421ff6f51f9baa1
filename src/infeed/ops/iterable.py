"""Rows from a Python iterator. It cannot seek, so a restore replays it, unless it saves its own state."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from time import perf_counter
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.faults import Fault
from infeed.block.origins import new_origins
from infeed.block.positions import Positions, State
from infeed.block.spec import Signature, Spec
from infeed.block.values import capture
from infeed.ops import foreign_state
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Node, SpecOf, SpecUnknown, function_name
from infeed.plan.stream import Cancelled, Stream

_FAILED = "failed"


@dataclass(frozen=True, eq=False, kw_only=True)
class Generated(Node):
    """The state is the number of rows, and how many of them came after the iterator's own saved state."""

    kind = "from_generator"
    thread_bound = True

    make: Callable[[], Any]
    signature: Signature | None = None

    def arguments(self) -> dict[str, Any]:
        return {"function": function_name(self.make)}

    def spec(self, of: SpecOf) -> Spec:
        if self.signature is None:
            raise SpecUnknown
        return self.signature.spec

    def begin(self, context: Context, saved: Any) -> tuple[Iterator[Any], Any]:
        """The iterator, and the object whose `state_dict` tells where it is, if any."""
        return iter(self.make()), None

    def stream(self, context: Context, state: State) -> Stream:
        if state == _FAILED:
            return
        number, since, saved = state or (0, 0, None)
        iterator, stateful = self.begin(context, saved)
        label, sizer = context.label(self.label), sizing.Sizer()
        try:
            self._replay(context, iterator, since)
            while True:
                if stateful and (number or since):
                    saved, since = foreign_state.encode(stateful.state_dict()), 0
                start = perf_counter()
                rows, ended = self._pull(iterator, sizer.rows, start + 2 * sizing.BLOCK_SECONDS)
                seconds = perf_counter() - start
                if rows:
                    origins = new_origins(label, np.arange(number, number + len(rows)), context.salt)
                    block = Block.of_rows(rows, origins, _positions(number, since, saved, rows))
                    for index, fault in block.fault_map().items():
                        fault.locate(origins[index], context.run.labels)
                    sizer.update(len(rows), block.nbytes, seconds)
                    number, since = number + len(rows), since + len(rows)
                    yield block
                if ended:
                    return
        finally:
            getattr(iterator, "close", lambda: None)()

    def _replay(self, context: Context, iterator: Iterator[Any], count: int) -> None:
        for _ in islice(iterator, count):
            count -= 1
            if context.run.closed:
                raise Cancelled
        if count:
            raise ValueError(
                f"the state does not fit the data: {self.label} ends {count} rows earlier than it did"
            )

    def _pull(self, iterator: Iterator[Any], limit: int, deadline: float) -> tuple[list[Any], bool]:
        rows: list[Any] = []
        take = self.signature or capture
        try:
            for value in iterator:
                try:
                    rows.append(take(value))
                except Exception as error:
                    rows.append(Fault(error, self.label))
                if len(rows) >= limit or perf_counter() > deadline:
                    return rows, False
        except Exception as error:
            rows.append(Fault(error, self.label, sticky=True))
        return rows, True


def _positions(number: int, since: int, saved: Any, rows: list[Any]) -> Positions:
    failed_at = len(rows) if type(rows[-1]) is Fault and rows[-1].sticky else None
    return Positions.of(lambda n: _FAILED if n == failed_at else [number + n, since + n, saved], len(rows), 1)


class Source:
    """A user's iterable. An iterator can be read once only, so rows that a probe has seen are kept."""

    def __init__(self, iterable: Any) -> None:
        self.iterable = iterable
        self._once = isinstance(iterable, Iterator) and not _is_stateful(iterable)
        self._used = False
        self._seen: list[Any] = []

    def rows(self, probing: bool) -> Iterator[Any]:
        if not self._once:
            return _plain(iter(self.iterable))
        if self._used:
            raise ValueError(
                "from_iterable was given an iterator, which has been read already: for another epoch, pass "
                "something that can be iterated again, or use from_generator"
            )
        self._used = not probing
        return self._once_only(probing)

    def _once_only(self, probing: bool) -> Iterator[Any]:
        yield from [capture(value) for value in self._seen]
        for value in self.iterable:
            if probing:
                self._seen.append(capture(value))
            yield value


def _plain(iterator: Iterator[Any]) -> Iterator[Any]:
    """Without `close`: the iterator may be an open file that is the user's to close."""
    return chain(iterator)


def _is_stateful(candidate: object) -> bool:
    return hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")


@dataclass(frozen=True, eq=False, kw_only=True)
class Iterated(Generated):
    kind = "from_iterable"

    make: Any

    def arguments(self) -> dict[str, Any]:
        return {}

    def begin(self, context: Context, saved: Any) -> tuple[Iterator[Any], Any]:
        source: Source = self.make
        if _is_stateful(source.iterable):
            if context.probing:
                # A probe must leave the object where it was.
                return _probe_stateful(source.iterable), None
            if saved is not None:
                source.iterable.load_state_dict(foreign_state.decode(saved))
            return source.rows(False), source.iterable
        return source.rows(context.probing), None


def _probe_stateful(iterable: Any) -> Iterator[Any]:
    saved = foreign_state.encode(iterable.state_dict())
    try:
        yield from _plain(iter(iterable))
    finally:
        iterable.load_state_dict(foreign_state.decode(saved))
