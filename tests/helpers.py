"""What many tests need."""

import os
import subprocess
import sys
import textwrap
import time
import tracemalloc
from pathlib import Path
from unittest import mock

from infeed.block import memory
from infeed.extend.testing import assert_resumes_everywhere, block_sizes, outcomes, plain, restored  # noqa: F401

TESTS = Path(__file__).parent
# Child processes import the test modules, and the same infeed as this one.
CHILD_PATH = {"PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])}
# Deadlines only turn a hang into a failure, so they allow for a far slower machine that compiles every kernel.
EVENT_SECONDS, SCRIPT_SECONDS = 120, 800


def lists(elements):
    """Each element's `tolist()`."""
    return [element.tolist() for element in elements]


def message(error):
    """An error's text with its notes."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def eventually(condition, seconds=EVENT_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def traced(measure):
    """What `measure` returns under tracemalloc. A first call keeps imports and compiling out of the count."""
    # tracemalloc does not see the pool's pages.
    with mock.patch.object(memory, "_SMALLEST_POOLED", 1 << 62):
        measure()
        tracemalloc.start()
        try:
            return measure()
        finally:
            tracemalloc.stop()


def start_script(source, *arguments, **options):
    """Run Python source in a child process that can import the test modules."""
    environment = os.environ | CHILD_PATH | options.pop("env", {})
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment, **options
    )


def run_script(source, *arguments, **options):
    """The script's output; it must succeed in time."""
    with start_script(source, *arguments, **options) as child:
        try:
            output, errors = child.communicate(timeout=SCRIPT_SECONDS)
        finally:
            child.kill()
    assert child.returncode == 0, errors
    return output
