"""The numbers 1 to 13, as a sized dataset and as a stream of files, and what training on them must give."""

import os

import numpy as np

import infeed
from infeed import Dataset
from infeed.distributed import coordinator

NUMBERS, BATCH = list(range(1, 14)), 4
KINDS = "sized", "stream"
# The numbers that have been parsed, to tell a seek from a replay.
PARSED = []
# A state is as old as the ranks' last exchange of positions, and these runs are shorter than the interval.
coordinator.SNAPSHOT_SECONDS = 0.0


def rank():
    return int(os.environ.get("RANK", 0))


def ranks():
    # Lightning deletes WORLD_SIZE when it is done.
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def parse(number):
    PARSED.append(int(number))
    return np.float32(number)


def rows(kind, folder, shuffled=False):
    if kind == "sized":
        dataset = Dataset.from_tensor_slices(NUMBERS)
        return (dataset.shuffle(seed=1) if shuffled else dataset).map(parse)
    files = folder / f"files-{os.getpid()}"
    files.mkdir(exist_ok=True)
    for name, part in ("a", NUMBERS[:7]), ("b", NUMBERS[7:]):
        (files / f"{name}.txt").write_text("".join(f"{number:02}\n" for number in part))
    dataset = infeed.TextLineDataset([files / "a.txt", files / "b.txt"])
    # A replay leaves out the maps of the rows that it discards, but it must run a filter.
    return (dataset.shuffle(5, seed=1).filter(lambda line: parse(line) > 0) if shuffled else dataset).map(parse)


def expected_epochs(kind, folder, count=3):
    """For each step of each epoch, this rank's batch and the real rows of all ranks."""
    loader = infeed.distribute(rows(kind, folder, True).batch(BATCH), tail="short")
    epochs = [[(step.batch.tolist(), loader.gather(step.batch, step)) for step in loader] for _ in range(count)]
    assert all(sorted(row for _, real in epoch for row in real) == NUMBERS for epoch in epochs)
    assert [own for own, _ in epochs[0]] != [own for own, _ in epochs[1]]
    return epochs


def own_batches(epochs):
    return [own for epoch in epochs for own, _ in epoch]


def descent(epochs, accumulate=1):
    """The weight after SGD from 0 at rate 1, if the loss is the weight times the mean of the real rows."""
    return -sum(real.mean() for epoch in epochs for _, real in epoch) / accumulate


def assert_sought(kind, epochs, step):
    """A resume from this step of the last epoch has not gone through that epoch's first rows."""
    parsed = PARSED
    if kind == "stream" and ranks() > 1:
        # Only the exchange after the first step is certain. Filler rows come from that step, later.
        parsed, step = PARSED[:1], 1
    assert parsed and not set(parsed) & {row for _, real in epochs[-1][:step] for row in real}, (kind, PARSED)


def from_all_ranks(value):
    if ranks() == 1:
        return [value]
    import torch.distributed as dist

    found = [None] * ranks()
    dist.all_gather_object(found, value)
    return found
