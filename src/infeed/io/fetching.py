"""Running requests to remote storage.

Requests are coroutines on fsspec's one event loop, where its file systems live, so cancelling a future ends
its request at once. A file system that blocks gets a thread for each call, which ends with the call.
"""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from fsspec.asyn import get_loop

from infeed.plan.stream import Cancelled, Closable
from infeed.runtime.owner import OWNER

T = TypeVar("T")
_LOOK_UP_SECONDS = 0.1


def start(request: Coroutine[Any, Any, T]) -> Future[T]:
    """Start a request on the event loop."""
    return asyncio.run_coroutine_threadsafe(request, get_loop())


def result(future: Future[T], run: Closable | None) -> T:
    """Wait for a request, unless the run closes first."""
    while not future.done():
        if run and run.closed:
            raise Cancelled
        wait([future], _LOOK_UP_SECONDS)
    return future.result()


def finish(request: Coroutine[Any, Any, T]) -> T:
    """Run a request to its end, unless this thread's iterator closes first."""
    future = start(request)
    try:
        return result(future, OWNER.run)
    finally:
        future.cancel()


async def in_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Call a blocking function on a daemon thread, which cannot keep the process from ending."""
    future = Future[T]()

    def call() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=call, name="infeed request", daemon=True).start()
    return await asyncio.wrap_future(future)
