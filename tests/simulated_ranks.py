"""Ranks as threads of this process, around a store in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from infeed.distributed import cluster, loader_state


class Store:
    def __init__(self):
        self.values = {}

    def set(self, key, value):
        self.values[key] = value

    def get(self, key):
        return self.values.get(key)

    def delete(self, key):
        self.values.pop(key, None)


class _Rank(threading.local):
    loaders = 0

    def __next__(self):
        self.loaders += 1
        return self.loaders


def on_ranks(size, job, store=None, ranks=None):
    """Each rank's `job(rank)`, in a process group of its own. `ranks` are those that run in this process."""
    store, own, ranks = store or Store(), _Rank(), ranks or range(size)

    def main(rank):
        own.cluster = cluster.Cluster(size, rank, store)
        return job(rank)

    with (
        mock.patch.object(cluster, "discover", lambda: own.cluster),
        mock.patch.object(loader_state, "_LOADERS", own),
        ThreadPoolExecutor(len(ranks)) as pool,
    ):
        return list(pool.map(main, ranks))
