"""Rows from a Python iterator. It cannot seek, so a restore replays it, unless it saves its own state."""

from collections.abc import Callable, Iterator
from dataclasses import field
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any

from infeed.block.capturing import fields_as_tuple
from infeed.block.origins import new_origins
from infeed.block.positions import Positions, State
from infeed.block.results import Results
from infeed.block.row_errors import RowError
from infeed.block.spec import Signature, Spec
from infeed.ops.map.draws import OwnGenerators
from infeed.ops.sources import foreign_state
from infeed.ops.sources.spent import unless_spent, unread
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Source, SpecOf, SpecUnknown, function_name
from infeed.plan.retained import Key
from infeed.plan.stream import Cancelled, Stream
from infeed.runtime.threads.thread_affinity import on_one_thread

_FAILED = "failed"


class GeneratorSource(Source):
    """The state is the number of rows, and how many of them came after the iterator's own saved state."""

    kind = "from_generator"
    thread_bound = True

    make: Callable[[], Any]
    signature: Signature | None = None
    key: Key = field(default_factory=Key)

    def arguments(self) -> dict[str, Any]:
        return {"function": function_name(self.make)}

    @property
    def user_function(self) -> Any:
        return self.make

    def spec(self, of: SpecOf) -> Spec:
        if self.signature is None or self.signature.spec is None:
            raise SpecUnknown
        return self.signature.spec

    def begin(self, context: Context, saved: Any) -> tuple[Iterator[Any], Any]:
        """The iterator, and the object whose `state_dict` tells where it is, if any."""
        return unread(iter(self.make())), None

    def stream(self, context: Context, state: State) -> Stream:
        blocks = unless_spent(self._blocks(context, state), self.key, self.label, state is None)
        return on_one_thread(context.run, self.label, blocks) if context.changes_thread else blocks

    def _blocks(self, context: Context, state: State) -> Stream:
        if state == _FAILED:
            return
        number, since, saved = state or (0, 0, None)
        label, sizer, first = context.label(self.label), context.sizer(), number
        iterator: Any = None
        stateful = None

        def advance(results: Results, wanted: int) -> tuple[bool, bool]:
            nonlocal iterator, stateful, saved, since
            if iterator is None:
                iterator, stateful = self._begun(context, saved, restored=bool(state))
                self._replay(context, iterator, since)
            if stateful and (number or since):
                saved, since = foreign_state.snapshot(stateful), 0
            return self._pull(iterator, results, wanted, perf_counter() + 2 * sizing.BLOCK_SECONDS)

        own, ended = OwnGenerators(context, self.draw_number), False
        try:
            while not ended:
                start, wanted = perf_counter(), sizer.whole_groups(number - first, context.group_rows)
                results = Results(self.signature, self.label, fields_as_tuple)
                results.expect(wanted, context.room)
                ended, failed = own.call(partial(advance, results, wanted))
                seconds, count = perf_counter() - start, len(results)
                if count:
                    block = results.block(new_origins(label, range(number, number + count), context.pass_key))
                    for index, row_error in block.error_map().items():
                        row_error.locate(block.origins[index], context.run.labels)
                    if context.on_first_row and not (number or context.pass_key):
                        context.on_first_row(self.id, block.slice(0, 1))
                    sizer.update(count, block.nbytes, seconds)
                    yield block.at(_positions(number, since, saved, count, failed))
                    number, since = number + count, since + count
        finally:
            getattr(iterator, "close", lambda: None)()

    def _begun(self, context: Context, saved: Any, restored: bool) -> tuple[Iterator[Any], Any]:
        try:
            return self.begin(context, saved)
        except Exception as error:
            if restored:
                raise
            return _raising(error), None

    def _replay(self, context: Context, iterator: Iterator[Any], count: int) -> None:
        for _ in islice(iterator, count):
            count -= 1
            if context.run.closed:
                raise Cancelled
        if count:
            raise ValueError(
                f"the state does not fit the data: {self.label} ends {count} rows earlier than it did"
            )

    def _pull(
        self, iterator: Iterator[Any], results: Results, limit: int, deadline: float
    ) -> tuple[bool, bool]:
        """Whether the iterator has ended, and whether by an error."""
        try:
            return results.extend(islice(iterator, limit), deadline) and len(results) < limit, False
        except Exception as error:
            results.append(RowError(error, self.label, marks_lost_rows=True))
            return True, True


def _positions(number: int, since: int, saved: Any, rows: int, failed: bool) -> Positions:
    def state_after(count: int) -> State:
        return (
            _FAILED
            if failed and count == rows
            else [number + count, since + count, foreign_state.checked(saved)]
        )

    return Positions.of(state_after, rows, 1)


def _raising(error: Exception) -> Iterator[Any]:
    yield from ()
    raise error
