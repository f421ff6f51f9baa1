"""Child processes whose only network is loopback, for libraries that probe cloud metadata addresses."""

import contextlib
import fcntl
import functools
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import textwrap

_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_IFREQ = struct.Struct("16sH22x")
_CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "FSSPEC_")


def _bring_loopback_up():
    with socket.socket() as control:
        _, flags = _IFREQ.unpack(fcntl.ioctl(control, _SIOCGIFFLAGS, _IFREQ.pack(b"lo", 0)))
        fcntl.ioctl(control, _SIOCSIFFLAGS, _IFREQ.pack(b"lo", flags | _IFF_UP))


@functools.cache
def _launcher():
    """The command that runs Python in a new network namespace, or None and the reason."""
    for flags in (["--net"], ["--net", "--map-root-user"]):
        command = ["unshare", *flags, sys.executable, __file__]
        try:
            trial = subprocess.run([*command, "-c", ""], capture_output=True, text=True)
        except OSError as error:
            return None, str(error)
        if trial.returncode == 0:
            return command, None
    return None, trial.stderr.strip().rpartition("\n")[2]


def can_isolate():
    return bool(_launcher()[0])


def run_isolated(source, *arguments, env=None):
    """The output of Python source that must succeed in time. It can import the test modules.

    The test is skipped where no namespace can be made. What the script leaves in its process group is ended.
    """
    # Not at the top, since the launcher runs this file too.
    import pytest
    from helpers import CHILD_PATH, SCRIPT_SECONDS

    launcher, reason = _launcher()
    if not launcher:
        pytest.skip(f"unshare cannot make a loopback-only network namespace here: {reason}")
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_CLOUD_VARIABLES) and not name.lower().endswith("_proxy")
    }
    environment = inherited | CHILD_PATH | (env or {})
    command = [*launcher, "-c", textwrap.dedent(source), *map(str, arguments)]
    # Files, because a daemon that the script leaves behind would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        child = subprocess.Popen(command, stdout=output, stderr=errors, env=environment, process_group=0)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(SCRIPT_SECONDS)
            status = child.returncode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        output.seek(0), errors.seek(0)
        assert status is not None, f"not done after {SCRIPT_SECONDS} s\n{errors.read()}"
        assert status == 0, errors.read()
        return output.read()


if __name__ == "__main__":
    _bring_loopback_up()
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
