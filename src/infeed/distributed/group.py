"""One loader's conversation with the same loader on the other ranks, through the key-value store.

The ranks form a tree. In a round, each combines its children's proposals with its own and posts the result;
the root's is the decision, which each rank hands down to its children. So a rank's work does not grow with
the number of ranks. A rank overwrites its keys, and finally deletes them: its record, with its proposals, a
heartbeat and where it is, and its inboxes. First rounds have a proposal and an inbox of their own, since a
peek may start one in the middle of an epoch. A rank that finds a neighbour dead, gone or elsewhere makes that
its proposal or its decision, so every rank hears of it.
"""

import contextlib
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from infeed.distributed.cluster import Cluster
from infeed.distributed.liveness import Generation, Listener, answers
from infeed.distributed.proposals import StepProposal, combine, concluded, diverged
from infeed.errors import WorkerError

_LOGGER = logging.getLogger("infeed")
_FAN_OUT = 4
_BEAT_SECONDS = 1.0
_ARRIVAL_SECONDS = 1800.0
_FAREWELL_SECONDS = 5.0
_SHORTEST_POLL, _LONGEST_POLL = 1e-4, 0.05
# One server answers every rank, so ranks that have waited long ask it no more often than this, all together.
_POLLS_PER_SECOND = 2048
_FIRST, _LATER = _ROUNDS = "first", "later"
_ADVICE = (
    "every rank must make the same loaders in the same order, and read them together. For a loader that only "
    "one rank reads, pass num_workers=1, worker_index=0"
)

# The attempt (how many epochs the loader has entered for good), the epoch, the step, and a hash of the seeds.
Tag = list[Any]


class Withdrawn(Exception):
    """This rank no longer wants the round's decision."""


class Group:
    def __init__(self, cluster: Cluster, loader: int, timeout: float, seeds: list[int]) -> None:
        """Rank 0 offers its `seeds` at once, so that another rank can peek on its own."""
        assert cluster.store is not None
        self.rank, self.size, self._store, self._timeout = cluster.rank, cluster.size, cluster.store, timeout
        self._prefix = f"infeed/{loader} of {self.size}"
        self._children = range(_FAN_OUT * self.rank + 1, min(_FAN_OUT * (self.rank + 1) + 1, self.size))
        self._record: dict[str, Any] = {"beat": 0, "tag": [-1], "left": -1, "committed": False}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self._pid = os.getpid()
        self._met: set[int] = set()
        self._has_agreed = False
        # Whether the training loop is waiting. Only then does a silent neighbour count as dead.
        self.blocked = False
        # Whether it waits for more than a peek could. Only then is a rank that is elsewhere a divergence.
        self.committed = False
        self._generation, self._listener = Generation(cluster), Listener(cluster.host)
        # A run before a restart may have left letters.
        self._delete_inboxes(self.rank)
        self._post(address=self._listener.address, seeds=None if self.rank else seeds)
        self._heart = threading.Thread(target=self._beat, name="infeed heartbeat", daemon=True)
        self._heart.start()

    def _key(self, kind: str, rank: int) -> str:
        return f"{self._prefix}/{kind}/{rank}/"

    def _read(self, kind: str, rank: int) -> Any:
        return json.loads(self._store.get(self._key(kind, rank)) or "null")

    def _delete_inboxes(self, rank: int) -> None:
        for kind in _ROUNDS:
            self._store.delete(self._key(kind, rank))

    def _post(self, **changes: Any) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._record |= {**changes, "beat": self._record["beat"] + 1, "committed": self.committed}
                self._record["generation"] = self._generation.number
                self._store.set(self._key("record", self.rank), json.dumps(self._record))

    def _beat(self) -> None:
        # If the store is gone, the next round says so.
        with contextlib.suppress(RuntimeError):
            while not self._closed.wait(_BEAT_SECONDS):
                self._generation.update()
                self._post()
                self._listener.drain()

    @contextlib.contextmanager
    def _store_errors(self) -> Iterator[None]:
        try:
            yield
        except WorkerError:
            raise
        except RuntimeError as error:
            raise WorkerError(
                f"the key-value store cannot be reached, so rank 0 has probably ended: {error}"
            ) from error

    def seeds(self) -> list[int]:
        """Return rank 0's."""
        with self._store_errors():
            found = self._await(0, lambda record: record and record["seeds"], None, True, lambda: False)
        if isinstance(found, dict):
            raise WorkerError(found["error"])
        return list(found)

    def exchange(
        self, tag: Tag, number: int, proposal: StepProposal, withdrawn: Callable[[], bool]
    ) -> StepProposal:
        """Take part in a round, and return its decision."""
        first, kind = number == 0, _LATER if number else _FIRST

        def of_this_round(letter: Any) -> Any:
            return letter[2] if letter and letter[:2] == [tag, number] else None

        def receive(rank: int, letter: Callable[[Any], Any]) -> Any:
            return self._await(rank, lambda record: of_this_round(letter(record)), tag, first, withdrawn)

        @contextlib.contextmanager
        def writing() -> Iterator[None]:
            """An iterator that a later epoch has replaced must not overwrite that epoch's letters."""
            with self._lock:
                if not first and self._record["left"] >= tag[0]:
                    raise WorkerError(f"epoch {tag[1]} cannot go on, since the loader has begun another")
                yield

        with self._store_errors():
            if first:
                self._post(tag=tag)
            for child in self._children:
                proposal = combine(proposal, receive(child, lambda record: record and record.get(kind)))
            if self.rank:
                with writing():
                    self._post(**{kind: [tag, number, proposal]})
                proposal = receive((self.rank - 1) // _FAN_OUT, lambda _: self._read(kind, self.rank))
            else:
                proposal = concluded(proposal)
            with writing():
                for child in self._children:
                    self._store.set(self._key(kind, child), json.dumps([tag, number, proposal]))
                if first and "error" not in proposal:
                    self._has_agreed = True
                    # Nobody needs these any more, and each heartbeat would repeat them.
                    self._record |= {_FIRST: None, "seeds": None}
        return proposal

    def _await(
        self,
        rank: int,
        answer: Callable[[Any], Any],
        tag: Tag | None,
        first: bool,
        withdrawn: Callable[[], bool],
    ) -> Any:
        """Poll until `answer(record)` is something, or `rank` cannot be expected to answer any more."""
        pause, beat, warned = _SHORTEST_POLL, None, False
        waiting_since = silent_since = probed = time.monotonic()
        while True:
            # The record first: an answer is written before the record that says its writer has left.
            record = self._read("record", rank)
            if is_stale := bool(record and record["generation"] < self._generation.number):
                record = None
            if record:
                self._met.add(rank)
            if (found := answer(record)) is not None:
                return found
            if withdrawn() or self._closed.is_set():
                raise Withdrawn
            if not is_stale and (trouble := self._trouble(rank, record, tag, first)):
                return trouble
            now = time.monotonic()
            if tag and not self.blocked:
                waiting_since = silent_since = probed = now
            elif record and record["beat"] != beat:
                silent_since = probed = now
            beat = record and record["beat"]
            is_dead = now - silent_since > _ARRIVAL_SECONDS
            if record and now - probed > self._timeout:
                # Native code that holds the GIL stops the heartbeat, but not the kernel.
                is_dead, probed = is_dead or not answers(record["address"]), time.monotonic()
            # A neighbour that has answered and then closed its loader has closed its port too.
            if is_dead and (is_stale or self._read("record", rank) == record):
                what = "has not been heard from" if record else "has not made this loader"
                return {"error": f"rank {rank} {what} for {now - silent_since:.0f} s: it has probably died"}
            has_begun = record and tag and record["tag"][0] >= tag[0]
            if now - waiting_since > self._timeout and not (warned or has_begun):
                warned = True
                _LOGGER.warning("rank %d is waiting for rank %d to read a loader: %s", self.rank, rank, _ADVICE)
            pause = self._paused(pause)

    def _paused(self, seconds: float) -> float:
        """Sleep between two polls, and return how long to sleep the next time."""
        time.sleep(seconds)
        return min(1.3 * seconds, max(_LONGEST_POLL, self.size / _POLLS_PER_SECOND))

    def _trouble(self, rank: int, record: Any, tag: Tag | None, first: bool) -> StepProposal | None:
        closed = record.get("closed") if record else rank in self._met
        # A neighbour's later first round ends a first round. In a running epoch, it may only be a peek.
        left = bool(record and tag and (record["left"] >= tag[0] or (first and record["tag"][0] > tag[0])))
        elsewhere = record and tag and record["tag"][0] == tag[0] and record["tag"] != tag
        if tag and elsewhere and (closed or left or (record["committed"] and self.committed)):
            _, epoch, step, _ = record["tag"]
            place = f"it starts at epoch {epoch}, step {step}, and not at epoch {tag[1]}, step {tag[2]}"
            return diverged(self.rank, rank, "their seeds differ" if record["tag"][:3] == tag[:3] else place)
        if closed:
            return {"error": f"rank {rank} has closed its loader, or has ended, while this one still needs it"}
        if tag and left:
            return {"error": f"rank {rank} has left epoch {tag[1]} early: all must leave it at the same step"}
        return None

    def leave(self, attempt: int, wait: bool) -> None:
        """Say that this rank is done with an epoch. With `wait`, say so only once the ranks below it have.

        The root may host the store, so it must not end before everyone has read the last decision.
        """
        deadline = time.monotonic() + _FAREWELL_SECONDS * wait
        with contextlib.suppress(RuntimeError):
            for child in self._children:
                pause = _SHORTEST_POLL
                while time.monotonic() < deadline and (record := self._read("record", child)):
                    if record["left"] >= attempt or record.get("closed"):
                        break
                    pause = self._paused(pause)
            self._post(left=max(attempt, self._record["left"]))

    def close(self) -> None:
        if self._closed.is_set() or os.getpid() != self._pid:
            return
        with contextlib.suppress(RuntimeError), self._lock:
            try:
                # A neighbour that has never seen the record would take its absence for a late start.
                if not self._has_agreed:
                    self._post(closed=True)
            finally:
                self._closed.set()
                self._listener.close()
            # First: a parent that writes the inbox again deletes it only once the record is gone.
            if self._has_agreed:
                self._store.delete(self._key("record", self.rank))
            gone = [child for child in self._children if not self._read("record", child)]
            for rank in (self.rank, *gone):
                self._delete_inboxes(rank)
        if self._heart is not threading.current_thread():
            self._heart.join(_BEAT_SECONDS)
