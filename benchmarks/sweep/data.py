"""The rows of the sweep, in memory and in files. Records and files repeat a small pool of random rows."""

import io
import json
import shutil
import tarfile
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, islice
from pathlib import Path

import numpy as np

FILES, IMAGE_SIDE = 4, 32
# Rows, int32 values in a row, and rows in a batch. Every side reads the whole of "check", and is not timed.
SIZES = {
    "check": (800, 8, 16),
    "tiny": (50_000, 8, 256),
    "x10": (500_000, 8, 256),
    "1MB": (128, 1 << 18, 4),
}


def _field(number, payload):
    """A length-delimited protobuf field."""
    length, head = len(payload), [number << 3 | 2]
    while length > 127:
        head.append(length & 127 | 128)
        length >>= 7
    return bytes([*head, length]) + payload


@dataclass
class Data:
    root: Path
    seed: int
    rows: int
    width: int
    batch: int

    @property
    def large(self):
        return self.width > 1000

    @property
    def buffer(self):
        return min(self.rows // 4, 10_000)

    def _repeated(self, pool, count=None):
        return list(islice(cycle(pool), count or self.rows))

    def _shortened(self, row):
        return row[: self.width - row[0] % (self.width // 2)]

    @cached_property
    def pool(self):
        shape = (8 if self.large else 100, self.width)
        return np.random.default_rng(self.seed).integers(1, 1 << 28, shape, np.int32)

    @cached_property
    def array(self):
        return np.tile(self.pool, (self.rows // len(self.pool), 1))

    @cached_property
    def numbers(self):
        return np.random.default_rng(self.seed).integers(0, self.rows, self.rows)

    @cached_property
    def ragged_pool(self):
        return list(map(self._shortened, self.pool))

    @cached_property
    def ragged(self):
        return list(map(self._shortened, self.array))

    @cached_property
    def texts(self):
        return self._repeated([row[: self.width // 2].tobytes().hex() for row in self.pool])

    @cached_property
    def examples(self):
        from infeed import encode_example

        return self._repeated([encode_example({"x": row}) for row in self.pool])

    @cached_property
    def sequence_examples(self):
        """A label, and a list "x" of four steps of floats."""
        from infeed import encode_example

        def encoded(row):
            steps = row.astype(np.float32).reshape(4, -1)
            features = b"".join(_field(1, _field(2, _field(1, step.tobytes()))) for step in steps)
            return encode_example({"label": 1}) + _field(2, _field(1, _field(1, b"x") + _field(2, features)))

        return self._repeated(list(map(encoded, self.pool)))

    @cached_property
    def jpegs(self):
        from PIL import Image

        side, rng = (1000 if self.large else 48), np.random.default_rng(self.seed)
        picture = Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8))
        picture.save(file := io.BytesIO(), "JPEG", quality=92)
        return self._repeated([file.getvalue()])

    def folder(self, form):
        """A folder of `FILES` files in this format, written on first use, and now in the page cache."""
        folder = self.root / f"sweep-{self.seed}" / f"{form}-{self.rows}x{self.width}"
        if not folder.exists():
            (draft := folder.with_suffix(".draft")).mkdir(parents=True, exist_ok=True)
            first, *others = (draft / f"d-train.{form}-{index:05}-of-{FILES:05}" for index in range(FILES))
            getattr(self, f"_write_{form}")(first, self.rows // FILES)
            for other in others:
                shutil.copy(first, other)
            draft.rename(folder)
        # A warm-up epoch is cut off, so it would leave the later files for the first side to fetch.
        for path in folder.glob("d-*"):
            path.read_bytes()
        return folder

    def paths(self, form):
        return sorted(map(str, self.folder(form).glob("d-*")))

    def _write_tfrecord(self, path, count):
        """With the metadata that makes the folder one of TensorFlow Datasets."""
        from infeed import TFRecordWriter

        with TFRecordWriter(path) as writer:
            for example in self.examples[:count]:
                writer.write(example)
        info = {"name": "d", "splits": [{"name": "train", "shardLengths": [count] * FILES}]}
        tensor = {"tensor": {"dtype": "int64", "shape": {"dimensions": [self.width]}}}
        path.with_name("dataset_info.json").write_text(json.dumps(info))
        path.with_name("features.json").write_text(json.dumps({"featuresDict": {"features": {"x": tensor}}}))

    def _write_text(self, path, count):
        path.write_text("".join(f"{text}\n" for text in self.texts[:count]))

    def _write_fixed(self, path, count):
        path.write_bytes(self.array[:count].tobytes())

    def _write_csv(self, path, count):
        path.write_text("id,text\n" + "".join(f"{n},x{text}\n" for n, text in enumerate(self.texts[:count])))

    def _write_jsonl(self, path, count):
        rows = ({"id": n, "text": text} for n, text in enumerate(self.texts[:count]))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def _write_parquet(self, path, count):
        import pyarrow.parquet

        table = pyarrow.table({"id": np.arange(count), "text": self.texts[:count]})
        pyarrow.parquet.write_table(table, path, use_dictionary=False, row_group_size=self.buffer)

    def _write_tar(self, path, count):
        with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, row in enumerate(self._repeated(self.pool, count)):
                info = tarfile.TarInfo(f"{number:06}.bin")
                info.size = row.nbytes
                tar.addfile(info, io.BytesIO(row.tobytes()))

    def _write_empty(self, path, count):
        for number in range(self.rows):
            path.with_name(f"{number}.empty").touch()
        path.touch()


def plus_one(row):
    return row + 1


def noisy(row, rng):
    return row + rng.integers(10, dtype=np.int32)


def running_sum(total, row):
    return total + row[0] % 2, row


def parity(row):
    return row[0] % 2


def is_even(row):
    return row[0] % 2 == 0


def is_positive(row):
    return row[0] > 0
