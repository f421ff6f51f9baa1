"""How a job divides its work: one rank's CPU cost among many, and a large job's state and store."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np

_RANKS, _ROWS_PER_RANK, _RUNS = 64, 8, 3
_LINES = 400_000
_SIMULATED, _STEPS = 256, 8


def _text(root, seed):
    path = Path(root, f"ranks-{seed}.txt")
    if not path.exists():
        rng = np.random.default_rng(seed)
        words = np.array([f"w{number}" for number in range(5000)])
        lines = [" ".join(rng.choice(words, length)) for length in rng.integers(0, 200, 4000)]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(lines[each] for each in rng.integers(len(lines), size=_LINES)))
    return path


def _tokenise(line):
    return {"tokens": np.array([int(word[1:]) + 1 for word in line.split()])}


def _tokens_per_cpu_second(path, ranks, steps=None):
    import infeed

    rows = infeed.TextLineDataset(path).filter(bool).map(_tokenise).pack(2048)
    dataset = rows.batch(_ROWS_PER_RANK * ranks)
    # Outside a process group, only `num_shards` makes AUTO divide the source.
    loader = infeed.distribute(dataset, num_workers=ranks, worker_index=ranks // 2, num_shards=ranks)
    start, tokens = time.process_time(), 0
    for number, step in enumerate(loader, 1):
        tokens += np.count_nonzero(step.batch["tokens"][step.mask])
        if number == steps:
            break
    return int(tokens) / (time.process_time() - start)


def measure(root, seed):
    path = _text(root, seed)
    _tokens_per_cpu_second(path, _RANKS)
    pairs = [(_tokens_per_cpu_second(path, 1, 400), _tokens_per_cpu_second(path, _RANKS)) for _ in range(_RUNS)]
    alone, among = map(statistics.median, zip(*pairs, strict=True))
    return {"ranks": _RANKS, "alone": alone, "among": among}


def simulate(ranks):
    """Run the ranks as threads around a store in memory, and print what one state and the store cost."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from simulated_ranks import Store, on_ranks

    import infeed

    def job(rank):
        dataset = infeed.Dataset.range(ranks * _STEPS).filter(lambda _: True).shuffle(4, 0).batch(ranks)
        loader, cost = infeed.distribute(dataset, timeout=600), None
        for number, _ in enumerate(loader):
            if rank == 0 and number == _STEPS - 2:
                start = time.thread_time()
                cost = len(loader.state_dict()["infeed"]), time.thread_time() - start
        return cost

    store, start = Store(), time.perf_counter()
    size, seconds = on_ranks(ranks, job, store)[0]
    print(f"{ranks} ranks, {_STEPS} steps, {time.perf_counter() - start:.0f} s")
    print(f"state: {size} bytes, in {seconds * 1e3:.1f} ms of CPU time")
    print(f"store, for each rank: {store.calls / ranks:.0f} calls, {store.nbytes / ranks:.0f} bytes")


if __name__ == "__main__":
    simulate(int(sys.argv[1]) if sys.argv[1:] else _SIMULATED)
