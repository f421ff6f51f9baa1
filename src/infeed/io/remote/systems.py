"""Every protocol of fsspec's other than HTTP."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import fsspec
from fsspec.asyn import AsyncFileSystem

from infeed.io.fetching import in_thread
from infeed.io.remote.failures import ListingFailed
from infeed.io.remote.store import Listed, Pieces, Store
from infeed.io.urls import is_http, links, shown

PIECE_BYTES = 1 << 20
# What the file systems call the detail that changes with an object's contents, the most telling first.
_VERSION_KEYS = ("generation", "ETag", "etag", "blob_id", "mtime")
_TOO_LONG = "the storage sent more bytes than were asked for: it ignores ranges, or unpacks what it stores"


def version_in(info: Mapping[str, Any]) -> str | None:
    return next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)


@contextmanager
def _failure_kept() -> Iterator[None]:
    """Get a listing's failure past fsspec's `walk`. As in a local glob, a closed folder is passed over."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        raise
    except OSError as error:
        raise ListingFailed(error) from None


def _keep_listing_failures(system: Any) -> None:
    list_folder = system._ls if system.async_impl else system.ls

    def ls(*arguments: Any, **options: Any) -> Any:
        with _failure_kept():
            return list_folder(*arguments, **options)

    async def _ls(*arguments: Any, **options: Any) -> Any:
        with _failure_kept():
            return await list_folder(*arguments, **options)

    vars(system).update({"_ls": _ls} if system.async_impl else {"ls": ls})


def _finds_by_walking(system: Any) -> bool:
    base, name = (AsyncFileSystem, "_find") if system.async_impl else (fsspec.AbstractFileSystem, "find")
    return getattr(type(system), name) is getattr(base, name)


class SystemStore(Store):
    """Objects in one of fsspec's file systems. Not all are thread-safe, so each call looks up its own."""

    @property
    def may_be_pattern(self) -> bool:
        return bool(re.search(r"[*?\[]", shown(self.url)))

    def resolve(self, **extra: Any) -> tuple[Any, str]:
        """The file system, and the path within it. This may block."""
        if is_http(last := links(self.url)[-1]):
            from infeed.io.remote.web import system_options

            scheme = last.partition(":")[0].lower()
            extra[scheme] = system_options(scheme, self.options.get(scheme, {}))
        system, path = fsspec.url_to_fs(self.url, **self.options | extra)
        return system, path

    def encoding_in(self, info: Mapping[str, Any]) -> str | None:
        """`Listed.encoding`, from what the file system says about an object."""
        return ""

    def listed(self, url: str, info: Mapping[str, Any]) -> Listed:
        if info["type"] == "directory":
            raise IsADirectoryError("it is a folder: name its files, by adding '/*'")
        if info["size"] is None:
            raise OSError("the storage does not tell the object's size")
        # An archive or a cache in a chain would do its work again for each range.
        return Listed(url, int(info["size"]), version_in(info), len(links(url)) > 1, self.encoding_in(info))

    def look_up(self) -> Listed:
        """`probe`, blocking."""
        system, path = self.resolve()
        system.invalidate_cache(path)
        return self.listed(self.url, system.info(path))

    async def probe(self) -> Listed:
        return await in_thread(self.look_up)

    def glob(self) -> list[Listed | str]:
        """`matches`, blocking."""
        system, path = self.resolve()
        if _finds_by_walking(system):
            system, path = self.resolve(skip_instance_cache=True)
            _keep_listing_failures(system)
        system.invalidate_cache()
        return [self.listed(self._url_of(name, system, path), info) for name, info in files_in(system, path)]

    def _url_of(self, name: str, system: Any, pattern: str) -> str:
        """A name lacks the host, credentials and rest of a chain, which the URL has around the pattern."""
        # In "abfs://container@host/*", the host even lies between the pattern's first part and the rest.
        for start in (0, max(pattern.find("/"), 0)):
            before, known, after = self.url.partition(pattern[start:])
            if known and name.startswith(pattern[:start]):
                return before + name[start:] + after
        return str(system.unstrip_protocol(name))

    async def matches(self) -> list[Listed | str]:
        return await in_thread(self.glob)

    async def _check(self, listed: Listed) -> None:
        now = await self.probe()
        listed.check(now.size, now.version)

    async def stored_range(self, listed: Listed, start: int, stop: int) -> bytes:
        """One range, as the object is stored."""
        system, path = await in_thread(self.resolve)
        if system.async_impl:
            return bytes(await system._cat_file(path, start=start, end=stop))
        return await in_thread(lambda: bytes(self.resolve()[0].cat_file(path, start=start, end=stop)))

    async def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        if listed.serial:
            await self._check(listed)
            system, path = await in_thread(self.resolve)
            with await in_thread(system.open, path) as file:
                await in_thread(file.seek, start)
                while start < stop and (piece := await in_thread(file.read, min(stop - start, PIECE_BYTES))):
                    start += len(piece)
                    if start == listed.size and await in_thread(file.read, 1):
                        raise OSError(_TOO_LONG)
                    yield piece
            return
        data = await self.stored_range(listed, start, stop)
        # The answer names no version, so only a later look can tell whose bytes these are.
        if not listed.pinned:
            await self._check(listed)
        if len(data) > stop - start:
            raise OSError(_TOO_LONG)
        yield data


def files_in(system: Any, pattern: str) -> list[tuple[str, Mapping[str, Any]]]:
    """The name and the details of each file that a glob matches."""
    found = system.glob(pattern, detail=True)
    if not found and "[" in pattern:
        found = system.glob(pattern.replace("[", "[[]"), detail=True)
    return [(name, info) for name, info in found.items() if info["type"] == "file"]
