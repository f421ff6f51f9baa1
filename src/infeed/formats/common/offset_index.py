"""Offset indexes: where each record of a local file begins, kept in the user's cache folder.

An index file has the offsets as int64, a JSON trailer, and the trailer's length and CRC-32. It gets its name
only once it is complete. One that is stale or damaged is built again, and one that cannot be saved stays in
memory. A lock on a file beside it lets processes share the scanning.
"""

import contextlib
import ctypes
import functools
import hashlib
import json
import mmap
import os
import struct
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from isal.isal_zlib import crc32

from infeed.block.arrays import Array, Indices, address_of, bytes_at
from infeed.errors import DataLossError, is_bad_data
from infeed.formats.common.progress import scan_progress
from infeed.plan.node import File

# It changes whenever a format's records begin elsewhere.
_VERSION = 1
_TAIL = struct.Struct("<II")
_SMALLEST_MAPPED = 1 << 18
# A file's times move in ticks, so a second change within one tick would go unseen.
_TICK_SECONDS = 0.02

Stamp = tuple[int, ...]


class Scannable(Protocol):
    """What an index needs of a file source."""

    @property
    def file(self) -> File: ...

    @property
    def index_key(self) -> str:
        """Whatever decides where the records begin, besides the file's bytes."""

    def scan(self) -> Iterator[Indices]:
        """Yield where each record begins, and then where the last one ends. Damage raises `DataLossError`."""


class OffsetIndex(NamedTuple):
    """Record i is the bytes `offsets[i]:offsets[i + 1]`. `problem` is the damage that follows the last one."""

    offsets: Indices
    problem: str | None
    stamp: Stamp
    # The index's own file and its stamp, if the offsets are mapped from it.
    mapped: tuple[str, Stamp] | None = None

    @property
    def records(self) -> int:
        return len(self.offsets) - 1

    def is_current(self, path: str) -> bool:
        """Whether the indexed file, and the memory of the offsets, are as they were."""
        if stamp_of(path) != self.stamp:
            return False
        try:
            return self.mapped is None or stamp_of(self.mapped[0]) == self.mapped[1]
        except OSError:
            return False


_UNSAVED: dict[str, OffsetIndex] = {}


def index_folder() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("INFEED_CACHE_DIR") or os.path.join(cache, "infeed"), "indexes")


def stamp_of(path: str) -> Stamp:
    """Return the file's size and times. Unlike the time of modification, that of change cannot be set back."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def indexes_of(sources: Sequence[Scannable]) -> list[OffsetIndex]:
    """Return each file's index, and build those that are missing. This process waits for others only last."""
    found = [_saved(source) for source in sources]
    missing = [number for number, index in enumerate(found) if index is None]
    with scan_progress(sum(sources[number].file.size for number in missing)) as advance:
        for wait in (False, True):
            for number in missing:
                found[number] = found[number] or _built(sources[number], wait, advance)
    return [index for index in found if index]


def _name(source: Scannable) -> str:
    key = json.dumps([_VERSION, sys.byteorder, source.index_key, os.path.realpath(source.file.path)])
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _saved(source: Scannable) -> OffsetIndex | None:
    name, stamp = _name(source), stamp_of(source.file.path)
    if name in _UNSAVED and _UNSAVED[name].stamp == stamp:
        return _UNSAVED[name]
    with contextlib.suppress(OSError, ValueError, struct.error):
        index = _loaded(path := str(index_folder() / name), stamp_of(path))
        return index if index.stamp == stamp else None
    return None


# Each piece of a file asks for its index, which is checked only once.
@functools.lru_cache(128)
def _loaded(path: str, own_stamp: Stamp) -> OffsetIndex:
    with open(path, "rb") as file:
        end = file.seek(-_TAIL.size, os.SEEK_END)
        length, checksum = _TAIL.unpack(file.read())
        nbytes = file.seek(end - length)
        if crc32(text := file.read(length)) != checksum:
            raise ValueError("the index's trailer is damaged")
        trailer, data = json.loads(text), _start_of(file, nbytes)
    if crc32(data.data) != trailer["crc"]:
        raise ValueError("the index's offsets are damaged")
    mapped = (path, own_stamp) if nbytes >= _SMALLEST_MAPPED else None
    return OffsetIndex(data.view(np.int64), trailer["problem"], tuple(trailer["stamp"]), mapped)


def _start_of(file: BinaryIO, nbytes: int) -> Array:
    """Map the file's first bytes, so that ranks share them. Python's `mmap` would hold a descriptor open."""
    if nbytes < _SMALLEST_MAPPED:
        return np.frombuffer(os.pread(file.fileno(), nbytes, 0), np.uint8)
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(nbytes)
    libc.mmap.restype = ctypes.c_ssize_t
    address = libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), ctypes.c_int64(0))
    if address == -1:
        raise OSError(ctypes.get_errno(), "the index cannot be mapped")
    data = bytes_at(address, nbytes)
    # Views keep `data` alive. At exit, threads may still be reading it.
    weakref.finalize(data, libc.munmap, ctypes.c_void_p(address_of(data)), size).atexit = False
    return data


def _built(source: Scannable, wait: bool, advance: Callable[[int], None]) -> OffsetIndex | None:
    """Return the index; or None, unless `wait`, if someone else is building it."""
    import fcntl

    path = index_folder() / _name(source)
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(open(path.with_suffix(".lock"), "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            # A child that was forked meanwhile has the descriptor too, so closing would not unlock it.
            stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            partial = path.with_suffix(".partial")
        except BlockingIOError:
            return None
        except OSError:
            partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
        if index := _saved(source):
            advance(source.file.size)
            return index
        with contextlib.suppress(OSError):
            try:
                with open(partial, "wb") as file:
                    _write(source, file, advance)
                # Any later write then changes its stamp, however soon it comes.
                os.utime(partial, (time.time(), time.time() - 1))
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        # A fault of the data's file, rather than of the cache folder, comes again here.
        return _saved(source) or _in_memory(source, advance)


def _scanned(
    source: Scannable, keep: Callable[[Indices], object], advance: Callable[[int], None]
) -> tuple[str | None, Stamp]:
    """Hand the offsets to `keep`. Return the damage that ended them, and the file's stamp."""
    stamp, done, problem = stamp_of(source.file.path), 0, None
    time.sleep(min(max(stamp[-1] / 1e9 + _TICK_SECONDS - time.time(), 0), _TICK_SECONDS))
    try:
        for offsets in filter(len, source.scan()):
            keep(np.ascontiguousarray(offsets, np.int64))
            advance(int(offsets[-1]) - done)
            done = int(offsets[-1])
    except DataLossError as error:
        if not is_bad_data(error):
            raise
        problem = str(error)
    if stamp_of(source.file.path) != stamp:
        raise ValueError(f"{source.file.path} changed while it was being indexed")
    return problem, stamp


def _write(source: Scannable, file: BinaryIO, advance: Callable[[int], None]) -> None:
    checksum = 0

    def keep(offsets: Indices) -> None:
        nonlocal checksum
        file.write(offsets.data)
        checksum = crc32(offsets.data, checksum)

    problem, stamp = _scanned(source, keep, advance)
    trailer = json.dumps({"path": source.file.path, "stamp": stamp, "crc": checksum, "problem": problem})
    file.write(trailer.encode() + _TAIL.pack(len(trailer), crc32(trailer.encode())))


def _in_memory(source: Scannable, advance: Callable[[int], None]) -> OffsetIndex:
    parts: list[Indices] = []
    problem, stamp = _scanned(source, parts.append, advance)
    index = _UNSAVED[_name(source)] = OffsetIndex(np.concatenate(parts), problem, stamp)
    return index
