"""Telling a file's format, and the calls that read it."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import infeed
from infeed.io.opening import compression_of, file_name, fill, open_file
from infeed.io.paths import find_files, is_url, shown
from infeed.plan.node import File

READERS = {
    "tfrecord": "TFRecordDataset",
    "text": "TextLineDataset",
    "parquet": "ParquetDataset",
    "csv": "CsvDataset",
    "jsonl": "JsonlDataset",
    "tar": "TarDataset",
    "tfds": "TfdsDataset",
}
_EXTENSIONS = {
    "tfrecord": r"tfrec(ords?)?(-\d+(-of-\d+)?)?",
    "text": "txt",
    "parquet": "parquet|pq",
    "csv": "csv|tsv",
    "jsonl": "jsonl|ndjson|json",
    "tar": "tar|tgz|tbz2|txz|tzst",
}
_COMPRESSED = {
    "GZIP": rb"\x1f\x8b\x08",
    "ZLIB": rb"\x78[\x01\x9c\xda]",
    "BZ2": rb"BZh[1-9]1AY&SY",
    "XZ": rb"\xfd7zXZ\x00",
    "ZSTD": rb"\x28\xb5\x2f\xfd",
}
# A TFRecord file starts with a length in eight bytes, of which the last four are zero.
_CONTENTS = {"parquet": rb"PAR1", "tar": rb".{257}ustar", "tfrecord": rb".{4}\x00{4}", "jsonl": rb'\{\s*"'}
_HEAD_BYTES = 512


class Feature(NamedTuple):
    """A feature of Examples. Without a shape its length varies."""

    dtype: str
    shape: tuple[int, ...] | None = None

    def built(self) -> Any:
        if self.shape is None:
            return infeed.VarLenFeature(self.dtype)
        return infeed.FixedLenFeature(self.shape, self.dtype)

    def code(self) -> str:
        if self.shape is None:
            return f"infeed.VarLenFeature({self.dtype!r})"
        return f"infeed.FixedLenFeature({self.shape}, {self.dtype!r})"


Features = dict[str, Feature]


@dataclass(frozen=True)
class ReaderSpec:
    """How to read some files. It gives both the dataset that is inspected and the Python that is printed."""

    format: str
    paths: list[str]
    options: dict[str, str] = field(default_factory=dict)
    # The features of Examples, or the context and the sequences of SequenceExamples.
    features: tuple[Features, ...] = ()

    @property
    def _parser(self) -> str:
        return "parse_example" if len(self.features) == 1 else "parse_sequence_example"

    @property
    def _source(self) -> str | list[str]:
        return self.paths[0] if len(self.paths) == 1 else self.paths

    def dataset(self, **more: Any) -> infeed.Dataset:
        dataset: infeed.Dataset = getattr(infeed, READERS[self.format])(self._source, **self.options, **more)
        features = [{key: each.built() for key, each in part.items()} for part in self.features]
        return getattr(dataset, self._parser)(*features) if features else dataset

    def code(self) -> str:
        """Return a Python script that builds the same dataset as `dataset` does."""
        lines, source = ["import infeed", ""], repr(self._source)
        if any(shown(path) != path for path in self.paths):
            lines = ["import sys", "", *lines, "# The URLs hold secrets, so give them as arguments."]
            source = "sys.argv[1]" if len(self.paths) == 1 else "sys.argv[1:]"
        elif len(self.paths) > 1:
            lines += ["paths = [", *[f"    {path!r}," for path in self.paths], "]"]
            source = "paths"
        names = {0: [], 1: ["features"], 2: ["context", "sequences"]}[len(self.features)]
        for name, part in zip(names, self.features, strict=True):
            lines += [f"{name} = {{", *[f"    {key!r}: {each.code()}," for key, each in part.items()], "}"]
        arguments = ", ".join([source, *[f"{name}={value!r}" for name, value in self.options.items()]])
        parse = f".{self._parser}({', '.join(names)})" if names else ""
        lines += [f"dataset = infeed.{READERS[self.format]}({arguments}){parse}"]
        return "\n".join([*lines, "for row in dataset.take(3):", "    print(row)", ""])


def _head(file: File, compression: str) -> bytes:
    buffer = bytearray(_HEAD_BYTES)
    with open_file(file, compression) as source:
        return bytes(buffer[: fill(source, memoryview(buffer))[0]])


def _first_match(patterns: dict[str, Any], subject: Any) -> str | None:
    return next((name for name, pattern in patterns.items() if re.match(pattern, subject, re.DOTALL)), None)


def _kind_of(file: File, given: str | None) -> tuple[str, str | None]:
    """The format, and the compression if the extension does not imply it."""
    implied, unnamed = compression_of(file.path), None
    if not implied:
        found = _first_match(_COMPRESSED, _head(file, ""))
        # A plain TFRecord file's first length can look like any of these.
        unnamed = found if found and _head(file, found) else None
    ending = r"(\.\w+)?$" if implied else "$"
    names = {name: rf".*\.({pattern}){ending}" for name, pattern in _EXTENSIONS.items()}
    kind = given or _first_match(names, file_name(file.path).lower())
    kind = kind or _first_match(_CONTENTS, _head(file, implied or unnamed or "")) or "text"
    return kind, None if kind == "parquet" else unnamed


def _tfds_splits(path: str) -> list[str] | None:
    if is_url(path) and shown(path) != path:
        return None
    try:
        (file,) = find_files(f"{path.rstrip('/')}/dataset_info.json")
    except (FileNotFoundError, PermissionError, ValueError):
        return None
    with open_file(file, "") as source:
        text = source.read() or b""
    try:
        return [split["name"] for split in json.loads(text)["splits"]]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise infeed.DataLossError(f"{shown(file.path)} lists no splits ({error!r})") from None


def reader_specs_for(paths: Sequence[str], given: str | None) -> list[ReaderSpec]:
    """Return a spec for each kind of file among the paths, and for each split of a TFDS folder."""
    specs, groups = [], dict[tuple[str, str | None], list[str]]()
    for path in paths:
        if given in (None, "tfds") and (splits := _tfds_splits(path)):
            specs += [ReaderSpec("tfds", [path], {"split": split}) for split in splits]
            continue
        if given == "tfds":
            raise FileNotFoundError(f"{shown(path)!r} has no dataset_info.json that lists splits")
        kinds = {file.path: _kind_of(file, given) for file in find_files(path)}
        # A pattern stays a pattern if all its files are of one kind.
        if len(distinct := set(kinds.values())) == 1:
            kinds = {path: distinct.pop()}
        for name, kind in kinds.items():
            groups.setdefault(kind, []).append(name)
    for (format_name, compression), members in groups.items():
        specs.append(ReaderSpec(format_name, members, {"compression_type": compression} if compression else {}))
    return specs
