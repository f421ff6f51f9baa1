"""What runs in a Ray worker, and the form in which values travel to and from it."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import import_extra
from infeed.runtime.executors import pickling
from infeed.runtime.executors.worker_process import ONE_THREAD

Packed = tuple[bytes, list[Array]]


def packed(data: bytes, buffers: Sequence[memoryview]) -> Packed:
    """A pickle with its buffers as arrays, which Ray moves without pickling them."""
    return data, [np.frombuffer(buffer, np.uint8) for buffer in buffers]


def unpacked(message: Packed) -> Packed:
    """A writable copy of a message. One of Ray's arrays that is kept would hold its place in the store."""
    return message[0], [array.copy() for array in message[1]]


class Actor:
    """Holds the function last loaded, and calls it."""

    def __init__(self) -> None:
        os.environ.update(ONE_THREAD, JAX_PLATFORMS="cpu")
        self._reference: Any = None
        self._function: Callable[[Any], Any] | None = None

    def call(self, references: list[Any], argument: Packed | None) -> Packed:
        """Load the function if it is new, and call it if there is an argument. Its errors return as values."""
        (reference,) = references
        source = None if reference == self._reference else import_extra("ray", "ray").get(reference)
        try:
            if source:
                self._load(*source)
                self._reference = reference
            assert self._function is not None
            result = argument and self._function(pickling.loads(*unpacked(argument)))
            return packed(*pickling.dumps_result(result))
        except Exception as error:
            return packed(*pickling.dumps_failure(error))

    def _load(self, path: list[str], folder: str, function: Packed) -> None:
        self.unload()
        # The node may share the trainer's folders, but its own packages come first.
        sys.path += [entry for entry in path if entry not in sys.path]
        if os.path.isdir(folder):
            os.chdir(folder)
        self._function = pickling.loads(*unpacked(function))
        pickling.reseed_global_generators()

    def unload(self) -> None:
        function, self._function, self._reference = self._function, None, None
        getattr(function, "close", lambda: None)()
