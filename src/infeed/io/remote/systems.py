"""Every protocol of fsspec's other than HTTP."""

import re
from collections.abc import Mapping
from typing import Any

import fsspec

from infeed.io.fetching import in_thread
from infeed.io.remote.failures import Changed
from infeed.io.remote.store import Listed, Pieces, Store
from infeed.io.urls import links, shown

_PIECE_BYTES = 1 << 20
# What the file systems call the detail that changes with an object's contents, the most telling first.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime")


def _version(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)


class SystemStore(Store):
    """Objects in one of fsspec's file systems. Not all are thread-safe, so each call looks up its own."""

    @property
    def may_be_pattern(self) -> bool:
        return bool(re.search(r"[*?\[]", shown(self.url)))

    def _resolve(self) -> tuple[Any, str]:
        system, path = fsspec.url_to_fs(self.url, **self.options)
        return system, path

    def _listed(self, url: str, info: Mapping[str, Any]) -> Listed:
        if info["size"] is None:
            raise OSError("the storage does not tell the object's size")
        # An archive or a cache in a chain would do its work again for each range.
        return Listed(url, int(info["size"]), _version(info), serial=len(links(url)) > 1)

    def _probe(self) -> Listed:
        system, path = self._resolve()
        system.invalidate_cache(path)
        info = system.info(path)
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder: name its files, by adding '/*'")
        return self._listed(self.url, info)

    async def probe(self) -> Listed:
        return await in_thread(self._probe)

    def _matches(self) -> list[Listed | str]:
        system, path = self._resolve()
        system.invalidate_cache()
        found = system.glob(path, detail=True)
        if not found and "[" in path:
            found = system.glob(path.replace("[", "[[]"), detail=True)
        # The names lack the host, the credentials and the rest of a chain, which the pattern has around them.
        before, known, after = self.url.partition(path)
        return [
            self._listed(before + name + after if known else system.unstrip_protocol(name), info)
            for name, info in found.items()
            if info["type"] == "file"
        ]

    async def matches(self) -> list[Listed | str]:
        return await in_thread(self._matches)

    async def _check(self, listed: Listed) -> None:
        now = await self.probe()
        listed.check(now.size, now.version)

    async def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        system, path = await in_thread(self._resolve)
        if listed.serial:
            await self._check(listed)
            with await in_thread(system.open, path) as file:
                await in_thread(file.seek, start)
                while start < stop and (piece := await in_thread(file.read, min(stop - start, _PIECE_BYTES))):
                    start += len(piece)
                    yield piece
            return
        if system.async_impl:
            data = await system._cat_file(path, start=start, end=stop)
        else:
            data = await in_thread(lambda: self._resolve()[0].cat_file(path, start=start, end=stop))
        # The answer names no version, so only a later look can tell whose bytes these are.
        await self._check(listed)
        yield data[: stop - start]


class S3Store(SystemStore):
    """Objects in S3, whose answers name their version, so that a range takes only one request."""

    _system: Any = None

    async def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        self._system = system = self._system or (await in_thread(self._resolve))[0]
        bucket, key, version = system.split_path(self.url)
        options = {"Range": f"bytes={start}-{stop - 1}", **system.req_kw}
        options |= {"VersionId": version} if version else {}
        try:
            answer = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
        except OSError as error:
            if "InvalidRange" in str(error.__cause__):
                raise Changed(f"it had {listed.size} bytes, and now has fewer") from None
            raise
        try:
            if not answer.get("ContentRange", "").startswith(f"bytes {start}-"):
                raise OSError("the server sent another range than the one asked for")
            listed.check(int(answer["ContentRange"].rpartition("/")[2]), _version(answer))
            while piece := await answer["Body"].read(_PIECE_BYTES):
                yield piece
        finally:
            answer["Body"].close()
