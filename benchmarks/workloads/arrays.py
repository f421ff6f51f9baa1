"""Arrays in memory: shuffle and batch, on the host and onto a GPU."""

import os
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.workload import Workload
from benchmarks.workloads.tokens import infeed_sides

# "cpu" tries the GPU workloads without a GPU.
DEVICE = os.environ.get("BENCHMARK_DEVICE", "cuda")


def make(folder, rng, rows=60_000, shape=(28, 28)):
    np.save(folder / "images.npy", rng.integers(0, 256, (rows, *shape), np.uint8))
    np.save(folder / "labels.npy", rng.integers(0, 10, rows))


def load(folder):
    return np.load(folder / "images.npy"), np.load(folder / "labels.npy")


def infeed_dataset(folder, batch=128):
    import infeed

    return infeed.Dataset.from_tensor_slices(load(folder)).shuffle(seed=0).batch(batch)


def data_loader(dataset, workers, **options):
    from torch.utils.data import DataLoader

    count = len(os.sched_getaffinity(0)) if workers else 0
    return DataLoader(dataset, num_workers=count, persistent_workers=workers, **options)


def tensor_loader(folder, workers, batch=128, **options):
    import torch

    dataset = torch.utils.data.TensorDataset(*map(torch.from_numpy, load(folder)))
    return data_loader(dataset, workers, batch_size=batch, shuffle=True, **options).__iter__


def tf_side(folder, batch=128):
    import tensorflow as tf

    images, labels = load(folder)
    dataset = tf.data.Dataset.from_tensor_slices((images, labels)).shuffle(len(labels), seed=0)
    return dataset.batch(batch).prefetch(tf.data.AUTOTUNE).__iter__


def _sides(batch=128):
    return infeed_sides(partial(infeed_dataset, batch=batch)) | {
        "DataLoader: no workers": partial(tensor_loader, workers=False, batch=batch),
        "DataLoader: workers": partial(tensor_loader, workers=True, batch=batch),
        "tf.data": partial(tf_side, batch=batch),
    }


ARRAYS = Workload(
    name="arrays",
    data="arrays",
    make=make,
    sides=_sides(),
    rows=lambda batch: batch[1].shape[0],
    checksum=lambda batch: np.asarray(batch[0]).sum(dtype=np.int64) + np.asarray(batch[1]).sum(),
    against=("DataLoader", "tf.data"),
    required=12,
)


def until_on_gpu(batches):
    import torch

    yield from batches
    torch.get_device_module(DEVICE).synchronize()


def infeed_feed(folder):
    import infeed

    loader = infeed.distribute(infeed_dataset(folder, 256), device=DEVICE, tail="ragged").batches()
    return lambda: until_on_gpu(loader)


def loader_feed(folder, workers):
    epoch = tensor_loader(folder, workers, 256, pin_memory=True)
    return lambda: until_on_gpu([field.to(DEVICE, non_blocking=True) for field in batch] for batch in epoch())


def no_gpu():
    import torch

    return None if torch.cuda.is_available() else "there is no CUDA device"


_VARIANT = replace(ARRAYS, suite="variants", required=None)
WORKLOADS = [
    ARRAYS,
    replace(_VARIANT, name="arrays-tenth", data="arrays-tenth", make=partial(make, rows=6000)),
    replace(_VARIANT, name="arrays-x10", data="arrays-x10", make=partial(make, rows=600_000)),
    replace(_VARIANT, name="arrays-batch-8", sides=_sides(8)),
    Workload(
        name="feed",
        data="feed",
        make=partial(make, rows=20_000, shape=(224, 224, 3)),
        sides={
            "infeed": infeed_feed,
            "DataLoader: no workers": partial(loader_feed, workers=False),
            "DataLoader: workers": partial(loader_feed, workers=True),
        },
        rows=ARRAYS.rows,
        checksum=lambda batch: batch[0].sum().item() + batch[1].sum().item(),
        against=("DataLoader",),
        required=5,
        unavailable=no_gpu,
    ),
]
