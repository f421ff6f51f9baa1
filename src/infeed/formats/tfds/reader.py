"""Folders prepared by TensorFlow Datasets: their metadata, and the parts of files that a split selects."""

import json
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

from infeed.block.arrays import Indices
from infeed.block.positions import State
from infeed.errors import DataLossError
from infeed.formats.common.offset_index import OffsetIndex, indexes_of
from infeed.formats.common.pieces import even_ranges
from infeed.formats.common.source import FileSource
from infeed.formats.tfds.features import fields_of
from infeed.formats.tfds.splits import selected
from infeed.formats.tfrecord.reader import TFRecordFile
from infeed.io.opening import open_file
from infeed.io.paths import find_files, shown
from infeed.ops.interleave.node import Interleave
from infeed.plan.context import Context
from infeed.plan.node import UNKNOWN_CARDINALITY, File, Properties
from infeed.plan.storage import StorageOptions
from infeed.plan.stream import Stream

_FORMATS = ("tfrecord", "array_record")
_DEFAULT_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


@dataclass(frozen=True)
class Piece:
    """Some rows of a file that holds `length` of them. As a path, it lets workers share the files out."""

    file: File
    rows: range
    length: int

    def __fspath__(self) -> str:
        return self.file.path

    @property
    def nbytes(self) -> int:
        """An estimate of the work."""
        return self.file.size * len(self.rows) // self.length


class PieceRecords(TFRecordFile):
    """The records of one `Piece`, checked against the number that the metadata lists."""

    kind = "TfdsDataset"

    rows: range
    length: int

    # It is a part of a `Piece`, and seeks to its rows. `is_first` says whether it is the first part.
    seeks: ClassVar[bool] = False
    is_first: ClassVar[bool] = True

    @property
    def nbytes(self) -> int:
        return Piece(self.file, self.rows, self.length).nbytes

    def pieces(self, count: int) -> list[FileSource]:
        if len(parts := even_ranges(self.rows, count)) < 2 or not self.has_index:
            return [self]
        first, *others = [self.replace(rows=rows, seeks=True, is_first=False) for rows in parts]
        return [first.replace(is_first=self.is_first), *others]

    def bounded(self) -> FileSource:
        if not self.seeks:
            return self
        (index,) = indexes_of([self])
        # If the file ends early, only the part in which it does so reports that.
        if self.rows.start > index.records and not self.is_first:
            return self.replace(stop=0)
        first, is_inside = min(self.rows.start, index.records), self.rows.stop < min(index.records, self.length)
        stop = int(index.offsets[self.rows.stop]) if is_inside else None
        return self.replace(first_record=first, start=int(index.offsets[first]), stop=stop)

    @property
    def index_key(self) -> str:
        return TFRecordFile.kind

    def scan(self) -> Iterator[Indices]:
        return TFRecordFile(file=self.file, compression=self.compression).scan()

    def indexed_rows(self, index: OffsetIndex) -> tuple[range, str | None]:
        found = index.records
        rows = range(min(self.rows.start, found), min(self.rows.stop, found))
        if self.rows.stop < self.length and found >= self.rows.stop:
            return rows, None
        if found > self.length or (found < self.length and not index.problem):
            return rows, str(self._miscounted(found))
        return rows, index.problem

    def _miscounted(self, read: int) -> DataLossError:
        found = "more" if read > self.rows.stop else read
        problem = f"dataset_info.json lists {self.length} records, but there are {found}"
        return self.damage(problem, min(read, self.rows.stop))

    def records(self, context: Context, state: State) -> Stream:
        read, stop = state[0] if state else 0, self.rows.stop
        # A piece that reaches the end of its file reads on, to see that the file ends there too.
        partial = stop < self.length
        if partial and read >= stop:
            return
        with closing(super().records(context, state)) as blocks:
            for block in blocks:
                first, read = read, read + len(block)
                if read > self.rows.start and first < stop:
                    yield block.slice(max(self.rows.start - first, 0), stop - first)
                if partial and read >= stop:
                    return
                if read > stop:
                    break
        if read != stop:
            raise self._miscounted(read)


class ReadPieces(Interleave):
    """Reads the pieces of a split, whose `length` the metadata gives."""

    kind = "TfdsDataset"

    split: str
    length: int

    def arguments(self) -> dict[str, Any]:
        return {"split": self.split, "num_parallel_reads": self.cycle_length if self.cycle_length > 1 else None}

    def properties(self) -> Properties:
        # A worker's share of the files has no known length.
        return Properties(self.length if self.input.cardinality >= 0 else UNKNOWN_CARDINALITY, None, True)


def _metadata(directory: str, name: str, storage: StorageOptions | None) -> Any:
    try:
        file = find_files(f"{directory}/{name}", storage)[0]
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{shown(directory)!r} has no {name}: name the folder of one version, such as "
            "'tensorflow_datasets/mnist/3.0.1', prepared by TensorFlow Datasets 4 or later"
        ) from None
    with open_file(file, "") as source:
        text = source.read()
    try:
        return json.loads(text or b"")
    except (ValueError, RecursionError) as error:
        raise DataLossError(f"{shown(file.path)} is not JSON: {error}") from None


def _file_name(dataset: str, split: dict[str, Any], index: int, file_format: str) -> str:
    count = len(split["shardLengths"])
    own, total = (str(number).zfill(max(len(str(count)), 5)) for number in (index, count))
    parts = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": file_format}
    parts |= {"SHARD_INDEX": own, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{own}-of-{total}"}
    template: str = split.get("filepathTemplate") or _DEFAULT_TEMPLATE
    return re.sub(r"\{(\w+)\}", lambda match: parts[match[1]], template)


def _parts(info: dict[str, Any], expression: str, file_format: str) -> Iterator[tuple[str, range, int]]:
    """The name, the selected rows and the length of each file that the expression reads."""
    splits = {split["name"]: split for split in info.get("splits", ())}
    lengths = {name: [int(size) for size in split.get("shardLengths", ())] for name, split in splits.items()}
    for name, rows in selected(expression, lengths):
        for index, (length, end) in enumerate(zip(lengths[name], accumulate(lengths[name]), strict=True)):
            if own := range(max(rows.start - end + length, 0), min(rows.stop - end + length, length)):
                yield _file_name(info["name"], splits[name], index, file_format), own, length


def prepared(
    directory: str, expression: str, storage: StorageOptions | None
) -> tuple[dict[str, Any], list[Piece], str]:
    """Return a folder's fields, the pieces of a split expression, and the format of their files."""
    folder = shown(directory := directory.rstrip("/"))
    info, features = (_metadata(directory, name, storage) for name in ("dataset_info.json", "features.json"))
    try:
        formats = [info.get("fileFormat") or "tfrecord", *info.get("alternativeFileFormats", ())]
        if (file_format := next((each for each in _FORMATS if each in formats), None)) is None:
            raise ValueError(f"{folder!r} holds {formats[0]} files: prepare it with file_format='tfrecord'")
        fields, parts = fields_of(features), list(_parts(info, expression, file_format))
    except (AttributeError, KeyError, TypeError) as error:
        problem = f"the metadata in {folder!r} is not as TensorFlow Datasets writes it ({error!r})"
        raise DataLossError(problem) from None
    files = find_files([f"{directory}/{name}" for name, _, _ in parts], storage) if parts else []
    pieces = [Piece(file, rows, length) for file, (_, rows, length) in zip(files, parts, strict=True)]
    return fields, pieces, file_format
