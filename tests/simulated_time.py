"""A clock under which only `sleep` takes time, so that statistics come out the same on any machine.

The thread that starts the simulation takes part in it, and so does each thread that one of those spawns.
When all of them sleep or wait for one another, the clock jumps to the end of the earliest sleep.
"""

import contextlib
import heapq
import itertools
import sys
import threading
import time
from collections import deque
from types import SimpleNamespace
from unittest import mock

from infeed.plan import gate
from infeed.runtime.resources import IteratorResources
from infeed.runtime.threads import workers


class _Thread(threading.local):
    takes_part = False
    cpu_seconds = 0.0


class Clock:
    def __init__(self):
        self.now, self.thread = 1.0, _Thread()
        self._lock, self._awake = threading.RLock(), 1
        self._sleepers, self._order = [], itertools.count()
        self._gil_free_at = 0.0

    def sleep(self, seconds):
        if seconds:
            alarm = threading.Event()
            with self._lock:
                heapq.heappush(self._sleepers, (self.now + seconds, next(self._order), alarm))
                self.count_awake(-1)
            alarm.wait()

    def compute(self, seconds):
        """Take this much CPU time with the GIL held, after the threads that asked for it earlier."""
        with self._lock:
            self._gil_free_at = end = max(self._gil_free_at, self.now) + seconds
        self.sleep(end - self.now)
        self.thread.cpu_seconds += seconds

    def count_awake(self, change):
        with self._lock:
            self._awake += change
            if not self._awake and self._sleepers:
                self.now, _, alarm = heapq.heappop(self._sleepers)
                self._awake = 1
                alarm.set()


class _Condition:
    """A waiter counts as awake from the moment that it is notified, so the clock cannot jump before it runs."""

    def __init__(self, clock, lock):
        self._clock, self._condition = clock, threading.Condition(lock)
        self.acquire, self.release, self._waiters = lock.acquire, lock.release, deque()

    def __enter__(self):
        self.acquire()

    def __exit__(self, *_):
        self.release()

    def wait(self, timeout=None):
        assert timeout is None, "a timed wait is not simulated"
        self._waiters.append(counted := self._clock.thread.takes_part)
        self._clock.count_awake(-counted)
        self._condition.wait()

    def notify(self):
        if self._waiters:
            self._clock.count_awake(self._waiters.popleft())
            self._condition.notify()

    def notify_all(self):
        while self._waiters:
            self.notify()


@contextlib.contextmanager
def simulated_time():
    clock, real_spawn = Clock(), IteratorResources.spawn
    clock.thread.takes_part = True

    def spawn(run, name, target):
        def take_part():
            clock.thread.takes_part = True
            try:
                target()
            finally:
                clock.count_awake(-1)

        clock.count_awake(clock.thread.takes_part)
        real_spawn(run, name, take_part if clock.thread.takes_part else target)

    threads = SimpleNamespace(**vars(threading) | {"Condition": lambda lock: _Condition(clock, lock)})
    readings = {"perf_counter": lambda: clock.now, "thread_time": lambda: clock.thread.cpu_seconds}
    changes = [
        (IteratorResources, "spawn", spawn),
        (workers, "threading", threads),
        # The gate's waits are real ones. No function here draws, so all may run as if they had the turn.
        (gate, "_IN_TURN", SimpleNamespace(depth=1)),
    ] + [
        (module, name, reading)
        for module_name, module in list(sys.modules.items())
        for name, reading in readings.items()
        if module_name.startswith("infeed.") and vars(module).get(name) is getattr(time, name)
    ]
    with contextlib.ExitStack() as stack:
        for change in changes:
            stack.enter_context(mock.patch.object(*change))
        stack.callback(clock.count_awake, -1)
        yield clock
