"""AUTOTUNE for a function: how many workers, and whether they are processes.

The tuner looks at windows of finished tasks. While all the workers are busy and cores are spare, it adds
workers for as long as that raises the rate. A function that may not run on several threads moves to processes
once it keeps one thread busy, unless those prove slower. Idle workers are let go.
"""

from dataclasses import dataclass
from time import perf_counter

_WINDOW_SECONDS = 0.06
_MOST_WORKERS = 256
_WINDOWS_BETWEEN_TRIES = 40
_WINDOWS_ON_TRIAL = 10
# A process may take seconds of CPU time to start. So more are tried only on firmer evidence, and more rarely.
_WINDOWS_FOR_MORE_PROCESSES, _WINDOWS_BETWEEN_PROCESS_TRIES = 4, 2000
# Above this many bytes for each second of the function's time, the copies cost more than processes gain.
_MOST_BYTES_PER_SECOND = 1e9
# Large results are slow to make while their memory is new, so this many windows in a row must agree.
_WINDOWS_FOR_LARGE_RESULTS = 4


@dataclass
class TunedParallelism:
    """What an epoch found out, for the next one to start from."""

    workers: int = 0
    processes: bool = False
    # How many windows must pass before more workers are tried again.
    pause: int = 0
    # While more workers are on trial: how many there were before, and their rate.
    before_growth: tuple[int, float] | None = None


@dataclass
class _Window:
    start: float
    tasks: int = 0
    rows: int = 0
    nbytes: int = 0
    wall: float = 0.0
    cpu: float = 0.0


class Tuner:
    """Adjusts `choice` from the timings of finished tasks. The caller serialises the calls."""

    def __init__(self, choice: TunedParallelism, cores: int, ram: int, serial: bool) -> None:
        self.choice = choice
        # A `serial` function gets one call at a time in each process.
        self._serial = self.may_switch = serial
        self.most_processes = cores
        self._cores, self._ram = cores, ram
        choice.workers = choice.workers or (1 if serial else cores)
        self._windows_with_spare_cores = 0
        # While processes are on trial: the rate of the thread that they replaced.
        self._rate_before_switch, self._slow_windows = 0.0, 0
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
        most = min(self.most_processes, _MOST_WORKERS) if choice.processes else _MOST_WORKERS
        most = max(1, min(most, self._ram * window.tasks // max(window.nbytes, 1)))
        grown_from, choice.before_growth = choice.before_growth, None
        choice.pause -= 1
        may_grow = self._has_spare_cores(busy, cores_used) and choice.pause <= 0 and choice.workers < most
        copying = window.nbytes / (_MOST_BYTES_PER_SECOND * window.wall or 1.0)
        if choice.processes and self.may_switch and copying > 2:
            choice.processes, choice.workers, self.may_switch = False, 1, False
        elif self._rate_before_switch and choice.processes:
            self._evaluate_processes(rate)
        elif self._serial and not choice.processes:
            self._slow_windows = (self._slow_windows + 1) * (copying < 1)
            cheap_to_copy = copying < 0.05 or self._slow_windows >= _WINDOWS_FOR_LARGE_RESULTS
            if self.may_switch and busy > 0.7 and cheap_to_copy and (self._cores > 1 or cores_used < 0.4):
                choice.processes, choice.workers = True, max(self._cores, 2)
                choice.pause, self._rate_before_switch = _WINDOWS_BETWEEN_TRIES, rate
        elif grown_from and rate < 1.2 * grown_from[1]:
            choice.workers = grown_from[0]
            choice.pause = _WINDOWS_BETWEEN_PROCESS_TRIES if choice.processes else _WINDOWS_BETWEEN_TRIES
        elif choice.workers > most:
            choice.workers = most
        elif busy < 0.4 * choice.workers:
            choice.workers = max(min(self._cores, choice.workers), choice.workers // 2)
        elif may_grow:
            choice.before_growth = (choice.workers, rate)
            choice.workers = min(most, choice.workers * (4 if cores_used < 0.1 else 2))

    def _has_spare_cores(self, busy: float, cores_used: float) -> bool:
        """Whether the workers are all busy, and yet leave cores unused."""
        is_costly = self.choice.processes and cores_used > 0.25 * min(busy, self._cores)
        found = busy > 0.7 * self.choice.workers and cores_used < (0.5 if is_costly else 0.7) * self._cores
        self._windows_with_spare_cores = (self._windows_with_spare_cores + 1) * found
        return self._windows_with_spare_cores >= (_WINDOWS_FOR_MORE_PROCESSES if is_costly else 1)

    def _evaluate_processes(self, rate: float) -> None:
        """One fair window is enough, since processes also leave the GIL to the training loop."""
        if rate >= 0.9 * self._rate_before_switch:
            self._rate_before_switch, self.choice.pause = 0.0, 0
        elif self.choice.pause <= _WINDOWS_BETWEEN_TRIES - _WINDOWS_ON_TRIAL:
            self.choice.processes, self.choice.workers, self.may_switch = False, 1, False
