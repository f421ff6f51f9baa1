"""Finding remote objects, and remembering what was found."""

import asyncio
from collections import OrderedDict
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from infeed.io import fetching
from infeed.io.remote.failures import with_retries
from infeed.io.remote.store import Listed, Store
from infeed.io.remote.systems import S3Store, SystemStore
from infeed.io.urls import is_http, links

T = TypeVar("T")
_MOST_REMEMBERED = 1 << 20
_MOST_REQUESTS = 32
# Only the event loop's thread changes it.
_REMEMBERED: OrderedDict[str, Listed] = OrderedDict()


def store_of(url: str) -> Store:
    """The storage that serves a URL's protocol."""
    if is_http(url):
        from infeed.io.remote.web import WebStore

        return WebStore(url)
    return S3Store(url) if url.startswith(("s3://", "s3a://")) and len(links(url)) == 1 else SystemStore(url)


def last_seen(url: str) -> Listed | None:
    """What the latest listing said about a URL, if it is remembered."""
    return _REMEMBERED.get(url)


def as_listed(url: str) -> Listed | None:
    """What a listing said, if `url` is the very string that it handed out.

    So the rows of `list_files` cost no further request, while a name that the user gives is looked up afresh.
    """
    listed = last_seen(url)
    return listed if listed and listed.url is url else None


def _remember(found: Listed) -> Listed:
    if (known := last_seen(found.url)) is None or known != found:
        # A copy, which no string of the user's can be.
        known = _REMEMBERED[found.url] = found._replace(url=f"{found.url} "[:-1])
        if len(_REMEMBERED) > _MOST_REMEMBERED:
            _REMEMBERED.popitem(last=False)
    return known


async def _all(requests: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first in that order to fail ends the others."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _probed(found: Listed | str, limit: asyncio.Semaphore) -> Listed:
    if isinstance(found, Listed):
        return _remember(found)
    async with limit:
        return _remember(await with_retries(store_of(found).probe, found))


async def _matches(pattern: str, limit: asyncio.Semaphore) -> list[Listed]:
    if listed := as_listed(pattern):
        return [listed]
    store = store_of(pattern)
    # A name such as "data [1].txt" means itself before it means a pattern.
    if not (store.may_be_pattern and "*" in pattern):
        try:
            return [await _probed(pattern, limit)]
        except FileNotFoundError:
            if not store.may_be_pattern:
                raise
    async with limit:
        found = await with_retries(store.matches, pattern)
    return await _all(_probed(each, limit) for each in found)


def find(patterns: Sequence[str]) -> list[list[Listed]]:
    """The matches of each pattern, looked up side by side."""
    if all(known := [as_listed(pattern) for pattern in patterns]):
        return [[listed] for listed in known if listed]
    limit = asyncio.Semaphore(_MOST_REQUESTS)
    return fetching.finish(_all(_matches(pattern, limit) for pattern in patterns))
