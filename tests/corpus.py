"""A language-model job on three kinds of file. Each token tells its document."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import infeed
from infeed import Dataset

FIRSTS = {"web": 1, "books": 2001, "code": 3001, "news": 4001}
SIZES = {"web": 900, "books": 300, "code": 400, "news": 200}


def documents(name):
    return [{"id": n, "text": "x" * (n * 7 % 11)} for n in range(FIRSTS[name], FIRSTS[name] + SIZES[name])]


def wanted(*names):
    return sorted(
        row["id"] for name in names or ("web", "books", "code") for row in documents(name) if row["text"]
    )


def write(folder):
    for name, opener, file in [
        ("web", open, "web.jsonl"),
        ("books", gzip.open, "books.jsonl.gz"),
        ("news", open, "news.jsonl"),
    ]:
        with opener(folder / file, "wt") as lines:
            lines.writelines(json.dumps(row) + "\n" for row in documents(name))
    pq.write_table(pa.Table.from_pylist(documents("code")), folder / "code.parquet", row_group_size=50)
    return folder


def build(folder, calls=None, weights=None, size=12, ending="pack"):
    def tokenise(row):
        if calls is not None:
            calls.append(row["id"])
        return {"tokens": np.full(len(row["text"]), row["id"])}

    sources = {
        "web": infeed.JsonlDataset(folder / "web.jsonl", name="web"),
        "books": infeed.JsonlDataset(folder / "books.jsonl.gz", name="books"),
        "code": infeed.ParquetDataset(folder / "code.parquet", name="code"),
        "news": infeed.JsonlDataset(folder / "news.jsonl", name="news"),
    }
    weights = weights or {"web": 3, "books": 1, "code": 1}
    mixed = Dataset.sample_from_datasets([sources[name] for name in weights], list(weights.values()))
    rows = mixed.filter(lambda row: row["text"]).shuffle(8).map(tokenise)
    if ending == "bucket":
        return rows.bucket_by_sequence_length(lambda row: len(row["tokens"]), [5], [2 * size, size])
    if ending == "collate":
        return rows.pack(16).batch(
            size, collate_fn=lambda rows: {"tokens": np.stack([row["tokens"] for row in rows])}
        )
    batches = rows.padded_batch(size) if ending == "pad" else rows.pack(16).batch(size)
    return batches.map(lambda batch: {"tokens": batch["tokens"] + 0}) if ending == "map" else batches


def rows_of(step):
    """The documents in each real row."""
    return [
        list(dict.fromkeys(filter(None, row)))
        for row in np.asarray(step.batch["tokens"])[np.asarray(step.mask)].tolist()
    ]


def joined(ranks):
    """The global batches, given each rank's rows of each step."""
    return [[row for part in parts for row in part] for parts in zip(*ranks, strict=True)]


def ids_in(batches):
    return sorted(n for batch in batches for row in batch for n in row)
