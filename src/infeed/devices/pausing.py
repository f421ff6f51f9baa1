"""Keeping infeed's threads out of CUDA for a while."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Held around each of infeed's calls into CUDA.
CUDA_CALLS = threading.RLock()


class _Pauses(threading.local):
    count = 0


_PAUSES = _Pauses()


@contextmanager
def pause_cuda() -> Iterator[None]:
    """Within this block, no thread of infeed's calls CUDA. Capture CUDA graphs in it.

    By default, a capture fails if any other thread allocates memory or queries an event. Take the batches that
    you need before the block.
    """
    with CUDA_CALLS:
        _PAUSES.count += 1
        try:
            yield
        finally:
            _PAUSES.count -= 1


def check_not_paused() -> None:
    """Raise if this thread is about to wait for threads that it has paused."""
    if _PAUSES.count:
        raise RuntimeError("no batch can reach the GPU within pause_cuda(): take it before that block")
