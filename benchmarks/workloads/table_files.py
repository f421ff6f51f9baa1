"""Parquet, CSV and JSON Lines: local files, read in order and batched.

Each format has a table of numbers and one of documents. Every side delivers batches of NumPy arrays, and each
workload runs twice: against Arrow's own readers, and against Hugging Face `datasets` streaming.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.workload import Workload

FILES = 8
BATCH = 1024
ROWS = {
    ("parquet", "numbers"): 1_200_000,
    ("parquet", "documents"): 400_000,
    ("csv", "numbers"): 500_000,
    ("csv", "documents"): 150_000,
    ("jsonl", "numbers"): 250_000,
    ("jsonl", "documents"): 150_000,
}


def _table(content: str, rows: int, rng: np.random.Generator):
    import pyarrow as pa
    import pyarrow.compute as pc

    columns = {"label": rng.integers(0, 1000, rows)}
    if content == "numbers":
        columns |= {f"count_{n}": rng.integers(0, 10 ** (n % 6 + 1), rows) for n in range(7)}
        return pa.table(columns | {f"value_{n}": rng.normal(size=rows).round(4) for n in range(8)})
    letters = np.array(list("abcdefghijklmnopqrstuvwxyzé"))
    words = pa.array(
        ["".join(rng.choice(letters, rng.integers(2, 9))) + "," * (n % 9 == 0) for n in range(5000)]
    )
    offsets = np.append(0, rng.integers(10, 110, rows).cumsum())
    chosen = pa.ListArray.from_arrays(offsets, words.take(rng.integers(0, len(words), offsets[-1])))
    return pa.table(columns | {"score": rng.random(rows).round(4), "text": pc.binary_join(chosen, " ")})


def make(form: str, content: str, folder: Path, rng: np.random.Generator) -> None:
    import pyarrow.csv
    import pyarrow.parquet

    for index, rows in enumerate(rng.multinomial(ROWS[form, content], rng.dirichlet([8] * FILES))):
        table, path = _table(content, rows, rng), folder / f"part-{index}.{form}"
        if form == "parquet":
            pyarrow.parquet.write_table(table, path, row_group_size=50_000)
        elif form == "csv":
            pyarrow.csv.write_csv(table, path)
        else:
            lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in table.to_pylist())
            path.write_text("".join(lines), "utf-8")


def _paths(form: str, folder: Path) -> list[str]:
    return sorted(map(str, folder.glob(f"*.{form}")))


def with_infeed(form: str, folder: Path):
    import infeed

    reader = {"parquet": infeed.ParquetDataset, "csv": infeed.CsvDataset, "jsonl": infeed.JsonlDataset}[form]
    dataset = reader(folder / f"*.{form}").batch(BATCH)
    return lambda: dataset


def _numpy_batches(table):
    columns = {name: table[name].to_numpy(zero_copy_only=False) for name in table.schema.names}
    for start in range(0, len(table), BATCH):
        yield {name: column[start : start + BATCH] for name, column in columns.items()}


def with_arrow(form: str, whole_files: bool, folder: Path):
    import pyarrow.csv
    import pyarrow.json
    import pyarrow.parquet

    whole, streamed = {
        "parquet": (pyarrow.parquet.read_table, lambda path: pyarrow.parquet.ParquetFile(path).iter_batches()),
        "csv": (pyarrow.csv.read_csv, pyarrow.csv.open_csv),
        "jsonl": (pyarrow.json.read_json, pyarrow.json.open_json),
    }[form]

    def epoch():
        for path in _paths(form, folder):
            for table in whole(path).to_batches() if whole_files else streamed(path):
                yield from _numpy_batches(table)

    return epoch


def with_datasets(form: str, output: str, folder: Path):
    import datasets

    builder = "json" if form == "jsonl" else form
    dataset = datasets.load_dataset(builder, data_files=_paths(form, folder), split="train", streaming=True)
    if output == "numpy":
        return lambda: dataset.with_format("numpy").iter(BATCH)
    tables = dataset.with_format("arrow")
    return lambda: (batch for table in tables.iter(16 * BATCH) for batch in _numpy_batches(table))


def checksum(batch) -> int:
    return int(batch["label"].sum()) + sum(map(len, batch.get("text", ())))


def _workloads(form: str, content: str) -> list[Workload]:
    name = f"{form}-{content}"
    workload = partial(
        Workload,
        data=name,
        make=partial(make, form, content),
        rows=lambda batch: len(batch["label"]),
        checksum=checksum,
        suite="formats",
    )
    ours = {"infeed": partial(with_infeed, form)}
    arrow = {
        "pyarrow: streamed": partial(with_arrow, form, False),
        "pyarrow: whole files": partial(with_arrow, form, True),
    }
    streaming = {f"datasets: {output}": partial(with_datasets, form, output) for output in ("arrow", "numpy")}
    return [
        workload(name=name, sides=ours | arrow, against=("pyarrow",), required=0.8),
        workload(name=f"{name}-streaming", sides=ours | streaming, against=("datasets",), required=2),
    ]


WORKLOADS = [workload for form, content in ROWS for workload in _workloads(form, content)]
