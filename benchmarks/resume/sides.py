"""Each library's way to start an epoch, save its state into a folder, and restore it from there."""

import json
import os
import pickle
import random
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.workloads import tokens

BATCH = 256


@dataclass(frozen=True)
class Resumable:
    start: Callable[[], Iterator[Any]]
    save: Callable[[Iterator[Any], Path], object]
    restore: Callable[[Path], Iterator[Any]]
    checksum: Callable[[Any], int] = tokens.TOKENS.checksum


def with_infeed(folder, buffer):
    dataset = tokens.infeed_dataset(folder, BATCH, shuffle=buffer)

    def restore(saved):
        batches = iter(dataset)
        batches.load_state_dict(json.loads((saved / "state").read_text()))
        return batches

    return Resumable(
        dataset.__iter__,
        lambda batches, saved: (saved / "state").write_text(json.dumps(batches.state_dict())),
        restore,
    )


def with_tf(folder, buffer):
    """Without prefetching or parallel stages, whose buffers would only add to the checkpoint."""
    import tensorflow as tf

    features = {
        "tokens": tf.io.FixedLenSequenceFeature((), tf.int64, allow_missing=True),
        "label": tf.io.FixedLenFeature((), tf.int64),
    }
    records = tokens.tf_records(folder, parallel=False).shuffle(buffer, seed=0)
    dataset = records.batch(BATCH).map(lambda batch: tf.io.parse_example(batch, features))

    def restore(saved):
        batches = iter(dataset)
        tf.train.Checkpoint(batches=batches).read(str(saved / "state")).assert_consumed()
        return batches

    return Resumable(
        dataset.__iter__,
        lambda batches, saved: tf.train.Checkpoint(batches=batches).write(str(saved / "state")),
        restore,
    )


def _next_record(file):
    header = file.read(12)
    return file.read(struct.unpack_from("<Q", header)[0] + 4)[:-4] if header else None


class _Buffered:
    """Reads the files in turn through a shuffle buffer. It seeks on a restore, and saves the buffer's rows."""

    def __init__(self, paths, size):
        self.paths, self.size = paths, size
        self.file, self.offset, self.buffer, self.rng = 0, 0, [], random.Random(0)

    def __iter__(self):
        while self.file < len(self.paths):
            with self.paths[self.file].open("rb") as file:
                file.seek(self.offset)
                while record := _next_record(file):
                    self.offset += len(record) + 16
                    self.buffer.append(record)
                    if len(self.buffer) > self.size:
                        yield self._draw()
            self.file, self.offset = self.file + 1, 0
        while self.buffer:
            yield self._draw()

    def _draw(self):
        buffer, slot = self.buffer, int(self.rng.random() * len(self.buffer))
        buffer[slot], buffer[-1] = buffer[-1], buffer[slot]
        return buffer.pop()

    def state_dict(self):
        return {"place": (self.file, self.offset), "buffer": self.buffer.copy(), "rng": self.rng.getstate()}

    def load_state_dict(self, state):
        (self.file, self.offset), self.buffer = state["place"], state["buffer"]
        self.rng.setstate(state["rng"])


class _Indexed:
    """Records by number, through an index whose making is not timed."""

    def __init__(self, paths):
        self.files = [path.open("rb", buffering=0) for path in paths]
        spans = []
        for number, path in enumerate(paths):
            with path.open("rb") as file:
                lengths = np.array([len(record) for record in iter(partial(_next_record, file), None)])
            spans.append(
                np.stack([np.full_like(lengths, number), (lengths + 16).cumsum() - lengths - 4, lengths], 1)
            )
        self.spans = np.concatenate(spans)

    def __len__(self):
        return len(self.spans)

    def __getitems__(self, indices):
        return [
            os.pread(self.files[file].fileno(), size, at) for file, at, size in self.spans[indices].tolist()
        ]


def _stateful_loader(dataset, **options):
    """It delivers the records unparsed, and has no workers to start, both of which favour it."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    def start(state=None):
        loader = StatefulDataLoader(dataset(), BATCH, collate_fn=list, **options)
        if state:
            loader.load_state_dict(state)
        return iter(loader)

    return Resumable(
        start,
        lambda batches, saved: (saved / "state").write_bytes(pickle.dumps(batches.state_dict())),
        lambda saved: start(pickle.loads((saved / "state").read_bytes())),
        lambda records: sum(map(zlib.crc32, records)),
    )


def with_torchdata(folder, buffer):
    from torch.utils.data import IterableDataset

    paths = sorted(folder.glob("*.tfrecord"))
    if buffer is None:
        indexed = _Indexed(paths)
        return _stateful_loader(lambda: indexed, shuffle=True)

    class Records(_Buffered, IterableDataset):
        pass

    return _stateful_loader(partial(Records, paths, buffer))


# How to build each side, and its shuffle buffers. None is a full shuffle of an index of the records.
SIDES = {
    "infeed": (with_infeed, (10_000, 200_000)),
    "tf.data": (with_tf, (10_000, 200_000)),
    "StatefulDataLoader": (with_torchdata, (10_000, 200_000, None)),
}
