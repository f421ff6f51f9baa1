"""What each rank does in `test_torch_ranks.py`. Every step has an all-reduce."""

import contextlib
import ctypes
import gc
import itertools
import logging.handlers
import os
import signal
import threading
import warnings
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from helpers import SCRIPT_SECONDS, eventually
from sharded_data import numbers, under

import infeed
from infeed import Dataset
from infeed.distributed import coordinator

# A rank that took a slow first round for a peek would start an all-reduce that a failed rank never joins.
coordinator._PEEK_SECONDS = SCRIPT_SECONDS
# A full collection of torch's objects takes a long time.
gc.freeze()


def soon_taken_for_a_peek():
    return mock.patch.object(coordinator, "_PEEK_SECONDS", 0.1)


def trained(steps):
    """Each step's real rows on this rank, once `count` has been checked against the masks."""
    rows = []
    for step in steps:
        total = step.mask.sum()
        dist.all_reduce(total)
        assert total == step.count
        rows.append(step.batch[step.mask].tolist())
    return rows


def to_twenty(_folder):
    return trained(infeed.distribute(Dataset.range(21).shuffle(8).batch(8), "cpu"))


def files(folder, case, policy, tail="pad"):
    loader = infeed.distribute(numbers(folder, case, policy), "cpu", tail=tail)
    return {
        "policy": loader.explain().splitlines()[1].split()[1][:-1],
        "epochs": [trained(loader), trained(loader)],
    }


def by_function(_folder):
    return trained(
        infeed.distribute_from_function(lambda i, _: Dataset.range(10 * i, 11 * i + 1).batch(2), "cpu")
    )


def twins(folder, policy):
    loader = infeed.distribute(
        numbers(folder, "shuffled", policy), num_workers=2, worker_index=dist.get_rank() // 2
    )
    return [[step.batch[step.mask].tolist(), step.count] for step in loader]


def train_and_evaluate(folder):
    train, evaluate = (
        infeed.distribute(numbers(folder, "shuffled", policy), "cpu") for policy in ("FILE", "DATA")
    )
    evaluations = []
    for stop in (1, 3, 2):
        for step in itertools.islice(train, stop):
            trained([step])
            evaluations.append(trained(evaluate))
    return [trained(train), *evaluations]


def peek_alone(folder, policy):
    loader = infeed.distribute(numbers(folder, "shuffled", policy), "cpu")
    with soon_taken_for_a_peek():
        peeked = None if dist.get_rank() != 1 else next(iter(loader)).batch.tolist()
    dist.barrier()
    return [peeked, trained(loader)]


def peek_in_mid_epoch(folder, policy):
    loader = infeed.distribute(numbers(folder, "shuffled", policy), "cpu")
    steps = iter(loader)
    first, states = trained(itertools.islice(steps, 2)), [loader.state_dict()]
    with soon_taken_for_a_peek():
        if dist.get_rank() == 1:
            next(iter(loader))
    states.append(loader.state_dict())
    return [first + trained(steps), trained(loader), states]


def loaders_made_anew(_folder):
    dataset = Dataset.range(21).shuffle(8).batch(8)
    if dist.get_rank() == 1:
        list(dataset)
    return [trained(infeed.distribute(dataset, "cpu")) for _ in range(2)]


def holds_the_gil(_folder):
    """For several timeouts, as a compiler does."""
    steps = iter(infeed.distribute(Dataset.range(60).batch(6), timeout=0.3))
    next(steps)
    if dist.get_rank() == 0:
        ctypes.PyDLL(None).usleep(1_500_000)
    return 1 + len(list(steps))


def reads_alone(_folder):
    """The warnings by the time that rank 0 has one. Then the others read too, so that it can end."""
    loader, log = (
        infeed.distribute(Dataset.range(30).batch(6), timeout=0.2),
        logging.handlers.BufferingHandler(9),
    )
    reader = threading.Thread(target=list, args=(loader,))
    dist.barrier()
    with mock.patch.object(logging.getLogger("infeed"), "handlers", [log]):
        if dist.get_rank() == 0:
            reader.start()
            eventually(lambda: log.buffer)
        warned = [record.getMessage() for record in log.buffer]
        dist.barrier()
        reader.join() if dist.get_rank() == 0 else list(loader)
    return warned


def leaves_for_the_next_epoch(_folder):
    """Rank 1 keeps its first iterator open."""
    loader = infeed.distribute(Dataset.range(10**7).batch(6))
    steps = iter(loader)
    try:
        list(itertools.islice(steps, 3 if dist.get_rank() == 1 else None))
        with soon_taken_for_a_peek():
            return len(list(loader))
    finally:
        loader.close()


def resume_in_place(folder, policy):
    """Through torch.distributed.checkpoint, at several steps."""
    loader, matches = (
        infeed.distribute(numbers(folder, "shuffled" if policy == "DATA" else "unequal", policy), "cpu"),
        [],
    )
    for stop in range(0, 19, 3):
        loader.set_epoch(1)
        iterator = iter(loader)
        trained(itertools.islice(iterator, stop))
        again = infeed.distribute(numbers(folder, "shuffled" if policy == "DATA" else "unequal", policy), "cpu")
        with warnings.catch_warnings(action="ignore"):
            checkpoint.save({"input": iterator}, checkpoint_id=folder / f"{policy}{stop}")
            checkpoint.load({"input": again}, checkpoint_id=folder / f"{policy}{stop}")
        matches.append(trained(iterator) + trained(loader) == trained(again) + trained(again))
    return matches


def model(folder, action):
    """Two epochs of a small network; or its first 7 steps; or the rest of them."""
    inputs = np.random.default_rng(0).normal(size=(50, 3))
    rows = Dataset.from_tensor_slices((inputs, inputs.prod(axis=1))).shuffle(seed=0)
    loader = infeed.distribute(
        under("DATA", rows.random_map(lambda x, y, rng: (x + rng.random(), y), 1).batch(11)), "cpu"
    )
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    done = 0
    if action == "resume":
        saved = torch.load(folder / "model.pt", weights_only=True)
        network.load_state_dict(saved["network"])
        loader.load_state_dict(saved["input"])
        done = 7
    parallel, optimizer = (
        torch.nn.parallel.DistributedDataParallel(network),
        torch.optim.SGD(network.parameters(), 0.1),
    )
    for step in itertools.islice(
        itertools.chain.from_iterable(itertools.repeat(loader)), (7 if action == "stop" else 10) - done
    ):
        errors = (parallel(step.batch[0])[:, 0] - step.batch[1]) ** 2
        optimizer.zero_grad()
        (errors[step.mask].sum() * dist.get_world_size() / step.count).backward()
        optimizer.step()
    if action == "stop" and dist.get_rank() == 2:
        torch.save({"network": network.state_dict(), "input": loader.state_dict()}, folder / "model.pt")
    return torch.nn.utils.parameters_to_vector(network.parameters()).tolist()


def keys_left(folder):
    gc.collect()
    dist.barrier()
    store = dist.distributed_c10d._get_default_store()
    before = store.num_keys()
    dist.barrier()
    with infeed.distribute(numbers(folder, "shuffled", "FILE"), "cpu") as loader:
        trained(loader)
        trained(itertools.islice(loader, 2))
    dist.barrier()
    left = store.num_keys() - before
    dist.barrier()
    return left


def fails(folder, how):
    """The last rank goes wrong."""
    odd = dist.get_rank() == dist.get_world_size() - 1

    def function(number):
        if odd and how == "raises" and number > 30:
            raise KeyError("a bad row")
        return number

    rows = Dataset.range(60).shuffle(5, seed=int(odd and how == "seed"))
    if how == "files":
        rows = infeed.TextLineDataset(folder / ("unequal-*" if odd else "even-*")).map(int)
    if how == "data":
        rows = Dataset.from_tensor_slices(np.random.default_rng(int(odd)).permutation(60)).shuffle(seed=0)
    if how == "iterable":
        rows = Dataset.from_generator(lambda: range(int(odd), 120, 2))
    if how == "rows":
        rows = rows.filter(lambda number: not odd or number != 40)
    loader = infeed.distribute(under("DATA", rows.map(function).batch(6)), "cpu")
    if how == "epoch" and odd:
        loader.set_epoch(1)
    # Ranks in different epochs are found out only once they ask for more than a peek.
    with soon_taken_for_a_peek() if how == "epoch" else contextlib.nullcontext():
        return trained(loader)


def no_rows(_folder):
    return trained(infeed.distribute_from_function(lambda index, _: Dataset.range(index).batch(2), "cpu"))


def leaves_early(_folder):
    loader = infeed.distribute(Dataset.range(10**6).batch(6))
    try:
        return len(list(itertools.islice(loader, 3 if dist.get_rank() == 1 else None)))
    finally:
        dist.barrier()


def is_killed(_folder):
    """Rank 0 notices, and tells the last rank."""
    timeout = SCRIPT_SECONDS if dist.get_rank() else 1
    for number, _ in enumerate(infeed.distribute(Dataset.range(10**12).batch(6), timeout=timeout)):
        if number == 5 and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
