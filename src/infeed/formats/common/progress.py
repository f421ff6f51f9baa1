"""The progress of a long scan, on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import monotonic

_QUIET_SECONDS, _REFRESH_SECONDS = 1.0, 0.2


@contextmanager
def scan_progress(total: int) -> Iterator[Callable[[int], None]]:
    """Give a function that counts scanned bytes. After a second, it keeps a line on stderr up to date."""
    done, due, shown = 0, monotonic() + _QUIET_SECONDS, False

    def advance(nbytes: int) -> None:
        nonlocal done, due, shown
        done = min(done + nbytes, total)
        if monotonic() >= due and sys.stderr and sys.stderr.isatty():
            due, shown = monotonic() + _REFRESH_SECONDS, True
            line = f"infeed: indexing {total / 1e6:,.0f} MB of files, {done / max(total, 1):.0%} done"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)

    try:
        yield advance
    finally:
        if shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
