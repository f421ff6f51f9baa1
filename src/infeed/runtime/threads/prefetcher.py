"""Reading many streams ahead of one consumer, as parallel interleave does.

A stream is read by one thread at a time, a block at a time, into its buffer. Buffers that have room queue,
the urgent ones first, for one of at most `parallelism` readers. The consumer reads a stream itself rather
than wait for a thread to do it, so with a parallelism of 0 there are no threads at all. A stream is closed
by its reader if it has one, and otherwise at the end of the `with` block.
"""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from time import perf_counter

from infeed.block.block import Block
from infeed.plan.context import Context
from infeed.plan.metrics import waiting
from infeed.plan.stream import Stream
from infeed.runtime.threads.task_queue import BUDGET_SHARE
from infeed.runtime.threads.workers import WorkerThreads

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
    """The blocks that have been read ahead from one stream."""

    __slots__ = ("blocks", "ended", "error", "nbytes", "queued", "reading", "rows", "stream", "urgent")

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.blocks: deque[Block] = deque()
        self.rows = self.nbytes = 0
        self.urgent = self.queued = self.reading = self.ended = False
        self.error: BaseException | None = None

    @property
    def ready(self) -> bool:
        """Whether `take` would return at once."""
        return self.ended or bool(self.blocks)


class StreamPrefetcher(WorkerThreads[StreamBuffer]):
    """Reads streams ahead: an urgent one up to two blocks and `min_rows` rows, and any other by one block.

    With a `latency`, the consumer may be left to do quick reads itself, so it must not rely on `wait_for_any`.
    """

    # Streams that cost only Python time must not wake many threads that then fight for the GIL.
    _wakes_singly = True

    def __init__(
        self,
        context: Context,
        parallelism: int,
        most_streams: int,
        min_rows: int,
        latency: ReadLatency | None = None,
    ) -> None:
        super().__init__(context.run, context.metrics.name)
        self._metrics, self._parallelism, self._min_rows = context.metrics, parallelism, min_rows
        self._budget = self._run.ram_budget // BUDGET_SHARE
        self._stream_budget = self._budget // most_streams
        self._buffers: set[StreamBuffer] = set()
        self._queue: deque[StreamBuffer] = deque()
        self._readers = self._nbytes = 0
        self._latency = latency or ReadLatency()
        self._latency.begin()
        # Threads that only copy from the page cache fight the later stages for the cores and the GIL.
        self._quick_parallelism = min(parallelism, self._run.cpu_budget // 4) if latency else parallelism

    def __exit__(self, *_: object) -> None:
        super().__exit__()
        with self._work_available:
            unread = [buffer for buffer in self._buffers if not buffer.reading]
            self._buffers.difference_update(unread)
        for buffer in unread:
            buffer.stream.close()

    def add(self, stream: Stream) -> StreamBuffer:
        buffer = StreamBuffer(stream)
        with self._work_available:
            self._buffers.add(buffer)
            self._enqueue(buffer)
        return buffer

    def hurry(self, buffer: StreamBuffer) -> None:
        """Mark a stream as urgent, because the consumer has begun on it."""
        with self._work_available:
            buffer.urgent = True
            if buffer.queued:
                self._queue.remove(buffer)
                buffer.queued = False
            self._enqueue(buffer)

    def take(self, buffer: StreamBuffer) -> Block | None:
        """The stream's next block, waiting for it if need be; None at its end."""
        if self._parallelism and not buffer.ended:
            self._metrics.fill += min(len(buffer.blocks) / _BLOCKS_AHEAD, 1)
            self._metrics.fills += 1
        while True:
            with self._work_available:
                if buffer.blocks:
                    block = buffer.blocks.popleft()
                    self._count(buffer, block, -1)
                    self._enqueue(buffer)
                    return block
                if buffer.error:
                    raise buffer.error
                if buffer.ended:
                    return None
                if buffer.reading or self._readers >= max(self._parallelism, 1):
                    self.hurry(buffer)
                    self._wait()
                    continue
                self._begin(buffer)
            self._read(buffer, Exception)

    @property
    def quick(self) -> bool:
        """Whether recent reads were so short that waiting for one beats delivering a small block."""
        return self._latency.quick_reads >= _QUICK_READS

    def wait_for_any(self, buffers: Iterable[StreamBuffer]) -> None:
        """Wait until one of these is ready."""
        wanted = list(buffers)
        with self._result_available:
            while not any(buffer.ready for buffer in wanted):
                self._wait()

    def _wait(self) -> None:
        with waiting(self._metrics):
            self._run.wait(self._result_available)

    def _count(self, buffer: StreamBuffer, block: Block, sign: int) -> None:
        buffer.rows += sign * len(block)
        buffer.nbytes += sign * block.nbytes
        self._nbytes += sign * block.nbytes

    def _has_room(self, buffer: StreamBuffer) -> bool:
        if not buffer.urgent:
            return not buffer.blocks and self._nbytes < self._budget
        short = len(buffer.blocks) < _BLOCKS_AHEAD or buffer.rows < self._min_rows
        return not buffer.blocks or (short and buffer.nbytes < self._stream_budget)

    def _enqueue(self, buffer: StreamBuffer) -> None:
        may_queue = self._parallelism and not (buffer.queued or buffer.reading or buffer.ended)
        if may_queue and self._has_room(buffer):
            buffer.queued = True
            self._queue.insert(0 if buffer.urgent and not buffer.blocks else len(self._queue), buffer)
        self._wake_worker()

    def _most_threads(self) -> int:
        return self._parallelism

    def _next_job(self) -> StreamBuffer | None:
        if self._readers >= (self._quick_parallelism if self.quick else self._parallelism):
            return None
        while self._queue and not self._has_room(self._queue[0]):
            self._queue.popleft().queued = False
        return self._queue[0] if self._queue else None

    def _claim(self, job: StreamBuffer) -> Callable[[], None]:
        self._begin(job)
        return partial(self._read, job, BaseException)

    def _begin(self, buffer: StreamBuffer) -> None:
        if buffer.queued:
            self._queue.remove(buffer)
        buffer.queued, buffer.reading = False, True
        self._readers += 1
        self._metrics.parallelism = max(self._metrics.parallelism, self._readers)

    def _read(self, buffer: StreamBuffer, deferred: type[BaseException]) -> None:
        block, start = None, perf_counter()
        try:
            block = next(buffer.stream, None)
        except deferred as error:
            buffer.error = error
        finally:
            with self._work_available:
                buffer.reading = False
                self._latency.record(perf_counter() - start)
                self._readers -= 1
                if block is None:
                    buffer.ended = True
                else:
                    buffer.blocks.append(block)
                    self._count(buffer, block, 1)
                if closes := buffer.ended or self._stopped:
                    self._buffers.discard(buffer)
                self._enqueue(buffer)
                self._result_available.notify_all()
        if closes:
            buffer.stream.close()
