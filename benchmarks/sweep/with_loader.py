"""The cases in PyTorch's DataLoader, with no workers and, where they can share the rows, one for each core."""

import io
import json
from itertools import chain

import numpy as np
import torch
from PIL import Image
from torch.utils import data

from benchmarks.sweep.data import IMAGE_SIDE, noisy, plus_one
from benchmarks.workloads.arrays import data_loader
from benchmarks.workloads.python_functions import Mapped


class _Stream(data.IterableDataset):
    """The rows that `read` gives for each of `parts`, which workers share out."""

    def __init__(self, read, parts):
        self.read, self.parts = read, parts

    def __iter__(self):
        worker = data.get_worker_info()
        parts = self.parts[worker.id :: worker.num_workers] if worker else self.parts
        return chain.from_iterable(map(self.read, parts))


def _lines(path):
    with open(path) as file:
        yield from (line.rstrip("\n") for line in file)


def _samples(path):
    import webdataset

    return webdataset.WebDataset([path], shardshuffle=False, workersplitter=None)


def _decoded(jpeg):
    image = Image.open(io.BytesIO(jpeg))
    image.draft("RGB", (IMAGE_SIDE, IMAGE_SIDE))
    return np.array(image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.BILINEAR))


def _padded(rows):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.from_numpy, rows)), batch_first=True)


def _stacked(rows):
    """Faster than the default, which makes a tensor of each row."""
    return torch.from_numpy(np.array(rows))


def _noisy(d):
    rng = np.random.default_rng(0)
    return Mapped(d.array, lambda row: noisy(row, rng))


_STACK = {"collate_fn": _stacked}
# The dataset, and the loader's options.
CASES = {
    "range": lambda d: (range(d.rows), _STACK),
    "from_tensor_slices": lambda d: (d.array, _STACK),
    "from_generator": lambda d: (_Stream(iter, [d.array]), _STACK),
    "from_iterable": lambda d: (_Stream(iter, [list(d.array)]), _STACK),
    "from_sequence": lambda d: (list(d.array), _STACK),
    "TextLineDataset": lambda d: (_Stream(_lines, d.paths("text")), {}),
    "JsonlDataset": lambda d: (_Stream(lambda path: map(json.loads, _lines(path)), d.paths("jsonl")), {}),
    "TarDataset": lambda d: (_Stream(_samples, d.paths("tar")), {}),
    "map": lambda d: (Mapped(d.array, plus_one), _STACK),
    "map-parallel": lambda d: (Mapped(d.array, plus_one), _STACK),
    "map-stateful": lambda d: (Mapped(d.array, plus_one), _STACK),
    "random_map": lambda d: (_noisy(d), _STACK),
    "decode_image": lambda d: (Mapped(d.jpegs, _decoded), _STACK),
    "batch-collate": lambda d: (d.array, {"collate_fn": np.stack}),
    "padded_batch": lambda d: (d.ragged, {"collate_fn": _padded}),
    "shuffle-full": lambda d: (d.array, _STACK | {"shuffle": True}),
    "split": lambda d: (data.random_split(d.array, [0.75, 0.25])[0], _STACK),
    "concatenate": lambda d: (data.ConcatDataset([d.array, d.array]), _STACK),
}
_ONE_PROCESS = {"from_generator", "from_iterable", "map-stateful"}


def sides(name, d):
    if name not in CASES:
        return
    dataset, options = CASES[name](d)
    yield "DataLoader", data_loader(dataset, False, batch_size=d.batch, **options).__iter__
    if name not in _ONE_PROCESS:
        yield "DataLoader: workers", data_loader(dataset, True, batch_size=d.batch, **options).__iter__
