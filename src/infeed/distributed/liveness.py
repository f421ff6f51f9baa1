"""Telling a busy rank from a dead one, and this run's ranks from those of the run before a restart."""

import contextlib
import json
import os
import secrets
import socket
import weakref
from typing import Any

from infeed.distributed.cluster import Cluster

_CONNECT_SECONDS = 2.0
_PROCESS = secrets.token_hex(8)
_LISTENERS: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


class Listener:
    """A port that shows that this process lives: the kernel answers on it, whoever holds the GIL.

    It is on the interface that leads to `host`, and carries no data. If it cannot open, `address` is None.
    """

    def __init__(self, host: str | None) -> None:
        self._socket: socket.socket | None = None
        self.address: list[Any] | None = None
        with contextlib.suppress(OSError):
            # Connecting a datagram socket only looks up the route.
            family, kind, _, _, target = socket.getaddrinfo(host or "127.0.0.1", 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as route:
                route.connect(target)
                own = route.getsockname()[0]
            self._socket = socket.create_server((own, 0), family=family, backlog=socket.SOMAXCONN)
            self._socket.setblocking(False)
            self.address = [socket.gethostname(), *self._socket.getsockname()[:2]]
            _LISTENERS.add(self._socket)

    def drain(self) -> None:
        """Discard the connections that are waiting, so that there is room for more."""
        with contextlib.suppress(OSError):
            while self._socket:
                self._socket.accept()[0].close()

    def close(self) -> None:
        if self._socket:
            self._socket.close()


def _close_inherited() -> None:
    """A forked child, such as a DataLoader's worker, must not answer for its parent."""
    for listener in list(_LISTENERS):
        listener.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def answers(address: list[Any] | None) -> bool:
    """Whether the process with this `Listener.address` still lives."""
    if address is None:
        return False
    machine, host, port = address
    if machine != socket.gethostname() and host.startswith(("127.", "::1")):
        return False
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError:
        return False
    return True


class Generation:
    """Numbers the runs of a job whose store outlives them, as torchrun's does. Lower numbers mark stale keys.

    torchrun's own count differs between nodes. So each rank also counts its predecessors in the store, and
    all follow the highest number that any has found.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.number = 0
        self._store = None if cluster.restarts is None else cluster.store
        self._key = f"infeed/generation/{cluster.rank}/"
        if self._store:
            process, before = json.loads(self._store.get(self._key) or "[null, -1]")
            self._adopt(max(before + (process != _PROCESS), cluster.restarts or 0))
            self.update()

    def _adopt(self, number: int) -> None:
        assert self._store is not None
        self.number = number
        self._store.set(self._key, json.dumps([_PROCESS, number]))

    def update(self) -> None:
        """Share this rank's number, or take a higher one. Repeated calls settle a race between two ranks."""
        if self._store:
            highest = int(self._store.get("infeed/generation/highest/") or 0)
            if highest > self.number:
                self._adopt(highest)
            elif highest < self.number:
                self._store.set("infeed/generation/highest/", str(self.number))
