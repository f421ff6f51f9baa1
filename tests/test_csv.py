import csv
import gzip
import io
import random

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, message, outcomes, plain

import infeed
from infeed import CsvDataset, DataLossError, TensorSpec
from infeed.extend.testing import Case, Contract
from infeed.formats.common import decoding, table

CLEAN = "id,name,price\n1,Zoë,1.5\n2,b c,2\n3,d,-7.25\n"
ROWS = [
    {"id": np.int64(n), "name": name, "price": np.float64(price)}
    for n, name, price in [(1, "Zoë", 1.5), (2, "b c", 2), (3, "d", -7.25)]
]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="a.csv"):
        data = content.encode() if isinstance(content, str) else content
        (tmp_path / name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
        return tmp_path / name

    return save


def read(*arguments, **options):
    """The rows, which are the same however the file is cut into chunks."""
    rows = outcomes(iter(CsvDataset(*arguments, **options)))
    with block_sizes(1, read_bytes=1):
        assert outcomes(iter(CsvDataset(*arguments, **options))) == rows
    return rows


def column(name, values):
    return [value if value is DataLossError else plain({name: value}) for value in values]


def error_of(*arguments, **options):
    with pytest.raises((ValueError, DataLossError)) as caught:
        list(CsvDataset(*arguments, **options))
    return message(caught.value)


class TestContract(Contract):
    @pytest.fixture(params=["one file", "two files"])
    def case(self, request, saved):
        paths = [saved(CLEAN.replace("b c", '"b c"'))]
        if request.param == "two files":
            paths.append(saved("\ufeff" + CLEAN.replace("\n", "\r\n"), "b.CSV.GZ"))
        return Case(lambda _: CsvDataset(paths), lambda _: ROWS * len(paths), is_source=True, has_length=False)


AS_SAVED = {
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN[:-1],
    "blank rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n,,",
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "title": "Prices\n" + CLEAN,
    "title with a comma": "Prices, 2024\n\n" + CLEAN.replace(",", ";"),
    "title from a spreadsheet": "Prices,,\n,,\n" + CLEAN,
    "export details": "Exported:,today\nBy:,me\n\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "all quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", ", ").replace("b c", '"b c"'),
    "spaces in the header": CLEAN.replace("id,name", "id ,name "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
}


@pytest.mark.parametrize("form", AS_SAVED)
def test_files_as_people_save_them(saved, form):
    assert read([saved(AS_SAVED[form]), saved(AS_SAVED[form], "b (é) [1].CSV.gz")]) == plain(ROWS * 2)


@pytest.mark.parametrize("delimiter", ",;\t")
def test_text_comes_back_as_it_was_written(saved, delimiter):
    rng, buffer = random.Random(0), io.StringIO()
    pieces = ['"', ",", ";", "\t", "\n", "\r\n", "\r", " ", "é", "\0", "\ufeff", "\\", "0", "NA", "a long word"]
    rows = [{key: "".join(rng.choices(pieces, k=rng.randrange(6))) for key in "ab"} for _ in range(120)]
    writer = csv.DictWriter(buffer, "abc", "x", delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    assert read(saved(buffer.getvalue()), ["a", "b"], str) == rows


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ("1 -2 NA", [np.int64(1), np.int64(-2), None]),
        ("1 2.5 1e3 inf", [np.float64(each) for each in (1, 2.5, 1000, np.inf)]),
        ("12345 08123", ["12345", "08123"]),
        ("1 9007199254740993", [np.int64(1), np.int64(2**53 + 1)]),
        (f"1 {2**64 - 1}", [np.uint64(1), np.uint64(2**64 - 1)]),
        (f"1 {2**70 + 1}", [np.int64(1), 2**70 + 1]),
        ("0.5 9007199254740993", [np.float64(0.5), np.int64(2**53 + 1)]),
        ("true FALSE tRue", [np.True_, np.False_, np.True_]),
        ("US NA 7", ["US", "NA", "7"]),
        ("2024-01-02 01/02/2024", ["2024-01-02", "01/02/2024"]),
        ("0x1F 0x20", ["0x1F", "0x20"]),
    ],
)
def test_inferred_types(saved, cells, values):
    assert read(saved("k,x\n" + "".join(f"1,{cell}\n" for cell in cells.split())), ["x"]) == column("x", values)


def test_cells_past_the_sample_keep_their_value_or_are_refused(saved, monkeypatch):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 2)
    cells = ["1", "2", "2.5", "007", " 007", "0x10", "+3", " 4 ", "", "oops", str(2**63), "5.0", "6"]
    path = saved("k,x\n" + "".join(f"1,{cell}\n" for cell in cells))
    good = [np.int64(3), np.int64(4), None, DataLossError, np.uint64(2**63), np.int64(5), np.int64(6)]
    assert read(path, ["x"]) == column(
        "x", [np.int64(1), np.int64(2), np.float64(2.5), *[DataLossError] * 3, *good]
    )
    assert "line 5 has '007' in column 'x', which is otherwise int64: pass dtypes={'x': str}" in error_of(path)


@pytest.mark.parametrize("decimal", ".,")
def test_floats_are_rounded_as_python_rounds_them(saved, decimal):
    rng = random.Random(0)

    def digits():
        return "".join(rng.choices("0123456789", k=rng.choice([1, 2, 4, 7, 8, 9, 15, 16, 19])))

    cells = [
        rng.choice(["", "-"]) + digits() + rng.choice(["", f".{digits()}"]) + rng.choice(["", f"e{power}"])
        for power in [*range(-30, 30)] * 30 + [*range(-340, 320)]
    ] + ["-0", ".5", "5.", "1E+2", " 1.5 ", "-inf", "9007199254740993.0"]
    path = saved("x\n" + "\n".join(cells).replace(".", decimal))
    (batch,) = CsvDataset(path, dtypes=float, delimiter=";", decimal=decimal).batch(len(cells))
    assert list(map(float.hex, batch["x"].tolist())) == [float(cell).hex() for cell in cells]


@pytest.mark.parametrize("seed", range(2))
def test_altered_records_are_read_alike_with_and_without_shortcuts(saved, monkeypatch, seed):
    monkeypatch.setattr(table, "SAMPLE_ROWS", 2)
    rng, line = random.Random(seed), '12,"a, ""b""\n c","34",d\n'
    pieces = ["", '""', "0x", "\r\n", *'",0 \t\r\n']
    altered = [line[:at] + rng.choice(pieces) + line[at + gone :] for at in range(len(line)) for gone in (0, 1)]
    path = saved("n,t,m,u\n" + line * 2 + line.join(altered))
    options = {"delimiter": ",", "skip_rows": 0}
    with block_sizes(1, read_bytes=4):
        rows = outcomes(iter(CsvDataset(path, **options)))
    assert rows[0] == rows[1] != DataLossError
    monkeypatch.setattr("infeed.formats.csv.reader.survey_quoted", lambda *_: (0, True, 0))
    monkeypatch.setattr("infeed.formats.csv.reader.survey", lambda *_: (False, True))
    assert outcomes(iter(CsvDataset(path, **options))) == rows


@pytest.mark.parametrize("inside", ["", "\n", "\r\n"])
def test_quoted_cells_are_whole_wherever_arrow_cuts_a_chunk(saved, monkeypatch, inside):
    texts = [f'{"x" * (n % 23)}, "{inside}0{n}' for n in range(400)]
    path = saved("n,t\r\n" + "\r\n".join(f'{n},"' + t.replace('"', '""') + '"' for n, t in enumerate(texts)))
    monkeypatch.delattr("infeed.formats.csv.cells.converted")
    for size in 200, 333:
        with block_sizes(100, read_bytes=size):
            (batch,) = CsvDataset(path).batch(400)
        assert batch["t"].tolist() == texts and batch["n"].tolist() == list(range(400))


def test_integers_at_the_ends_of_their_types(saved):
    cells = [-(2**63) - 1, -(2**63), -1, 10**18 - 1, 10**18, 2**63 - 1, 2**63, 2**64 - 1, 2**64]
    path = saved("x\n" + "".join(f"{cell}\n" for cell in cells))
    for dtype in np.int64, np.uint64:
        fits = range(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        assert read(path, dtypes=dtype) == column(
            "x", [dtype(n) if n in fits else DataLossError for n in cells]
        )


@pytest.mark.parametrize(
    ("numbers", "first", "last", "warns"),
    [(19, np.int64(7), DataLossError, False), (18, "7", "?", True), (2, "7", "?", True), (1, "7", "?", False)],
)
def test_a_column_of_mostly_numbers_is_never_text_in_silence(saved, caplog, numbers, first, last, warns):
    lines = ["1,7\n"] * numbers + ["1,?\n"]
    expected = column("x", [first] * numbers + [last])
    for cut in range(len(lines) + 1):
        caplog.clear()
        paths = [
            saved("".join(["k,x\n", *part]), f"{n}.csv") for n, part in enumerate([lines[:cut], lines[cut:]])
        ]
        assert outcomes(iter(CsvDataset(paths, ["x"]))) == expected
        assert caplog.text.count(f"only {numbers} of its {numbers + 1} sampled cells are numbers ('?'") == warns
    caplog.clear()
    assert read(paths, ["x"], str) == column("x", ["7"] * numbers + ["?"])
    assert not caplog.text


def two_files(saved):
    return [saved("zip,x\n12345,1\n", "a.csv"), saved("x;zip\n2,5;08123\n", "b.csv")]


ONE_TABLE = plain([{"zip": "12345", "x": np.float64(1)}, {"zip": "08123", "x": np.float64(2.5)}])


def test_a_list_of_files_is_one_table(saved):
    paths = two_files(saved)
    assert read(paths) == read(infeed.Dataset.list_files(paths, shuffle=False)) == ONE_TABLE
    assert CsvDataset(paths).element_spec == {"zip": TensorSpec((), str), "x": TensorSpec((), np.float64)}


def test_files_opened_one_at_a_time_are_one_table(saved):
    paths = list(map(str, two_files(saved)))
    assert outcomes(iter(infeed.Dataset.list_files(paths, shuffle=False).interleave(CsvDataset))) == ONE_TABLE
    names = infeed.Dataset.from_tensor_slices(paths)
    assert outcomes(iter(names.flat_map(lambda path: CsvDataset(path, ["zip", "x"])))) == ONE_TABLE


def test_declared_types(saved):
    path = saved("a,b,c,d,e\n007,0.1,1,2024-02-29,é\n300,2,false,soon,\n1.0,,TRUE,,x\n")
    assert read(path, ["a"], {"a": "uint8"}) == column("a", [np.uint8(7), DataLossError, np.uint8(1)])
    assert read(path, ["b"], {"b": "float32"}) == column("b", [np.float32(0.1), np.float32(2), None])
    assert read(path, ["c"], bool) == column("c", [np.True_, np.False_, np.True_])
    assert read(path, ["d"], "datetime64[D]") == column("d", [np.datetime64("2024-02-29"), DataLossError, None])
    assert read(path, ["e"], bytes) == column("e", ["é".encode(), b"", b"x"])


def test_nulls_batch_as_objects_or_are_filled(saved):
    path = saved("a,b\n1,x\n,y\n3,\n")
    assert next(iter(CsvDataset(path).batch(3)))["a"].tolist() == [1, None, 3]
    batch = next(iter(CsvDataset(path, fill_nulls={"a": -1}).batch(3)))
    assert plain(batch) == plain({"a": np.array([1, -1, 3]), "b": np.array(["x", "y", ""], object)})


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"1,2,3", "has 3 cells, but the header has 2"),
        (b"1", "has 1 cell, but"),
        (b'1,"open', "has a quote that is not closed"),
        (b'1,"a"b', "has a quote that is not closed"),
        (b"1,caf\xe9", "is not utf-8 text: pass encoding="),
        (b"oops,x", "has 'oops' in column 'n'"),
    ],
)
def test_a_bad_row_is_one_poison_row(saved, line, reason):
    path = saved(b'n,t\n1,"two\nlines"\n' + line + b'\n2,"q"\n' + b'3,5" disk\n' * 20)
    rows = [{"n": np.int64(n), "t": t} for n, t in [(1, "two\nlines"), (2, "q"), *[(3, '5" disk')] * 20]]
    assert read(path) == [plain(rows[0]), DataLossError, *plain(rows[1:])]
    assert f"a.csv: line 4 {reason}" in error_of(path)


def test_resumes_around_bad_rows_in_another_encoding(saved):
    path = saved('a,b\r\n1,"é\r\n"\r\n2\r\n\r\n3,😀\r\n4,"x'.encode("utf-16"))
    assert "pass encoding=" in error_of(path)
    first, second = plain([{"a": np.int64(1), "b": "é\r\n"}, {"a": np.int64(3), "b": "😀"}])
    assert read(path, encoding="utf-16") == [first, DataLossError, second, DataLossError]
    with block_sizes(1, read_bytes=3):
        assert_resumes_everywhere(lambda: CsvDataset(path, encoding="utf-16"))


@pytest.mark.parametrize(
    ("content", "argument", "value", "last"),
    [
        ("a;b\nx;1,234\ny;2,500\n", "decimal", ",", {"a": "y", "b": 2.5}),
        ("a;b\nx;1,234\ny;2,500\n", "thousands", ",", {"a": "y", "b": 2500}),
        ("a;b\nx;2,5\ny;1.234,5\n", "thousands", ".", {"a": "y", "b": 1234.5}),
        ("5.1,setosa\n4.9,other\n", "names", ["a", "b"], {"a": 4.9, "b": "other"}),
        ("size,weight\na,b\n1,2\n3,4\n", "skip_rows", 1, {"a": 3, "b": 4}),
        ('a,b\n1,"Hi" he said\n', "quoted", False, {"a": 1, "b": '"Hi" he said'}),
        ("a\nx, y\nz, w\n", "delimiter", "\t", {"a": "z, w"}),
        ("a,a\n1,2\n", "names", ["a", "b"], {"a": "1", "b": "2"}),
    ],
)
def test_what_is_ambiguous_names_the_argument_that_settles_it(saved, content, argument, value, last):
    assert f"{argument}=" in error_of(saved(content))
    assert list(CsvDataset(saved(content), **{argument: value}))[-1] == last


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("", []),
        ("a,b\n", []),
        ("a\n\nx\n", [{"a": "x"}]),
        (",a\nx,y\n", [{"column_0": "x", "a": "y"}]),
        (
            "a,b,\nx,y,z\nu,v,w\n",
            [{"a": "x", "b": "y", "column_2": "z"}, {"a": "u", "b": "v", "column_2": "w"}],
        ),
        ("0,1\nx,y\n", [{"0": "x", "1": "y"}]),
        ("land,2020\nx,y\n", [{"land": "x", "2020": "y"}]),
        ('a\tb\n"Hi," he said\tx\n', [{"a": '"Hi," he said', "b": "x"}]),
        ('a,b\n"say \\"hi\\"",x\n', [{"a": 'say "hi"', "b": "x"}]),
        ("a;b, in m\nx;y\nz;w\n", [{"a": "x", "b, in m": "y"}, {"a": "z", "b, in m": "w"}]),
    ],
)
def test_small_and_odd_tables(saved, content, rows):
    assert read(saved(content)) == rows


def test_a_cut_compressed_file_gives_its_whole_rows(saved):
    path = saved("a,b\n" + "1,2\n" * 3 + "3,4", "a.csv.gz")
    path.write_bytes(path.read_bytes()[:-4])
    assert read(path, ["a"]) == column("a", [np.int64(1)] * 3 + [DataLossError])


def test_the_limit_on_a_line(saved, monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_LINE", 2000)
    assert "line 302 is longer than the limit of 2000" in error_of(saved("a\n" + "xyz\n" * 300 + "y" * 2100))
    rows = read(saved("a\n" + "xyz\n" * 300 + '"open\n' + "xyz\n" * 600))
    assert rows == column("a", ["xyz"] * 300 + [DataLossError] + ["xyz"] * 600)


def test_a_large_file_is_parsed_ahead_in_order(saved):
    path = saved("n,t\r\n" + "".join(f"{n},row {n}\r\n" for n in range(150_000)))
    with block_sizes(10_000, read_bytes=1 << 16):
        batch = next(iter(CsvDataset(path).batch(150_000)))
    assert np.array_equal(batch["n"], np.arange(150_000))
    assert batch["t"].tolist() == [f"row {n}" for n in range(150_000)]


@pytest.mark.parametrize(
    "options",
    [
        {"columns": []},
        {"columns": [0]},
        {"dtypes": object},
        {"delimiter": "::"},
        {"encoding": "gzip"},
        {"fill_nulls": 0},
    ],
)
def test_bad_arguments_are_refused_at_once(saved, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        CsvDataset(saved(CLEAN), **options)


def test_decimal_commas_below_a_title_are_no_delimiters(tmp_path):
    (tmp_path / "a.csv").write_text("Prices in May\nitem;price;stock\n" + "tea;2,5;7\nrye;4,25;3\n" * 200)
    rows = list(CsvDataset(tmp_path / "a.csv"))
    assert (len(rows), rows[0]) == (400, {"item": "tea", "price": 2.5, "stock": 7})


def test_very_long_cells_still_tell_a_header_from_data(saved):
    cells = [f"{'word ' * 30_000}{letter}" for letter in "abcd"]
    rows = "".join(f"{cell},{cell}\n" for cell in cells)
    assert [row["b"] for row in CsvDataset(saved(f"a,b\n{rows}"))] == cells
    assert "looks like data" in error_of(saved(rows))
