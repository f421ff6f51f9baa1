"""Train a small network to tell three spirals apart, with checkpoints, on all of JAX's devices.

    python examples/jax_training.py spirals.npz

For several processes, start each with its own index:

    python examples/jax_training.py spirals.npz --coordinator 127.0.0.1:1234 --processes 2 --index 0

A run that is stopped goes on from its checkpoint, also on other devices. It needs the `jax` extra.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import infeed

EPOCHS, SAVE_EVERY = 8, 25


def spirals(count, seed):
    rng = np.random.default_rng(seed)
    labels, radii = rng.integers(3, size=count), rng.uniform(0.3, 2, count)
    angles = 2 * np.pi * labels / 3 + 2 * radii + rng.normal(0, 0.2, count)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1, dtype=np.float32)
    return infeed.Dataset.from_tensor_slices((points, labels))


def initial_weights():
    rng, weights = np.random.default_rng(0), {}
    for layer, (inputs, outputs) in enumerate(pairwise([2, 32, 32, 3])):
        weights[f"w{layer}"] = rng.normal(0, inputs**-0.5, (inputs, outputs)).astype(np.float32)
        weights[f"b{layer}"] = np.zeros(outputs, np.float32)
    return weights


def predict(weights, values):
    for layer in range(2):
        values = jnp.tanh(values @ weights[f"w{layer}"] + weights[f"b{layer}"])
    return values @ weights["w2"] + weights["b2"]


@jax.jit
def update(weights, batch, mask, count):
    def loss(weights):
        points, labels = batch
        losses = -(jax.nn.log_softmax(predict(weights, points)) * jax.nn.one_hot(labels, 3)).sum(axis=1)
        # The arrays are global, so this sums over all devices. The mask leaves out padding.
        return (losses * mask).sum() / count

    return jax.tree.map(lambda weight, slope: weight - 0.4 * slope, weights, jax.grad(loss)(weights))


@jax.jit
def count_right(weights, batch, mask):
    points, labels = batch
    return ((predict(weights, points).argmax(axis=1) == labels) & mask).sum()


def train(checkpoint, stop_at):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    by_row, everywhere = NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())
    # A batch size is global: the devices share each batch.
    loader = infeed.distribute(spirals(2001, seed=0).shuffle(seed=0).batch(64), by_row)
    test_loader = infeed.distribute(spirals(501, seed=1).batch(128), by_row)

    weights, done, is_first = initial_weights(), 0, jax.process_index() == 0
    if checkpoint.exists():
        with np.load(checkpoint) as saved:
            weights, done = {name: saved[name] for name in weights}, int(saved["done"])
            loader.load_state_dict({"infeed": str(saved["infeed"])})
    weights = jax.device_put(weights, everywhere)

    while done < EPOCHS * len(loader):
        for step in loader:
            weights = update(weights, step.batch, step.mask, step.count)
            done += 1
            if is_first and (done % SAVE_EVERY == 0 or done == EPOCHS * len(loader)):
                # One process's state serves for all.
                partial = checkpoint.with_suffix(".partial.npz")
                np.savez(partial, done=done, **weights, **loader.state_dict())
                partial.replace(checkpoint)
            if done == stop_at:
                return
        scores = [(int(count_right(weights, step.batch, step.mask)), step.count) for step in test_loader]
        right, rows = np.sum(scores, axis=0)
        if is_first:
            print(f"step {done}: test accuracy {right / rows:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="the file to save to, and to resume from if it exists")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="stop here, as a preempted job would")
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    parser.add_argument("--processes", type=int, help="how many processes there are")
    parser.add_argument("--index", type=int, help="which of them this is")
    arguments = parser.parse_args()
    if address := arguments.coordinator:
        jax.distributed.initialize(
            address, arguments.processes, arguments.index, coordinator_bind_address=address
        )
    train(arguments.checkpoint, arguments.stop_at)


if __name__ == "__main__":
    main()
