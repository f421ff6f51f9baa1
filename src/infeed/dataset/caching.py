"""The operator that keeps rows for later epochs."""

import os
from typing import TYPE_CHECKING

from infeed.dataset.base import DatasetBase
from infeed.io.paths import PathLike, is_url
from infeed.ops.cache.node import Cache
from infeed.ops.cache.store import MemoryStore

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


class CachingOperators(DatasetBase):
    def cache(
        self, filename: PathLike = "", name: str | None = None, *, version: str | None = None
    ) -> "Dataset":
        """Keep the rows of the first whole pass without errors, and give them from then on.

        The rows are always those of epoch 0, so shuffle and augment after the cache. With a `filename`
        they go to `<filename>.<digest>.infeed`, which other processes use too. The digest covers the
        operators, the files, the data in memory, and the functions with all that they refer to, so a
        changed pipeline gets a new file. A `version` stands in for the functions and the data in memory.

        >>> squares = Dataset.range(3).map(lambda x: x * x).cache()
        >>> [int(x) for x in squares.repeat(2)]
        [0, 1, 4, 0, 1, 4]
        """
        path = os.fsdecode(filename)
        if version is not None and not isinstance(version, str):
            raise TypeError(f"version must be a str, not {version!r}")
        if not path:
            if version is not None:
                raise ValueError("version tells cache files apart, and there is no filename")
            return self._then(Cache, store=MemoryStore(), name=name)
        if is_url(path):
            raise ValueError("a cache needs a local path, or a mounted one, not a URL")
        from infeed.dataset.fingerprint import fingerprint
        from infeed.ops.cache.disk import DiskStore

        # The file outlives this process, so unseeded operators must give the same rows in the next.
        self.pipeline.adopt(self.pipeline.fixed_seeds())
        path = os.path.expanduser(path)
        prefix = os.path.abspath(os.path.join(path, "cache") if path.endswith(os.sep) else path)
        return self._then(
            Cache, store=DiskStore(prefix, fingerprint(self.plan, version)), filename=path, name=name
        )
