"""HTTP and HTTPS, on the session of fsspec's file system.

fsspec's own reads would take a 5xx for a missing file, trust a server to honour Range, and miss a change.
"""

import functools
import re
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote, urlsplit
from urllib.request import getproxies

import fsspec

from infeed.errors import import_extra
from infeed.io.remote.failures import Changed, ListingFailed, Refused, with_retries
from infeed.io.remote.store import Listed, Pieces, Store, encoding_of
from infeed.plan.storage import StorageOptions

SILENT_SECONDS = 30.0
_BUFFER_BYTES = 1 << 18
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+|\*)")
_KEPT_IN_URLS = "%/:?@!$&'()*+,;=[]~"
aiohttp, yarl = import_extra("aiohttp", "remote"), import_extra("yarl", "remote")
HTTPFileSystem: Any = fsspec.get_filesystem_class("http")


async def _new_session(**options: Any) -> Any:
    # A serial file keeps its connection while it is open, so a limit on connections could deadlock.
    if "connector" not in options:
        options["connector"] = aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(**{"requote_redirect_url": False, **options})


def system_options(scheme: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of fsspec's file system for "http" or "https"."""
    options = {"get_client": _new_session, **fsspec.config.conf.get(scheme, {}), **given}
    # Only when needed, because aiohttp then reads the variables and `.netrc` on a thread for each request.
    if getproxies().keys() & {"http", "https"}:
        options["client_kwargs"] = {"trust_env": True, **options.get("client_kwargs", {})}
    return options


@functools.lru_cache(1024)
def _verbatim(url: str) -> Any:
    """The URL with its escapes as they are, because a signature covers them."""
    parts = urlsplit(url)
    origin = yarl.URL(f"{parts.scheme}://{parts.netloc}").with_path("")
    target = quote(parts.path + (f"?{parts.query}" if parts.query else ""), _KEPT_IN_URLS)
    return yarl.URL(str(origin).rstrip("/") + target, encoded=True)


def _span(response: Any) -> tuple[int, int | None]:
    """Where an answer begins, and the size of the whole object if it is stated."""
    if response.status != 206:
        return 0, response.content_length
    if not (found := _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))):
        raise OSError("the server's partial answer has no valid Content-Range")
    return int(found[1]), None if found[2] == "*" else int(found[2])


def _version(response: Any) -> str | None:
    return str(response.headers.get("ETag", "")).removeprefix("W/") or response.headers.get("Last-Modified")


def _encoding(response: Any) -> str:
    return encoding_of(response.headers.get("Content-Encoding"))


class _IndexPages(HTTPFileSystem):  # type: ignore[misc]
    """fsspec's glob over a store's index pages. Each page is tried again, and one that fails ends the glob."""

    cachable = False

    def __init__(self, store: Store, system: Any) -> None:
        super().__init__()
        self._store, self._system = store, system

    async def _ls(self, url: str, **_: Any) -> Any:
        try:
            return await with_retries(functools.partial(self._system._ls_real, url), self._store)
        except FileNotFoundError:
            return []
        except Exception as error:
            raise ListingFailed(error, is_final=True) from None

    async def _isdir(self, _: str) -> bool:
        """`find` asks this of the top folder, which is no match anyway."""
        return False

    _isfile = _isdir


class WebStore(Store):
    """Objects on a web server, read with range requests."""

    def __init__(self, url: str, storage: StorageOptions | None) -> None:
        super().__init__(url, storage)
        scheme = url.partition(":")[0].lower()
        self._system = fsspec.filesystem(scheme, **system_options(scheme, self.options))

    @property
    def may_be_pattern(self) -> bool:
        return "?" not in self.url and bool(re.search(r"[*\[]", urlsplit(self.url).path))

    @asynccontextmanager
    async def _get(self, span: str | None) -> AsyncIterator[Any]:
        silence = aiohttp.ClientTimeout(sock_connect=SILENT_SECONDS, sock_read=SILENT_SECONDS)
        options = {"timeout": silence, "read_bufsize": _BUFFER_BYTES, **self._system.kwargs}
        headers = {**options.pop("headers", {}), "Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={span}"} if span else {}
        session = await self._system.set_session()
        async with session.get(_verbatim(self.url), headers=headers, auto_decompress=False, **options) as reply:
            if reply.status not in (200, 206, 416):
                raise Refused(reply.status, reply.headers)
            yield reply

    async def probe(self) -> Listed:
        # A URL that is signed for GET refuses HEAD.
        async with self._get("0-0") as response:
            if response.status == 416:
                return Listed(self.url, 0, None)
            size, version, serial = _span(response)[1], _version(response), response.status == 200
            encoding = _encoding(response)
            if not serial:
                await response.read()
        if size is None:
            async with self._get(None) as response:
                size = sum([len(piece) async for piece in response.content.iter_any()])
        return Listed(self.url, size, version, serial, encoding)

    async def matches(self) -> list[Listed | str]:
        """The links that match in the server's index pages."""
        found = await _IndexPages(self, self._system)._glob(self.url, detail=True)
        return [url for url, info in found.items() if info["type"] == "file" and "?" not in url]

    async def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        async with self._get(f"{start}-{stop - 1}") as response:
            if response.status == 416:
                raise Changed(f"it had {listed.size} bytes, and now has fewer")
            position, size = _span(response)
            listed.check(size, _version(response))
            if _encoding(response) != listed.encoding:
                raise Changed("it now comes with another Content-Encoding")
            if position > start:
                raise OSError("the server sent another range than the one asked for")
            while position < stop and (piece := await response.content.readany()):
                if position + len(piece) > start:
                    yield piece[max(start - position, 0) : stop - position]
                position += len(piece)
