"""Which file holds a cache.

Its name has a digest of all that decides the rows. So a stale cache is never found, and pipelines or ranks
that were given one name do not touch each other's files.
"""

import glob
import hashlib
import json
import logging
import os

from infeed.ops.cache.file import VERSION, CacheFile, FileWriter, identity, remove_abandoned
from infeed.ops.cache.store import Contents, Variant, Writer

_SUFFIX = ".infeed"
_DIGEST_LENGTH = 24
_LOGGER = logging.getLogger("infeed")


class DiskStore:
    """Keeps caches in files. `fingerprint` stands for the plan, its functions and its data."""

    def __init__(self, prefix: str, fingerprint: str) -> None:
        self._prefix, self._fingerprint = prefix, fingerprint
        self._latest: CacheFile | None = None

    def _path(self, variant: Variant) -> str:
        digest = hashlib.sha256(json.dumps([VERSION, self._fingerprint, variant]).encode()).hexdigest()
        return f"{self._prefix}.{digest[:_DIGEST_LENGTH]}{_SUFFIX}"

    def find(self, variant: Variant) -> Contents | None:
        path, latest = self._path(variant), self._latest
        try:
            if latest is None or (latest.path, latest.identity) != (path, identity(os.stat(path))):
                self._latest = latest = CacheFile(path)
        except FileNotFoundError:
            self._latest = latest = None
        return latest

    def writer(self, variant: Variant) -> Writer:
        os.makedirs(os.path.dirname(self._prefix), exist_ok=True)
        pattern = f"{glob.escape(self._prefix)}.{'[0-9a-f]' * _DIGEST_LENGTH}{_SUFFIX}"
        path = self._path(variant)
        remove_abandoned(pattern)
        if others := set(glob.glob(pattern)) - {path}:
            _LOGGER.warning(
                "writing the cache %s. Beside it are %d of other ranks or of a pipeline that has changed, such "
                "as %s: delete those that you no longer need",
                *(path, len(others), min(others)),
            )
        return FileWriter(path)
