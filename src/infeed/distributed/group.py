"""One loader's conversation with the same loader on the other ranks, through the key-value store.

The ranks form a tree. In a round, each combines its children's proposals with its own and posts the result;
the root's is the decision, which each rank hands down to its children. So a rank's work does not grow with
the number of ranks. A rank has two keys, which it overwrites and finally deletes: its record, with its
proposal, a heartbeat and where it is, and its inbox. A rank that finds a neighbour dead, gone or elsewhere
makes that its proposal or its decision, so every rank hears of it.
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
from infeed.distributed.proposals import StepProposal, combine, diverged
from infeed.errors import WorkerError

_LOGGER = logging.getLogger("infeed")
_FAN_OUT = 4
_BEAT_SECONDS = 1.0
_ARRIVAL_SECONDS = 1800.0
_FAREWELL_SECONDS = 5.0
_SHORTEST_POLL, _LONGEST_POLL = 1e-4, 0.05

# The attempt (how many epochs the loader has entered for good), the epoch, the step, and a hash of the seeds.
Tag = list[Any]


class Withdrawn(Exception):
    """This rank no longer wants the round's decision."""


class Group:
    def __init__(self, cluster: Cluster, loader: int, timeout: float) -> None:
        assert cluster.store is not None
        self.rank, self.size, self._store, self._timeout = cluster.rank, cluster.size, cluster.store, timeout
        self._prefix = f"infeed/{loader}"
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
        self._post()
        self._heart = threading.Thread(target=self._beat, name="infeed heartbeat", daemon=True)
        self._heart.start()

    def _key(self, kind: str, rank: int) -> str:
        return f"{self._prefix}/{kind}/{rank}/"

    def _read(self, kind: str, rank: int) -> Any:
        return json.loads(self._store.get(self._key(kind, rank)) or "null")

    def _post(self, **changes: Any) -> None:
        with self._lock:
            if not self._closed.is_set():
                self._record |= {**changes, "beat": self._record["beat"] + 1, "committed": self.committed}
                self._store.set(self._key("record", self.rank), json.dumps(self._record))

    def _beat(self) -> None:
        # If the store is gone, the next round says so.
        with contextlib.suppress(RuntimeError):
            while not self._closed.wait(_BEAT_SECONDS):
                self._post()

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

    def propose_seeds(self, seeds: list[int]) -> None:
        if self.rank == 0:
            self._store.set(self._key("seeds", 0), json.dumps(seeds))

    def seeds(self) -> list[int]:
        """Rank 0's. It offers them when its loader is made, so that one rank can peek on its own."""
        with self._store_errors():
            found = self._await(0, lambda _: self._read("seeds", 0), None, lambda: False, always_counts=True)
        if isinstance(found, dict):
            raise WorkerError(found["error"])
        return list(found)

    def exchange(
        self, tag: Tag, number: int, proposal: StepProposal, withdrawn: Callable[[], bool]
    ) -> StepProposal:
        """Take part in a round, and return its decision."""

        def of_this_round(letter: Any) -> Any:
            return letter[2] if letter and letter[:2] == [tag, number] else None

        with self._store_errors():
            if self._record["tag"] != tag:
                self._post(tag=tag)
            for child in self._children:
                proposal = combine(
                    proposal,
                    self._await(child, lambda r: of_this_round(r and r.get("proposal")), tag, withdrawn),
                )
            if self.rank:
                self._post(proposal=[tag, number, proposal])
                parent = (self.rank - 1) // _FAN_OUT
                proposal = self._await(
                    parent, lambda _: of_this_round(self._read("inbox", self.rank)), tag, withdrawn
                )
            for child in self._children:
                self._store.set(self._key("inbox", child), json.dumps([tag, number, proposal]))
            if not self._has_agreed and "error" not in proposal:
                self._has_agreed = True
                if self.rank == 0:
                    self._store.delete(self._key("seeds", 0))
        return proposal

    def _await(
        self,
        rank: int,
        answer: Callable[[Any], Any],
        tag: Tag | None,
        withdrawn: Callable[[], bool],
        always_counts: bool = False,
    ) -> Any:
        """Poll until `answer(record)` is something, or `rank` cannot be expected to answer any more."""
        pause, beat, silent_since, warned = _SHORTEST_POLL, None, time.monotonic(), False
        while True:
            # The record first: an answer is written before the record that says its writer has left.
            record = self._read("record", rank)
            if record:
                self._met.add(rank)
            if (found := answer(record)) is not None:
                return found
            if withdrawn() or self._closed.is_set():
                raise Withdrawn
            if trouble := self._trouble(rank, record, tag):
                return trouble
            if (record and record["beat"] != beat) or not (self.blocked or always_counts):
                beat, silent_since = record and record["beat"], time.monotonic()
            if (silence := time.monotonic() - silent_since) > (self._timeout if record else _ARRIVAL_SECONDS):
                what = "has not been heard from" if record else "has not made this loader"
                return {"error": f"rank {rank} {what} for {silence:.0f} s: it has probably died"}
            if silence > self._timeout and not warned:
                warned = True
                _LOGGER.warning(
                    "waiting for rank %d: every rank must make the same loaders in the same order", rank
                )
            time.sleep(pause)
            pause = min(1.3 * pause, _LONGEST_POLL)

    def _trouble(self, rank: int, record: Any, tag: Tag | None) -> StepProposal | None:
        closed = record.get("closed") if record else rank in self._met
        left = bool(record and tag and (record["left"] >= tag[0] or record["tag"][0] > tag[0]))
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
                while time.monotonic() < deadline and (record := self._read("record", child)):
                    if record["left"] >= attempt or record.get("closed"):
                        break
                    time.sleep(0.001)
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
            # First: a parent that writes the inbox again deletes it only once the record is gone.
            if self._has_agreed:
                self._store.delete(self._key("record", self.rank))
            gone = [child for child in self._children if not self._read("record", child)]
            for rank in (self.rank, *gone):
                self._store.delete(self._key("inbox", rank))
        if self._heart is not threading.current_thread():
            self._heart.join(_BEAT_SECONDS)
