"""The datasets that read files."""

import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from infeed.block.spec import Spec, TensorSpec
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset, derived
from infeed.execution.pipeline import Pipeline
from infeed.formats.common.source import FileSource
from infeed.formats.fixed_length import FixedLengthFile
from infeed.formats.text.reader import TextFile
from infeed.formats.tfrecord.reader import TFRecordFile
from infeed.io.paths import PathLike, find_files, is_url
from infeed.ops.interleave.node import Interleave
from infeed.ops.sources.tensor_slices import file_list
from infeed.options import AUTOTUNE
from infeed.plan.node import File
from infeed.plan.specs import static_spec
from infeed.plan.storage import StorageOptions, checked_storage, for_every_url

Paths = PathLike | Iterable[PathLike] | Dataset
# Opening a URL is mostly waiting.
_URLS_AHEAD = 8


@dataclass(frozen=True)
class _Opener:
    """The function of the interleave that reads several files."""

    make: Callable[..., FileSource]
    known: dict[str, File]
    __name__: str

    def __call__(self, path: Any) -> Dataset:
        if isinstance(path, str) and path in self.known:
            return derived(self.make(file=self.known[path]))
        return Dataset(read_files(path, self.make))


def _files(paths: Any, storage: StorageOptions | None) -> list[File]:
    return paths if isinstance(paths, list) and paths and type(paths[0]) is File else find_files(paths, storage)


def _check_paths(spec: Spec | None) -> None:
    if spec is not None and not (isinstance(spec, TensorSpec) and spec.dtype in (str, bytes, object)):
        raise TypeError(f"a dataset of paths must have text for rows, but it has {spec}")


def read_files(
    paths: Paths | list[File],
    make: Callable[..., FileSource],
    num_parallel_reads: int | None = None,
    spec: Callable[[], Spec] | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
) -> Pipeline:
    """Read `make(file=...)` for each path: one after another, or a row in turn from `num_parallel_reads`."""
    cycle, storage = checks.files_at_once(num_parallel_reads), checked_storage(storage_options)
    if isinstance(paths, Dataset):
        _check_paths(static_spec(paths.plan))
    files = [] if isinstance(paths, Dataset) else _files(paths, storage)
    sample = make(file=files[0] if files else File("", 0))
    if len(files) == 1:
        return derived(sample).pipeline
    names = paths if isinstance(paths, Dataset) else derived(file_list(files))
    merged = Interleave(
        inputs=(names.plan,),
        function=_Opener(make, {file.path: file for file in files}, sample.kind),
        cycle_length=cycle,
        parallelism=AUTOTUNE,
        least_ahead=_URLS_AHEAD if files and is_url(files[0].path) else 0,
        inner_spec=spec,
        storage=for_every_url(storage),
        name=sample.name,
    )
    return derived(merged, [names]).pipeline


def text_fields(encoding: str, compression_type: str | None) -> dict[str, Any]:
    """The checked fields of a source that reads text."""
    try:
        "".encode(encoding := codecs.lookup(encoding).name)
    except LookupError:
        raise ValueError(
            f"{encoding!r} is not a text encoding; compression goes in compression_type="
        ) from None
    compression = checks.compression(compression_type)
    return {"encoding": encoding, "compression": compression}


class TFRecordDataset(Dataset):
    """The records of TFRecord files, as `bytes`. Checksums are always verified.

    `filenames` is a file, a folder, a glob or a range such as "part-{000..127}.tfrecord", as a path or a URL;
    or a list or a dataset of those. `compression_type` is "GZIP", "ZLIB", "BZ2", "XZ", "ZSTD" or ""; None goes
    by the extension. A damaged file gives its good records, then `DataLossError`.
    `storage_options` goes to fsspec.
    """

    def __init__(
        self,
        filenames: Paths,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        name: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        compression = checks.compression(compression_type)
        size = None if buffer_size is None else checks.integer("buffer_size", buffer_size, 0)
        make = partial(TFRecordFile, compression=compression, buffer_size=size, name=name)
        super().__init__(
            read_files(
                filenames,
                make,
                num_parallel_reads,
                partial(TensorSpec, (), bytes),
                storage_options=storage_options,
            )
        )


class FixedLengthRecordDataset(Dataset):
    """The records of files in which each has `record_bytes` bytes, as `bytes`.

    A file's first `header_bytes` and last `footer_bytes` are skipped. A file that does not end with a whole
    record gives its records, then `DataLossError`. The other arguments are as in `TFRecordDataset`.
    """

    def __init__(
        self,
        filenames: Paths,
        record_bytes: int,
        header_bytes: int | None = None,
        footer_bytes: int | None = None,
        buffer_size: int | None = None,
        compression_type: str | None = None,
        num_parallel_reads: int | None = None,
        name: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        make = partial(
            FixedLengthFile,
            record_bytes=checks.integer("record_bytes", record_bytes, 1),
            header_bytes=checks.integer("header_bytes", header_bytes or 0, 0),
            footer_bytes=checks.integer("footer_bytes", footer_bytes or 0, 0),
            buffer_size=checks.integer("buffer_size", buffer_size or 0, 0),
            compression=checks.compression(compression_type),
            name=name,
        )
        spec = partial(TensorSpec, (), bytes)
        super().__init__(read_files(filenames, make, num_parallel_reads, spec, storage_options=storage_options))


class TextLineDataset(Dataset):
    """The lines of text files, as `str`, without their line ends or a byte-order mark.

    A line that is not in `encoding` is a `DataLossError` at its place; the other lines still arrive.
    """

    def __init__(
        self,
        filenames: Paths,
        encoding: str = "utf-8",
        *,
        compression_type: str | None = None,
        buffer_size: int | None = None,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        size = None if buffer_size is None else checks.integer("buffer_size", buffer_size, 0)
        make = partial(TextFile, **text_fields(encoding, compression_type), buffer_size=size, name=name)
        spec = partial(TensorSpec, (), str)
        super().__init__(read_files(filenames, make, num_parallel_reads, spec, storage_options=storage_options))
