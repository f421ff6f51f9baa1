"""The datasets that read tables: Parquet, CSV and JSON Lines."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from infeed.block.spec import Spec, dtype_of
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset
from infeed.dataset.files import Paths, read_files, text_fields
from infeed.errors import import_extra
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.table import Table
from infeed.io.paths import find_files
from infeed.ops.sources.tensor_slices import listed_paths
from infeed.plan.node import File
from infeed.plan.storage import checked_storage

_TIME_UNITS = ("D", "s", "ms", "us", "ns")


def _names(argument: str, names: Iterable[str] | str | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    found = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
    if not all(isinstance(name, str) for name in found):
        raise TypeError(f"{argument} must be a list of column names, not {names!r}")
    if not found or len(set(found)) < len(found):
        raise ValueError(f"{argument} must name at least one column, and each only once, not {list(found)}")
    return tuple(sorted(found) if isinstance(names, set | frozenset) else map(str, found))


def _common(columns: Any, fill_nulls: Mapping[str, Any] | None, name: str | None) -> dict[str, Any]:
    import_extra("pyarrow", "tables")
    if not isinstance(fill_nulls, Mapping | None):
        raise TypeError(f"fill_nulls must be a dict with a value for some columns, not {fill_nulls!r}")
    fills = {
        key: value.tolist() if isinstance(value, np.ndarray | np.number | np.bool_) else value
        for key, value in sorted((fill_nulls or {}).items())
    }
    return {"columns": _names("columns", columns), "fills": fills, "name": name}


def _dtype(given: Any) -> Any:
    dtype = dtype_of(given)
    if dtype is str or dtype is bytes:
        return dtype
    if isinstance(dtype, np.dtype) and (
        dtype.kind in "biuf" or (dtype.kind == "M" and np.datetime_data(dtype)[0] in _TIME_UNITS)
    ):
        return dtype
    raise TypeError(f"dtypes takes str, bytes, bool, numbers and datetime64 in {_TIME_UNITS}, not {given!r}")


def _character(argument: str, value: Any, allowed: Iterable[str]) -> Any:
    if value is not None and value not in list(allowed):
        raise ValueError(f"{argument} cannot be {value!r}: it takes one character, such as ',' or '.'")
    return value


def _read(
    paths: Paths | list[File],
    make: Callable[..., Any],
    num_parallel_reads: int | None,
    storage_options: Mapping[str, Any] | None,
) -> Pipeline:
    def spec() -> Spec:
        return make(file=next(file for node in pipeline.plan.walk() for file in node.files)).spec()

    pipeline = read_files(
        paths,
        make,
        num_parallel_reads,
        None if isinstance(paths, Dataset) else spec,
        storage_options=storage_options,
    )
    return pipeline


def _read_as_one(
    paths: Paths,
    make: Callable[..., Any],
    num_parallel_reads: int | None,
    storage_options: Mapping[str, Any] | None,
) -> Pipeline:
    if isinstance(paths, Dataset):
        return _read(
            paths, partial(make, table=Table(listed_paths(paths.plan))), num_parallel_reads, storage_options
        )
    files = find_files(paths, checked_storage(storage_options))
    return _read(
        files, partial(make, table=Table([file.path for file in files])), num_parallel_reads, storage_options
    )


class ParquetDataset(Dataset):
    """The rows of Parquet files, as dicts. Only `columns` are read, if given.

    A list of numbers is an array, any other list a list, and a struct a nested dict. A null is None, and a
    batch that holds one is an object array; `fill_nulls={"column": value}` gives a value in its place.
    A column that only some files have is null in the others, and folders named `key=value` give columns too.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        *,
        fill_nulls: Mapping[str, Any] | None = None,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        common = _common(columns, fill_nulls, name)
        from infeed.formats.parquet.reader import ParquetFile

        super().__init__(
            _read_as_one(paths, partial(ParquetFile, **common), num_parallel_reads, storage_options)
        )


class CsvDataset(Dataset):
    """The rows of CSV files, as dicts. A bad row is a `DataLossError` at its place; the others still arrive.

    The first 10,000 rows of all the files make each column int64, float64, bool or `str`, unless `dtypes`
    (one for all, or a dict) says otherwise. An empty cell is "" in text and None elsewhere, or the value in
    `fill_nulls`. Each file's `delimiter`, `decimal` mark and lines above the header (`skip_rows`) are found
    unless given. `names` is for files with no header, and `quoted=False` for those whose quotes are plain text.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        dtypes: Any = None,
        *,
        fill_nulls: Mapping[str, Any] | None = None,
        delimiter: str | None = None,
        quoted: bool | None = None,
        skip_rows: int | None = None,
        names: Iterable[str] | None = None,
        decimal: str | None = None,
        thousands: str | None = None,
        encoding: str = "utf-8",
        compression_type: str | None = None,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        common = _common(columns, fill_nulls, name)
        from infeed.formats.csv.reader import CsvFile

        if isinstance(dtypes, list | tuple):
            raise TypeError(f"dtypes must be one dtype, or a dict with one for some columns, not {dtypes!r}")
        if decimal is not None and decimal == thousands:
            raise ValueError(f"decimal and thousands cannot both be {decimal!r}")
        if quoted not in (None, True, False):
            raise TypeError(f"quoted must be True, False or None, not {quoted!r}")
        given = dtypes if isinstance(dtypes, Mapping) else {} if dtypes is None else {None: dtypes}
        make = partial(
            CsvFile,
            dtypes={key: _dtype(given[key]) for key in sorted(given, key=str)},
            delimiter=_character("delimiter", delimiter, set(map(chr, range(1, 128))) - set('"\r\n')),
            quoted=quoted,
            skip_rows=None if skip_rows is None else checks.integer("skip_rows", skip_rows, 0),
            names=_names("names", names),
            decimal=_character("decimal", decimal, ".,"),
            thousands=_character("thousands", thousands, ".,' \xa0\u202f"),
            **common,
            **text_fields(encoding, compression_type),
        )
        super().__init__(_read_as_one(paths, make, num_parallel_reads, storage_options))


class JsonlDataset(Dataset):
    """The objects in JSON Lines files or JSON arrays, as dicts. A bad line is a `DataLossError` at its place.

    Every row has each field that the first 10,000 lines of all the files have, or each of `columns`: None,
    or the value in `fill_nulls`, where its line lacks it. A field that first appears later is kept in the rows
    that have it. The values are as `json.loads` gives them.
    """

    def __init__(
        self,
        paths: Paths,
        columns: Iterable[str] | None = None,
        *,
        fill_nulls: Mapping[str, Any] | None = None,
        encoding: str = "utf-8",
        compression_type: str | None = None,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        common = _common(columns, fill_nulls, name)
        import_extra("msgspec", "tables")
        from infeed.formats.jsonl.reader import JsonlFile

        make = partial(JsonlFile, **common, **text_fields(encoding, compression_type))
        super().__init__(_read_as_one(paths, make, num_parallel_reads, storage_options))
