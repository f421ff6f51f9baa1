"""`Loader.gather`: the real rows of a step's results, from all ranks."""

import pickle
import sys
from collections.abc import Mapping, Sequence
from itertools import chain, compress
from typing import Any

import numpy as np

from infeed.block.structure import flatten, map_leaves
from infeed.distributed.cluster import discover
from infeed.distributed.step import Step


def gather(values: Any, step: Step | Sequence[Step], workers: int, worker: int) -> Any:
    """Join the real rows of `values` over the workers. Several steps come with values for each."""
    pairs = [(values, step)] if isinstance(step, Step) else list(zip(values, step, strict=True))
    pairs = [(dict(each) if isinstance(each, Mapping) else each, step) for each, step in pairs]
    parts = [_real_rows(each, step.mask) for each, step in pairs]
    if workers > 1:
        # Ranks that share a worker's index hold the same rows.
        by_worker = dict(_from_every_rank((worker, parts)))
        parts = [part for index in range(workers) for part in by_worker[index]]
    structure, leaves = flatten(pairs[0][0])
    return structure.build(map(_joined, leaves, zip(*map(structure.leaves, parts), strict=True)))


def _is_tensor(leaf: Any) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(leaf, torch.Tensor))


def _is_global(leaf: Any) -> bool:
    """Whether this is a JAX array of which other processes hold some rows."""
    return not getattr(leaf, "is_fully_addressable", True)


def _whole(array: Any) -> Any:
    from jax.experimental import multihost_utils

    return np.asarray(multihost_utils.process_allgather(array, tiled=True))


def _real_rows(values: Any, mask: Any) -> Any:
    """This worker's, in the host's memory."""
    own: Any = slice(None)
    if _is_global(mask):
        own = np.unique([np.arange(len(mask))[shard.index] for shard in mask.addressable_shards])
        mask = _whole(mask)[own]
    real = mask.numpy(force=True) if _is_tensor(mask) else np.asarray(mask)

    def select(leaf: Any) -> Any:
        if _is_global(leaf):
            leaf = _whole(leaf)[own]
        shape = (len(leaf),) if isinstance(leaf, list) else tuple(getattr(leaf, "shape", ()))
        if shape[:1] != real.shape:
            raise ValueError(
                f"gather needs a value for each of the step's {len(real)} rows, "
                f"but it got a {type(leaf).__name__} of shape {shape}"
            )
        if isinstance(leaf, list):
            return list(compress(leaf, real))
        return (leaf.detach().cpu() if _is_tensor(leaf) else np.asarray(leaf))[real]

    return map_leaves(select, values)


def _from_every_rank(value: Any) -> list[Any]:
    cluster = discover()
    if cluster.store is None:
        raise ValueError("gather needs a process group: initialise torch.distributed or jax.distributed first")
    torch = sys.modules.get("torch.distributed")
    if torch and torch.is_available() and torch.is_initialized():
        found = [None] * cluster.size
        torch.all_gather_object(found, value)
        return found
    from jax.experimental.multihost_utils import process_allgather

    # JAX only exchanges arrays of one shape. Unpickling ignores the padding.
    sent = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(process_allgather(np.int32(len(sent))).max())
    return [pickle.loads(row.tobytes()) for row in process_allgather(np.pad(sent, (0, longest - len(sent))))]


def _joined(like: Any, pieces: Sequence[Any]) -> Any:
    # The shape and the type of a replica's results for no rows need not fit the others'.
    pieces = [piece for piece in pieces if len(piece)] or pieces[:1]
    if isinstance(like, list):
        return list(chain(*pieces))
    return sys.modules["torch"].cat(pieces).to(like.device) if _is_tensor(like) else np.concatenate(pieces)
