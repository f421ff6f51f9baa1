"""Prepares the made-up dataset in this folder with TensorFlow Datasets, and records what that library reads.

It needs `tensorflow` and `tensorflow-datasets`. The latter looks for cloud services, so run it with no network.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from tensorflow_datasets.core.features import BBox

HERE = Path(__file__).parent
F = tfds.features
SPLITS = [
    *["train", "test", "all", "train+test", "test + train[:2]", "train[:3]+train[1:5]"],
    *["train[:4]", "train[4:]", "train[2:9]", "train[-3:]", "train[:-3]", "train[-7:-2]", "train[1_0:]"],
    *["train[5:5]", "train[:0]", "train[9:2]", "train[2:1]", "train[11:]", "train[:12]", "train[-12:]"],
    *[
        "train[:95%]",
        "train[95%:]",
        "train[50%:]",
        "train[:50%]",
        "test[:50%]",
        "train[-30%:]",
        "train[10:60%]",
    ],
    *["train[12.5%:87.5%]", "train[:-1%]", "train[:101%]", "train[:1.5]", "train[0%:100%]"],
    *["train[0shard]", "train[1shard]", "train[-1shard]", "train[1shard:]", "train[:-1shard]", "train[7shard]"],
    *["train[:0shard]", "train[-2shard:]", "train[3]", "train[:]", "train[1:2:3]", "all[:2]", "dev", "train["],
]


def features():
    return F.FeaturesDict(
        {
            "id": np.int64,
            "text": F.Text(),
            "label": F.ClassLabel(names=["cat", "dog"]),
            "flag": np.bool_,
            "small": F.Scalar(np.uint8),
            "huge": np.uint64,
            "double": np.float64,
            "half": np.float16,
            "image": F.Image(shape=(None, None, 3)),
            "video": F.Video(shape=(None, 1, 1, 3)),
            "audio": F.Audio(dtype=np.int16),
            "matrix": F.Tensor(shape=(2, 2), dtype=np.int32),
            "pairs": F.Tensor(shape=(None, 2), dtype=np.float32),
            "columns": F.Tensor(shape=(2, None), dtype=np.int64),
            "names": F.Tensor(shape=(None, 2), dtype=np.str_),
            "raw": F.Tensor(shape=(None,), dtype=np.float64, encoding="bytes"),
            "zipped": F.Tensor(shape=(3,), dtype=np.uint16, encoding="zlib"),
            "dynamic": F.Tensor(shape=(None, None), dtype=np.int8, encoding="zlib"),
            "maybe": F.Scalar(np.int32, optional=True),
            "maybe_pair": F.Tensor(shape=(2,), dtype=np.float32, optional=True),
            "maybe_text": F.Tensor(shape=(), dtype=np.str_, optional=True),
            "meta": {"source": {"year": np.int32}, "a/b": F.Text()},
            "pair": F.Translation(["en", "fr"]),
            "versions": F.TranslationVariableLanguages(["en", "fr"]),
            "objects": F.Sequence(
                {"box": F.BBoxFeature(), "kind": F.ClassLabel(num_classes=3), "tag": F.Text()}
            ),
            "three": F.Sequence(np.int32, length=3),
            "frames": F.Sequence(F.Tensor(shape=(2,), dtype=np.float32, encoding="bytes")),
            "sentences": F.Sequence(F.Sequence(np.int32)),
            "words": F.Sequence({"parts": F.Sequence(F.Text())}),
            "deep": F.Sequence(F.Sequence(F.Sequence(F.Tensor(shape=(2,), dtype=np.int64)))),
            "steps": F.Dataset({"reward": np.float32, "seen": F.Tensor(shape=(2,), dtype=np.int32)}),
        }
    )


def example(i):
    n = i % 3
    return {
        "id": i,
        "text": f"café {i}",
        "label": i % 2,
        "flag": i % 2 == 0,
        "small": 200 + i,
        "huge": 2**64 - 1 - i,
        "double": i / 3,
        "half": i / 4,
        "image": np.full((1 + n, 2, 3), i, np.uint8),
        "video": [np.full((1, 1, 3), k, np.uint8) for k in range(n % 2 + 1)],
        "audio": np.arange(n + 1, dtype=np.int16) - i,
        "matrix": [[i, 1], [2, -3]],
        "pairs": np.arange(2 * n, dtype=np.float32).reshape(n, 2),
        "columns": np.arange(2 * n + 2).reshape(2, -1),
        "names": [["a", str(k)] for k in range(n + 1)],
        "raw": np.arange(n) / 7,
        "zipped": [i, 60000, 2],
        "dynamic": np.full((n + 1, 2), -i, np.int8),
        "maybe": i if n else None,
        "maybe_pair": [i, 0.5] if n else None,
        "maybe_text": "here" if n else None,
        "meta": {"source": {"year": 2000 + i}, "a/b": "slash"},
        "pair": {"en": "one", "fr": "un"},
        "versions": {"en": "two", "fr": ["deux"] * n},
        "objects": [{"box": BBox(0.0, 0.25, 0.5, 1.0), "kind": k, "tag": "x" * k} for k in range(n)],
        "three": [i, 0, -i],
        "frames": [[k, i] for k in range(n)],
        "sentences": [list(range(k)) for k in range(i % 4)],
        "words": [{"parts": ["ab"] * (2 - k)} for k in range(n)],
        "deep": [[[[i, m] for m in range(j + k)] for j in range(k + 1)] for k in range(n)],
        "steps": [{"reward": k / 2, "seen": [k, i]} for k in range(n + 1)],
    }


class MadeUp(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        return tfds.core.DatasetInfo(builder=self, features=features())

    def _split_generators(self, _):
        return {"train": self._generate_examples(0, 11), "test": self._generate_examples(20, 25)}

    def _generate_examples(self, start, stop):
        return ((i, example(i)) for i in range(start, stop))


def recorded(value):
    """Nested lists, with bytes as Latin-1, beside the dtype."""
    if isinstance(value, dict):
        return {key: recorded(item) for key, item in value.items()}
    if isinstance(value, tf.data.Dataset):
        return recorded(next(iter(value.batch(100))))
    data = value.to_list() if isinstance(value, tf.RaggedTensor) else np.asarray(value.numpy(), object).tolist()
    return [value.dtype.name, data]


def main():
    folder = HERE / "made_up"
    shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch:
        builder = MadeUp(data_dir=scratch)
        builder.download_and_prepare(
            download_config=tfds.download.DownloadConfig(num_shards=3, try_download_gcs=False)
        )
        shutil.copytree(builder.data_dir, folder)
    builder = tfds.builder_from_directory(folder)
    options = {
        "decoders": {"image": tfds.decode.SkipDecoding(), "video": tfds.decode.SkipDecoding()},
        "read_config": tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False),
    }
    ids = {}
    for split in SPLITS:
        try:
            instructions = builder.info.splits[split].file_instructions
            rows = (
                builder.as_dataset(
                    split, decoders=tfds.decode.PartialDecoding({"id"}), read_config=options["read_config"]
                )
                if instructions
                else []
            )
            ids[split] = [int(row["id"]) for row in rows]
        except Exception as error:
            print(split, type(error), error)
            ids[split] = None
    rows = [recorded(row) for row in builder.as_dataset("train", **options)]
    text = json.dumps(
        {"ids": ids, "train": rows}, default=lambda v: v.decode("latin-1") if isinstance(v, bytes) else v.item()
    )
    (HERE / "expected.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
