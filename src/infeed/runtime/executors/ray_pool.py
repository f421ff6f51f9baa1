"""The Ray executor: actors on the user's cluster, which infeed never starts or stops.

A worker is a place for one actor at a time. Calls keep no state, so a call whose actor is lost is sent again
to a new one. Actors reserve no CPU: with reservations, the first stage or rank would take all the cores, and
the others would wait for ever. They are spread over the nodes in proportion to the nodes' CPUs.
"""

import atexit
import functools
import os
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable
from concurrent.futures import wait
from typing import Any

from infeed.errors import WorkerError, import_extra
from infeed.plan.context import Runtime
from infeed.plan.stream import Cancelled
from infeed.runtime.budget import rank_count
from infeed.runtime.executors import pickling
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.executors.pool import Pool
from infeed.runtime.executors.process_pool import pickled_function
from infeed.runtime.executors.ray_actor import Actor, packed, unpacked

ray = import_extra("ray", "ray")

_TRIES = 4
# Later tries leave the node to Ray, which also knows the nodes that are being drained.
_PINNED_TRIES = 2
_POLL_SECONDS = 0.2
# Each worker takes two of the trainer's threads, and more would be fed no faster.
_MOST_AUTOTUNE_CORES = 128
_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_WORKERS: "weakref.WeakSet[RayWorker]" = weakref.WeakSet()


@functools.cache
def _actor_class() -> Any:
    return ray.remote(num_cpus=0)(Actor)


def _session() -> tuple[str, str] | None:
    """Tells one `ray.init` from the next. Without one, most of Ray's functions would start a cluster."""
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_job_id(), context.get_node_id()


def _own_cores() -> int:
    """This rank's share of the cluster's free CPUs."""
    ranks = rank_count(_RANK_COUNTS)
    return max(1, min(int(ray.available_resources().get("CPU", 0)) // ranks, _MOST_AUTOTUNE_CORES))


class RayWorker:
    """Holds one actor at a time."""

    def __init__(self) -> None:
        self.session = _session()
        self.lock, self.loading = threading.RLock(), threading.Lock()
        self.actor: Any = None
        self.node = self.stage = ""
        self.killed = False
        _WORKERS.add(self)

    def drop(self, actor: Any) -> None:
        """End this actor, unless another caller has replaced it already."""
        with self.lock:
            if actor is not None and actor is self.actor:
                self.actor = None
                if self.session == _session():
                    ray.kill(actor)

    def kill(self) -> None:
        self.killed = True
        with self.lock:
            self.drop(self.actor)


@atexit.register
def _kill_workers() -> None:
    """Runs before Ray's own hook, since a call into Ray while it shuts down can abort the process."""
    for worker in list(_WORKERS):
        worker.kill()


class RayPool(Pool[RayWorker]):
    """Runs a function on Ray actors.

    The function goes into Ray's object store once, and each call names it, so a new actor can load it.
    """

    def __init__(
        self, run: Runtime, idle_workers: IdleWorkers, function: Callable[[Any], Any], stage: str
    ) -> None:
        self._session = _session()
        if self._session is None:
            raise RuntimeError(f"{stage} has executor='ray', but Ray is not initialised: call ray.init() first")
        self._function = ray.put((list(sys.path), os.getcwd(), packed(*pickled_function(function, stage))))
        self._placing = threading.Lock()
        cores = _own_cores()
        super().__init__(run, idle_workers, stage)
        self.cores = cores

    def start_worker(self) -> RayWorker:
        idle = self.idle_workers.take(RayWorker, self.stage, lambda each: each.session == self._session)
        return idle or RayWorker()

    def load(self, worker: RayWorker) -> None:
        self._request(worker, None)

    def call_worker(self, worker: RayWorker, slot: int, argument: Any) -> Any:
        return self._request(worker, packed(*pickling.dumps(argument)))

    def unload(self, worker: RayWorker) -> None:
        with worker.lock:
            self._check(worker)
            worker.actor.unload.remote()

    def _check(self, worker: RayWorker) -> None:
        if worker.killed and self.run.closed:
            raise Cancelled
        if worker.killed or not ray.is_initialized():
            raise WorkerError(f"the Ray workers of {self.stage} have been shut down")

    def _request(self, worker: RayWorker, argument: Any) -> Any:
        for attempt in range(_TRIES):
            with worker.lock:
                self._check(worker)
                actor = worker.actor = worker.actor or self._start_actor(worker, attempt < _PINNED_TRIES)
                # In a list, the function is passed by reference, and fetched only by an actor that lacks it.
                reply = actor.call.remote([self._function], argument).future()
            while not wait([reply], _POLL_SECONDS).done:
                self._check(worker)
            if (loss := reply.exception()) is None:
                return pickling.loads_reply(*unpacked(reply.result()))
            worker.drop(actor)
        self._check(worker)
        raise WorkerError(f"a Ray worker of {self.stage} was lost {_TRIES} times in a row: {loss}")

    def _start_actor(self, worker: RayWorker, pinned: bool) -> Any:
        cores = {node["NodeID"]: node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"]}
        with self._placing:
            taken = Counter(each.node for each in list(self._workers) if each is not worker)

            def crowding(node: str) -> tuple[bool, float, int]:
                # A lost node passes for alive for a while. The hash keeps ranks from all starting on one node.
                share = (taken[node] + 1) / (cores[node] or 1)
                return node == worker.node, share, hash((node, os.getpid()))

            has_cores = [node for node in cores if cores[node]]
            worker.node = min(has_cores or cores, key=crowding)
        # Ray puts an actor that reserves nothing on a random node, unless its affinity is hard.
        strategy = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(worker.node, soft=not pinned)
        return _actor_class().options(scheduling_strategy=strategy).remote()
