"""Putting a step's batches and masks on the replicas' devices."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed import devices
from infeed.block.structure import map_leaves
from infeed.devices.base import Device, arrived
from infeed.distributed.local_steps import LocalStep
from infeed.distributed.step import Step


@functools.lru_cache(64)
def _mask(real: int, rows: int) -> Any:
    return np.arange(rows) < real


def _no_rows(leaf: Any) -> Any:
    return leaf[:0] if isinstance(leaf, np.ndarray | list) else leaf


def _piece(batch: Any, real: int, rows: int, padded: bool, masked: bool) -> Any:
    # A replica with no rows has been given a copy of one.
    rows = max(rows, 1)
    if not padded and not real:
        batch, rows = map_leaves(_no_rows, batch), 0
    return (batch, _mask(real, rows).copy()) if masked else batch


def _received(sent: Any, count: Any, masked: bool) -> Any:
    piece = arrived(sent)
    return Step(piece[0], piece[1], count) if masked else piece


class Placement:
    """One device, a list of them, or a JAX sharding, which decides the workers and replicas itself."""

    def __init__(self, device: Any, several: Sequence[Any] | None) -> None:
        self._as_tuple = several is not None
        self.sharded: Any = None
        # Whether, without padding, a replica with no rows gets an empty batch.
        self.empties = True
        jax = sys.modules.get("jax")
        if several is not None:
            if isinstance(several, str) or not len(several):
                raise ValueError(f"devices must be a list with at least one device, not {several!r}")
            if not (isinstance(device, str) and device == "numpy"):
                raise ValueError("pass either device or devices, not both")
            self.devices: list[Device] = [devices.resolve(each) for each in several]
        elif jax and isinstance(device, jax.sharding.Sharding):
            from infeed.devices.jax_devices import GlobalArrays

            self.sharded = GlobalArrays(device)
            self.devices = [self.sharded]
        else:
            self.devices = [devices.resolve(device)]
        self.replicas: int = self.sharded.replicas if self.sharded else len(self.devices)
        self.is_host = all(each.is_host for each in self.devices)
        self.allocate = next((each.allocate for each in self.devices if each.allocate), None)

    def send(self, step: LocalStep, padded: bool, masked: bool) -> list[Any]:
        padded = padded or not self.empties
        if self.replicas == 1 and not self.sharded:
            return [self.devices[0].send(_piece(step.batches[0], step.real[0], step.rows[0], padded, masked))]
        pieces = [
            _piece(*each, padded, masked) for each in zip(step.batches, step.real, step.rows, strict=True)
        ]
        if self.sharded:
            return [self.sharded.send(pieces)]
        return [device.send(piece) for device, piece in zip(self.devices, pieces, strict=True)]

    def receive(self, sent: list[Any], count: Any, masked: bool) -> Any:
        """What the user gets, on the user's thread."""
        if self._as_tuple:
            return tuple([_received(each, count, masked) for each in sent])
        return _received(sent[0], count, masked)

    def settle(self) -> None:
        for device in self.devices:
            device.settle()
