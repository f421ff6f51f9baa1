"""Refusing an iteration that every worker of a torch DataLoader would repeat."""

import sys

from infeed.ops.select.counting import Shard
from infeed.plan.node import Node


def check_dataloader_worker(plan: Node, workers: int = 1, worker: int = 0) -> None:
    """Raise in one of several workers of an `IterableDataset`, unless a shard or a loader tells them apart."""
    torch = sys.modules.get("torch.utils.data")
    info = torch and torch.get_worker_info()
    if not torch or not info or info.num_workers == 1 or not isinstance(info.dataset, torch.IterableDataset):
        return
    shares = [(node.shards, node.shard) for node in plan.walk() if isinstance(node, Shard)]
    for count, index in shares + [(workers, worker)] * (workers > 1):
        ranks, left = divmod(count, info.num_workers)
        if count == 1 or (not left and info.id in (index % info.num_workers, index // ranks)):
            return
    raise ValueError(
        f"each of the DataLoader's {info.num_workers} workers would give all of this dataset's rows. Use "
        "num_workers=0, or shard(info.num_workers, info.id) with torch's get_worker_info(). If you have "
        "divided the rows among the workers yourself, say so with shard(1, 0)"
    )
