"""The stores' own fsspec packages against `mock_stores`. Each runs in a process with only loopback."""

import base64
import gzip
import random

import mock_stores
import pytest
from helpers import restored
from mock_stores import Blob

import infeed
from infeed.io import read_ahead
from infeed.io.paths import find_files
from infeed.io.remote import failures
from infeed.plan.storage import StorageOptions

failures.PAUSES = (0.001,) * 3
read_ahead.FIRST_RANGE = read_ahead.LARGEST_RANGE = read_ahead.SMALLEST_RANGE = 4000
LINES = [random.Random(number).randbytes(12).hex() for number in range(1000)]
TEXT = "\n".join(LINES).encode()


def check_store(store, root, options):
    packed = Blob(gzip.compress(TEXT), "gzip")
    store.blobs |= {"d/a.txt": Blob(TEXT), "d/b.txt": packed, "d/c.txt.gz": packed, "d/empty.txt": Blob(b"")}
    names = infeed.Dataset.list_files(f"{root}/d/*.txt*", shuffle=False, storage_options=options)
    assert list(names) == [f"{root}/{name}" for name in store.blobs]
    assert list(names.flat_map(infeed.TextLineDataset)) == LINES * 3
    dataset = infeed.TextLineDataset(f"{root}/d/b.txt", storage_options=options)
    with iter(dataset) as iterator:
        assert [next(iterator) for _ in range(900)] == LINES[:900]
        assert list(restored(dataset, iterator.state_dict())) == LINES[900:]
    store.blobs["d/b.txt"] = Blob(gzip.compress(TEXT, mtime=1), "gzip")
    with pytest.raises(OSError, match="has changed"):
        list(dataset)
    for absent in ("d/absent", "d/absent-*"):
        with pytest.raises(FileNotFoundError):
            find_files(f"{root}/{absent}", StorageOptions(options))
    store.refusal = 403, {}, {"error": {"message": "no access"}}
    for attempt in (lambda: list(dataset), lambda: find_files(f"{root}/d/*", StorageOptions(options))):
        with pytest.raises(PermissionError, match=r"/d/"):
            attempt()


def gcs():
    store = mock_stores.Gcs()
    check_store(store, "gs://data", {"token": "anon", "project": "me", "endpoint_url": store.url})


def azure():
    store, key = mock_stores.Azure(), base64.b64encode(b"a made-up key").decode()
    options = {"connection_string": f"AccountName=me;AccountKey={key};BlobEndpoint={store.url}/me"}
    for root in ("az://data", "abfs://data@me.dfs.core.windows.net"):
        store.refusal = None
        check_store(store, root, options)


def hub():
    store = mock_stores.Hub()
    options, root = {"endpoint": store.url, "token": "hf_hush"}, "hf://datasets/me/data"
    store.blobs = {f"train/{number}.txt": Blob(TEXT) for number in range(4)}
    store.commit()

    def api_calls():
        calls, store.requests = [path for path in store.requests if path.startswith("/api/")], []
        return len(calls)

    names = infeed.Dataset.list_files(f"{root}/train/*.txt", shuffle=False, storage_options=options)
    assert list(names) == [f"{root}/{name}" for name in store.blobs]
    assert api_calls() <= 5
    dataset = names.flat_map(infeed.TextLineDataset)
    assert list(dataset) == LINES * 4
    assert (api_calls(), store.sent) == (0, 4 * len(TEXT))

    # A dataset stays on its commit, and a new one takes the latest.
    store.blobs["train/0.txt"] = Blob(b"new")
    store.commit()
    assert list(dataset) == LINES * 4
    api_calls()
    assert list(infeed.TextLineDataset(list(map(str.lower, names)), storage_options=options)) == [
        "new",
        *LINES * 3,
    ]
    assert api_calls() <= 3
    assert list(infeed.TextLineDataset(f"{root}@{0:040x}/train/0*", storage_options=options)) == LINES
    api_calls()
    assert list(infeed.TextLineDataset(f"{root}@{0:040x}/train/0.txt", storage_options=options)) == LINES
    assert api_calls() == 0
    for url, given in [(f"{root}/train/absent", options), (f"{root}/train/*", options | {"token": "hf_wrong"})]:
        with pytest.raises(FileNotFoundError):
            infeed.TextLineDataset(url, storage_options=given)
