"""`shuffle()` on files: a permutation where they have an index, and mixed pieces where they have none."""

import gzip
import json
from collections import Counter

import numpy as np
import pytest
from faulty_server import Server
from helpers import outcomes, restored
from sample_files import INDEXABLE, TABLES, array_record, parquet, tar, tfrecord, written
from test_tfds import numbered

import infeed
from infeed import Dataset, TextLineDataset
from infeed.dataset import mixed_shuffle
from infeed.extend.testing import Case, Contract
from infeed.formats.common import offset_index, read_kernels
from infeed.io.remote import listing

CLASSES, ROWS = 40, 300


@pytest.fixture(autouse=True)
def small_buffer(monkeypatch):
    """The files are tiny, and a buffer that held them all would hide a poor mixture."""
    monkeypatch.setattr(mixed_shuffle, "MOST_BUFFER_ROWS", 3)
    monkeypatch.setattr(mixed_shuffle, "SMALLEST_PIECE", 16)
    monkeypatch.setattr(offset_index, "_TICK_SECONDS", 0)


def text(numbers, form="{:05}"):
    return "".join(form.format(number) + "\n" for number in numbers).encode()


def zipped(path, numbers):
    return written(path.with_suffix(".gz"), gzip.compress(text(numbers), 0))


def encoded(numbers):
    return [b"%d" % number for number in numbers]


def of_x(row):
    return row["x"]


# How to write numbers, how to read them, and how to get a row's number.
WITH_INDEX = {
    "TFRecord": (lambda path, n: tfrecord(path, encoded(n)), infeed.TFRecordDataset, int),
    "text": (lambda path, n: written(path, text(n)), TextLineDataset, int),
    "JSON Lines": (lambda path, n: written(path, text(n, '{{"x": {}}}')), infeed.JsonlDataset, of_x),
    "tar": (
        lambda path, n: tar(path, [(f"{each}.x", b"") for each in n]),
        infeed.TarDataset,
        lambda row: int(row["__key__"]),
    ),
    "ArrayRecord": (lambda path, n: array_record(path, encoded(n)), infeed.ArrayRecordDataset, int),
}
WITHOUT_INDEX = {
    "gzip": (zipped, TextLineDataset, int),
    "CSV": (
        lambda path, n: written(path, b"x\n" + text(n, "1{:05}")),
        infeed.CsvDataset,
        lambda row: row["x"] % 10**5,
    ),
    "Parquet": (lambda path, n: parquet(path, list(n), 50), infeed.ParquetDataset, of_x),
}


def sorted_files(folder, write, files=CLASSES, rows=ROWS):
    return [write(folder / f"{file:02}", range(file * rows, (file + 1) * rows)) for file in range(files)]


def spread(classes):
    """The standard deviation of each class's share in batches of 500, over that of a true permutation."""
    batches = np.array(classes)[: len(classes) // 500 * 500].reshape(-1, 500)
    shares = np.array([np.bincount(batch, minlength=CLASSES) for batch in batches]) / 500
    expected = np.bincount(classes) / len(classes)
    return np.sqrt(((shares - expected) ** 2).mean() / (expected * (1 - expected) / 500).mean())


def assert_mixed(dataset, most):
    numbers = [int(number) for number in dataset]
    assert sorted(numbers) == list(range(CLASSES * ROWS))
    assert spread(np.array(numbers) // ROWS) < most


class TestContract(Contract):
    @pytest.fixture
    def case(self, tmp_path):
        paths = [
            zipped(tmp_path / "a", range(3)),
            zipped(tmp_path / "b", []),
            written(tmp_path / "c", text(range(3, 9))),
        ]
        rows = [f"{number:05}" for number in range(9)]
        return Case(
            lambda _: TextLineDataset(paths).shuffle(seed=0), lambda _: rows, True, True, has_length=False
        )


@pytest.mark.parametrize("name", WITH_INDEX)
def test_files_with_an_index_are_permuted(name, tmp_path):
    write, read, number_of = WITH_INDEX[name]
    paths = sorted_files(tmp_path, write, rows=25)
    expected = list(Dataset.range(CLASSES * 25).shuffle(seed=3))
    for rows in (read(paths), Dataset.list_files(paths).interleave(read, 4, 2, infeed.AUTOTUNE)):
        dataset = rows.map(number_of).shuffle(seed=3)
        assert list(dataset) == expected and len(dataset) == len(expected)
        assert "a true permutation of 1,000 rows" in dataset.explain()


def test_prepared_folders_and_caches_are_permuted(tmp_path):
    expected = list(Dataset.range(60).shuffle(seed=3))
    prepared = infeed.TfdsDataset(numbered(tmp_path, [20, 0, 40]), "train", shuffle_files=True)
    assert [row["id"] for row in prepared.shuffle(seed=3)] == expected
    for filename in ("", tmp_path / "cached"):
        calls = []
        numbers = TextLineDataset(zipped(tmp_path / "a", range(60))).map(
            lambda x, calls=calls: calls.append(x) or int(x)
        )
        cached = numbers.cache(filename)
        assert list(cached.shuffle(seed=3)) == list(cached.shuffle(seed=3)) == expected and len(calls) == 60


@pytest.mark.parametrize("files", [CLASSES, 1])
@pytest.mark.parametrize("name", ["CSV", "Parquet"])
def test_tables_are_mixed(name, files, tmp_path, monkeypatch):
    monkeypatch.setattr(mixed_shuffle, "PIECES", 200)
    write, read, number_of = WITHOUT_INDEX[name]
    dataset = read(sorted_files(tmp_path, write, files, CLASSES * ROWS // files)).map(number_of).shuffle(seed=0)
    assert "no index" in dataset.explain()
    assert_mixed(dataset, 1.5 if files == CLASSES else 3)


def test_compressed_files_of_unequal_sizes_are_mixed(tmp_path):
    sizes = np.random.default_rng(0).integers(30, 600, CLASSES)
    paths = [zipped(tmp_path / str(number), [number] * size) for number, size in enumerate(sizes)]
    classes = list(TextLineDataset(paths).map(int).shuffle(seed=0))
    assert np.bincount(classes).tolist() == sizes.tolist() and spread(classes) < 1.5


def test_a_remote_file_is_mixed(monkeypatch):
    monkeypatch.setattr(mixed_shuffle, "PIECES", 64)
    listing._REMEMBERED.clear()
    with Server() as server:
        assert_mixed(TextLineDataset(server.put("a.txt", text(range(CLASSES * ROWS)))).shuffle(seed=0), 3)


@pytest.mark.parametrize("name", INDEXABLE | TABLES)
def test_odd_files_give_their_rows_and_errors(name, tmp_path):
    streamed = (INDEXABLE | TABLES)[name](tmp_path / "file")
    assert sorted(outcomes(iter(streamed.shuffle())), key=repr) == sorted(outcomes(iter(streamed)), key=repr)


@pytest.mark.parametrize("write", [WITH_INDEX["text"][0], zipped])
def test_what_may_come_before_the_shuffle(write, tmp_path):
    paths = sorted_files(tmp_path, write, 4, 10)
    rows, names = TextLineDataset(paths), Dataset.list_files(paths)
    plain = TextLineDataset(written(tmp_path / "plain", text(range(50, 60))))
    for streamed in (
        rows.map(int).filter(lambda x: x % 3).map(str).shuffle(5).prefetch(),
        rows.map(lambda x: 1 // (int(x) % 5)).ignore_errors(False),
        names.flat_map(lambda path: TextLineDataset(path).filter(lambda x: int(x) % 2)),
        names.interleave(lambda path: TextLineDataset(path).skip(1).map(lambda x: (x, path))),
        TextLineDataset(names).concatenate(plain.map(str.upper)).concatenate(plain),
        TextLineDataset(paths[0]).skip(2),
        rows.shuffle(seed=0, reshuffle_each_iteration=False),
    ):
        dataset = streamed.shuffle(seed=1)
        first, second = list(dataset.iterator(0)), list(dataset.iterator(1))
        assert Counter(first) == Counter(second) == Counter(streamed) and first != second
        fixed = streamed.shuffle(reshuffle_each_iteration=False)
        assert list(fixed) == list(fixed)


@pytest.mark.parametrize("name", ["text", *WITHOUT_INDEX])
def test_a_shuffled_part_of_a_split_keeps_its_rows(name, tmp_path):
    write, read, number_of = (WITH_INDEX | WITHOUT_INDEX)[name]
    paths = sorted_files(tmp_path, write, 2, 60)
    for rows in (
        read(paths[0]),
        read(paths).cache(),
        Dataset.list_files(paths).interleave(read),
        Dataset.list_files(paths).interleave(lambda path: read(path).filter(lambda _: path)),
    ):
        part = rows.map(number_of).filter(bool).split([0.7, 0.3])[0].split([0.8, 0.2])[0]
        assert sorted(part.shuffle().repeat(2)) == sorted(2 * list(part))
    assert sorted(part.cache().shuffle()) == sorted(part)


def test_a_mixture_resumes_with_a_drawn_seed(tmp_path):
    paths = sorted_files(tmp_path, zipped, 70, 4)
    rows = iter(TextLineDataset(paths).shuffle().repeat(2))
    for _ in range(3):
        outcomes(rows, 130)
        state = json.loads(json.dumps(rows.state_dict()))
        assert outcomes(restored(TextLineDataset(paths).shuffle().repeat(2), state), 40) == outcomes(rows, 40)


def test_the_buffer_follows_the_size_of_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(mixed_shuffle, "MOST_BUFFER_ROWS", 1 << 16)
    paths = [tfrecord(tmp_path / f"{size}.gz", [bytes(size)] * 3) for size in (10, 1_000_000)]
    assert infeed.TFRecordDataset(paths[0]).shuffle().plan.buffer_size == 1 << 16
    assert infeed.TFRecordDataset(paths).shuffle().plan.buffer_size == 128


def rows_of_rank(dataset, rank, ranks):
    loader = infeed.distribute(dataset, num_workers=ranks, worker_index=rank)
    return [row for step in loader for row in step.batch[step.mask].tolist()]


def test_a_rank_reads_only_its_own_records(tmp_path, monkeypatch):
    paths, read, nbytes = sorted_files(tmp_path, WITH_INDEX["text"][0], 4, 200), read_kernels.read, []

    def counting(table, files, starts, edges, order, target):
        nbytes.append(edges[-1])
        return read(table, files, starts, edges, order, target)

    monkeypatch.setattr(read_kernels, "read", counting)
    rows, names = [], Dataset.list_files(paths)
    for rank in range(8):
        nbytes.clear()
        numbers = names.interleave(lambda path: TextLineDataset(path).skip(8).map(lambda x: int(x)))
        rows += rows_of_rank(numbers.shuffle(seed=0).batch(32), rank, 8)
        assert sum(nbytes) == 4 * 192 * 6 / 8
    assert sorted(rows) == [number for number in range(800) if number % 200 >= 8]


def test_ranks_share_out_the_pieces_of_a_mixture(tmp_path):
    options = infeed.Options()
    options.experimental_distribute.auto_shard_policy = infeed.AutoShardPolicy.FILE
    table = infeed.ParquetDataset(parquet(tmp_path / "a", list(range(400)), 50)).with_options(options)
    first, second = (rows_of_rank(table.map(of_x).shuffle(seed=0).batch(8), rank, 2) for rank in range(2))
    assert len(first) == 200 and sorted(first + second) == list(range(400))
