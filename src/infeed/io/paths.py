"""From paths, URLs and globs to files with sizes."""

import glob
import os
import stat
from collections.abc import Iterable
from typing import Any

from infeed.io.urls import is_url, shown
from infeed.plan.node import File
from infeed.plan.storage import StorageOptions, inherited_by

__all__ = ["PathLike", "find_files", "is_url", "shown", "size_of"]

PathLike = str | bytes | os.PathLike[str]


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
        example = os.path.join(pattern, "*")
        raise IsADirectoryError(f"{pattern!r} is a folder: name its files, as in {example!r}")
    paths = glob.glob(pattern, recursive=True) or glob.glob(pattern.replace("[", "[[]"), recursive=True)
    return [file for path in paths if (file := _local_file(path))]


def _remote_matches(patterns: list[str], storage: StorageOptions | None) -> list[list[File]]:
    if not patterns:
        return []
    from infeed.io.remote.listing import find

    return find([(pattern, storage or inherited_by(pattern)) for pattern in patterns])


def find_files(patterns: PathLike | Iterable[PathLike], storage: StorageOptions | None = None) -> list[File]:
    """Each pattern's matches, sorted, in the order of the patterns. A pattern with no match is an error."""
    given = [patterns] if isinstance(patterns, str | bytes | os.PathLike) else patterns
    names = [os.fsdecode(each) for each in given]
    remote = iter(_remote_matches([name for name in names if is_url(name)], storage))
    files = []
    for pattern in names:
        matches = next(remote) if is_url(pattern) else _local_matches(pattern)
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
