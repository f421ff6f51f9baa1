"""What `test_ray.py` checks on a cluster of two nodes. Ray probes metadata addresses: run it only isolated."""

import contextlib
import math
import os
import random
import socket
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from faulty_server import Server
from helpers import EVENT_SECONDS, eventually, message, outcomes, restored
from ray.cluster_utils import Cluster

from infeed import Dataset, TextLineDataset, WorkerError
from infeed.runtime import tuning
from infeed.runtime.executors import pool


def node_id():
    return ray.get_runtime_context().get_node_id()


def workers_of(iterator):
    return next(stage.parallelism for stage in iterator.stats().stages if stage.executor == "ray")


def actor_count():
    count = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            count += child.name().startswith("ray::Actor") and child.status() != psutil.STATUS_ZOMBIE
    return count


def matches_threads(folder):
    for number in range(4):
        Path(folder, f"{number}.txt").write_text("".join(f"{number * 100 + line}\n" for line in range(40)))

    class Odd(Exception):
        pass

    def noisy(x, rng):
        if x % 37 == 5:
            raise Odd(x)
        return {"x": x, "noise": rng.random(4096)[: 3 if x % 2 else None]}

    def build(executor):
        files = Dataset.list_files(f"{folder}/*.txt", seed=1)
        lines = files.interleave(TextLineDataset, 3, 2, 2, executor=executor).map(int, 2, executor=executor)
        return lines.shuffle(8, seed=2).random_map(noisy, 3, 1, name="noisy", executor=executor)

    remote = build("ray")
    for _epoch, local in zip(range(2), [build("threads")] * 2, strict=True):
        expected, iterator = outcomes(iter(local)), iter(remote)
        head, state = outcomes(iterator, 70), iterator.state_dict()
        assert head + outcomes(iterator) == expected and len(expected) == 160 and Odd in expected
        assert eventually(lambda: actor_count() == 3)
    assert {stage.kind for stage in iterator.stats().stages if stage.depth} == {"TextLineDataset", "map"}
    assert outcomes(restored(remote, state)) == outcomes(restored(build("threads"), state)) == expected[70:]
    with iter(remote) as iterator, pytest.raises(Odd) as caught:
        for row in iterator:
            row["noise"][0] = 0
    assert "random_map 'noisy'" in message(caught.value) and ".txt" in message(caught.value)
    assert "in noisy" in str(caught.value.__cause__)
    assert eventually(lambda: actor_count() == 0)


def survives_losses(cluster, doomed, folder):
    """AUTOTUNE starts a worker for each of the cluster's CPUs. One exits, and then a whole node goes."""

    def where(x):
        time.sleep(0.002)
        with contextlib.suppress(FileNotFoundError):
            request_to_exit.unlink()
            os._exit(1)
        return x, node_id(), os.getpid(), random.random()

    def read_until(condition):
        deadline = time.monotonic() + EVENT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, actors_by_node()
            rows.append(next(iterator))

    def nodes_since(start):
        return {node for _, node, *_ in rows[start:]}

    def actors_by_node():
        return Counter(node for node, _ in {row[1:3] for row in rows})

    request_to_exit, rows = Path(folder, "exit"), []
    with iter(Dataset.range(10**6).map(where, executor="ray")) as iterator:
        read_until(lambda: actors_by_node().total() == 3)
        assert actors_by_node() == {cluster.head_node.node_id: 1, doomed.node_id: 2}
        assert workers_of(iterator) == 3
        request_to_exit.touch()
        read_until(lambda: not request_to_exit.exists())
        # More rows than can have been read ahead.
        start = len(rows) + 300
        read_until(lambda: doomed.node_id in nodes_since(start))
        cluster.remove_node(doomed, allow_graceful=False)
        start = len(rows) + 600
        read_until(lambda: len(rows) > start and nodes_since(-300) == {cluster.head_node.node_id})
    numbers, _, _, draws = zip(*rows, strict=True)
    assert list(numbers) == list(range(len(rows))) and len(set(draws)) == len(rows)


def needs_no_free_cpu(folder):
    """And reads only a bounded way ahead of a loop that has stopped."""
    group = ray.util.placement_group([{"CPU": 1}])
    assert group.wait(EVENT_SECONDS)

    def large(x):
        Path(folder, f"made {x}").touch()
        return np.full(1 << 20, x)

    with iter(Dataset.range(1000).map(large, 2, executor="ray")) as iterator:
        assert [int(next(iterator)[-1]) for _ in range(5)] == list(range(5))
        time.sleep(0.5)
        # Two tasks for each of the workers' four slots, and a row in the prefetch buffer.
        assert len(list(Path(folder).glob("made *"))) <= 5 + 8 + 1


def gives_up_on_a_deadly_function(folder):
    def deadly(x):
        Path(folder, f"try {os.getpid()}").touch()
        os._exit(1)

    with pytest.raises(WorkerError, match="a Ray worker of map 'deadly' was lost 4 times"):
        list(Dataset.range(1).map(deadly, 1, name="deadly", executor="ray"))
    assert len(list(Path(folder).glob("try *"))) == 4


def gets_storage_options():
    with Server() as server:
        server.authorization = "Bearer token"
        options = {"headers": {"Authorization": server.authorization}}
        names = Dataset.list_files(server.put("a.txt", b"a\nb"), storage_options=options)
        assert list(names.interleave(TextLineDataset, num_parallel_calls=1, executor="ray")) == ["a", "b"]


def main(folder):
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    with pytest.raises(RuntimeError, match=r"map has executor='ray', but Ray is not initialised"):
        list(Dataset.range(1).map(abs, executor="ray"))
    assert not ray.is_initialized()
    # The number of workers must not depend on the machine's speed.
    pool._DRAIN_SECONDS, tuning._WINDOW_SECONDS = EVENT_SECONDS, math.inf
    small = {"object_store_memory": 200 << 20, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    # A killed node refuses each check at once, and is soon found dead. A slow one has the whole timeout.
    checks = {"health_check_period_ms": 200, "health_check_timeout_ms": EVENT_SECONDS * 1000}
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "_system_config": checks, **small})
    try:
        doomed = cluster.add_node(num_cpus=2, **small)
        ray.init(cluster.address, log_to_driver=False)
        matches_threads(folder)
        gets_storage_options()
        survives_losses(cluster, doomed, folder)
        needs_no_free_cpu(folder)
        gives_up_on_a_deadly_function(folder)
    finally:
        ray.shutdown()
        cluster.shutdown()
