"""Finding remote objects, and remembering what was found."""

import asyncio
from collections import OrderedDict
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, TypeVar

from infeed.io import fetching
from infeed.io.remote.clouds import AzureStore, GcsStore, S3Store
from infeed.io.remote.failures import with_retries
from infeed.io.remote.hub import HubStore
from infeed.io.remote.store import Listed, Store
from infeed.io.remote.systems import SystemStore
from infeed.io.urls import is_http, links
from infeed.plan.node import File
from infeed.plan.storage import StorageOptions

T = TypeVar("T")
_MOST_REMEMBERED = 1 << 20
_MOST_REQUESTS = 32
_STORES: dict[str, type[Store]] = {
    **dict.fromkeys(("s3", "s3a"), S3Store),
    **dict.fromkeys(("gs", "gcs"), GcsStore),
    **dict.fromkeys(("az", "abfs", "abfss"), AzureStore),
    "hf": HubStore,
}
# Only the event loop's thread changes it.
_REMEMBERED: OrderedDict[tuple[str, StorageOptions | None], Listed] = OrderedDict()


def store_of(url: str, storage: StorageOptions | None) -> Store:
    """The storage that serves a URL's protocol."""
    if is_http(url):
        from infeed.io.remote.web import WebStore

        return WebStore(url, storage)
    # The Hub's buckets have no commits.
    is_plain = len(links(url)) == 1 and not url.startswith("hf://buckets/")
    return _STORES.get(url.partition(":")[0] if is_plain else "", SystemStore)(url, storage)


def last_seen(url: str, storage: StorageOptions | None) -> Listed | None:
    """What the latest listing said about a URL, if it is remembered."""
    return _REMEMBERED.get((url, storage))


def as_listed(url: str, storage: StorageOptions | None) -> Listed | None:
    """What a listing said, if `url` is the very string that it handed out.

    So the rows of `list_files` cost no further request, while a name that the user gives is looked up afresh.
    """
    listed = last_seen(url, storage)
    return listed if listed and listed.url is url else None


def _remember(found: Listed, storage: StorageOptions | None) -> File:
    if (known := last_seen(found.url, storage)) is None or known != found:
        # A copy, which no string of the user's can be.
        known = _REMEMBERED[found.url, storage] = found._replace(url=f"{found.url} "[:-1])
        if len(_REMEMBERED) > _MOST_REMEMBERED:
            _REMEMBERED.popitem(last=False)
    return File(known.url, known.size, storage)


async def _all(requests: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Their results in order. The first in that order to fail ends the others."""
    tasks = [asyncio.ensure_future(request) for request in requests]
    try:
        return [await task for task in tasks]
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _probed(store: Store, limit: asyncio.Semaphore) -> File:
    async with limit:
        return _remember(await with_retries(store.probe, store), store.storage)


async def _matches(store: Store, limit: asyncio.Semaphore) -> list[File]:
    pattern, storage = store.url, store.storage
    if listed := as_listed(pattern, storage):
        return [File(listed.url, listed.size, storage)]
    # A name such as "data [1].txt" means itself before it means a pattern.
    if not (store.may_be_pattern and "*" in pattern):
        try:
            return [await _probed(store, limit)]
        except FileNotFoundError:
            if not store.may_be_pattern:
                raise
    async with limit:
        found = await with_retries(store.matches, store)
    probed = await _all(_probed(store_of(url, storage), limit) for url in found if isinstance(url, str))
    return probed + [_remember(each, storage) for each in found if isinstance(each, Listed)]


def find(patterns: Sequence[tuple[str, StorageOptions | None]]) -> list[list[File]]:
    """The matches of each pattern under its options, looked up side by side."""
    known = [
        [File(url, listed.size, storage)] for url, storage in patterns if (listed := as_listed(url, storage))
    ]
    if len(known) == len(patterns):
        return known
    stores, limit = [store_of(*pattern) for pattern in patterns], asyncio.Semaphore(_MOST_REQUESTS)
    return fetching.finish(_all(_matches(store, limit) for store in stores))
