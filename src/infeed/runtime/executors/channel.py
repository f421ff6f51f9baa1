"""One side of a connection between the trainer and a worker process.

The two sides take turns: a request, then its reply. A message's large buffers go through a file in memory
that has no name, so that the kernel frees it however the processes end; the rest goes through the socket.
The receiver copies the buffers out, so a batch that the user keeps holds up nobody. When the file cannot
grow, the buffers go through the socket too.
"""

import os
import pickle
import socket
import struct
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from infeed.block.memory import HOST
from infeed.runtime.executors import pickling

_LENGTH = struct.Struct("<Q")
_POLL_SECONDS = 0.5
_ALIGNMENT = 64


def memory_file() -> int:
    """The descriptor of a new file without a name, in memory where the system allows."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("infeed")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def write_buffers(file: int, buffers: Sequence[memoryview]) -> list[int]:
    """Write the buffers from the start of the file, and return their offsets."""
    offsets, offset = [], 0
    for buffer in buffers:
        offsets.append(offset)
        written = 0
        while written < len(buffer):
            written += os.pwrite(file, buffer[written:], offset + written)
        offset += written + -written % _ALIGNMENT
    return offsets


class Channel:
    """Sends and receives pickled messages. `check` is called while waiting, and raises if the peer is gone."""

    def __init__(self, connection: socket.socket, file: int, check: Callable[[], None] | None = None) -> None:
        self.connection, self.file, self._check = connection, file, check
        connection.settimeout(_POLL_SECONDS if check else None)

    def close(self) -> None:
        self.connection.close()
        os.close(self.file)

    def send(self, value: Any) -> None:
        self.send_pickled(*pickling.dumps(value))

    def send_pickled(self, data: bytes, buffers: Sequence[memoryview]) -> None:
        try:
            offsets = write_buffers(self.file, buffers)
        except OSError:
            offsets = None
        header = pickle.dumps((data, [len(buffer) for buffer in buffers], offsets))
        for part in [memoryview(_LENGTH.pack(len(header)) + header), *(buffers if offsets is None else ())]:
            self._transfer(self.connection.send, part)

    def receive_pickled(self) -> tuple[bytes, list[Any]]:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        data, sizes, offsets = pickle.loads(self._read(length))
        if offsets is None:
            return data, [self._read(size) for size in sizes]
        buffers = [HOST.empty(size) for size in sizes]
        for buffer, offset in zip(buffers, offsets, strict=True):
            done = 0
            while done < len(buffer):
                done += os.preadv(self.file, [buffer.data[done:]], offset + done)
        return data, buffers

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        self._transfer(self.connection.recv_into, memoryview(data))
        return data

    def _transfer(self, move: Callable[[memoryview], int], view: memoryview) -> None:
        while len(view):
            try:
                moved = move(view)
            except TimeoutError:
                assert self._check is not None
                self._check()
                continue
            if not moved:
                raise EOFError
            view = view[moved:]
