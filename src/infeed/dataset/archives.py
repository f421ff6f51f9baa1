"""The datasets that other loaders prepared: WebDataset archives, ArrayRecord files and TFDS folders."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from infeed.block.columns import Objects
from infeed.block.spec import TensorSpec
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset, derived
from infeed.dataset.files import Paths, read_files
from infeed.dataset.indexing import indexed
from infeed.formats.array_record.reader import ArrayRecordFile
from infeed.formats.tar.reader import TarFile
from infeed.formats.tfds.parser import ParseTfds
from infeed.formats.tfds.reader import Piece, PieceRecords, ReadPieces, prepared
from infeed.io.paths import PathLike
from infeed.ops.sources.tensor_slices import file_list
from infeed.options import AUTOTUNE
from infeed.plan.storage import checked_storage


class TarDataset(Dataset):
    """The samples of WebDataset archives, plain or gzip: `{"__key__": str, extension: bytes, ...}`.

    Neighbouring files whose paths agree up to the first dot of the name form a sample.
    A damaged archive gives its whole samples, then `DataLossError`.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        compression_type: str | None = None,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        compression = checks.compression(compression_type)
        make = partial(TarFile, compression=compression, name=name)
        super().__init__(read_files(paths, make, num_parallel_reads, storage_options=storage_options))


class ArrayRecordDataset(Dataset):
    """The records of local ArrayRecord files, as `bytes`. It has a length, and can be read by index.

    It needs the `array-record` package. A damaged record is a `DataLossError` at its place.
    """

    def __init__(self, paths: Paths, *, name: str | None = None) -> None:
        pipeline = read_files(paths, partial(ArrayRecordFile, name=name), None, partial(TensorSpec, (), bytes))
        is_listed = not isinstance(paths, Dataset)
        super().__init__(derived(indexed(pipeline, "ArrayRecordDataset")).pipeline if is_listed else pipeline)


def _array_records(piece: Piece, name: str | None) -> Dataset:
    return derived(ArrayRecordFile(file=piece.file, rows=piece.rows, length=piece.length, name=name))


def _records(piece: Piece, name: str | None) -> Dataset:
    node = PieceRecords(file=piece.file, rows=piece.rows, length=piece.length, compression="", name=name)
    return derived(node)


class TfdsDataset(Dataset):
    """The rows of a folder that TensorFlow Datasets prepared as TFRecord or ArrayRecord files.

    `directory` holds `dataset_info.json`. `split` is an expression such as "train[:95%]" or "train+test".
    Rows are nested dicts, in the order of the files; text is `bytes`, and images stay encoded.
    """

    def __init__(
        self,
        directory: PathLike,
        split: str,
        shuffle_files: bool = False,
        seed: int | None = None,
        *,
        num_parallel_reads: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(split, str):
            raise TypeError(f"split must be a str such as 'train[:95%]', not {split!r}")
        cycle = checks.files_at_once(num_parallel_reads)
        fields, pieces, file_format = prepared(os.fsdecode(directory), split, checked_storage(storage_options))
        listed = file_list([piece.file for piece in pieces]).replace(columns=[Objects(pieces)])
        names = derived(listed)
        records = (names.shuffle(seed=seed) if shuffle_files else names)._then(
            ReadPieces,
            function=_records if file_format == "tfrecord" else _array_records,
            other_arguments=(name,),
            cycle_length=cycle,
            parallelism=AUTOTUNE,
            inner_spec=partial(TensorSpec, (), bytes),
            split="".join(split.split()),
            length=sum(len(piece.rows) for piece in pieces),
            name=name,
        )
        super().__init__(
            records._then(ParseTfds, fields=fields, parallelism=AUTOTUNE, deterministic=True).pipeline
        )
