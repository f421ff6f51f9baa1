"""Which file holds a cache.

Its name has a digest of all that decides the rows. So a stale cache is never found, and pipelines or ranks
that were given one name do not touch each other's files. What only a pass reveals is listed in the file.
"""

import errno
import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from infeed.block.block import Block
from infeed.block.positions import State
from infeed.ops.cache.file import VERSION, CacheFile, FileWriter, identity, remove_abandoned
from infeed.ops.cache.store import Contents, Variant, Writer
from infeed.plan.provenance import Provenance, first_changed

_SUFFIX = ".infeed"
_DIGEST_LENGTH = 24
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOGGER = logging.getLogger("infeed")


class DiskStore:
    """Keeps caches in files. A fingerprint stands for the plan, its functions and its data.

    It reads the file of the first of the `fingerprints` that has one, and writes only the very first's.
    """

    def __init__(self, prefix: str, fingerprints: Sequence[str]) -> None:
        self._prefix, self._fingerprints = prefix, fingerprints
        self._latest: CacheFile | None = None
        # Once the disk has been full, no later pass fills it again.
        self.has_room = True

    def _paths(self, variant: Variant) -> list[str]:
        digests = [hashlib.sha256(json.dumps([VERSION, each, variant]).encode()) for each in self._fingerprints]
        return [f"{self._prefix}.{digest.hexdigest()[:_DIGEST_LENGTH]}{_SUFFIX}" for digest in digests]

    def find(self, variant: Variant) -> Contents | None:
        paths, latest = self._paths(variant), self._latest
        path = next(filter(os.path.exists, paths), paths[0])
        try:
            if latest is None or (latest.path, latest.identity) != (path, identity(os.stat(path))):
                self._latest = latest = CacheFile(path)
        except FileNotFoundError:
            self._latest = latest = None
        return None if latest is None or first_changed(latest.provenance.files) else latest

    def writer(self, variant: Variant) -> Writer:
        pattern = f"{glob.escape(self._prefix)}.{'[0-9a-f]' * _DIGEST_LENGTH}{_SUFFIX}"
        path = self._paths(variant)[0]
        remove_abandoned(pattern)
        if self.has_room and (others := set(glob.glob(pattern)) - {path}):
            _LOGGER.warning(
                "writing the cache %s. Beside it are %d of other ranks or of a pipeline that has changed, such "
                "as %s: delete those that you no longer need",
                *(path, len(others), min(others)),
            )
        latest, outdated = self._latest, None
        if latest and latest.path == path and (changed := first_changed(latest.provenance.files)):
            _LOGGER.warning("writing the cache %s again, since %s has changed", path, changed)
            outdated = latest.identity
        return _DiskWriter(self, path, outdated)


class _DiskWriter:
    """Writes the file if it can. A full disk, or a row that a later pass may have, only costs the cache."""

    def __init__(self, store: DiskStore, path: str, outdated: tuple[int, ...] | None) -> None:
        self._store, self._path = store, path
        self._file: FileWriter | None = None
        if store.has_room:
            with self._unless_full():
                os.makedirs(os.path.dirname(path), exist_ok=True)
                self._file = FileWriter(path, outdated)

    @contextmanager
    def _unless_full(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            self._store.has_room = False
            self.close()
            _LOGGER.warning("going on without the cache %s, for which there is no room: %s", self._path, error)

    def append(self, chunk: Block, before: State) -> None:
        if self._file:
            with self._unless_full():
                self._file.append(chunk, before)

    def commit(self, labels: Mapping[int, str], provenance: Provenance) -> None:
        if self._file and provenance.hole:
            _LOGGER.warning(
                "not keeping the cache %s, since a row was skipped for a failure that may pass: %s",
                *(self._path, provenance.hole),
            )
        elif self._file:
            with self._unless_full():
                self._file.commit(labels, provenance)
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None
