"""Train a small network to tell three spirals apart, with checkpoints, on any number of processes.

    python examples/torch_ddp.py spirals.pt
    torchrun --standalone --nproc-per-node 2 examples/torch_ddp.py spirals.pt

A run that is stopped goes on from its checkpoint, also on another number of processes. It uses GPUs where
there are some, and needs the `torch` extra.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

import infeed

EPOCHS, SAVE_EVERY = 8, 25


def spirals(count, seed):
    rng = np.random.default_rng(seed)
    labels, radii = rng.integers(3, size=count), rng.uniform(0.3, 2, count)
    angles = 2 * np.pi * labels / 3 + 2 * radii + rng.normal(0, 0.2, count)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], axis=1, dtype=np.float32)
    return infeed.Dataset.from_tensor_slices((points, labels))


def accuracy(model, loader, device):
    totals = torch.zeros(2, device=device)
    with torch.no_grad():
        for step in loader:
            points, labels = step.batch
            totals += torch.stack([((model(points).argmax(1) == labels) & step.mask).sum(), step.mask.sum()])
    if dist.is_initialized():
        dist.all_reduce(totals)
    return (totals[0] / totals[1]).item()


def train(checkpoint, stop_at, device):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    # A batch size is global: the ranks share each batch.
    loader = infeed.distribute(spirals(2001, seed=0).shuffle(seed=0).batch(64), device)
    test_loader = infeed.distribute(spirals(501, seed=1).batch(128), device)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 3)).to(
        device
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    parts, done = {"model": model, "optimizer": optimizer, "input": loader}, 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device, weights_only=True)
        done = saved.pop("done")
        for name, state in saved.items():
            parts[name].load_state_dict(state)
    parallel = nn.parallel.DistributedDataParallel(model) if ranks > 1 else model

    while done < EPOCHS * len(loader):
        for step in loader:
            points, labels = step.batch
            losses = nn.functional.cross_entropy(parallel(points), labels, reduction="none")
            # The mask leaves out padding, and the count is of all ranks. DDP averages, so `ranks` undoes that.
            loss = (losses * step.mask).sum() * ranks / step.count
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            done += 1
            if rank == 0 and (done % SAVE_EVERY == 0 or done == EPOCHS * len(loader)):
                # One rank's state serves for all.
                states = {name: part.state_dict() for name, part in parts.items()}
                torch.save({**states, "done": done}, partial := checkpoint.with_suffix(".partial"))
                partial.replace(checkpoint)
            if done == stop_at:
                return
        score = accuracy(model, test_loader, device)
        if rank == 0:
            print(f"step {done}: test accuracy {score:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="the file to save to, and to resume from if it exists")
    parser.add_argument("--stop-at", type=int, metavar="STEP", help="stop here, as a preempted job would")
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if device == "cuda" else "gloo")
    train(arguments.checkpoint, arguments.stop_at, device)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
