"""TFRecord files, text files, and Examples."""

import codecs
import gzip
import struct

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, outcomes, run_script

import infeed
from infeed import DataLossError, Dataset, FixedLenFeature, TextLineDataset, TFRecordDataset, VarLenFeature

RECORDS = [bytes([n]) * (3 * n) for n in range(8)]
ENDS = np.cumsum([16 + len(record) for record in RECORDS])


def write(path, records=RECORDS, compression=None):
    with infeed.TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def test_damage_anywhere_gives_the_good_records_and_then_its_place(tmp_path):
    data, path = write(tmp_path / "whole").read_bytes(), tmp_path / "damaged"
    for at in range(len(data)):
        good = int(ENDS.searchsorted(at, "right"))
        offset = [0, *ENDS][good]
        for damaged in [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]] + [data[:at]] * int(at != offset):
            path.write_bytes(damaged)
            found = []
            with pytest.raises(DataLossError, match=f"damaged.*record {good}, byte offset {offset}"):
                found.extend(TFRecordDataset(path))
            assert found == RECORDS[:good]


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_a_compressed_file_cut_anywhere_is_an_error(tmp_path, compression):
    data, path = write(tmp_path / "whole", compression=compression).read_bytes(), tmp_path / "cut"
    for at in range(1, len(data)):
        path.write_bytes(data[:at])
        *found, last = outcomes(iter(TFRecordDataset(path, compression)))
        assert last is DataLossError and found == RECORDS[: len(found)]
    assert found == RECORDS
    with pytest.raises(DataLossError, match=f"compression_type='{compression}'"):
        list(TFRecordDataset(tmp_path / "whole"))


@pytest.mark.parametrize("length", [2**31 - 2, 2**40, 2**63 + 5])
@pytest.mark.parametrize("name", ["plain", "packed.gz"])
def test_a_huge_length_with_a_right_checksum_allocates_nothing(tmp_path, length, name):
    header = struct.pack("<Q", length)
    # A record's payload checksum is that of the same bytes as a header.
    data = header + write(tmp_path / "header", [header]).read_bytes()[-4:] + bytes(100_000)
    (tmp_path / name).write_bytes(gzip.compress(data) if "gz" in name else data)
    with pytest.raises(DataLossError, match="ends inside a record" if length < 2**31 else "limit"):
        list(TFRecordDataset(tmp_path / name))


def test_records_larger_than_a_read(tmp_path):
    records = [np.random.default_rng(0).bytes(size) for size in (3 << 20, 5, 1 << 20)]
    for name in ("plain", "packed.GZ"):
        assert list(TFRecordDataset(write(tmp_path / name, records))) == records


def test_the_checksum_is_the_same_without_the_cpus_instruction(tmp_path):
    script = "import sys, infeed; print(sum(map(len, infeed.TFRecordDataset(sys.argv[1]))))"
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    assert int(run_script(script, write(tmp_path / "file"), env=generic)) == sum(map(len, RECORDS))


def test_a_damaged_file_spares_the_next_and_no_shard_misses_it(tmp_path):
    paths = [write(tmp_path / name) for name in "ab"]
    paths[0].write_bytes(paths[0].read_bytes()[:40])
    assert list(TFRecordDataset(paths).ignore_errors(False)) == RECORDS[:2] + RECORDS
    assert all(DataLossError in outcomes(iter(TFRecordDataset(paths).shard(3, index))) for index in range(3))
    assert_resumes_everywhere(lambda: TFRecordDataset(paths))


def test_paths_in_every_form(tmp_path):
    paths = [write(tmp_path / name, [name.encode()]) for name in ("b [1].rec", "é a.rec")]
    for given in (paths, tmp_path / "*.rec", Dataset.from_tensor_slices([str(path) for path in paths])):
        assert list(TFRecordDataset(given)) == [path.name.encode() for path in paths]
    assert list(Dataset.list_files([tmp_path / "*", paths[1]], shuffle=False)) == [str(path) for path in paths]
    with pytest.raises(FileNotFoundError, match="nothing"):
        Dataset.list_files(tmp_path / "nothing*")


def test_num_parallel_reads_takes_a_record_from_each_file_in_turn(tmp_path):
    paths = [write(tmp_path / name, [name.encode()] * 2) for name in "ab"]
    assert list(TFRecordDataset(paths, num_parallel_reads=2)) == [b"a", b"b"] * 2


@pytest.mark.parametrize(
    ("features", "text"),
    [
        ({"b": FixedLenFeature((), "int64")}, "'b' is missing"),
        ({"a": VarLenFeature("float32")}, "'a' holds int64 values, not float32"),
        ({"a": FixedLenFeature((3,), "int64")}, r"'a' has 2 values, but its shape is \(3,\)"),
    ],
)
def test_a_bad_feature_is_named_with_its_file_and_record(tmp_path, features, text):
    dataset = TFRecordDataset(write(tmp_path / "train", [infeed.encode_example({"a": [1, 2]})] * 4)).skip(3)
    with pytest.raises(ValueError, match=f"{text}.*record 3 of .*train"):
        list(dataset.parse_example(features))


def test_integers_of_every_width_round_trip():
    rng = np.random.default_rng(0)
    rows = [
        rng.integers(0, 2**63, size) >> rng.integers(top, 64, size) for top in (0, 7, 40) for size in range(150)
    ]
    rows += [row * rng.choice([1, 1, 1, -1], len(row)) for row in rows]
    scalars = [(1 << bits) - 1 for bits in range(64)] + [-1]
    examples = [{"one": scalars[n % 65], "many": row, "last": np.float32(n)} for n, row in enumerate(rows)]
    features = {
        "many": VarLenFeature("int64"),
        "one": FixedLenFeature((), "int64"),
        "last": FixedLenFeature((), "f4"),
    }
    parsed = Dataset.from_tensor_slices(list(map(infeed.encode_example, examples))).parse_example(features)
    for found, example in zip(parsed, examples, strict=True):
        assert all(np.array_equal(found[key], example[key]) for key in features)


def test_encode_example_refuses_what_it_would_change():
    for value in (2**63, np.array([2**63], "uint64"), 1e300, [None]):
        with pytest.raises((ValueError, TypeError), match="'key'"):
            infeed.encode_example({"key": value})


LINES = ["first", "", "é€😀", "a\u2028b\x0c", "last"]


@pytest.mark.parametrize("read_bytes", [1, 3, 1000])
@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        ("\n".join(LINES).encode(), "utf-8"),
        (codecs.BOM_UTF8 + "\r\n".join([*LINES, ""]).encode(), "utf-8"),
        ("\r".join([*LINES, ""]).encode(), "utf-8"),
        (codecs.BOM_UTF16_BE + "\r\n".join(LINES).encode("utf-16-be"), "utf-16"),
    ],
    ids=["no last newline", "BOM and CRLF", "CR", "UTF-16"],
)
def test_text_as_people_save_it(tmp_path, data, encoding, read_bytes):
    (tmp_path / "a.txt").write_bytes(data)
    (tmp_path / "b.TXT.GZ").write_bytes(gzip.compress(data))
    with block_sizes(100, read_bytes):
        assert list(TextLineDataset(tmp_path / "*", encoding)) == LINES * 2
        assert_resumes_everywhere(lambda: TextLineDataset(tmp_path / "*", encoding))


def test_a_line_in_another_encoding_fails_alone(tmp_path):
    (tmp_path / "a.txt").write_bytes("one\ncafé\nthree".encode("latin-1"))
    assert outcomes(iter(TextLineDataset(tmp_path / "a.txt"))) == ["one", DataLossError, "three"]
    with pytest.raises(DataLossError, match=r"a\.txt: line 2 is not utf-8 text: pass encoding="):
        list(TextLineDataset(tmp_path / "a.txt"))


def test_many_records_of_any_size_come_back_as_they_were_written(tmp_path):
    records = [bytes([n % 256]) * (n % 7) ** 3 for n in range(1000)]
    dataset = TFRecordDataset(write(tmp_path / "a", records))
    assert list(dataset) == list(next(iter(dataset.batch(1000)))) == records
    assert sorted(dataset.shuffle(seed=0)) == sorted(records)
