"""What all devices share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Array


class InFlight:
    """An element whose copy has only been queued."""

    def wait(self) -> Any:
        """Make it safe to use on the calling thread, and return it."""
        raise NotImplementedError


class Device:
    """Where elements are delivered. This base class leaves them as NumPy arrays."""

    # Whether elements stay in the host's memory, so that sending far ahead costs nothing.
    is_host = True
    # Gives the memory from which this device copies fastest, if it has a preference.
    allocate: Callable[[int], Array] | None = None

    def send(self, element: Any) -> Any:
        """Start moving an element, on any thread. The result is the element, or an `InFlight`."""
        return element

    def settle(self) -> None:
        """Wait for the copies that still read host memory."""


def arrived(sent: Any) -> Any:
    """The element that `Device.send` was given, once it is safe to use."""
    return sent.wait() if isinstance(sent, InFlight) else sent


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf goes to a device. Text, dates and objects stay on the host."""
    if not isinstance(leaf, np.ndarray | np.generic):
        return False
    return leaf.dtype.kind in "biufc" or leaf.dtype.name.startswith(("bfloat16", "float8"))
