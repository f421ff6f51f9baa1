import datetime
import decimal
import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import assert_resumes_everywhere, outcomes, plain

import infeed
from infeed import ParquetDataset, TensorSpec
from infeed.extend.testing import Case, Contract


def write(path, columns, **options):
    pq.write_table(pa.table(columns), path, **options)
    return path


def row(n):
    return {
        "id": np.int64(n),
        "text": f"é{n}",
        "tokens": np.arange(n % 4),
        "meta": {"score": np.float64(n / 2)},
    }


class TestContract(Contract):
    @pytest.fixture(params=[[7], [3, 0, 4]], ids=["one file", "three files"])
    def case(self, request, tmp_path):
        table, start = pa.Table.from_pylist([row(n) for n in range(7)]), 0
        for index, count in enumerate(request.param):
            pq.write_table(table.slice(start, count), tmp_path / f"{index}.parquet", row_group_size=3)
            start += count
        return Case(
            lambda _: ParquetDataset(tmp_path / "*"),
            lambda _: map(row, range(7)),
            is_source=True,
            has_length=False,
        )


TYPES = [
    (pa.uint64(), 2**64 - 1, np.uint64(2**64 - 1)),
    (pa.bool_(), True, np.True_),
    (pa.float32(), 0.5, np.float32(0.5)),
    (pa.large_string(), "é", "é"),
    (pa.binary(2), b"a\0", b"a\0"),
    (pa.dictionary(pa.int32(), pa.string()), "cat", "cat"),
    (pa.decimal128(5, 2), decimal.Decimal("1.10"), decimal.Decimal("1.10")),
    (pa.date32(), datetime.date(2024, 2, 29), np.datetime64("2024-02-29")),
    (pa.timestamp("ns", "Asia/Tokyo"), 5, np.datetime64(5, "ns")),
    (pa.list_(pa.int16()), [1, 2], np.array([1, 2], np.int16)),
    (pa.list_(pa.int16()), [], np.array([], np.int16)),
    (pa.list_(pa.bool_()), [True, False], np.array([True, False])),
    (pa.list_(pa.float32(), 2), [1, 2], np.array([1, 2], np.float32)),
    (pa.list_(pa.list_(pa.int64())), [[1, 2], [3, 4]], np.array([[1, 2], [3, 4]])),
    (pa.list_(pa.list_(pa.int64())), [], np.zeros((0, 0), np.int64)),
    (pa.list_(pa.list_(pa.int64())), [[1, 2], [3]], [[1, 2], [3]]),
    (pa.list_(pa.list_(pa.int64())), [[], None], [[], None]),
    (pa.list_(pa.float64()), [1.0, None], [1.0, None]),
    (pa.list_(pa.string()), ["a", "b"], ["a", "b"]),
    (pa.list_(pa.struct([("a", pa.int8())])), [{"a": 1}], [{"a": 1}]),
    (pa.map_(pa.string(), pa.int8()), [("a", 1)], [("a", 1)]),
    (pa.struct([("a", pa.int8()), ("b", pa.string())]), {"a": 1, "b": None}, {"a": np.int8(1), "b": None}),
]


@pytest.mark.parametrize(("kind", "value", "expected"), TYPES, ids=[str(each[0]) for each in TYPES])
def test_a_value_is_the_same_beside_a_null(tmp_path, kind, value, expected):
    if pa.types.is_fixed_size_list(kind) and int(pa.__version__.split(".")[0]) < 26:
        pytest.skip("this pyarrow cannot read a null in a column of fixed-size lists")
    path = write(tmp_path / "a.parquet", {"x": pa.array([value, value, None, value], kind)}, row_group_size=2)
    found = outcomes(iter(ParquetDataset(path)))
    assert found == [plain({"x": each}) for each in (expected, expected, None, expected)]


def test_odd_lists_leave_their_neighbours_arrays(tmp_path):
    path = write(tmp_path / "a.parquet", {"x": [[[1], [2]], [[1], [2, 3]], [[None]], [[4, 5]]]})
    expected = [np.array([[1], [2]]), [[1], [2, 3]], [[None]], np.array([[4, 5]])]
    assert outcomes(iter(ParquetDataset(path))) == [plain({"x": each}) for each in expected]


def test_tensor_columns_keep_their_shape(tmp_path):
    images = np.arange(24, dtype=np.uint8).reshape(4, 2, 3)
    dataset = ParquetDataset(
        write(tmp_path / "a.parquet", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(images)})
    )
    assert dataset.element_spec == {"x": TensorSpec((2, 3), np.uint8)}
    assert plain(next(iter(dataset.skip(1).batch(4)))) == plain({"x": images[1:]})


def test_nulls_batch_as_objects_or_are_filled(tmp_path):
    path = write(tmp_path / "a.parquet", {"n": [2**60 + 1, None, 3, 4], "t": [[1], None, [], [2, 3]]})
    first, second = ParquetDataset(path, ["n"]).batch(2)
    assert first["n"].tolist() == [2**60 + 1, None]
    assert second["n"].dtype == np.int64
    batch = next(iter(ParquetDataset(path, fill_nulls={"n": -1, "t": []}).padded_batch(4)))
    assert batch["n"].tolist() == [2**60 + 1, -1, 3, 4]
    assert batch["t"].tolist() == [[1, 0], [0, 0], [0, 0], [2, 3]]
    for value in (0.5, "1", float("nan")):
        with pytest.raises(ValueError, match="int64, cannot hold"):
            next(iter(ParquetDataset(path, fill_nulls={"n": value})))


def test_columns_are_chosen_and_ordered(tmp_path):
    path = write(tmp_path / "a.parquet", {"a": [1], "b": ["x"], "c": [2.5]})
    assert list(next(iter(ParquetDataset(path, ["c", "a"]))).items()) == [("c", 2.5), ("a", 1)]
    with pytest.raises(ValueError, match="columns names 'd', but the columns are 'a', 'b', 'c'"):
        next(iter(ParquetDataset(path, ["d"])))


def test_a_damaged_row_group_costs_only_its_own_rows(tmp_path):
    columns = {"a": range(9), "b": range(9)}
    path = write(
        tmp_path / "a.parquet", columns, row_group_size=3, write_page_checksum=True, use_dictionary=False
    )
    chunk, data = pq.read_metadata(path).row_group(1).column(0), bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)
    assert [each["a"] for each in ParquetDataset(path).ignore_errors(False)] == [0, 1, 2, 6, 7, 8]
    assert [each["b"] for each in ParquetDataset(path, ["b"])] == list(range(9))
    with pytest.raises(infeed.DataLossError, match=r"a\.parquet.*records 3 to 5"):
        list(ParquetDataset(path))
    assert_resumes_everywhere(lambda: ParquetDataset(path))


@pytest.mark.parametrize("keep", [0, 3, -1])
def test_a_cut_file_is_one_error(tmp_path, keep):
    good = write(tmp_path / "b.parquet", {"a": [1]})
    (tmp_path / "a.parquet").write_bytes(good.read_bytes()[:keep])
    assert outcomes(iter(ParquetDataset(tmp_path / "*"))) == [infeed.DataLossError, plain({"a": np.int64(1)})]


def test_compressed_pages_and_compressed_files(tmp_path):
    pages = write(tmp_path / "a.parquet.gzip", {"a": [1, 2]}, compression="gzip")
    (tmp_path / "b [é].PARQUET.GZ").write_bytes(gzip.compress(pages.read_bytes()))
    assert [each["a"] for each in ParquetDataset(tmp_path / "*")] == [1, 2, 1, 2]


def test_a_url_is_read(tmp_path):
    import fsspec

    data = write(tmp_path / "a.parquet", {"a": [1, 2]}).read_bytes()
    with fsspec.open(url := f"memory://{tmp_path.name}/a.parquet", "wb") as file:
        file.write(data)
    assert [each["a"] for each in ParquetDataset(url)] == [1, 2]
