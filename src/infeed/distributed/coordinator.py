"""Keeping the ranks in step: which steps exist, and how many real rows each has in all.

An epoch's first round covers its first step only, and belongs to the loader rather than to an iterator.
So a rank can peek at that step, alone, and the round is still there when the epoch really begins.
"""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from time import perf_counter
from typing import Any

from infeed.block.block import Block
from infeed.block.hashing import hash_ints, hash_text
from infeed.block.positions import fixed
from infeed.block.structure import flatten
from infeed.distributed.group import Group, Tag, Withdrawn
from infeed.distributed.local_steps import LocalStep, emptied
from infeed.distributed.progress import Start
from infeed.distributed.proposals import StepProposal
from infeed.distributed.shards import Shards
from infeed.errors import WorkerError
from infeed.ops.row_digest import digest_of
from infeed.plan.context import Context
from infeed.plan.metrics import apart, working
from infeed.plan.stream import Cancelled

# How long a first step waits for the other ranks before it is taken for a peek.
_PEEK_SECONDS = 2.0
_MOST_STEPS_IN_A_ROUND = 512
# Makes a step's count negative, so that it is short even when nobody knows the size of a full one.
_NOT_FULL = 2**40
# Every rank gets every shard's position, so a large job takes snapshots less often.
SNAPSHOT_SECONDS, _SHARDS_PER_SECOND = 1.0, 32

# A step and its count, which may still have to be waited for.
Counted = tuple[LocalStep, int | Callable[[], int]]


@dataclass(frozen=True)
class StepPolicy:
    """How steps are counted. With `own_rows`, each worker reads rows of its own and may end early."""

    workers: int
    worker: int
    own_rows: bool
    drop: bool
    # The rows of a full step on all the workers, and the fewest that this one has in such a step.
    full: int | None
    least_own: int
    # With `drop`, the fewest rows in a step on all the workers.
    fewest: int
    same_shapes: bool
    # Whether the ranks tell each other their shards' positions.
    shares_positions: bool = False

    def is_short(self, count: int) -> bool:
        """Whether a step with this many real rows ends the epoch. Short ones in mid-stream are gone by now."""
        return count <= 0 or (self.drop and count < self.fewest)


def no_rows(worker: int) -> ValueError:
    return ValueError(f"worker {worker} has no rows at all: give it data, or use AutoShardPolicy.DATA")


def alone(
    context: Context, local: Shards, start: Start, rules: StepPolicy
) -> Generator[list[Counted], None, None]:
    """Without a group. A worker with rows of its own can only assume that the others' are alike."""
    guesses, is_empty = rules.own_rows and rules.workers > 1, not start.step
    for steps in local.read(context, start.position, start.step):
        is_empty, counts = False, [step.count for step in steps]
        if guesses:
            full = rules.full
            counts = [full if full and count >= rules.least_own else count * rules.workers for count in counts]
        whole = (
            next((i for i, count in enumerate(counts) if rules.is_short(count)), None) if rules.drop else None
        )
        yield list(zip(steps[:whole], counts, strict=False))
        if whole is not None:
            return
    if is_empty and guesses and local.scheme.policy != "PIECES":
        raise no_rows(rules.worker)


class FirstRound:
    """The first round of an epoch, on a thread of its own."""

    def __init__(self, group: Group, tag: Tag, about: dict[str, Any]) -> None:
        self.group, self.tag, self._about = group, tag, about
        self.decision: Future[StepProposal] = Future()
        self._thread: threading.Thread | None = None
        self._withdrawn = False

    def propose(self, proposal: StepProposal) -> None:
        """Only the first proposal counts: a second iterator over the same start has the same one."""
        if self._thread is None:
            self._thread = threading.Thread(
                target=self._exchange, args=(proposal,), name="infeed first round", daemon=True
            )
            self._thread.start()

    def _exchange(self, proposal: StepProposal) -> None:
        try:
            self.decision.set_result(
                self.group.exchange(self.tag, 0, {**proposal, "about": self._about}, lambda: self._withdrawn)
            )
        except Withdrawn:
            self.decision.set_result({"error": "the epoch was given up before the other ranks had begun it"})
        except Exception as error:
            self.decision.set_result({"error": str(error)})

    def withdraw(self) -> None:
        self._withdrawn = True
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(1)


class StepCoordinator:
    """`entered` is done when the consumer asks for a second step. No later round starts before that."""

    def __init__(
        self,
        context: Context,
        local: Shards,
        rules: StepPolicy,
        first_round: FirstRound,
        entered: Future[None],
    ) -> None:
        self._context, self._local, self._rules = context, local, rules
        self._first_round, self._group, self._entered = first_round, first_round.group, entered
        self._ready: list[LocalStep] = []
        self._filler: LocalStep | None = None
        self._error: Exception | None = None
        self._mark = fixed(None)
        self._snapshot, self._gives_positions, self._next_snapshot = "", rules.shares_positions, 0.0

    def steps(self, start: Start, may_peek: bool) -> Generator[list[Counted], None, None]:
        first_rows: dict[str, str] = {}

        def note(source: int | None, row: Block) -> None:
            first_rows.setdefault(str(source), digest_of([row.shared().rows()]))

        alike = not self._rules.own_rows or self._local.scheme.policy == "PIECES"
        context = self._context._replace(on_first_row=note) if alike else self._context
        self._mark, source = (
            fixed(self._local.own_part(start.position)),
            self._local.read(context, start.position, start.step),
        )
        self._from_start = not start.step
        tag, finished = self._first_round.tag, False
        try:
            self._first_round.propose({**self._proposal(source, 1), "first_rows": dict(first_rows)})
            may_peek = may_peek and self._may_peek()
            self._group.committed |= not may_peek
            ranks = self._context.metrics.input("ranks", "other ranks")
            with working(ranks):
                peeked = not self._wait(self._first_round.decision, _PEEK_SECONDS if may_peek else None)
            if peeked:
                yield [(self._ready[0], self._first_count if self._rules.own_rows else self._ready[0].count)]
                with working(ranks):
                    self._wait(self._first_round.decision, None)
            decision, number = self._first_round.decision.result(), 0
            while True:
                finished = True
                steps, ended = self._accept(decision, first=number == 0)
                finished = ended
                if steps and not (peeked and number == 0):
                    yield steps
                if ended:
                    return
                if not number:
                    with apart("the training loop"):
                        self._wait(self._entered, None)
                number += 1
                proposal = self._proposal(source, _MOST_STEPS_IN_A_ROUND)
                with working(ranks):
                    decision = self._group.exchange(tag, number, proposal, lambda: self._context.run.closed)
        except Withdrawn:
            raise Cancelled from None
        finally:
            source.close()
            if finished or self._entered.done():
                self._group.leave(tag[0], wait=finished)

    def _may_peek(self) -> bool:
        """Whether the first step exists whatever the others say, short of an error."""
        if not self._ready or self._error:
            return False
        rules, count = self._rules, self._ready[0].count
        if not rules.own_rows:
            return not rules.is_short(count)
        return not rules.drop or (self._first_round.tag[2] == 0 and count >= rules.least_own)

    def _wait(self, event: Future[Any], seconds: float | None) -> bool:
        changed = threading.Event()
        event.add_done_callback(lambda _: changed.set())
        forget = self._context.run.on_close(changed.set)
        changed.wait(seconds)
        forget()
        if self._context.run.closed and not event.done():
            raise Cancelled
        return event.done()

    def _first_count(self) -> int:
        self._group.blocked = self._group.committed = True
        try:
            return self._counts(self._first_round.decision.result(), first=True)[0]
        finally:
            self._group.blocked = self._group.committed = False

    def _proposal(self, source: Iterator[list[LocalStep]], most: int) -> StepProposal:
        """The steps that are ready, at least one; a worker that has ended offers empty ones."""
        try:
            self._ready = self._ready or next(source, [])
            # Always a copy of the epoch's first step, so that a resumed run pads as the first one did.
            if self._rules.own_rows and not self._filler and (self._from_start or not self._ready):
                self._filler = emptied(self._ready[0]) if self._ready else self._local.filler(self._context)
                if not self._filler and self._local.scheme.policy != "PIECES":
                    raise no_rows(self._rules.worker)
            positions = self._mark() if self._gives_positions else {}
        except Exception as error:
            self._error = error
            return {"error": f"rank {self._group.rank} failed with {type(error).__name__}: {error}"}
        # An empty step is a copy, so a worker that has ended must not run far ahead.
        steps = [self._summary(step) for step in self._ready[:most]] or [self._summary(self._filler)] * min(
            most, 8
        )
        if self._rules.drop and not self._ready:
            steps = [[-_NOT_FULL, *steps[0][1:]]]
        if self._gives_positions:
            self._next_snapshot = perf_counter() + SNAPSHOT_SECONDS * max(
                1, self._local.scheme.shards / _SHARDS_PER_SECOND
            )
        return {
            "rank": self._group.rank,
            "steps": steps,
            "checksum": _checksum(self._rules.worker),
            "positions": positions,
            "wants_positions": self._rules.shares_positions and perf_counter() >= self._next_snapshot,
        }

    def _summary(self, step: LocalStep | None) -> list[int]:
        if step is None:
            return [0, 0, 0]
        shapes = 0
        if self._rules.same_shapes:
            shapes = hash_text(repr([getattr(leaf, "shape", None) for leaf in flatten(step.batches)[1]]))
        return [step.count, step.digest, shapes]

    def _counts(self, decision: StepProposal, first: bool) -> list[int]:
        if "error" in decision:
            raise self._error or WorkerError(decision["error"])
        rules = self._rules
        # Ranks that hold one model between them have offered the same rows.
        copies = self._group.size // rules.workers
        if first and decision["checksum"] != copies * sum(map(_checksum, range(rules.workers))):
            raise WorkerError(
                f"each worker_index below {rules.workers} must be passed by {copies} of the ranks"
            )
        counts = [step[0] // (copies if rules.own_rows else self._group.size) for step in decision["steps"]]
        if (
            first
            and rules.own_rows
            and self._first_round.tag[2] == 0
            and rules.drop
            and rules.is_short(counts[0])
        ):
            raise WorkerError("some worker has too few rows for even one full step, and tail is 'drop'")
        return counts

    def _accept(self, decision: StepProposal, first: bool) -> tuple[list[Counted], bool]:
        """The steps that the decision covers, and whether the epoch ends after them."""
        steps: list[Counted] = []
        counts = self._counts(decision, first)
        self._snapshot, self._gives_positions = (
            decision.get("snapshot", self._snapshot),
            decision["wants_positions"],
        )
        for index, count in enumerate(counts):
            if self._rules.is_short(count):
                return steps, True
            if self._ready:
                step = self._ready[index]
                self._mark = step.mark
            else:
                assert self._filler is not None
                step = emptied(self._filler, self._mark)
            step.snapshot = self._snapshot
            steps.append((step, count))
        del self._ready[: len(steps)]
        return steps, False


def _checksum(worker: int) -> int:
    """Summed over the ranks, these tell whether every worker is there equally often."""
    return hash_ints(worker) % 2**32
