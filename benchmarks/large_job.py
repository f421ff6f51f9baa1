"""A job of many simulated ranks around torch's own store: the state's size and cost, and the store's load."""

import multiprocessing
import socket
import sys
import time
from pathlib import Path

_SIZES, _STEPS = (64, 1024), 8
# A thousand polling threads in one process would spend their time handing the GIL round.
_RANKS_PER_PROCESS = 32


class _CountingStore:
    def __init__(self, store):
        self._store, self.sizes, self.delete = store, [], store.delete

    def set(self, key, value):
        self.sizes.append(len(value))
        self._store.set(key, value)

    def get(self, key):
        value = self._store.get(key)
        self.sizes.append(len(value or ""))
        return value


def _dataset(size):
    import infeed

    return infeed.Dataset.range(size * _STEPS).filter(lambda _: True).shuffle(4, 0).batch(size)


def _run_ranks(port, size, first):
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from simulated_ranks import on_ranks
    from torch.distributed import TCPStore

    import infeed
    from infeed.distributed.cluster import TorchStore

    def job(_):
        loader, rows, saves = infeed.distribute(_dataset(size), timeout=600), [], []
        for step in loader:
            rows += step.batch[step.mask].tolist()
            if len(rows) == _STEPS - 1:
                start = time.thread_time()
                saves.append((len(loader.state_dict()["infeed"]), time.thread_time() - start))
        return rows, saves[0]

    store = _CountingStore(TorchStore(TCPStore("127.0.0.1", port)))
    return on_ranks(size, job, store, range(first, first + _RANKS_PER_PROCESS)), store.sizes


def _simulate(size):
    from torch.distributed import TCPStore

    # The children inherit the loaded kernels.
    list(_dataset(4))
    listener = socket.create_server(("127.0.0.1", 0), backlog=size)
    port = listener.getsockname()[1]
    tasks = [(port, size, first) for first in range(0, size, _RANKS_PER_PROCESS)]
    with multiprocessing.get_context("fork").Pool(len(tasks)) as pool:
        server = TCPStore(
            "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        start, start_cpu = time.perf_counter(), time.process_time()
        results = pool.starmap(_run_ranks, tasks, chunksize=1)
        seconds, store_cpu = time.perf_counter() - start, time.process_time() - start_cpu
    del server
    ranks = [rank for some, _ in results for rank in some]
    assert sorted(row for rows, _ in ranks for row in rows) == list(range(size * _STEPS))
    state_bytes, save_seconds = (sorted(each)[size // 2] for each in zip(*(s for _, s in ranks), strict=True))
    return {
        "ranks": size,
        "state_bytes": state_bytes,
        "save_seconds": save_seconds,
        "call_rate": sum(len(sizes) for _, sizes in results) / seconds,
        "byte_rate": sum(sum(sizes) for _, sizes in results) / seconds,
        "store_cores": store_cpu / seconds,
        "seconds": seconds,
    }


def measure(root, seed):
    return {"runs": [_simulate(size) for size in _SIZES]}
