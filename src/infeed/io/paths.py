"""From paths, URLs and globs to files with sizes."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from infeed.errors import never_skipped
from infeed.io import local
from infeed.io.urls import is_http, is_url, links, shown
from infeed.plan.node import File
from infeed.plan.storage import StorageOptions, inherited_by

__all__ = ["PathLike", "find_files", "is_url", "shown", "size_of"]

PathLike = str | bytes | os.PathLike[str]

_NUMBER_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_MOST_PATHS = 1_000_000
# What Spark, Hive and Hadoop leave beside their output. Other names that begin with "_" are often data.
_MARKER = re.compile(
    r"(?:^|/)(?:_SUCCESS|_(?:common_)?metadata|_(?:started|committed)_\w+|\.[^/]*\.crc|[^/]*_\$folder\$)(?:$|::)"
    r"|(?:^|/)(?:_temporary|_spark_metadata|\.(?:spark|hive)-staging[^/]*)/"
)


def _names(patterns: Any) -> list[str]:
    is_many = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes | Mapping | io.IOBase)
    given = list(patterns) if is_many and getattr(patterns, "shape", None) != () else [patterns]
    for each in given:
        if not isinstance(each, str | bytes | os.PathLike):
            raise never_skipped(TypeError(f"a path must be a str, bytes or Path, not {type(each).__name__}"))
    return [name for each in given for name in _numbered(os.fsdecode(each))]


def _numbered(path: str) -> list[str]:
    """The paths that ranges such as `{000..127}` stand for."""
    head, *parts = _NUMBER_RANGE.split(path)
    if not parts or os.path.lexists(path):
        return [path]
    paths = [head]
    for first, last, tail in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if not 0 < (int(last) - int(first) + 1) * len(paths) <= _MOST_PATHS:
            raise ValueError(f"the range {{{first}..{last}}} must ascend, and give at most {_MOST_PATHS} paths")
        width = len(first) if first.startswith("0") else 0
        numbers = [str(number).zfill(width) for number in range(int(first), int(last) + 1)]
        paths = [start + number + tail for start in paths for number in numbers]
    return paths


def _is_wanted(path: str, pattern: str) -> bool:
    """A marker is left out, unless the pattern spells it out."""
    return not _MARKER.search(path) or bool(_MARKER.search(pattern))


def _local_matches(pattern: str) -> list[File]:
    def files(paths: list[str]) -> list[File]:
        return [File(path, size) for path in paths if (size := local.size(path)) is not None]

    paths = [path for path in local.matches(pattern) if _is_wanted(path, pattern)]
    if found := files(paths):
        return found
    inside = [path for folder in paths for path in local.below(folder)]
    return _plain_table(files([path for path in inside if _is_wanted(path, pattern)]))


def _plain_table(files: list[File]) -> list[File]:
    """The files of a folder, unless only a log can tell which of them are current."""
    if log := next((file.path for file in files if "/_delta_log/" in file.path), None):
        folder = shown(log).partition("/_delta_log/")[0]
        raise never_skipped(ValueError(f"{folder!r} is a Delta table: pass the files of one of its versions"))
    return files


def _remote_matches(patterns: list[str], storage: StorageOptions | None) -> list[list[File]]:
    if not patterns:
        return []
    from infeed.io.remote.listing import find

    try:
        listings = find([(pattern, storage or inherited_by(pattern)) for pattern in patterns])
    except IsADirectoryError:
        if len(patterns) > 1:
            return [_remote_matches([pattern], storage)[0] for pattern in patterns]
        if not _may_be_folder(patterns[0]):
            raise
        listings = [[]]
    results = []
    for pattern, found in zip(patterns, listings, strict=True):
        files = [file for file in found if _is_wanted(file.path, pattern)]
        if not files and _may_be_folder(pattern):
            (inside,) = _remote_matches([f"{pattern.rstrip('/')}/**"], storage)
            depth = pattern.rstrip("/").count("/") + 1
            hidden = re.compile(rf"([^/]*/){{{depth},}}\.")
            files = _plain_table([file for file in inside if not hidden.match(file.path)])
        results.append(files)
    return results


def _may_be_folder(url: str) -> bool:
    return not (is_http(url) or url.endswith("**")) and len(links(url)) == 1


def _is_remote(path: str) -> bool:
    return is_url(path) and not local.is_file_url(path)


def find_files(patterns: PathLike | Iterable[PathLike], storage: StorageOptions | None = None) -> list[File]:
    """Each pattern's matches, sorted, in the order of the patterns. A pattern with no match is an error.

    A pattern that matches only folders stands for all the files below them.
    """
    names = _names(patterns)
    remote = iter(_remote_matches(list(filter(_is_remote, names)), storage))
    files = []
    for pattern in names:
        matches = next(remote) if _is_remote(pattern) else _local_matches(pattern)
        if not matches:
            raise FileNotFoundError(f"no file matches {shown(pattern)!r}")
        files += sorted(matches)
    if not files:
        raise ValueError("the list of paths is empty")
    return files


def size_of(name: Any) -> int | None:
    """The bytes in the files that a row names, or None if it names none. A known URL costs no request."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    if (part := getattr(name, "nbytes", None)) is not None and isinstance(name, os.PathLike):
        return int(part)  # It stands for a part of its file.
    if is_url(path := os.fsdecode(name)):
        from infeed.io.remote.listing import last_seen

        if listed := last_seen(path, inherited_by(path)):
            return listed.size
    try:
        return sum(file.size for file in find_files(path))
    except ConnectionError:
        # Another worker may learn the size, and would then shard the files otherwise.
        raise
    except (OSError, ValueError, ImportError):
        return None
