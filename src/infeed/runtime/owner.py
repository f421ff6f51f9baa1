"""Which iterator a thread works for, so that a wait deep inside a reader ends when that iterator closes."""

import threading

from infeed.plan.stream import Closable


class _Owner(threading.local):
    run: Closable | None = None


OWNER = _Owner()
