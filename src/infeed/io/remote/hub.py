"""Repositories on the Hugging Face Hub, which allows few API calls.

A listing pins the commit. A commit never changes, so its folders are listed once and a read checks nothing.
"""

import functools
import math
import os
import re
import threading
import time
from typing import Any

import fsspec

from infeed.io.fetching import in_thread
from infeed.io.remote.store import Listed
from infeed.io.remote.systems import SystemStore, files_in
from infeed.plan.storage import StorageOptions

_COMMIT = re.compile("[0-9a-f]{40}")
_MAKING = threading.Lock()


class _Hub:
    """One file system for all threads, since each of fsspec's own would list the folders again."""

    def __init__(self, storage: StorageOptions | None) -> None:
        self.system = fsspec.filesystem("hf", **(storage.values if storage else {}), skip_instance_cache=True)
        self.lock = threading.Lock()
        # For each revision of a repository: when its commit was asked for, and the answer.
        self._commits: dict[tuple[str, str, str], tuple[float, str]] = {}

    def pin(self, url: str, since: float) -> tuple[str, str]:
        """Return the root of the commit that a URL has meant at some time `since`, and the path below it."""
        from huggingface_hub import HfApi

        try:
            found = self.system.resolve_path(url)
        except FileNotFoundError:
            self.system.invalidate_cache()  # Or it would never ask again.
            raise
        kind, name, revision = key = found.repo_type, found.repo_id, found.revision
        if _COMMIT.fullmatch(revision):
            self._commits[key] = math.inf, revision
        if key not in self._commits or self._commits[key][0] < since:
            asked, api = time.monotonic(), HfApi(self.system.endpoint, self.system.token)
            self._commits[key] = asked, str(api.repo_info(name, repo_type=kind, revision=revision).sha)
        return f"{'' if kind == 'model' else f'{kind}s/'}{name}@{self._commits[key][1]}/", found.path_in_repo


@functools.lru_cache(16)
def _hub(storage: StorageOptions | None, _process: int) -> _Hub:
    return _Hub(storage)


class HubStore(SystemStore):
    """Files in a repository. Those that are looked up together share one request for the commit."""

    def __init__(self, url: str, storage: StorageOptions | None) -> None:
        super().__init__(url, storage)
        self._made = time.monotonic()

    @property
    def _hub(self) -> _Hub:
        with _MAKING:
            return _hub(self.storage, os.getpid())

    def _pinned(self, url: str, name: str, info: Any) -> Listed:
        return self.listed(url, info)._replace(pinned=name)

    def look_up(self) -> Listed:
        with (hub := self._hub).lock:
            name = "".join(hub.pin(self.url, self._made))
            return self._pinned(self.url, name, hub.system.info(name))

    def glob(self) -> list[Listed | str]:
        with (hub := self._hub).lock:
            root, pattern = hub.pin(self.url, self._made)
            found, head = files_in(hub.system, root + pattern), self.url.removesuffix(pattern)
        return [self._pinned(head + name.removeprefix(root), name, info) for name, info in found]

    async def stored_range(self, listed: Listed, start: int, stop: int) -> bytes:
        # Without fsspec's own read-ahead, which would fetch the next range too and drop it.
        system = (await in_thread(lambda: self._hub)).system
        return bytes(await in_thread(lambda: system.cat_file(listed.pinned, start, stop, cache_type="none")))
