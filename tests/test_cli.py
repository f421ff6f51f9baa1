import bz2
import gzip
import io
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faulty_server import Server
from helpers import TESTS
from wire_format import entry, feature, field, steps

import infeed
from infeed.cli import demo, main

NASTY = "\x1b]0;x\x07\x9b[red]'\"\\:smile:[/b]"


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        assert main(["inspect", "--json", *map(str, arguments)]) == status
        result = json.loads(capsys.readouterr().out)
        assert result["ok"] == (status == 0)
        return result["datasets"]

    return run


def printed_dataset(report):
    """The dataset that the printed Python builds."""
    exec(report["python"], scope := {"print": lambda _: None})
    return scope["dataset"]


def types(report):
    return {each["name"]: " ".join(each["types"]) for each in report["fields"]}


def write_records(path, records, compression=None):
    with infeed.TFRecordWriter(path, compression) as writer:
        for record in records:
            writer.write(record)
    return path


def tar_of(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, data in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


def test_version(tmp_path):
    command = [sys.executable, "-m", "infeed", "--version"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == f"infeed {infeed.__version__}\n"


def test_a_closed_pipe_gives_no_traceback():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "infeed", "inspect", "--json", __file__]
    with open(writer, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE).stderr == b""


def test_demo(capsys):
    assert main(["demo", "--rows", "1027"]) == 0
    output = capsys.readouterr().out
    assert output.count("Each of the 1,027 rows arrived once") == 2
    for part in ("interleave(", "padded_batch(", "rebatch(", "Sharding: DATA", "worker 1, device 1", "rows/s"):
        assert part in output


def test_demo_fails_when_rows_are_lost_repeated_or_altered(capsys, monkeypatch):
    def faulty(dataset):
        first, _, *others = multi_device(dataset)
        others[0].batch["tokens"][0, 0] += 1
        return iter([first, first, *others])

    multi_device = demo._multi_device
    monkeypatch.setattr(demo, "_multi_device", faulty)
    assert main(["demo", "--rows", "600"]) == 1
    assert "FAILED: 256 rows were lost, 256 rows were repeated, 1 rows were altered" in capsys.readouterr().out


def test_examples(tmp_path, inspect):
    rows = [{"id": n, "tokens": np.arange(n + 1), "text": "ab" * n, "xy": [0.1, 2]} for n in range(100)]
    rows[70]["rare"] = 1
    write_records(tmp_path / "a.tfrecord", map(infeed.encode_example, rows[:40]))
    write_records(tmp_path / "b.tfrecord.gz", map(infeed.encode_example, rows[40:]))
    (report,) = inspect(tmp_path / "*", "--rows", 2)
    assert (report["format"], report["records"], report["rows"]) == ("tfrecord", "Example", 100)
    assert [file["rows"] for file in report["files"]] == [40, 60]
    assert types(report) == {
        "id": "int64",
        "rare": "int64[]",
        "text": "bytes",
        "tokens": "int64[]",
        "xy": "float32[]",
    }
    lengths = {each["name"]: each["lengths"] for each in report["fields"]}
    expected = {"min": 1, "median": 50, "p90": 90, "p99": 99, "max": 100, "mean": 50.5}
    assert lengths["tokens"] == {**expected, "bin_width": 10, "bins": [10] * 10}
    assert (lengths["id"], lengths["text"]["max"]) == (None, 198)
    assert report["first_rows"][1:] == [
        {"id": 1, "rare": [], "text": "b'ab'", "tokens": [0, 1], "xy": [0.1, 2]}
    ]
    dataset = printed_dataset(report)
    assert [row["id"] for row in dataset] == list(range(100))
    assert dataset.element_spec["xy"] == infeed.TensorSpec((2,), "float32")


def test_sequence_examples(tmp_path, inspect):
    def record(n):
        pairs, words = (
            steps(*[feature("int64", [n, n])] * n),
            steps(*[feature("bytes", [b"w"] * k) for k in (1, 2)]),
        )
        return field(1, entry("id", feature("int64", [n]))) + field(
            2, entry("pairs", pairs), entry("words", words)
        )

    (report,) = inspect(write_records(tmp_path / "a.tfrecord", map(record, (1, 3))))
    assert report["records"] == "SequenceExample"
    assert types(report)["sequences.pairs"] == "int64[][]"
    assert report["first_rows"][0] == [{"id": 1}, {"pairs": [[1, 1]], "words": [["b'w'"], ["b'w'", "b'w'"]]}]
    assert [lists["pairs"].shape for _, lists in printed_dataset(report)] == [(1, 2), (3, 2)]


def test_format_and_compression_are_told_from_contents(tmp_path, inspect):
    write_records(tmp_path / "a", [b"\xff raw", b"records"], "GZIP")
    (tmp_path / "b").write_bytes(tar_of({"1.txt": b"x"}))
    (tmp_path / "c").write_bytes(bz2.compress(b"some\ntext\n"))
    reports = inspect(tmp_path / "*")
    assert [(each["format"], each["records"], each["options"]) for each in reports] == [
        ("tfrecord", None, {"compression_type": "GZIP"}),
        ("tar", None, {}),
        ("text", None, {"compression_type": "BZ2"}),
    ]
    assert [len(list(printed_dataset(each))) for each in reports] == [2, 1, 2]
    assert inspect(tmp_path / "c", "--format", "csv")[0]["first_rows"] == [{"some": "text"}]


def table_files():
    pq.write_table(pa.table({"n": [1, None], "s": [{"v": [1.5]}, {"v": [np.nan, 2]}]}), buffer := io.BytesIO())
    return {
        "a.parquet": (buffer.getvalue(), {"n": "int64", "s.v": "float64[]"}),
        "a.CSV.gz": (gzip.compress(b"n;s\n1;x\n;y\n"), {"n": "int64", "s": "str"}),
        "a.jsonl": (b'{"n": 1, "s": ["x"]}\n{"s": []}\n', {"n": "int64", "s": "list", "s[]": "str"}),
        "a.tar": (
            tar_of({"1.n": b"1", "1.s": b"", "2.s": b"y"}),
            {"__key__": "str", "n": "bytes", "s": "bytes"},
        ),
    }


@pytest.mark.parametrize("name", table_files())
def test_tables_and_archives_near_and_far(tmp_path, inspect, name):
    data, expected = table_files()[name]
    (tmp_path / name).write_bytes(data)
    with Server() as server:
        for path in (tmp_path / name, server.put(name, data)):
            (report,) = inspect(path)
            assert (report["rows"], types(report)) == (2, expected)
            assert [each["missing"] for each in report["fields"] if each["name"] == "n"] == [1]
            assert len(list(printed_dataset(report))) == 2
        (report,) = inspect(server.put(name, data[: len(data) // 8 + 1]) + "?key=hush", status=1)
    assert "hush" not in json.dumps(report)
    assert "sys.argv[1]" in report["python"]


def test_a_tfds_folder(inspect):
    folder = TESTS / "tfds" / "made_up"
    splits = json.loads((folder / "dataset_info.json").read_text())["splits"]
    reports = inspect(folder)
    expected = {split["name"]: sum(map(int, split["shardLengths"])) for split in splits}
    assert {report["options"]["split"]: report["rows"] for report in reports} == expected
    assert [len(printed_dataset(report)) for report in reports] == list(expected.values())


def test_damage_is_found_and_the_other_files_are_still_checked(tmp_path, inspect):
    records = [infeed.encode_example({"id": 1})] * 10
    path = write_records(tmp_path / "a.tfrecord", records)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    write_records(tmp_path / "b.tfrecord", [*records, infeed.encode_example({"id": "text"})])
    (report,) = inspect(tmp_path / "*", status=1)
    assert (report["rows"], report["problem_count"]) == (19, 2)
    assert "a.tfrecord: the record's checksum is wrong (at record 9" in report["problems"][0]
    assert "record 10 of" in report["problems"][1]
    assert inspect(tmp_path / "absent", status=2) == []


def test_names_and_contents_stay_text(tmp_path, inspect, capsys, monkeypatch):
    name = NASTY.replace("/", "") + "\n\udcff"
    path = write_records(tmp_path / f"{name}.tfrecord", [infeed.encode_example({NASTY: NASTY})])
    (tmp_path / f"{name}.jsonl").write_text(json.dumps({NASTY: NASTY}) + f"\n{NASTY}\n")
    assert list(printed_dataset(inspect(path)[0])) == [{NASTY: NASTY.encode()}]
    monkeypatch.setenv("COLUMNS", "400")
    assert main(["inspect", str(tmp_path / "*")]) == 1
    assert main(["inspect", str(tmp_path / NASTY)]) == 2
    output = "".join(capsys.readouterr())
    assert output.replace("\n", "").isprintable()
    assert "\\x1b]0;x\\x07\\x9b[red]'\"\\:smile:[/b]  " in output
