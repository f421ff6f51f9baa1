"""`MultiDeviceIterator`, and the containers in which named ones are shared."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from infeed.block.spec import common_spec
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset
from infeed.devices import resolve
from infeed.distributed.device_queues import MISSING, DeviceQueues
from infeed.errors import OutOfRangeError
from infeed.options import DistributeOptions, Options
from infeed.plan.specs import static_spec
from infeed.runtime.metrics.stats import Stats

_CONTAINERS: dict[str, dict[str, DeviceQueues]] = {}
_CONTAINERS_LOCK = threading.Lock()


def reset_container(container: str = "") -> None:
    """Forget the shared iterators in a container: the next one with such a name starts afresh."""
    with _CONTAINERS_LOCK:
        _CONTAINERS.pop(container, None)


class MultiDeviceIterator(Iterator[list[Any]]):
    """Deals element k to device k mod D, and prefetches onto each.

    At least `max_buffer_size` elements for each device are read ahead on the host, and
    `prefetch_buffer_size` are on the device already. Iterators with the same non-empty `shared_name` and
    `container` share one position, until `reset_container`.

    An element's error is raised before anything of its round is delivered. The round then comes with None
    in that element's place, so that no element is lost and none changes its device.

    >>> rounds = MultiDeviceIterator(Dataset.from_tensor_slices(["a", "b", "c"]), ["numpy", "numpy"])
    >>> list(rounds)
    [['a', 'b'], ['c', None]]
    """

    def __init__(
        self,
        dataset: Dataset,
        devices: Sequence[Any],
        max_buffer_size: int = 1,
        prefetch_buffer_size: int = 1,
        *,
        shared_name: str = "",
        container: str = "",
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise TypeError(f"MultiDeviceIterator needs a Dataset, not a {type(dataset).__name__}")
        if isinstance(devices, str) or not len(devices):
            raise ValueError(f"devices must be a list with at least one device, not {devices!r}")
        on_host = checks.integer("max_buffer_size", max_buffer_size, 0)
        on_device = checks.integer("prefetch_buffer_size", prefetch_buffer_size, 0)
        self.devices, resolved = list(devices), [resolve(device) for device in devices]
        self.dataset = dataset.with_options(Options(distribute=DistributeOptions(num_devices=len(devices))))
        self._shared = bool(shared_name)
        with _CONTAINERS_LOCK:
            named = _CONTAINERS.setdefault(container, {}) if shared_name else {}
            if shared_name not in named:
                named[shared_name] = DeviceQueues(self.dataset.pipeline, resolved, on_host, on_device)
            self._queues = named[shared_name]
        if [type(device) for device in self._queues.devices] != [type(device) for device in resolved]:
            raise ValueError(f"the iterator named {shared_name!r} exists already, with other devices")
        if shared_name and None not in (
            specs := [static_spec(self._queues.cursor.pipeline.plan), static_spec(dataset.plan)]
        ):
            common_spec(*specs)

    def _index(self, device: Any) -> int:
        if isinstance(device, Integral):
            if not 0 <= int(device) < len(self.devices):
                raise ValueError(f"there is no device {device}: this iterator has {len(self.devices)}")
            return int(device)
        for index, own in enumerate(self.devices):
            if own is device or str(own) == str(device):
                return index
        raise ValueError(f"{device!r} is not among this iterator's devices, {self.devices}")

    def get_next(self, device: Any = None) -> Any:
        """A list with the next element of each device, or the next element of one, given by name or index.

        Past the end, this raises `OutOfRangeError` and consumes nothing.
        """
        with self._queues.lock:
            if device is None:
                found = self._queues.take_round(whole=True) or MISSING
            else:
                found = self._queues.take_one(self._index(device))
        if found is MISSING:
            raise OutOfRangeError(
                "no whole round is left" if device is None else f"device {device} has no more elements"
            )
        return found

    def get_next_as_optional(self) -> list[Any]:
        """As `get_next()`, with None for the devices that have no more elements."""
        with self._queues.lock:
            return self._queues.take_round(whole=False) or [None] * len(self.devices)

    def __next__(self) -> list[Any]:
        with self._queues.lock:
            elements = self._queues.take_round(whole=False)
        if elements is None:
            raise StopIteration
        return elements

    def initialize(self) -> None:
        """Start again, with the dataset's next epoch, from the first device."""
        with self._queues.lock:
            self._queues.restart()

    @property
    def element_spec(self) -> Any:
        """The spec of one device's element."""
        return self.dataset.element_spec

    def state_dict(self) -> dict[str, str]:
        """The position of every device."""
        with self._queues.lock:
            return self._queues.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved position."""
        with self._queues.lock:
            self._queues.load_state_dict(state)

    def stats(self) -> Stats:
        """What each stage has done so far, and which limits the rate."""
        return self._queues.cursor.execution.stats()

    def close(self) -> None:
        """End the threads and the worker processes. A shared iterator goes on until `reset_container`."""
        if not self._shared:
            # First without the lock, which a thread that waits for an element holds.
            self._queues.cursor.execution.close()
            with self._queues.lock:
                self._queues.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
