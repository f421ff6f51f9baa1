"""JAX devices, and global arrays over a sharding."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from infeed.block.arrays import Array
from infeed.block.capturing import as_numpy
from infeed.block.structure import flatten, structure_of
from infeed.devices.base import Device, is_numeric

SAME_SHAPES = (
    "a JAX global array needs the same shape on every replica: give padded_batch a size for every axis in "
    "padded_shapes, and use tail='pad' or a batch size that the replicas divide"
)


def _narrowed(leaf: Any, index: int, element: Any) -> Array:
    """The leaf as JAX will hold it. Without x64, JAX would wrap a large integer without a word."""
    array = np.asarray(leaf)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype.itemsize < array.itemsize and array.dtype.kind in "iu" and array.size:
        limits = np.iinfo(dtype)
        for value in (array.min(), array.max()):
            if not limits.min <= value <= limits.max:
                raise ValueError(
                    f"{structure_of(element).fields()[index]} holds {value}, which JAX would truncate "
                    f"to {dtype}: set jax_enable_x64, or convert the field in a map"
                )
    return array.astype(dtype, copy=False)


def _prepared(element: Any) -> list[Any]:
    leaves = flatten(element)[1]
    return [_narrowed(leaf, i, element) if is_numeric(leaf) else leaf for i, leaf in enumerate(leaves)]


class JaxDevice(Device):
    """Puts elements on one JAX device."""

    # On the CPU too, a put takes long enough to be worth a thread.
    is_host = False

    def __init__(self, device: Any) -> None:
        self._device = device

    def send(self, element: Any) -> Any:
        leaves = _prepared(element := as_numpy(element))
        placed = iter(jax.device_put([leaf for leaf in leaves if is_numeric(leaf)], self._device))
        return structure_of(element).build(next(placed) if is_numeric(leaf) else leaf for leaf in leaves)


class GlobalArrays(Device):
    """Builds JAX global arrays over a sharding.

    Each distinct slice of the batch axis is a replica, and processes with the same ones are a worker.
    """

    is_host = False

    def __init__(self, sharding: Sharding) -> None:
        if not isinstance(sharding, NamedSharding) and sharding.num_devices > 1:
            raise TypeError(f"a sharding over several devices must be a NamedSharding, not {sharding!r}")
        self._sharding = sharding
        count = sharding.num_devices
        slices = self._for_rank(1).devices_indices_map((count,))
        starts: dict[Any, int] = {device: index[0].start or 0 for device, index in slices.items()}
        by_process: dict[int, set[int]] = {}
        for device, start in starts.items():
            by_process.setdefault(device.process_index, set()).add(start)
        shares = sorted({tuple(sorted(share)) for share in by_process.values()})
        if len(set(map(len, shares))) > 1 or sum(map(len, shares)) != len(set(starts.values())):
            raise ValueError(
                "the sharding must give the processes equal shares of the batch axis, the same or disjoint"
            )
        own = tuple(sorted(by_process[jax.process_index()]))
        self.workers, self.worker, self.replicas = len(shares), shares.index(own), len(own)
        self._replica_of = {device: own.index(starts[device]) for device in sharding.addressable_devices}

    def _for_rank(self, rank: int) -> Sharding:
        """A field with fewer axes than the spec names takes the first ones."""
        sharding = self._sharding
        if isinstance(sharding, NamedSharding) and len(sharding.spec) > rank:
            return NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:rank]))  # type: ignore[no-untyped-call]
        return sharding

    def send(self, element: Sequence[Any]) -> Any:
        """One element of global arrays, from this process's element for each replica."""
        by_leaf = zip(*map(_prepared, element), strict=True)
        return structure_of(element[0]).build(self._global(pieces) for pieces in by_leaf)

    def _global(self, pieces: Sequence[Any]) -> Any:
        if not is_numeric(pieces[0]):
            return np.concatenate(pieces) if isinstance(pieces[0], np.ndarray) else list(pieces)
        if len({piece.shape for piece in pieces}) > 1 or not pieces[0].ndim:
            raise ValueError(f"{SAME_SHAPES} (these have {[piece.shape for piece in pieces]})")
        shape = (len(pieces[0]) * self.workers * self.replicas, *pieces[0].shape[1:])
        sharding = self._for_rank(len(shape))
        indices = sharding.addressable_devices_indices_map(shape)
        parts = [
            pieces[self._replica_of[device]][(slice(None), *(index or ())[1:])]
            for device, index in indices.items()
        ]
        return jax.make_array_from_single_device_arrays(shape, sharding, jax.device_put(parts, list(indices)))
