"""Putting elements on devices. The only owner of pinned memory and CUDA streams."""

import sys
from typing import Any

from infeed.devices.base import Device
from infeed.errors import import_extra


def resolve(device: Any) -> Device:
    """The device that a user names. A framework is imported only if the name calls for it."""
    if isinstance(device, str) and device == "numpy":
        return Device()
    jax = sys.modules.get("jax")
    if jax and isinstance(device, jax.Device):
        from infeed.devices.jax_devices import JaxDevice

        return JaxDevice(device)
    if isinstance(device, str) or type(device).__module__ == "torch":
        import_extra("torch", "torch")
        from infeed.devices.torch_devices import torch_device

        return torch_device(device)
    raise TypeError(f"a device is 'numpy', a torch device or its name, or a jax.Device, not {device!r}")
