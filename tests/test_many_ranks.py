"""The agreement between 256 ranks, each a thread with its own connection to a real store."""

import json
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist
from helpers import SCRIPT_SECONDS
from isolation import run_isolated

from infeed.distributed.cluster import Cluster, TorchStore
from infeed.distributed.group import Group

ROUNDS = 3


class CountingStore(TorchStore):
    """Counts messages. A poll that finds nothing new, and a heartbeat, measure time rather than work."""

    def __init__(self, store):
        super().__init__(store)
        self.written, self.keys_read = Counter(), set()

    def set(self, key, value):
        self.written[key, value.partition('"offer"')[2] if "record" in key else value] = len(value)
        super().set(key, value)

    def get(self, key):
        self.keys_read.add(key)
        return super().get(key)


def agree(size):
    listener = socket.create_server(("127.0.0.1", 0), backlog=size)
    port = listener.getsockname()[1]
    server = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    stores, keys = [CountingStore(dist.TCPStore("127.0.0.1", port)) for _ in range(size)], server.num_keys()

    def take_part(rank):
        group, counts = Group(Cluster(size, rank, stores[rank]), 0, SCRIPT_SECONDS, [7]), []
        assert group.seeds() == [7]
        for number in range(ROUNDS):
            offer = {"rank": rank, "steps": [[rank + number, 0, 0]] * (2 + rank % 3)}
            counts.append(
                [step[0] for step in group.exchange([0, 0, 0, ""], number, offer, lambda: False)["steps"]]
            )
        group.leave(0, wait=True)
        group.close()
        return counts

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(take_part, range(size)))
    assert results == [[[sum(range(size)) + size * number] * 2 for number in range(ROUNDS)]] * size
    for store in stores:
        store.get("a reply shows that this connection's deletions are done")
    assert server.num_keys() == keys
    return [
        max(len(s.written) for s in stores),
        max(len(s.keys_read) for s in stores),
        max(max(s.written.values()) for s in stores),
    ]


def test_a_ranks_work_does_not_grow_with_the_number_of_ranks():
    # Isolated, because torch asks the name server about each connection's address.
    source = "from test_many_ranks import agree; print([agree(256), agree(25)])"
    (messages, keys, largest), few = json.loads(run_isolated(source))
    assert [messages, keys] == few[:2]
    assert largest < few[2] + 20
