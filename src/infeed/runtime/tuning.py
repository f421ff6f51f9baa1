"""AUTOTUNE for a function: how many workers, and threads or processes.

The tuner looks at windows of finished tasks. While all the workers are busy and cores are spare, it adds
workers for as long as that raises the rate. If more threads did not help, and together they use about one
core, the function holds the GIL, and it moves to processes. Workers that stay idle are let go.
"""

from dataclasses import dataclass
from time import perf_counter

_WINDOW_SECONDS = 0.06
_MOST_THREADS = 256
_MOST_PROCESSES_PER_CORE = 4
_WINDOWS_BETWEEN_TRIES = 40
# Above this many bytes for each second of the function's CPU time, the copies cost more than the GIL.
_MOST_BYTES_PER_SECOND = 300e6


@dataclass
class Choice:
    """What an epoch found out, for the next one to start from."""

    workers: int = 0
    processes: bool = False


@dataclass
class _Window:
    start: float
    tasks: int = 0
    rows: int = 0
    nbytes: int = 0
    wall: float = 0.0
    cpu: float = 0.0


class Tuner:
    """Changes `choice`. The caller serialises the calls."""

    def __init__(self, choice: Choice, cores: int, ram: int, may_switch: bool) -> None:
        self.choice = choice
        self.may_switch = may_switch and cores > 1
        self._cores, self._ram = cores, ram
        choice.workers = choice.workers or cores
        self._before_growth: tuple[int, float] | None = None
        self._pause = 0
        self.restart()

    def restart(self) -> None:
        """Begin a window, after the tasks that started under the old setting have ended."""
        self._window = _Window(perf_counter())
        self._settled = False

    def record(self, rows: int, nbytes: int, wall: float, cpu: float) -> bool:
        """Learn from a finished task, and say whether the choice has changed."""
        window = self._window
        window.tasks += 1
        window.rows += rows
        window.nbytes += nbytes
        window.wall += wall
        window.cpu += cpu
        elapsed = perf_counter() - window.start
        if not self._settled:
            if window.tasks >= self.choice.workers:
                self._window, self._settled = _Window(perf_counter()), True
            return False
        if elapsed < _WINDOW_SECONDS or window.tasks < 2 * self.choice.workers:
            return False
        before = (self.choice.workers, self.choice.processes)
        self._decide(window, elapsed)
        self.restart()
        changed = before != (self.choice.workers, self.choice.processes)
        self._settled = not changed
        return changed

    def _decide(self, window: _Window, elapsed: float) -> None:
        choice = self.choice
        rate, busy, cores_used = window.rows / elapsed, window.wall / elapsed, window.cpu / elapsed
        most = self._cores * _MOST_PROCESSES_PER_CORE if choice.processes else _MOST_THREADS
        most = max(1, min(most, self._ram * window.tasks // max(window.nbytes, 1)))
        grown_from, self._before_growth = self._before_growth, None
        self._pause -= 1
        if grown_from and rate < 1.2 * grown_from[1]:
            choice.workers, self._pause = grown_from[0], _WINDOWS_BETWEEN_TRIES
            holds_gil = 0.4 < cores_used < 1.2 and window.nbytes < _MOST_BYTES_PER_SECOND * window.cpu
            if holds_gil and self.may_switch and not choice.processes:
                choice.processes, choice.workers = True, self._cores
        elif choice.workers > most:
            choice.workers = most
        elif busy < 0.4 * choice.workers:
            choice.workers = max(min(self._cores, choice.workers), choice.workers // 2)
        elif busy > 0.7 * choice.workers and cores_used < 0.7 * self._cores and self._pause <= 0:
            if choice.workers < most:
                self._before_growth = (choice.workers, rate)
                choice.workers = min(most, choice.workers * (4 if cores_used < 0.1 else 2))
