"""How a job divides its work: one rank's CPU cost among many."""

import statistics
import time
from pathlib import Path

import numpy as np

_RANKS, _ROWS_PER_RANK, _RUNS = 64, 8, 3
_LINES = 400_000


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
