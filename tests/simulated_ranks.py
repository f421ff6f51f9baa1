"""Ranks as threads of this process, around a store in memory."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from infeed.distributed import cluster, loader_state


class Store:
    def __init__(self):
        self.values, self.calls, self.nbytes = {}, 0, 0

    def set(self, key, value):
        self.values[key], self.calls, self.nbytes = value, self.calls + 1, self.nbytes + len(value)

    def get(self, key):
        value = self.values.get(key)
        self.calls, self.nbytes = self.calls + 1, self.nbytes + len(value or "")
        return value

    def delete(self, key):
        self.values.pop(key, None)


class _Rank(threading.local):
    loaders = 0

    def __next__(self):
        self.loaders += 1
        return self.loaders


def on_ranks(size, job, store=None):
    """Each rank's `job(rank)`, in a process group of its own."""
    store, own = store or Store(), _Rank()

    def main(rank):
        own.cluster = cluster.Cluster(size, rank, store)
        return job(rank)

    with (
        mock.patch.object(cluster, "discover", lambda: own.cluster),
        mock.patch.object(loader_state, "_LOADERS", own),
        ThreadPoolExecutor(size) as pool,
    ):
        return list(pool.map(main, range(size)))
