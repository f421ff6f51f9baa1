"""The cache file: a head, the chunks, an index and a tail.

The head is `MAGIC` and the version. The index is JSON: the names of the sources, each chunk's bytes, rows
and CRC-32, and the files of its `Provenance`.
The tail is the index's length and CRC-32, and `MAGIC` again. A file gets its name only once it is
complete and on the disk.
"""

import contextlib
import glob
import json
import mmap
import os
import secrets
import struct
import sys
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
from isal.isal_zlib import crc32

from infeed.block.arrays import Array, Indices, inverse
from infeed.block.block import Block
from infeed.block.memory import HOST
from infeed.block.origins import LABEL
from infeed.block.positions import State
from infeed.errors import DataLossError
from infeed.ops.cache import chunk
from infeed.plan.provenance import Provenance

VERSION = 1
MAGIC = b"infeedC\n"
_HEAD = struct.Struct(f"<8sI{chunk.ALIGNMENT - 12}s")
_TAIL = struct.Struct("<QI8s")
_PARTIAL = ".partial"
_MALFORMED = (ValueError, TypeError, LookupError, struct.error)


def _lock(file: BinaryIO) -> bool:
    """Whether nobody else has this file locked. A lock ends with its process."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def remove_abandoned(pattern: str) -> None:
    """Delete what killed writers have left of the files that match."""
    for path in glob.glob(f"{pattern}.*{_PARTIAL}"):
        with contextlib.suppress(OSError), open(path, "r+b") as file:
            # A new file may not have been locked yet.
            if os.path.getsize(path) and _lock(file):
                os.remove(path)


class FileWriter:
    """Writes a cache file under a temporary name, and renames it on `commit`."""

    def __init__(self, path: str, replaces: tuple[int, ...] | None = None) -> None:
        """`replaces` is the `identity` of an outdated file at `path`."""
        self._replaces = replaces
        self._path, self._partial = path, f"{path}.{secrets.token_hex(8)}{_PARTIAL}"
        self._chunks: list[tuple[int, int, int]] = []
        self._labels: set[int] = set()
        self._file = open(self._partial, "xb")  # noqa: SIM115
        _lock(self._file)
        try:
            self._file.write(_HEAD.pack(MAGIC, VERSION, b""))
            self._file.flush()
        except OSError:
            self.close()
            raise

    def append(self, rows: Block, before: State) -> None:
        nbytes = checksum = 0
        for piece in chunk.encode(rows, before):
            nbytes, checksum = nbytes + self._file.write(piece.data), crc32(piece.data, checksum)
        self._chunks.append((nbytes, len(rows), checksum))
        self._labels.update(np.unique(rows.origins[:, LABEL]).tolist())

    def commit(self, labels: Mapping[int, str], provenance: Provenance) -> None:
        used = [[label, labels[label]] for label in sorted(self._labels) if label in labels]
        index = json.dumps(
            {"labels": used, "chunks": self._chunks, "files": dict(provenance.files)}, separators=(",", ":")
        ).encode()
        self._file.write(index + _TAIL.pack(len(index), crc32(index), MAGIC))
        self._file.flush()
        os.fsync(self._file.fileno())
        if sys.platform == "win32":
            self._file.close()
        # Whoever finished first has written the same rows. Someone may also have deleted the partial file.
        if not os.path.exists(self._path) or identity(os.stat(self._path)) == self._replaces:
            with contextlib.suppress(FileNotFoundError):
                os.replace(self._partial, self._path)
        self.close()

    def close(self) -> None:
        # On a full disk, closing fails to write the rest of what is being discarded.
        with contextlib.suppress(OSError):
            self._file.close()
        with contextlib.suppress(FileNotFoundError):
            os.remove(self._partial)


def identity(status: os.stat_result) -> tuple[int, ...]:
    """Return values that change when a file is replaced or altered."""
    return status.st_ino, status.st_size, status.st_mtime_ns


class CacheFile:
    """Reads a complete cache: chunk by chunk, or by index from a memory map. It verifies each chunk it uses."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._mapped: Array | None = None
        self._checked: dict[int, chunk.Chunk] = {}
        with open(path, "rb") as file:
            self.identity = identity(os.fstat(file.fileno()))
            try:
                index = json.loads(self._index(file))
                self.labels: Mapping[int, str] = dict(index["labels"])
                self.provenance = Provenance(dict(index.get("files", {})))
                sizes, rows, self._checksums = np.array(index["chunks"], np.int64).reshape(-1, 3).T
            except _MALFORMED as error:
                raise self._damage(error) from None
        self.edges: Indices = np.cumsum([0, *rows])
        self._offsets = np.cumsum([_HEAD.size, *sizes])

    def _damage(self, problem: object) -> DataLossError:
        return DataLossError(f"{self.path}: the cache is damaged ({problem}): delete it to have it made again")

    def _index(self, file: BinaryIO) -> bytes:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        head = file.read(_HEAD.size)
        if size < _HEAD.size + _TAIL.size or not head.startswith(MAGIC):
            raise ValueError("it does not begin as a cache file does")
        if head != _HEAD.pack(MAGIC, VERSION, b""):
            raise ValueError(f"its head, of format version {_HEAD.unpack(head)[1]}, is not that of {VERSION}")
        file.seek(size - _TAIL.size)
        length, checksum, magic = _TAIL.unpack(file.read(_TAIL.size))
        if magic != MAGIC or length > size - _HEAD.size - _TAIL.size:
            raise ValueError("its end is missing")
        file.seek(size - _TAIL.size - length)
        index = file.read(length)
        if crc32(index) != checksum:
            raise ValueError("the checksum of its index is wrong")
        return index

    def _chunk(self, number: int, data: Array) -> chunk.Chunk:
        try:
            if crc32(data.data) != self._checksums[number]:
                raise ValueError(f"wrong checksum in rows {self.edges[number]} to {self.edges[number + 1] - 1}")
            return chunk.Chunk(data)
        except _MALFORMED as error:
            raise self._damage(error) from None

    def chunks(self, first: int) -> Iterator[tuple[Block, State]]:
        with open(self.path, "rb") as file:
            file.seek(int(self._offsets[first]))
            for number in range(first, len(self._checksums)):
                data = HOST.empty(int(self._offsets[number + 1] - self._offsets[number]))
                found = self._chunk(number, data[: file.readinto(data.data)])
                yield found.whole(), found.before

    def fetch(self, indices: Indices) -> Block:
        if self._mapped is None:
            with open(self.path, "rb") as file:
                self._mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        # One sort both groups the rows by chunk and reads them in order, which is faster than `rows_by_owner`.
        order = indices.argsort()
        ascending = indices[order]
        cuts, parts = ascending.searchsorted(self.edges), []
        for number in np.flatnonzero(np.diff(cuts)).tolist():
            if number not in self._checked:
                start, stop = self._offsets[number : number + 2]
                self._checked[number] = self._chunk(number, self._mapped[start:stop])
            own = ascending[cuts[number] : cuts[number + 1]]
            parts.append(self._checked[number].take(own - self.edges[number]))
        return Block.join(parts).take(inverse(order))
