"""The main loop of a worker process. It never imports the trainer's main script."""

import contextlib
import fcntl
import mmap
import os
import select
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from infeed.runtime.executors import pickling
from infeed.runtime.executors.channel import Channel


def _exit_with_parent(exit_pipe: int) -> None:
    """The parent holds the other end of this pipe open, and never writes."""
    # On Linux, SIGIO ends the process even while a function holds the GIL.
    fcntl.fcntl(exit_pipe, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(exit_pipe, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(exit_pipe, 1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _load(channel: Channel, request: tuple[Any, ...]) -> Any:
    path, folder, environment, data, spans = request
    sys.path[:] = path
    os.chdir(folder)
    os.environ.update(environment)
    buffers = []
    if spans:
        channel.send((True, None))
        _, (file,), _, _ = socket.recv_fds(channel.connection, 1, 1)
        # Copy on write: all the workers share these pages until one changes them.
        shared = memoryview(mmap.mmap(file, 0, access=mmap.ACCESS_COPY))
        os.close(file)
        buffers = [shared[offset : offset + size] for offset, size in spans]
    function = pickling.loads(data, buffers)
    pickling.reseed_global_generators()
    return function


def main(exit_pipe: int, *descriptors: int) -> None:
    """Answer requests until the trainer goes. `descriptors` has a socket and a file for each channel."""
    _exit_with_parent(exit_pipe)
    for descriptor in (exit_pipe, *descriptors):
        os.set_inheritable(descriptor, False)
    pairs = zip(descriptors[::2], descriptors[1::2], strict=True)
    channels = {connection: Channel(socket.socket(fileno=connection), file) for connection, file in pairs}
    poller = select.poll()
    for connection in channels:
        poller.register(connection, select.POLLIN)
    function: Callable[[Any], Any] | None = None
    while True:
        for connection, _ in poller.poll():
            channel = channels[connection]
            try:
                request = channel.receive_pickled()
            except (EOFError, ConnectionError):
                os._exit(0)
            try:
                verb, argument = pickling.loads(*request)
                if verb == "call":
                    assert function is not None
                    reply = pickling.dumps_result(function(argument))
                else:
                    getattr(function, "close", lambda: None)()
                    function = _load(channel, argument) if verb == "load" else None
                    reply = pickling.dumps_result(None)
            except Exception as error:
                reply = pickling.dumps_failure(error)
            except SystemExit as stop:
                # At once: tearing the interpreter down can take longer than the trainer waits for the status.
                os._exit(stop.code if isinstance(stop.code, int) else int(stop.code is not None))
            with contextlib.suppress(ConnectionError):  # The trainer has gone, as the next poll will show.
                channel.send_pickled(*reply)
            request = argument = reply = None  # type: ignore[assignment]
