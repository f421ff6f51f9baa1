"""Reading many streams ahead of one consumer, as parallel interleave does.

A lane is read by one thread at a time, a block at a time, into its queue. Lanes that have room wait in
line, the urgent ones first, for one of at most `parallelism` readers. The consumer reads a lane itself
rather than wait for a thread to do it, so with a parallelism of 0 there are no threads at all. A lane is
closed by its reader if it has one, and otherwise by `close`.
"""

import threading
from collections import deque
from collections.abc import Iterable
from time import perf_counter
from typing import Self

from infeed.block.block import Block
from infeed.plan.context import Context
from infeed.plan.metrics import waiting
from infeed.plan.stream import Stream
from infeed.runtime.threads.task_queue import BUDGET_SHARE

_BLOCKS_AHEAD = 2
_QUICK_SECONDS = 0.003
_QUICK_READS = 8
# Longer than a busy machine explains, so the input itself is slow.
_STALL_SECONDS = 0.02


class Pace:
    """How quick recent reads were. It lasts into the next epoch, unless a read has stalled."""

    quick_reads = 0
    _stalled = False

    def begin(self) -> None:
        if self._stalled:
            self.quick_reads, self._stalled = 0, False

    def record(self, seconds: float) -> None:
        if seconds < _QUICK_SECONDS:
            self.quick_reads = min(self.quick_reads + 1, 4 * _QUICK_READS)
        elif seconds < _STALL_SECONDS:
            self.quick_reads //= 2
        else:
            self.quick_reads, self._stalled = 0, True


class Lane:
    __slots__ = ("blocks", "ended", "error", "in_line", "nbytes", "reading", "rows", "stream", "urgent")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.blocks: deque[Block] = deque()
        self.rows = self.nbytes = 0
        self.urgent = self.in_line = self.reading = self.ended = False
        self.error: BaseException | None = None

    @property
    def ready(self) -> bool:
        """Whether `take` would return at once."""
        return self.ended or bool(self.blocks)


class Lanes:
    """An urgent lane is read until it holds two blocks and `min_rows` rows; another, until it has a block.

    With a `pace`, the consumer may be left to do quick reads itself, so it must not rely on `wait_for_any`.
    """

    def __init__(
        self, context: Context, parallelism: int, most_lanes: int, min_rows: int, pace: Pace | None = None
    ) -> None:
        self._run, self._meter = context.run, context.meter
        self._parallelism, self._min_rows = parallelism, min_rows
        self._budget = self._run.ram_budget // BUDGET_SHARE
        self._lane_budget = self._budget // most_lanes
        lock = threading.RLock()
        self._work_available, self._data_available = threading.Condition(lock), threading.Condition(lock)
        self._lanes: set[Lane] = set()
        self._line: deque[Lane] = deque()
        self._threads = self._idle = self._readers = self._nbytes = 0
        self._waking = self._stopped = False
        self._pace = pace or Pace()
        self._pace.begin()
        # Threads that only copy from the page cache fight the later stages for the cores and the GIL.
        self._quick_parallelism = min(parallelism, self._run.cpu_budget // 4) if pace else parallelism

    def __enter__(self) -> Self:
        self._forget = self._run.on_close(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        self._forget()
        self._stop()
        with self._work_available:
            unread = [lane for lane in self._lanes if not lane.reading]
            self._lanes.difference_update(unread)
        for lane in unread:
            lane.stream.close()

    def add(self, stream: Stream) -> Lane:
        lane = Lane(stream)
        with self._work_available:
            self._lanes.add(lane)
            self._line_up(lane)
        return lane

    def hurry(self, lane: Lane) -> None:
        """The consumer has begun on this lane."""
        with self._work_available:
            lane.urgent = True
            if lane.in_line:
                self._line.remove(lane)
                lane.in_line = False
            self._line_up(lane)

    def take(self, lane: Lane) -> Block | None:
        """The lane's next block, waiting for it if need be; None at its end."""
        if self._parallelism and not lane.ended:
            self._meter.fill += min(len(lane.blocks) / _BLOCKS_AHEAD, 1)
            self._meter.fills += 1
        while True:
            with self._work_available:
                if lane.blocks:
                    block = lane.blocks.popleft()
                    self._count(lane, block, -1)
                    self._line_up(lane)
                    return block
                if lane.error:
                    raise lane.error
                if lane.ended:
                    return None
                if lane.reading or self._readers >= max(self._parallelism, 1):
                    self.hurry(lane)
                    self._wait()
                    continue
                self._begin(lane)
            self._read(lane, Exception)

    @property
    def quick(self) -> bool:
        """Whether recent reads were so short that waiting for one beats delivering a small block."""
        return self._pace.quick_reads >= _QUICK_READS

    def wait_for_any(self, lanes: Iterable[Lane]) -> None:
        wanted = list(lanes)
        with self._data_available:
            while not any(lane.ready for lane in wanted):
                self._wait()

    def _wait(self) -> None:
        with waiting(self._meter):
            self._run.wait(self._data_available)

    def _stop(self) -> None:
        with self._work_available:
            self._stopped = True
            self._work_available.notify_all()
            self._data_available.notify_all()

    def _count(self, lane: Lane, block: Block, sign: int) -> None:
        lane.rows += sign * len(block)
        lane.nbytes += sign * block.nbytes
        self._nbytes += sign * block.nbytes

    def _has_room(self, lane: Lane) -> bool:
        if not lane.urgent:
            return not lane.blocks and self._nbytes < self._budget
        short = len(lane.blocks) < _BLOCKS_AHEAD or lane.rows < self._min_rows
        return not lane.blocks or (short and lane.nbytes < self._lane_budget)

    def _line_up(self, lane: Lane) -> None:
        if self._parallelism and not (lane.in_line or lane.reading or lane.ended) and self._has_room(lane):
            lane.in_line = True
            if lane.urgent and not lane.blocks:
                self._line.appendleft(lane)
            else:
                self._line.append(lane)
        self._wake_worker()

    def _has_job(self) -> bool:
        return bool(self._line) and self._readers < (
            self._quick_parallelism if self.quick else self._parallelism
        )

    def _wake_worker(self) -> None:
        # One at a time: lanes that cost only Python time then do not wake a crowd that fights for the GIL.
        if self._waking or self._stopped or not self._has_job():
            return
        if self._idle:
            self._waking = True
            self._idle -= 1
            self._work_available.notify()
        elif self._threads < self._parallelism:
            self._waking = True
            self._threads += 1
            self._run.spawn(self._meter.name, self._serve)

    def _begin(self, lane: Lane) -> None:
        if lane.in_line:
            self._line.remove(lane)
        lane.in_line, lane.reading = False, True
        self._readers += 1
        self._meter.parallelism = max(self._meter.parallelism, self._readers)

    def _serve(self) -> None:
        woken = True
        while True:
            with self._work_available:
                self._waking &= not woken
                while not self._stopped and not self._has_job():
                    self._idle += 1
                    self._work_available.wait()
                    self._waking = False
                if self._stopped:
                    return
                lane = self._line[0]
                woken = False
                if not self._has_room(lane):
                    self._line.popleft().in_line = False
                    continue
                self._begin(lane)
                self._wake_worker()
            self._read(lane, BaseException)

    def _read(self, lane: Lane, deferred: type[BaseException]) -> None:
        block, start = None, perf_counter()
        try:
            block = next(lane.stream, None)
        except deferred as error:
            lane.error = error
        finally:
            with self._work_available:
                lane.reading = False
                self._pace.record(perf_counter() - start)
                self._readers -= 1
                if block is None:
                    lane.ended = True
                else:
                    lane.blocks.append(block)
                    self._count(lane, block, 1)
                if closes := lane.ended or self._stopped:
                    self._lanes.discard(lane)
                self._line_up(lane)
                self._data_available.notify_all()
        if closes:
            lane.stream.close()
