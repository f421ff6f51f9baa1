"""WebDataset shards, with an image and a label in each sample: read and batch, without decoding."""

import io
import os
import tarfile
import zlib
from functools import partial

from benchmarks.workload import Workload
from benchmarks.workloads.tokens import uneven_counts

BATCH, FILES = 64, 8


def make(samples, image_bytes, folder, rng):
    for index, count in enumerate(uneven_counts(rng, samples, FILES)):
        # Plain ustar headers are the ones that webdataset reads fastest.
        with tarfile.open(folder / f"train-{index:02}.tar", "w", format=tarfile.USTAR_FORMAT) as tar:
            for number in range(count):
                image = rng.bytes(int(image_bytes * rng.uniform(0.5, 1.5)))
                for extension, data in (("jpg", image), ("cls", b"%d" % rng.integers(1000))):
                    info = tarfile.TarInfo(f"{index:02}/{number:06}.{extension}")
                    info.size = len(data)
                    tar.addfile(info, io.BytesIO(data))


def with_infeed(folder):
    import infeed

    return infeed.TarDataset(folder / "train-*.tar").batch(BATCH).__iter__


def with_webdataset(workers, folder):
    import torch
    import webdataset

    paths = sorted(map(str, folder.glob("train-*.tar")))
    batches = webdataset.WebDataset(paths, shardshuffle=False).batched(BATCH)
    if workers:
        batches = torch.utils.data.DataLoader(batches, None, num_workers=workers, persistent_workers=True)
    return batches.__iter__


def workload(name, samples, image_bytes):
    return Workload(
        name=name,
        data=name,
        make=partial(make, samples, image_bytes),
        sides={
            "infeed": with_infeed,
            "webdataset": partial(with_webdataset, 0),
            "webdataset: workers": partial(with_webdataset, min(len(os.sched_getaffinity(0)), FILES)),
        },
        rows=lambda batch: len(batch["cls"]),
        checksum=lambda batch: sum(map(zlib.crc32, batch["jpg"])) + sum(map(int, batch["cls"])),
        against=("webdataset",),
        required=2.0,
        suite="formats",
    )


WORKLOADS = [workload("tar-small", 6000, 1000), workload("tar-100k", 3000, 100_000)]
