"""The trainer's handle on one worker process."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from infeed.errors import WorkerError
from infeed.runtime.executors import pickling
from infeed.runtime.executors.channel import Channel, memory_file

# With two channels, the next request is waiting when a worker finishes one.
CHANNELS = 2
_THREAD_COUNTS = [f"{name}_NUM_THREADS" for name in ("OMP", "MKL", "OPENBLAS", "NUMBA", "NUMEXPR", "RAYON")]
ONE_THREAD = dict.fromkeys([*_THREAD_COUNTS, "VECLIB_MAXIMUM_THREADS", "OPENCV_FOR_THREADS_NUM"], "1")
_BOOT = (
    "import sys; sys.path[:] = sys.argv[2:]; from infeed.runtime.executors.worker_main import main; "
    "main(*map(int, sys.argv[1].split()))"
)


def worker_environment() -> dict[str, str]:
    """The environment variables of a worker process."""
    # With one hash seed, the workers agree on `hash` and on the order of sets. A second JAX process that
    # took the GPU's memory would end the training job.
    return {"PYTHONHASHSEED": "1", **os.environ, **ONE_THREAD, "JAX_PLATFORMS": "cpu"}


class WorkerProcess:
    """Starts a worker, in a new interpreter, and sends it requests. Its own session keeps Ctrl-C away."""

    def __init__(self) -> None:
        exit_pipe, self._exit_pipe = os.pipe()
        sockets = [socket.socketpair() for _ in range(CHANNELS)]
        self.channels = [Channel(own, memory_file(), self._check) for own, _ in sockets]
        inherited = [exit_pipe]
        for (_, connection), channel in zip(sockets, self.channels, strict=True):
            inherited += [connection.fileno(), channel.file]
        self._lock, self.loading = threading.RLock(), threading.Lock()
        self._users, self.stage = 0, ""
        self.killed = False
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _BOOT, " ".join(map(str, inherited)), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                start_new_session=True,
                env=worker_environment(),
            )
        finally:
            os.close(exit_pipe)
            for _, connection in sockets:
                connection.close()

    @property
    def alive(self) -> bool:
        return not self.killed and self._process.poll() is None

    def private_bytes(self) -> int:
        """Return the memory that it shares with no other process, or 0 where the system does not tell."""
        with contextlib.suppress(OSError), open(f"/proc/{self._process.pid}/statm") as file:
            resident, shared = map(int, file.read().split()[1:3])
            return (resident - shared) * os.sysconf("SC_PAGE_SIZE")
        return 0

    def _check(self) -> None:
        if not self.alive:
            raise EOFError

    def request(self, number: int, verb: str, argument: Any, stage: str, file: int | None = None) -> Any:
        """Send a request over a channel that the caller has to itself, followed by `file` if there is one."""
        channel = self.channels[number]
        request = pickling.dumps((verb, argument))
        with self._exchange(stage):
            channel.send_pickled(*request)
            reply = channel.receive_pickled()
            if file is not None:
                socket.send_fds(channel.connection, [b"f"], [file])
                reply = channel.receive_pickled()
        return pickling.loads_reply(*reply)

    @contextlib.contextmanager
    def _exchange(self, stage: str) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            self._check()
            yield
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            self.kill()
            status = self._process.returncode
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else "exited"
            raise WorkerError(f"a worker process of {stage} {how} (exit status {status})") from None
        except BaseException:
            # The channel is left in the middle of a message.
            self.kill()
            raise
        finally:
            with self._lock:
                self._users -= 1
                self._free()

    def kill(self) -> None:
        with self._lock:
            if not self.killed:
                self.killed = True
                # Also if it has just died: what it started lives on in its group.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
                os.close(self._exit_pipe)
            self._free()

    def _free(self) -> None:
        # Not while a thread uses them: their numbers could be given to other files.
        if self.killed and not self._users and self._exit_pipe >= 0:
            self._exit_pipe = -1
            for channel in self.channels:
                channel.close()
