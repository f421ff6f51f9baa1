"""What each rank does in `test_jax_ranks.py`: two devices each, and a global reduction in every step."""

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from sharded_data import numbers

import infeed
from infeed import Dataset


def by_row():
    return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))


@jax.jit
def _totals(batch, mask):
    return mask.sum(), (batch * mask).sum()


def totals(loader):
    """For each step: the count, the real rows, and their sum."""
    return [[step.count, *map(int, _totals(step.batch, step.mask))] for step in loader]


def to_twenty(_folder):
    return totals(infeed.distribute(Dataset.range(21).shuffle(8).batch(8), by_row()))


def files(folder, case, policy):
    return totals(infeed.distribute(numbers(folder, case, policy, batch=9), by_row()))


def across_the_model_axis(_folder):
    """Every process holds part of every row's model, so all need the same rows."""
    mesh = Mesh(np.array(jax.devices()).reshape(-1, 2), ("model", "data"))
    loader = infeed.distribute(
        Dataset.range(21).shuffle(8).batch(8), NamedSharding(mesh, PartitionSpec("data"))
    )
    return [[shard.data.tolist() for shard in step.batch.addressable_shards] for step in loader]


def local_devices(_folder):
    loader = infeed.distribute(Dataset.range(21).shuffle(8).batch(8), devices=jax.local_devices())
    return [
        int(row) for steps in loader for step in steps for row in np.asarray(step.batch)[np.asarray(step.mask)]
    ]


def unknown_shapes(_folder):
    loader = infeed.distribute(Dataset.range(1, 17).map(np.arange).padded_batch(8), by_row())
    return len(list(loader))


def gathered(_folder):
    loader = infeed.distribute(Dataset.range(13).map(lambda x: (x, str(x))).batch(8), by_row())
    return [[column.tolist() for column in loader.gather(step.batch, step)] for step in loader]
