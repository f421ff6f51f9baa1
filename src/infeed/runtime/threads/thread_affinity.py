"""Keeping a generator on one thread, when its consumer moves from thread to thread."""

import queue
from collections.abc import Generator
from typing import TypeVar

from infeed.plan.context import Runtime
from infeed.plan.stream import Cancelled

T = TypeVar("T")


def on_one_thread(run: Runtime, name: str, items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items, each made only when it is asked for, by a thread that also closes the generator."""
    asked: queue.SimpleQueue[bool] = queue.SimpleQueue()
    answers: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()

    def serve() -> None:
        try:
            while asked.get():
                answers.put(next(items, None))
        except BaseException as error:
            answers.put(error)
        finally:
            items.close()

    def stop() -> None:
        asked.put(False)
        answers.put(Cancelled())

    forget = run.on_close(stop)
    run.spawn(name, serve)
    try:
        while True:
            asked.put(True)
            if (answer := answers.get()) is None:
                return
            if isinstance(answer, BaseException):
                raise answer
            yield answer
    finally:
        forget()
        stop()
