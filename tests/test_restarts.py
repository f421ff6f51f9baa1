"""Ranks that are restarted on a store that outlives them, as torchrun's does. Each rank is a thread."""

import secrets
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from helpers import EVENT_SECONDS

from infeed.distributed import cluster, group, liveness
from infeed.distributed.cluster import Cluster, TorchStore
from infeed.distributed.group import Group

TAG = [0, 0, 0, ""]


def run(store, restarts, seed, monkeypatch):
    """Each rank's seeds and counts. The last rank begins before the others exist, and all end as if killed."""
    monkeypatch.setattr(liveness, "_PROCESS", secrets.token_hex())
    groups, results = [], []

    def take_part(own):
        seeds, offer = own.seeds(), {"rank": own.rank, "steps": [[seed, 0, 0]]}
        return seeds, [own.exchange(TAG, number, offer, bool).get("steps") for number in range(2)]

    with ThreadPoolExecutor(len(restarts)) as pool:
        for rank, count in reversed(list(enumerate(restarts))):
            groups.append(Group(Cluster(len(restarts), rank, store, None, count), 0, EVENT_SECONDS, [seed]))
            results.append(pool.submit(take_part, groups[-1]))
        try:
            return [result.result(EVENT_SECONDS) for result in results]
        finally:
            for each in groups:
                each._closed.set()
                each._listener.close()


@pytest.mark.parametrize("restarts", [[1, 1, 1], [0, 0, 0], [5, 0, 0], [0, 0, 5]], ids=str)
def test_restarted_ranks_ignore_the_dead_ones_keys(restarts, monkeypatch):
    """A node counts only the restarts that its own ranks have caused."""
    monkeypatch.setattr(group, "_BEAT_SECONDS", 0.01)
    store = TorchStore(dist.HashStore())
    for seed, counts in enumerate([[0, 0, 0], restarts, restarts], 1):
        assert run(store, counts, seed, monkeypatch) == [([seed], [[[3 * seed, 0, 0]]] * 2)] * 3


def test_torchruns_variables_say_that_the_store_lasts(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    store = SimpleNamespace(underlying_store=SimpleNamespace(host="127.0.0.1"))
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "2")
    assert cluster.discover()[3:] == ("127.0.0.1", None)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    assert cluster.discover()[3:] == ("127.0.0.1", 2)
