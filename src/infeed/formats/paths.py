"""From paths, URLs and globs to files with sizes."""

import glob
import os
import stat
from collections.abc import Iterable
from typing import Any

from infeed.plan.node import File

PathLike = str | bytes | os.PathLike[str]


def is_url(path: str) -> bool:
    return "://" in path


def shown(path: str) -> str:
    """The path as messages and origins give it."""
    return path


def _local_file(path: str) -> File | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return None if stat.S_ISDIR(status.st_mode) else File(path, status.st_size)


def _local_matches(pattern: str) -> list[File]:
    pattern = os.path.expanduser(pattern)
    # A name such as "data [1].txt" means itself before it means a pattern.
    if file := _local_file(pattern):
        return [file]
    if os.path.isdir(pattern):
        raise IsADirectoryError(
            f"{pattern!r} is a folder: name its files, as in {os.path.join(pattern, '*')!r}"
        )
    paths = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    return [file for path in paths if (file := _local_file(path))]


def _remote_matches(pattern: str) -> list[File]:
    import fsspec

    system, path = fsspec.url_to_fs(pattern)
    found = system.glob(path, detail=True)
    return [
        File(system.unstrip_protocol(name), info["size"])
        for name, info in found.items()
        if info["type"] == "file"
    ]


def find_files(patterns: PathLike | Iterable[PathLike]) -> list[File]:
    """Each pattern's matches, sorted, in the order of the patterns. A pattern with no match is an error."""
    files = []
    for each in [patterns] if isinstance(patterns, str | bytes | os.PathLike) else patterns:
        pattern = os.fsdecode(each)
        matches = _remote_matches(pattern) if is_url(pattern) else _local_matches(pattern)
        if not matches:
            raise FileNotFoundError(f"no file matches {shown(pattern)!r}")
        files += sorted(matches)
    if not files:
        raise ValueError("the list of paths is empty")
    return files


def size_of(name: Any) -> int | None:
    """The bytes in the files that a row names, or None if it names none."""
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    try:
        return sum(file.size for file in find_files(name))
    except (OSError, ValueError):
        return None
