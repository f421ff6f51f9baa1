import gzip
import json
import random

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, outcomes, plain

import infeed
from infeed import DataLossError, JsonlDataset
from infeed.extend.testing import Case, Contract
from infeed.formats.common import decoding, table
from infeed.formats.jsonl import parsing
from infeed.formats.jsonl.reader import JsonlFile
from infeed.io.paths import find_files


def write(path, *values):
    path.write_bytes(b"".join((v if isinstance(v, bytes) else json.dumps(v).encode()) + b"\n" for v in values))
    return path


def given(*arguments, **options):
    """The rows as a function gets them, in a form that tells 3 from 3.0."""
    return outcomes(iter(JsonlDataset(*arguments, **options).map(repr)))


def read(*arguments, **options):
    """The rows, which are the same however the file is cut into chunks, and whichever parser reads them."""

    def views():
        dataset = JsonlDataset(*arguments, **options)
        return outcomes(iter(dataset)), given(*arguments, **options), outcomes(iter(dataset.batch(1)))

    found = views()
    with block_sizes(1, read_bytes=4):
        assert views() == found
    with pytest.MonkeyPatch.context() as patch:
        for parser in "rows_by_arrow", "objects_by_msgspec":
            patch.setattr(parsing, parser, lambda *_: None)
            assert views() == found
    return found[0]


class TestContract(Contract):
    @pytest.fixture(params=[1, 2], ids=["one file", "two files"])
    def case(self, request, tmp_path):
        lines = [{"n": n, "text": f"é{n}", "tokens": list(range(n)), "meta": {"x": n / 2}} for n in range(4)]
        paths = [write(tmp_path / "a.jsonl", *lines), tmp_path / "b.JSONL.GZ"][: request.param]
        saved = b"\xef\xbb\xbf" + paths[0].read_bytes().replace(b"\n", b"\r\n \r\n").strip()
        (tmp_path / "b.JSONL.GZ").write_bytes(gzip.compress(saved))
        rows = [
            {"n": np.int64(n), "text": f"é{n}", "tokens": list(range(n)), "meta": {"x": np.float64(n / 2)}}
            for n in range(4)
        ]
        return Case(
            lambda _: JsonlDataset(paths), lambda _: rows * len(paths), is_source=True, has_length=False
        )


@pytest.mark.parametrize(
    "values",
    [
        [1, None, 2**53 + 1],
        [1, 2.5, 2.0, 2**53 + 1],
        [1, 2**64 - 1],
        [-1, 2**70 + 1],
        [1, "1", True],
        ["2024-01-02", "007", "\udc00"],
        [[], [1], [0.5], [2.0, 3]],
        [[], [0.5], [2.0]],
        [[1, None], [None], [2]],
        [[True, 2], [0.5, 2**53 + 1]],
        [[[1], [2]], [[1], []], [], [[]]],
        [["a"], []],
        [{"a": 1}, {"b": "x"}, None],
        [[{"a": 1}, {"b": 2.5, "a": 3}], [{"b": 3}]],
    ],
    ids=range(14),
)
def test_values_are_as_json_gives_them(tmp_path, values):
    lines = [{"n": -7, "x": value, "text": '\\"1\\'} for value in values]
    path = write(tmp_path / "a.jsonl", *lines)
    read(path)
    assert given(path) == list(map(repr, lines))
    assert given(path, ["x"]) == [repr({"x": value}) for value in values]


def test_lists_and_numbers_batch_as_arrays(tmp_path):
    path = write(tmp_path / "a.jsonl", {"x": 1, "ids": [1, 2]}, {"x": 2.5, "ids": [3]})
    (batch,) = JsonlDataset(path).padded_batch(2)
    assert plain(batch) == plain({"x": np.array([1, 2.5]), "ids": np.array([[1, 2], [3, 0]])})


def random_maker(rng, depth=0):
    scalars = [[0, -3, 2**62], [1, 0.25, 1e300, 2**60 + 1], [0, 2**63], ["", "é\n"], [True, False], [None]]
    form, choices = rng.randrange(3) if depth < 3 else 0, rng.choice(scalars)
    inner = [random_maker(rng, depth + 1) for _ in range(form)]

    def make():
        if rng.random() < 0.1:
            return None if rng.random() < 0.8 else rng.choice([*rng.choice(scalars), [], {}])
        if form == 1:
            return [inner[0]() for _ in range(rng.randrange(3))]
        return {key: each() for key, each in zip("ab", inner, strict=True)} if form else rng.choice(choices)

    return make


@pytest.mark.parametrize("seed", range(30))
def test_random_values_come_back_exactly(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 3)
    make = random_maker(random.Random(seed))
    lines = [{"x": make()} for _ in range(12)]
    path = write(tmp_path / "a.jsonl", *lines)
    read(path)
    assert given(path) == list(map(repr, lines))


USUAL = {
    "n": -(2**63),
    "x": [0.1 + 0.2, -1e-7, 3],
    'é "key"': {"b": True, "none": None, "turns": [{"say": 'a\0\n\\/"é日😀' + "long " * 9}, {"say": ""}]},
}


@pytest.mark.parametrize("options", [{}, {"ensure_ascii": False, "separators": (" ,\t", " : ")}])
def test_usual_lines_need_no_python_for_each(tmp_path, monkeypatch, options):
    lines = [json.dumps(each, **options).encode() for each in (USUAL, dict(reversed(USUAL.items())))]
    path = write(tmp_path / "a.jsonl", *lines)
    rows = read(path)
    monkeypatch.delattr(JsonlFile, "_by_line")
    assert outcomes(iter(JsonlDataset(path))) == rows == [rows[0]] * 2
    assert next(iter(JsonlDataset(path)))['é "key"'] == USUAL['é "key"']
    assert list(JsonlDataset(path, ["n"])) == [{"n": USUAL["n"]}] * 2


FLAT = {"n": -(2**63), "x": [0.1 + 0.2, -1e-7, 3.0], "y": 2.0, "b": True, 'é "key"': 'a\0\n\\/"é😀'}


def test_arrow_reads_flat_lines_with_whole_floats(tmp_path, monkeypatch):
    monkeypatch.delattr(parsing, "objects_by_msgspec")
    assert given(write(tmp_path / "a.jsonl", FLAT, FLAT)) == [repr(FLAT)] * 2


@pytest.mark.parametrize(("usual", "columns"), [(USUAL, None), (FLAT, None), (FLAT, ["n"])])
def test_altered_lines_are_read_as_json_reads_them(tmp_path, monkeypatch, usual, columns):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 1)
    rng, line = random.Random(0), json.dumps(usual).encode()
    pieces = [b"", b"\\ud800", b'"n": 1,', *(bytes([byte]) for byte in b'{}[],:"\\0-.en \x01\xff')]
    odd = [b'{"x": [%s]}' % word for word in (b"-0", b"Infinity", b"-NaN", b"nul")]
    altered = [line[:at] + rng.choice(pieces) + line[at + gone :] for at in range(len(line)) for gone in (0, 1)]
    read(write(tmp_path / "a.jsonl", line, *altered, *odd), columns)


@pytest.mark.parametrize("fills", [{}, {"text": "none"}])
def test_rows_are_whole_wherever_arrow_cuts_a_chunk(tmp_path, monkeypatch, fills):
    monkeypatch.delattr(parsing, "objects_by_msgspec")
    lines = [
        {"text": "é" * (n % 30) + "." if n % 5 else None, "words": [str(n)] if n % 70 else None}
        for n in range(200)
    ]
    path = write(tmp_path / "a.jsonl", *lines)
    monkeypatch.delattr(JsonlFile, "_by_line")
    with block_sizes(100, read_bytes=2000):
        rows = list(JsonlDataset(path, fill_nulls=fills))
    assert rows == [line if line["text"] else line | fills for line in lines]


def test_fields_that_only_some_lines_have(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 2)
    path = write(tmp_path / "a.jsonl", {"a": "x"}, {"b": "y"}, {"a": "z", "late": {"c": "w"}})
    late = {"a": "z", "b": None, "late": {"c": "w"}}
    assert read(path) == [{"a": "x", "b": None}, {"a": None, "b": "y"}, late]
    assert read(path, ["late"]) == [{"late": None}, {"late": None}, {"late": {"c": "w"}}]
    assert read(path, ["b"], fill_nulls={"b": "?"}) == [{"b": "?"}, {"b": "y"}, {"b": "?"}]
    assert next(iter(JsonlDataset(path).batch(2)))["b"].tolist() == [None, "y"]


ONE_TABLE = plain([{"x": np.int64(1), "y": None}, {"x": np.float64(2.5), "y": "b"}])


def two_files(folder):
    return [write(folder / "a.jsonl", {"x": 1}), write(folder / "b.jsonl", {"y": "b", "x": 2.5})]


def test_a_list_of_files_is_one_table(tmp_path):
    assert read(two_files(tmp_path)) == ONE_TABLE


def test_files_opened_one_at_a_time_are_one_table(tmp_path):
    names = infeed.Dataset.list_files(two_files(tmp_path), shuffle=False)
    assert outcomes(iter(names.interleave(JsonlDataset))) == ONE_TABLE


def test_a_column_that_no_line_has_is_never_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 1)
    paths = [write(tmp_path / "a.jsonl", {"a": "é"}, {"a": "lable"}), write(tmp_path / "b.jsonl", {"é": "x"})]
    assert list(JsonlDataset(paths, ["é"])) == [{"é": None}, {"é": None}, {"é": "x"}]
    with pytest.raises(ValueError, match="columns names 'lable'"):
        list(JsonlDataset(paths, ["a", "lable"]).ignore_errors())


def test_an_object_that_some_lines_lack(tmp_path):
    path = write(tmp_path / "a.jsonl", {"text": "a", "meta": {"url": "x"}}, {"text": "b"})
    with pytest.raises(ValueError, match="fill_nulls="):
        list(JsonlDataset(path).batch(2))
    (batch,) = JsonlDataset(path, fill_nulls={"meta": {"url": ""}}).batch(2)
    assert batch["meta"]["url"].tolist() == ["x", ""]


ITEMS = [{"say": 'a, "]" \\', "more": [{"b": "}"}]}, {"say": "\n", "more": []}, {"say": "é", "more": None}]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_file_that_is_one_array(tmp_path, indent):
    text = "\ufeff\n" + json.dumps(ITEMS, indent=indent).replace("\n", "\r\n") + "\n"
    paths = [write(tmp_path / "a.json", text.encode()), write(tmp_path / "b.json", b"[ ]")]
    assert read(paths) == ITEMS
    with block_sizes(1, read_bytes=4):
        assert_resumes_everywhere(lambda: JsonlDataset(paths))
    assert len(JsonlFile(file=find_files(paths[0])[0]).pieces(4)) == 1


def test_faults_in_an_array(tmp_path):
    path, text = tmp_path / "a.json", json.dumps(ITEMS, indent=1).encode()
    for cut in range(8, len(text), 7):
        path.write_bytes(text[:cut])
        *rows, last = outcomes(iter(JsonlDataset(path)))
        assert (rows, last) == (ITEMS[: len(rows)], DataLossError)
    assert read(write(path, b'[{"a": "x"},', b'{"a" 1}, 7,', b'{"a": "y"}]')) == [
        {"a": "x"},
        DataLossError,
        DataLossError,
        {"a": "y"},
    ]
    with pytest.raises(DataLossError, match="line 2 is not one whole"):
        list(JsonlDataset(path))


@pytest.mark.parametrize("content", [b'[{"a": 1}]\n[{"a": 2}]', b'{\n "rows": [\n  {"a": 1}\n ]\n}'])
def test_other_json_is_never_skipped(tmp_path, content):
    with pytest.raises(ValueError, match="JSON array"):
        list(JsonlDataset(write(tmp_path / "a.json", content)).ignore_errors())


def test_objects_used_as_maps_are_not_filled_in(tmp_path):
    lines = [{"counts": {f"word{n}": "x"}} for n in range(300)]
    assert list(JsonlDataset(write(tmp_path / "a.jsonl", *lines))) == lines


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"a": "x"', "is not one whole JSON object"),
        (b'{"a": "x"}{"a": "x"}', "is not one whole JSON object"),
        (b'[{"a": "x"}]', "holds a JSON array"),
        (b"null", "holds a JSON scalar"),
        (b'{"a": "caf\xe9"}', "is not utf-8 text: pass encoding="),
        (b'{"a": ' + b"[" * 100 + b"]" * 100 + b"}", "nests deeper than the limit of 100"),
        (b'{"a": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nests deeper than the limit of 100"),
    ],
    ids=range(7),
)
def test_a_bad_line_is_one_poison_row(tmp_path, line, reason):
    path = write(tmp_path / "a.jsonl", {"a": "x"}, b"", line, {"a": "y"})
    assert read(path) == [{"a": "x"}, DataLossError, {"a": "y"}]
    with pytest.raises(DataLossError, match=rf"a\.jsonl: line 3 {reason}"):
        list(JsonlDataset(path))


def test_nesting_up_to_the_limit_is_read(tmp_path):
    line = b'{"a": ' + b'[{"b": ' * 49 + b"[1]" + b"}]" * 49 + b"}"
    assert list(JsonlDataset(write(tmp_path / "a.jsonl", line))) == [json.loads(line)]


def test_the_limit_on_a_line(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_LINE", 100)
    path = write(tmp_path / "a.jsonl", {"a": "x" * 91}, {"a": "x" * 200})
    assert read(path) == [{"a": "x" * 91}, DataLossError]


def test_another_encoding(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": "é€"}\n', "cp1252")
    assert read(tmp_path / "a.jsonl", encoding="cp1252") == [{"a": "é€"}]


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_long_lines_among_short_ones(tmp_path, end):
    texts = ["x" * size for size in (0, 1011, 1012, 1013, 300_000, 1, 70_000, 2048, 600_000, 5)]
    (path := tmp_path / "a.jsonl").write_bytes(end.join(json.dumps({"t": text}).encode() for text in texts))
    assert [row["t"] for row in JsonlDataset(path)] == texts
