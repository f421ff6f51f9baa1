"""`infeed demo`: the five core operations on real text, with a check that every row arrives once."""

import glob
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import infeed
from infeed.block.arrays import Array, Indices
from infeed.cli import terminal
from infeed.cli.corpus import SHARDS, token_digests, write_shards

WORKERS = 2
DEVICES = ["numpy", "numpy"]
_PADDED_ROWS, _GLOBAL_BATCH = 1024, 512


class Delivery(NamedTuple):
    """A batch on a device. Without a mask, all its rows are real."""

    device: str
    batch: Any
    mask: Array | None = None


def _pipeline(folder: Path) -> infeed.Dataset:
    features: dict[str, infeed.FixedLenFeature | infeed.VarLenFeature] = {
        "id": infeed.FixedLenFeature((), "int64"),
        "tokens": infeed.VarLenFeature("int64"),
    }
    return (
        infeed.Dataset.list_files(f"{glob.escape(str(folder))}/tokens-*.tfrecord", seed=0)
        .interleave(infeed.TFRecordDataset, cycle_length=8, block_length=16, num_parallel_calls=infeed.AUTOTUNE)
        .parse_example(features)
        .shuffle(10_000, seed=0)
        .padded_batch(_PADDED_ROWS)
        .rebatch(_GLOBAL_BATCH)
    )


def _loader(dataset: infeed.Dataset, worker: int) -> infeed.Loader:
    return infeed.distribute(dataset, devices=DEVICES, num_workers=WORKERS, worker_index=worker)


def _distributed(dataset: infeed.Dataset) -> Iterator[Delivery]:
    with _loader(dataset, 0) as first, _loader(dataset, 1) as second:
        for workers in zip(first, second, strict=True):
            for worker, steps in enumerate(workers):
                for device, step in enumerate(steps):
                    yield Delivery(f"worker {worker}, device {device}", step.batch, step.mask)


def _multi_device(dataset: infeed.Dataset) -> Iterator[Delivery]:
    with infeed.MultiDeviceIterator(dataset.rebatch(num_replicas=len(DEVICES)), DEVICES) as rounds:
        for batches in rounds:
            for device, batch in enumerate(batches):
                if batch is not None:
                    yield Delivery(f"device {device}", batch)


def _real(delivery: Delivery, field: str) -> Indices:
    values: Indices = delivery.batch[field]
    return values if delivery.mask is None else values[delivery.mask]


def problems(deliveries: Iterable[Delivery], digests: Indices) -> list[str]:
    """Return what keeps these batches from holding each written row once, with its own tokens."""
    arrivals, altered = np.zeros(len(digests), np.int64), 0
    for delivery in deliveries:
        ids, found = _real(delivery, "id"), token_digests(_real(delivery, "tokens"))
        known = (ids >= 0) & (ids < len(digests))
        np.add.at(arrivals, ids[known], 1)
        altered += len(ids) - int((found[known] == digests[ids[known]]).sum())
    counts = {"lost": (arrivals == 0).sum(), "repeated": (arrivals > 1).sum(), "altered": altered}
    return [f"{count:,} rows were {what}" for what, count in counts.items() if count]


def _report(title: str, epoch: Callable[[], Iterator[Delivery]], digests: Indices) -> bool:
    """Check one epoch, which also compiles the kernels, and time the next."""
    out = terminal.console()
    with out.status("Compiling the kernels, if this is their first use, and checking an epoch"):
        found = problems(epoch(), digests)
    rows: dict[str, list[int]] = {}
    start = time.perf_counter()
    for delivery in epoch():
        rows.setdefault(delivery.device, []).append(len(_real(delivery, "id")))
    seconds = time.perf_counter() - start
    table = terminal.table("", "batches", "rows", right=("batches", "rows"))
    for device, counts in rows.items():
        table.add_row(device, f"{len(counts):,}", f"{sum(counts):,}")
    out.print(f"\n{title}", style="bold")
    out.print(table)
    out.print(f"{sum(map(sum, rows.values())) / seconds:,.0f} rows/s")
    if found:
        out.print(f"FAILED: {', '.join(found)}.", style="bold red")
    else:
        out.print(f"Each of the {len(digests):,} rows arrived once, with its own tokens.", style="green")
    return not found


def run_demo(most_rows: int) -> int:
    """Run the demo, and return its exit status."""
    out = terminal.console()
    with tempfile.TemporaryDirectory(prefix="infeed-demo-") as name:
        with out.status("Making token shards from Python's library"):
            digests = write_shards(Path(name), most_rows)
        if not len(digests):
            terminal.console(stderr=True).print("infeed demo: this Python was installed without its sources")
            return 1
        rows = len(digests)
        out.print(f"Wrote {rows:,} paragraphs of Python's library as tokens, in {SHARDS} TFRecord files.")
        dataset = _pipeline(Path(name))
        out.print("\nThe plan", style="bold")
        with _loader(dataset, 0) as loader:
            out.print(loader.explain(), soft_wrap=True)
        runs = {
            f"distribute: {WORKERS} workers with {len(DEVICES)} devices each, in one process": _distributed,
            f"MultiDeviceIterator: each batch split over {len(DEVICES)} devices": _multi_device,
        }
        passed = [_report(title, partial(epoch, dataset), digests) for title, epoch in runs.items()]
    return 0 if all(passed) else 1
