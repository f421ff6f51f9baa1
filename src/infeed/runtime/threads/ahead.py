"""Converting the pieces of a file on threads, while its reader goes on to the next."""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

from infeed.plan.context import Context
from infeed.plan.stream import Stream
from infeed.runtime.threads.prefetcher import StreamBuffer, StreamPrefetcher

T = TypeVar("T")
_MOST_THREADS = 8


def _running(task: Callable[[], T], result: list[T]) -> Stream:
    result.append(task())
    yield from ()


def _threads(context: Context) -> int:
    """Files that are open together share the cores, and need no threads if they have many between them."""
    cores = context.run.cpu_budget
    share = max(2 * cores // context.siblings, int(not context.nested))
    return min(share, cores, _MOST_THREADS) if cores > 1 and not context.probing else 0


def results_of(context: Context, tasks: Iterator[Callable[[], T]], threaded: bool) -> Generator[T, None, None]:
    """Run tasks on threads, if `threaded`, and give their results in order.

    What `tasks` raises comes after the results before it.
    """
    threads = _threads(context) if threaded else 0
    most = threads + min(threads, 2)
    waiting: deque[tuple[StreamBuffer, list[T]]] = deque()

    def finish(left: int) -> Iterator[T]:
        while waiting and (len(waiting) > left or waiting[0][0].ready):
            buffer, result = waiting.popleft()
            prefetcher.take(buffer)
            yield result.pop()

    with StreamPrefetcher(context, threads, most + 1, 1) as prefetcher:
        while True:
            try:
                task = next(tasks)
            except StopIteration:
                break
            except Exception:
                yield from finish(0)
                raise
            result: list[T] = []
            waiting.append((prefetcher.add(_running(task, result)), result))
            yield from finish(most)
        yield from finish(0)
