"""Users' own Python: a tokeniser, a function with large results, and one that does nothing."""

from functools import partial

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads.arrays import data_loader

LINES, LARGE_ROWS, TRIVIAL_ROWS = 60_000, 2000, 500_000


def make_text(folder, rng, rows=LINES):
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, size)) for size in rng.integers(2, 10, 5000)])
    lines = [" ".join(rng.choice(words, size)) for size in rng.integers(40, 170, rows)]
    (folder / "text.txt").write_text("\n".join(lines))


def tokenise(line):
    """About 40 µs of pure Python for a line."""
    tokens = []
    for word in line.split():
        value = 0
        for letter in word:
            value = (value * 31 + ord(letter)) % 50_021
        tokens.append(value + 1)
    return tokens


def _lines(folder):
    return (folder / "text.txt").read_text().splitlines()


def infeed_tokeniser(folder):
    import infeed

    return (
        infeed.Dataset.from_tensor_slices(_lines(folder))
        .map(tokenise, infeed.AUTOTUNE)
        .padded_batch(64)
        .__iter__
    )


class Mapped:
    def __init__(self, items, function):
        self.items, self.function = items, function

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.function(self.items[index])


def pad_lists(rows):
    import torch

    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for target, row in zip(batch, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(batch)


def loader_tokeniser(folder, workers):
    return data_loader(Mapped(_lines(folder), tokenise), workers, batch_size=64, collate_fn=pad_lists).__iter__


def large_result(index):
    return np.full(1 << 18, index, np.float32)


def infeed_large(_folder, **options):
    import infeed

    return infeed.Dataset.range(LARGE_ROWS).map(large_result, infeed.AUTOTUNE, **options).batch(16).__iter__


def loader_large(_folder, workers):
    return data_loader(Mapped(range(LARGE_ROWS), large_result), workers, batch_size=16).__iter__


def _plus_one(value):
    return value + 1


def infeed_trivial(_folder):
    import infeed

    return infeed.Dataset.range(TRIVIAL_ROWS).map(_plus_one).__iter__


def _loaders(side):
    return {
        "DataLoader: no workers": partial(side, workers=False),
        "DataLoader: workers": partial(side, workers=True),
    }


def no_data(_folder, _rng):
    pass


WORKLOADS = [
    Workload(
        name="python",
        data="text",
        make=make_text,
        sides={"infeed": infeed_tokeniser, **_loaders(loader_tokeniser)},
        rows=len,
        checksum=lambda batch: batch.sum(),
        against=("DataLoader",),
        required=1.2,
    ),
    Workload(
        name="python-1MB",
        data="none",
        make=no_data,
        sides={
            "infeed": infeed_large,
            "infeed: processes": partial(infeed_large, executor="processes"),
            **_loaders(loader_large),
        },
        rows=len,
        checksum=lambda batch: batch[:, -1].sum(),
        against=("DataLoader",),
        required=1,
    ),
    Workload(
        name="trivial-map",
        data="none",
        make=no_data,
        sides={"infeed": infeed_trivial, "plain loop": lambda _: lambda: map(_plus_one, range(TRIVIAL_ROWS))},
        rows=lambda _: 1,
        checksum=int,
        against=("plain loop",),
    ),
]
