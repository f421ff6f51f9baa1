"""torch devices.

For CUDA, a copy is queued on a side stream and followed by an event. The host memory is held until the
event has passed. The consumer's stream waits for the event, and `record_stream` keeps the allocator from
reusing the device memory while that stream may still read it.
"""

import os
from collections import deque
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch

from infeed.block.arrays import Array
from infeed.block.capturing import as_array, as_tensor
from infeed.block.copying import is_tensor
from infeed.block.structure import map_values
from infeed.devices.base import Device, InFlight, is_numeric
from infeed.devices.pausing import CUDA_CALLS

# A field below this size travels in one copy with the other small ones.
_SMALL_BYTES = 1 << 18
_ALIGNMENT = 256


def torch_device(name: Any) -> Device:
    """The device for a torch name. A bare "cuda" means this rank's GPU."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise ValueError(f"{name!r} is not 'numpy' or the name of a torch device: {error}") from None
    if device.type != "cuda":
        return TorchDevice(device)
    count = torch.cuda.device_count()
    if not count or (device.index or 0) >= count:
        raise ValueError(f"the device {str(name)!r} was asked for, but torch sees {count} CUDA devices")
    if device.index is None:
        chosen = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        device = torch.device("cuda", chosen or int(os.environ.get("LOCAL_RANK", 0)) % count)
    return CudaDevice(device)


class HostArray(np.ndarray[Any, Any]):
    """Text or objects beside tensors, which a tensor on any device can index.

    NumPy itself takes a tensor with one item, such as the mask of one row, for an integer.
    """

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key.numpy(force=True) if isinstance(key, torch.Tensor) else key)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _on_host(leaf: Any) -> Any:
    return leaf.view(HostArray) if type(leaf) is np.ndarray else leaf


class TorchDevice(Device):
    def __init__(self, device: torch.device) -> None:
        self._device, self.is_host = device, device.type == "cpu"

    def send(self, element: Any) -> Any:
        return map_values(self._leaf, element)

    def _leaf(self, leaf: Any) -> Any:
        leaf = as_tensor(leaf) if is_numeric(leaf) else _on_host(leaf)
        return leaf.to(self._device) if not self.is_host and is_tensor(leaf) else leaf


def _part(buffer: torch.Tensor, offset: int, like: torch.Tensor) -> torch.Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


@dataclass(eq=False)
class _Copying(InFlight):
    element: Any
    buffers: list[torch.Tensor]
    event: Any

    def wait(self) -> Any:
        for buffer in self.buffers:
            stream = torch.cuda.current_stream(buffer.device)
            stream.wait_event(self.event)
            buffer.record_stream(stream)
        return self.element


class CudaDevice(Device):
    is_host = False

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._being_read: deque[tuple[Any, list[torch.Tensor]]] = deque()
        self.allocate = lambda nbytes: self._pinned(nbytes).numpy()

    def _pinned(self, nbytes: int) -> torch.Tensor:
        # Without this, a new thread would make a context on GPU 0.
        with CUDA_CALLS, torch.cuda.device(self._device):
            return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)

    def send(self, element: Any) -> Any:
        leaves: list[Any] = []
        map_values(leaves.append, element)
        with CUDA_CALLS, torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            self._release_finished()
            tensors = {
                index: as_tensor(cast(Array, array))
                for index, array in enumerate(as_array(leaf) if is_tensor(leaf) else leaf for leaf in leaves)
                if is_numeric(array)
            }
            large = [index for index, tensor in tensors.items() if tensor.nbytes >= _SMALL_BYTES]
            direct = [index for index in large if tensors[index].is_contiguous() and tensors[index].is_pinned()]
            hosts = [tensors.pop(index) for index in direct]
            staging, offsets = self._staged(list(tensors.values()))
            buffers = [host.to(self._device, non_blocking=True) for host in (*hosts, staging)]
            together = buffers.pop()
            # Views of one buffer would share autograd's version counter, and could not be saved.
            places = zip(offsets, tensors.values(), strict=True)
            buffers += [_part(together, offset, like).clone() for offset, like in places]
            event = self._stream.record_event()
            self._being_read.append((event, [*hosts, staging]))
        for index, buffer in zip([*direct, *tensors], buffers, strict=True):
            leaves[index] = buffer.as_subclass(type(leaves[index])) if is_tensor(leaves[index]) else buffer
        placed = map(_on_host, leaves)
        return _Copying(map_values(lambda _: next(placed), element), buffers, event)

    def _release_finished(self) -> None:
        while self._being_read and self._being_read[0][0].query():
            self._being_read.popleft()

    def _staged(self, tensors: list[torch.Tensor]) -> tuple[torch.Tensor, list[int]]:
        """One pinned buffer with all the tensors, and where each begins."""
        offsets = np.cumsum([0, *(tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)]).tolist()
        staging = self._pinned(offsets.pop())
        for tensor, offset in zip(tensors, offsets, strict=True):
            _part(staging, offset, tensor).copy_(tensor)
        return staging, offsets

    def settle(self) -> None:
        with CUDA_CALLS:
            self._stream.synchronize()
            self._release_finished()
