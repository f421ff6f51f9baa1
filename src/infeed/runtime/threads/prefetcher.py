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


class ReadLatency:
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


class StreamBuffer:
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


class StreamPrefetcher:
    """An urgent lane is read until it holds two blocks and `min_rows` rows; another, until it has a block.

    With a `latency`, the consumer may be left to do quick reads itself, so it must not rely on `wait_for_any`.
    """

    def __init__(
        self,
        context: Context,
        parallelism: int,
        most_streams: int,
        min_rows: int,
        latency: ReadLatency | None = None,
    ) -> None:
        self._run, self._metrics = context.run, context.metrics
        self._parallelism, self._min_rows = parallelism, min_rows
        self._budget = self._run.ram_budget // BUDGET_SHARE
        self._stream_budget = self._budget // most_streams
        lock = threading.RLock()
        self._work_available, self._data_available = threading.Condition(lock), threading.Condition(lock)
        self._prefetcher: set[StreamBuffer] = set()
        self._line: deque[StreamBuffer] = deque()
        self._threads = self._idle = self._readers = self._nbytes = 0
        self._waking = self._stopped = False
        self._latency = latency or ReadLatency()
        self._latency.begin()
        # Threads that only copy from the page cache fight the later stages for the cores and the GIL.
        self._quick_parallelism = min(parallelism, self._run.cpu_budget // 4) if latency else parallelism

    def __enter__(self) -> Self:
        self._forget = self._run.on_close(self._stop)
        return self

    def __exit__(self, *_: object) -> None:
        self._forget()
        self._stop()
        with self._work_available:
            unread = [buffered for buffered in self._prefetcher if not buffered.reading]
            self._prefetcher.difference_update(unread)
        for buffered in unread:
            buffered.stream.close()

    def add(self, stream: Stream) -> StreamBuffer:
        buffered = StreamBuffer(stream)
        with self._work_available:
            self._prefetcher.add(buffered)
            self._line_up(buffered)
        return buffered

    def hurry(self, buffered: StreamBuffer) -> None:
        """The consumer has begun on this lane."""
        with self._work_available:
            buffered.urgent = True
            if buffered.in_line:
                self._line.remove(buffered)
                buffered.in_line = False
            self._line_up(buffered)

    def take(self, buffered: StreamBuffer) -> Block | None:
        """The lane's next block, waiting for it if need be; None at its end."""
        if self._parallelism and not buffered.ended:
            self._metrics.fill += min(len(buffered.blocks) / _BLOCKS_AHEAD, 1)
            self._metrics.fills += 1
        while True:
            with self._work_available:
                if buffered.blocks:
                    block = buffered.blocks.popleft()
                    self._count(buffered, block, -1)
                    self._line_up(buffered)
                    return block
                if buffered.error:
                    raise buffered.error
                if buffered.ended:
                    return None
                if buffered.reading or self._readers >= max(self._parallelism, 1):
                    self.hurry(buffered)
                    self._wait()
                    continue
                self._begin(buffered)
            self._read(buffered, Exception)

    @property
    def quick(self) -> bool:
        """Whether recent reads were so short that waiting for one beats delivering a small block."""
        return self._latency.quick_reads >= _QUICK_READS

    def wait_for_any(self, prefetcher: Iterable[StreamBuffer]) -> None:
        wanted = list(prefetcher)
        with self._data_available:
            while not any(buffered.ready for buffered in wanted):
                self._wait()

    def _wait(self) -> None:
        with waiting(self._metrics):
            self._run.wait(self._data_available)

    def _stop(self) -> None:
        with self._work_available:
            self._stopped = True
            self._work_available.notify_all()
            self._data_available.notify_all()

    def _count(self, buffered: StreamBuffer, block: Block, sign: int) -> None:
        buffered.rows += sign * len(block)
        buffered.nbytes += sign * block.nbytes
        self._nbytes += sign * block.nbytes

    def _has_room(self, buffered: StreamBuffer) -> bool:
        if not buffered.urgent:
            return not buffered.blocks and self._nbytes < self._budget
        short = len(buffered.blocks) < _BLOCKS_AHEAD or buffered.rows < self._min_rows
        return not buffered.blocks or (short and buffered.nbytes < self._stream_budget)

    def _line_up(self, buffered: StreamBuffer) -> None:
        if (
            self._parallelism
            and not (buffered.in_line or buffered.reading or buffered.ended)
            and self._has_room(buffered)
        ):
            buffered.in_line = True
            if buffered.urgent and not buffered.blocks:
                self._line.appendleft(buffered)
            else:
                self._line.append(buffered)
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
            self._run.spawn(self._metrics.name, self._serve)

    def _begin(self, buffered: StreamBuffer) -> None:
        if buffered.in_line:
            self._line.remove(buffered)
        buffered.in_line, buffered.reading = False, True
        self._readers += 1
        self._metrics.parallelism = max(self._metrics.parallelism, self._readers)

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
                buffered = self._line[0]
                woken = False
                if not self._has_room(buffered):
                    self._line.popleft().in_line = False
                    continue
                self._begin(buffered)
                self._wake_worker()
            self._read(buffered, BaseException)

    def _read(self, buffered: StreamBuffer, deferred: type[BaseException]) -> None:
        block, start = None, perf_counter()
        try:
            block = next(buffered.stream, None)
        except deferred as error:
            buffered.error = error
        finally:
            with self._work_available:
                buffered.reading = False
                self._latency.record(perf_counter() - start)
                self._readers -= 1
                if block is None:
                    buffered.ended = True
                else:
                    buffered.blocks.append(block)
                    self._count(buffered, block, 1)
                if closes := buffered.ended or self._stopped:
                    self._prefetcher.discard(buffered)
                self._line_up(buffered)
                self._data_available.notify_all()
        if closes:
            buffered.stream.close()
