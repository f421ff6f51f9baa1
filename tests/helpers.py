"""What many tests need."""

import contextlib
import json
import os
import subprocess
import sys
import textwrap
import time
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np

from infeed.block import memory
from infeed.plan import sizing

TESTS = Path(__file__).parent
# Child processes import the test modules, and the same infeed as this one.
CHILD_PATH = {"PYTHONPATH": os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])}
# Deadlines only turn a hang into a failure, so they allow for a far slower machine that compiles every kernel.
EVENT_SECONDS, SCRIPT_SECONDS = 120, 800


def plain(value):
    """An element as comparable data that shows its dtypes and shapes."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(plain(item) for item in value)
    if isinstance(value, np.ndarray | np.generic):
        items = [plain(item) for item in value.flat] if value.dtype == object else value.ravel().tolist()
        return str(value.dtype), value.shape, [repr(item) if item != item else item for item in items]
    return value


def lists(elements):
    """Each element's `tolist()`."""
    return [element.tolist() for element in elements]


def outcomes(iterator, limit=None):
    """The iterator's next rows, with the type of each error in its row's place."""
    found = []
    while limit is None or len(found) < limit:
        try:
            found.append(plain(next(iterator)))
        except StopIteration:
            break
        except Exception as error:
            found.append(type(error))
            if found[-500:].count(type(error)) == 500:
                raise
    return found


def message(error):
    """An error's text with its notes."""
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


@contextlib.contextmanager
def block_sizes(rows, read_bytes=None):
    before = sizing.BLOCK_ROWS, sizing.READ_BYTES
    sizing.BLOCK_ROWS, sizing.READ_BYTES = rows, read_bytes or sizing.READ_BYTES
    try:
        yield
    finally:
        sizing.BLOCK_ROWS, sizing.READ_BYTES = before


def restored(dataset, state):
    iterator = iter(dataset)
    iterator.load_state_dict(json.loads(json.dumps(state)))
    return iterator


def assert_resumes_everywhere(build, every=1):
    """A dataset built anew goes on from each position, and from a state saved straight after loading."""
    iterator, states, rows = iter(build()), [], []
    while len(states) == len(rows):
        states.append(iterator.state_dict())
        rows += outcomes(iterator, 1)
    for done, state in [*list(enumerate(states))[::every], (len(rows), iterator.state_dict())]:
        again = restored(build(), restored(build(), state).state_dict())
        assert outcomes(again, 1) == rows[done : done + 1], f"after {done} rows"
        assert outcomes(restored(build(), again.state_dict())) == rows[done + 1 :], f"after {done} + 1 rows"
        assert outcomes(again) == rows[done + 1 :], f"after {done} rows"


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
