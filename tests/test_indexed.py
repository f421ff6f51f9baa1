"""Reading files by index: `indexed()`, `[]`, `sample`, and the index files."""

import errno
import gzip
import io
import json
import os
import shutil
from collections import Counter

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import block_sizes, message, outcomes, plain, restored, start_script
from sample_files import INDEXABLE, RECORDS, altered, array_record, flipped, tfrecord, written
from test_tfds import numbered

import infeed
from infeed import Dataset, TextLineDataset, TFRecordDataset
from infeed.block.origins import KEY, LABEL, RECORD
from infeed.execution.execution import evaluate
from infeed.extend.testing import Case, Contract
from infeed.formats.common import offset_index, progress
from infeed.formats.text.reader import TextFile


@pytest.fixture(autouse=True)
def indexes(tmp_path, monkeypatch):
    monkeypatch.setenv("INFEED_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(offset_index, "_TICK_SECONDS", 0)
    return tmp_path / "cache" / "indexes"


@pytest.fixture
def scans(monkeypatch):
    """The files that have been scanned."""
    paths, scan = [], TextFile.scan
    monkeypatch.setattr(TextFile, "scan", lambda self: (paths.append(self.file.path), scan(self))[1])
    return paths


def lines(folder, sizes):
    """Files whose lines are "file:line"."""
    texts = ["".join(f"{file}:{line}\n" for line in range(size)) for file, size in enumerate(sizes)]
    return [str(written(folder / f"{file:02}.txt", text.encode())) for file, text in enumerate(texts)]


def origins_of(dataset):
    def read(context):
        origins = np.concatenate([block.origins for block in context.open(context.planner(dataset.plan))])
        return [(context.run.labels[each[LABEL]], each[RECORD], each[KEY]) for each in origins.tolist()]

    return evaluate(dataset.pipeline, read)


class TestContract(Contract):
    @pytest.fixture(params=["indexed", "interleaved", "shuffled", "slice", "sample", "cache", "ArrayRecord"])
    def case(self, request, tmp_path):
        paths, rows = lines(tmp_path, [3, 0, 2]), ["0:0", "0:1", "0:2", "2:0", "2:1"]
        if request.param == "ArrayRecord":
            paths = [array_record(tmp_path / name, [name.encode() * n for n in range(3)]) for name in "ab"]
        return {
            "indexed": Case(lambda _: TextLineDataset(paths).indexed(), lambda _: rows, is_source=True),
            "interleaved": Case(
                lambda _: Dataset.list_files(paths, seed=1).interleave(TextLineDataset, 2).indexed(),
                lambda _: rows,
                any_order=True,
                is_source=True,
            ),
            "shuffled": Case(lambda _: TextLineDataset(paths).shuffle(seed=0), lambda _: rows, True, True),
            "slice": Case(lambda numbers: numbers[9:0:-2], lambda numbers: numbers[9:0:-2]),
            "sample": Case(
                lambda numbers: numbers.concatenate(Dataset.range(2)).sample(
                    np.arange(len(numbers) + 2) == 1, 3
                ),
                lambda _: [np.int64(1)] * 3,
            ),
            "cache": Case(lambda _: TextLineDataset(paths).cache().shuffle(seed=0), lambda _: rows, True, True),
            "ArrayRecord": Case(
                lambda _: infeed.ArrayRecordDataset(paths),
                lambda _: [b"", b"a", b"aa", b"", b"b", b"bb"],
                is_source=True,
            ),
        }[request.param]


@pytest.mark.parametrize("name", sorted(INDEXABLE.keys() - {"text with CRs"}))
def test_indexed_rows_are_the_streamed_ones(name, tmp_path):
    streamed = INDEXABLE[name](tmp_path / "file")
    expected, indexed = outcomes(iter(streamed)), streamed.indexed()
    assert len(indexed) == len(expected)
    assert outcomes(iter(indexed)) == expected
    assert outcomes(iter(indexed[::-1])) == expected[::-1]
    with block_sizes(1):
        assert outcomes(iter(indexed)) == expected
    assert not expected or origins_of(indexed) == origins_of(streamed)


@pytest.mark.parametrize("name", ["odd JSON Lines", "odd tar"])
def test_worker_processes_read_by_index(name, tmp_path, indexes):
    streamed = INDEXABLE[name](tmp_path / "file")
    remote = streamed.indexed().map(repr, 1, executor="processes")
    shutil.rmtree(indexes)
    with iter(remote) as rows:
        assert outcomes(rows) == outcomes(iter(streamed.map(repr)))


@pytest.mark.parametrize(("cycle", "block"), [(1, 1), (2, 1), (3, 2), (4, 5), (16, 3)])
def test_an_indexed_interleave_keeps_its_order(cycle, block, tmp_path):
    paths = lines(tmp_path, np.random.default_rng(cycle).integers(0, 12, 9).tolist())
    readers = [
        TextLineDataset,
        lambda path: TextLineDataset(path).skip(2).map(lambda line: line + "!"),
        lambda path: TextLineDataset(path).skip(1).map(lambda line: (line, path)),
    ]
    for read in readers:
        for names in (Dataset.list_files(paths, False), Dataset.list_files(paths).shuffle(3).filter(bool)):
            streamed = names.interleave(read, cycle, block).repeat(2).skip(3)
            indexed = streamed.indexed()
            for epoch in (0, 1):
                assert list(indexed.iterator(epoch)) == list(streamed.iterator(epoch))
    listed = TextLineDataset(paths, num_parallel_reads=cycle)
    assert origins_of(listed.indexed()) == origins_of(listed)


def test_listed_tables_share_their_types(tmp_path):
    written(tmp_path / "a.jsonl", b'{"x": 1}\n'), written(tmp_path / "b.jsonl", b'{"x": 0.5, "y": "z"}\n')
    streamed = Dataset.list_files(tmp_path / "*.jsonl", False).interleave(infeed.JsonlDataset)
    assert plain(list(streamed.indexed())) == plain(list(streamed))


@pytest.mark.parametrize("lengths", [[4, 0, 5], [4, 0, 4], [6, 0, 5]])
@pytest.mark.parametrize("split", ["train", "train[1:3]+train[5:]"])
def test_a_prepared_folder_by_index(split, lengths, tmp_path):
    streamed = infeed.TfdsDataset(numbered(tmp_path, [4, 0, 5], lengths=lengths), split)
    assert outcomes(iter(streamed.indexed())) == outcomes(iter(streamed))


def test_rows_and_slices(tmp_path):
    streamed = TextLineDataset(lines(tmp_path, [3, 4])).map(str.upper)
    indexed, rows = streamed.indexed(), list(streamed)
    assert [indexed[index] for index in range(-7, 7)] == rows * 2
    assert indexed[np.int64(2)] == rows[2]
    for part in (slice(2, 5), slice(None, -2), slice(5, 2), slice(1, 99, 3)):
        assert list(indexed[part]) == rows[part] and len(indexed[part]) == len(rows[part])
    shuffled = indexed.shuffle(seed=1)
    assert [shuffled[index] for index in range(7)] == list(shuffled.iterator(epoch=0))
    with pytest.raises(IndexError, match="no row 7 in a dataset of 7"):
        indexed[7]
    with pytest.raises(TypeError, match="an index"):
        indexed["a"]
    with pytest.raises(TypeError, match=r"use indexed\(\)"):
        streamed[0]
    with pytest.raises(ZeroDivisionError):
        Dataset.from_sequence([0]).map(lambda x: 1 // int(x))[0]


def parquet_files(folder):
    for name in "ab":
        pq.write_table(pa.table({"x": [1, 2]}), folder / f"{name}.parquet")
    return infeed.ParquetDataset(folder / "*.parquet")


def remote_lines(folder):
    fsspec.filesystem("memory").pipe(f"{folder}/a.txt", b"a\nb\n")
    return TextLineDataset(f"memory://{folder}/a.txt")


def one_is_compressed(folder):
    return TextLineDataset([*lines(folder, [2]), written(folder / "z.gz", gzip.compress(b"a"))])


UNINDEXABLE = {
    r"a\.parquet has no index, since ParquetDataset": parquet_files,
    r"a\.csv has no index, since CsvDataset": lambda at: infeed.CsvDataset(written(at / "a.csv", b"x\n1\n")),
    r"a\.txt is remote": remote_lines,
    r"z\.gz is compressed": one_is_compressed,
    "is not UTF-8": lambda at: TextLineDataset(written(at / "a", b"\xe9"), encoding="latin-1"),
    "ends its lines with CR": lambda at: TextLineDataset(written(at / "a", b"a\rb\r")),
    "the rows that filter gives": lambda at: TextLineDataset(lines(at, [2, 3])).filter(bool).map(len),
    "that filter gives": lambda at: Dataset.from_tensor_slices(list(map(str, lines(at, [2])))).flat_map(
        lambda path: TextLineDataset(path).filter(bool)
    ),
    "mixes files that have no index": lambda at: parquet_files(at).shuffle(seed=0),
    "from_generator gives its rows only in order": lambda _: Dataset.from_generator(lambda: range(3)),
}


@pytest.mark.parametrize("cause", UNINDEXABLE)
def test_a_refusal_names_the_cause_and_a_remedy_that_works(tmp_path, cause):
    dataset, message = UNINDEXABLE[cause](tmp_path), rf"{cause}.*write \.cache\(\)\.indexed\(\)"
    with pytest.raises(ValueError, match=message):
        dataset.indexed()
    with pytest.raises(TypeError, match=message):
        dataset[0]
    first = next(dataset.iterator(epoch=0))
    assert dataset.cache().indexed()[0] == first


def test_a_refusal_blames_the_stage_at_fault(tmp_path):
    with pytest.raises(ValueError, match=r"repeat never ends.*put indexed\(\) before repeat"):
        TextLineDataset(lines(tmp_path, [2])).repeat().indexed()
    with pytest.raises(ValueError, match=r"after take_while .*a\.parquet.*\.cache\(\)\.shuffle\(\)"):
        parquet_files(tmp_path).take_while(bool).shuffle()


def test_nothing_scans_unasked_or_in_vain(tmp_path, scans):
    streamed = TextLineDataset(lines(tmp_path, [3, 4]))
    assert len(list(streamed.shuffle(2))) == 7 and streamed.cardinality() == infeed.UNKNOWN_CARDINALITY
    with pytest.raises(ValueError, match="the rows that filter gives"):
        streamed.filter(bool).indexed()
    with pytest.raises(ValueError, match=r"take_while gives.*pass buffer_size"):
        streamed.take_while(bool).shuffle()
    with pytest.raises(ValueError, match="the same files in each epoch"):
        Dataset.list_files(tmp_path / "*.txt").take(1).interleave(TextLineDataset).shuffle()
    with pytest.raises(ValueError, match="is compressed"):
        TextLineDataset(written(tmp_path / "a.gz", gzip.compress(b"a"))).indexed()
    assert not scans


def test_sample_draws_by_weight(tmp_path):
    drawn = TextLineDataset(lines(tmp_path, [2, 3])).sample([1, 0, 3, 4, 0], 8000, seed=0)
    first, second = list(drawn), list(drawn)
    assert Counter(first) == pytest.approx({"0:0": 1000, "1:0": 3000, "1:1": 4000}, rel=0.1)
    assert first != second and first == list(drawn.iterator(epoch=0))
    assert len(Dataset.range(5).sample(np.ones(5))) == 5
    for weights in ([1, 1], [0] * 5, [1, 1, 1, 1, -1], [1, 1, 1, 1, np.nan]):
        with pytest.raises(ValueError, match="weights"):
            Dataset.range(5).sample(weights)


def test_copies_of_a_sampled_row_are_apart():
    noisy = Dataset.range(1).random_map(lambda _, rng: rng.random(), seed=0)
    assert len(set(noisy.sample([1], 20))) == 20
    first, second = Dataset.from_tensor_slices([[1, 2], [3]]).cache().sample([1, 0], 2)
    first[0] = 9
    assert second[0] == 1


def test_an_index_is_built_once_and_a_state_outlives_it(tmp_path, indexes, scans):
    paths = lines(tmp_path, [9000, 7])
    rows = iter(TextLineDataset(paths).shuffle())
    outcomes(rows, 100)
    state = rows.state_dict()
    TextLineDataset(paths).indexed()
    assert scans == paths
    shutil.rmtree(indexes)
    assert list(restored(TextLineDataset(paths).shuffle(), state)) == list(rows)


@pytest.mark.parametrize("size", [5, 40_000])
def test_a_damaged_index_is_built_again(size, tmp_path, indexes, scans):
    streamed = TextLineDataset(lines(tmp_path, [size]))
    earlier, expected = streamed.indexed(), list(streamed)
    (path,) = [each for each in indexes.iterdir() if not each.suffix]
    changes = [lambda data, at=at: flipped(data, at % len(data)) for at in (9, -1, -6, -20)]
    for count, change in enumerate([*changes, lambda data: data[:-3], lambda _: b"", lambda _: bytes(64)], 2):
        altered(path, change)
        assert list(earlier) == list(streamed.indexed()) == expected and len(scans) == count


def test_a_changed_file_is_indexed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(offset_index, "_TICK_SECONDS", 0.02)
    path = written(tmp_path / "a.txt", b"a\nbbb\n")
    before, indexed = path.stat(), TextLineDataset(path).indexed()
    os.utime(written(path, b"aaa\nb\n"), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(indexed) == list(TextLineDataset(path).indexed()) == ["aaa", "b"]
    written(path, b"a\nb\nc\n")
    assert list(TextLineDataset(path).indexed()) == ["a", "b", "c"]
    with pytest.raises(ValueError, match=r"a\.txt has changed"):
        list(indexed.ignore_errors())


def test_a_file_that_changes_during_an_epoch(tmp_path):
    path = tfrecord(tmp_path / "a", RECORDS * 50)
    options = infeed.Options(cpu_budget=1)
    with block_sizes(1):
        rows = iter(TFRecordDataset(path).indexed().with_options(options))
        next(rows)
        altered(path, lambda data: flipped(data, 250))
        assert outcomes(rows, 30).count(infeed.DataLossError) == 1
        altered(path, lambda data: data[:-1])
        with pytest.raises(ValueError, match="has changed"):
            list(rows)


def test_an_error_names_its_file_and_place(tmp_path):
    paths = [*lines(tmp_path, [2]), written(tmp_path / "bad.txt", b"good\n\xff\n")]
    with pytest.raises(infeed.DataLossError) as caught:
        list(TextLineDataset(paths).shuffle())
    assert "bad.txt" in message(caught.value) and "record 1, byte offset 5" in message(caught.value)


@pytest.mark.parametrize("fault", ["no folder", "full"])
def test_without_a_place_to_save_it_the_index_stays_in_memory(fault, tmp_path, indexes, scans, monkeypatch):
    class Full(io.FileIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "full":
        monkeypatch.setattr(offset_index, "open", Full, raising=False)
    else:
        written(indexes.parent, b"a file")
    streamed = TextLineDataset(lines(tmp_path, [5]))
    assert list(streamed.indexed()) == list(streamed)
    scans.clear()
    assert len(streamed.indexed()) == 5 and not scans
    assert not list(tmp_path.rglob("*.partial"))


def test_processes_share_the_scanning(tmp_path):
    paths = lines(tmp_path, [50] * 12)
    source = """
        import json, sys
        import infeed
        from infeed.formats.text.reader import TextFile

        scanned, scan = [], TextFile.scan
        TextFile.scan = lambda self: (scanned.append(self.file.path), scan(self))[1]
        print(flush=True)
        sys.stdin.readline()
        print(json.dumps([list(infeed.TextLineDataset(sys.argv[1:]).indexed()), scanned]))
    """
    children = [start_script(source, *paths, stdin=-1) for _ in range(2)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write("\n"), child.stdin.flush()
    results = [json.loads(child.communicate()[0]) for child in children]
    assert [rows for rows, _ in results] == [list(TextLineDataset(paths))] * 2
    assert sorted(path for _, scanned in results for path in scanned) == paths


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_long_scan_shows_its_progress_on_a_terminal(is_terminal, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    TextLineDataset(lines(tmp_path, [5])).indexed()
    assert ("infeed: indexing" in capsys.readouterr().err) == is_terminal


def test_array_record_damage(tmp_path):
    records = [bytes([number]) * 200 for number in range(50)]
    path = altered(array_record(tmp_path / "a", records, "uncompressed"), lambda data: flipped(data, 5000))
    found = outcomes(iter(infeed.ArrayRecordDataset(path)))
    assert [row for row, record in zip(found, records, strict=True) if row != record] == [infeed.DataLossError]
    with pytest.raises(infeed.DataLossError, match="not a whole ArrayRecord file"):
        infeed.ArrayRecordDataset(altered(path, lambda data: data[:-70_000]))


def test_array_record_files_in_an_interleave_and_in_pieces(tmp_path):
    paths = [array_record(tmp_path / name, RECORDS, "group_size:3") for name in "ab"]
    names = Dataset.list_files(paths, False)
    assert (
        list(infeed.ArrayRecordDataset(names))
        == list(infeed.ArrayRecordDataset(names).indexed())
        == RECORDS * 2
    )
    assert sorted(names.interleave(infeed.ArrayRecordDataset).shuffle()) == sorted(RECORDS * 2)
    pieces = infeed.ArrayRecordDataset(paths).plan.sources[0].pieces(3)
    assert (
        len(pieces) == 3 and [row for each in pieces for row in infeed.dataset.dataset.derived(each)] == RECORDS
    )


def test_a_folder_prepared_as_array_record(tmp_path):
    numbered(tmp_path, [4, 5], fileFormat="array_record")
    for path in list(tmp_path.glob("*tfrecord*")):
        array_record(path.with_name(path.name.replace("tfrecord", "array_record")), list(TFRecordDataset(path)))
        path.unlink()
    dataset = infeed.TfdsDataset(tmp_path, "train[1:7]")
    assert [row["id"] for row in dataset] == [row["id"] for row in dataset.indexed()] == [1, 2, 3, 4, 5, 6]
    assert sorted(row["id"] for row in dataset.shuffle()) == [1, 2, 3, 4, 5, 6]
