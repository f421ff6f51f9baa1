"""What S3, Google Cloud Storage and Azure need beyond fsspec's common interface.

Each can store an object with a `Content-Encoding`. Its size and ranges then count the packed bytes, so those
are what is fetched, where the libraries would unpack each range by itself.
"""

from collections.abc import Mapping
from typing import Any

from infeed.io.fetching import in_thread
from infeed.io.remote.failures import Changed
from infeed.io.remote.store import Listed, Pieces, encoding_of
from infeed.io.remote.systems import PIECE_BYTES, SystemStore, version_in


class S3Store(SystemStore):
    """Objects in S3, whose answers name their version, so that a range takes only one request."""

    _system: Any = None

    def encoding_in(self, info: Mapping[str, Any]) -> None:
        """A listing does not tell."""

    async def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        self._system = system = self._system or (await in_thread(self.resolve))[0]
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
            listed.check(int(answer["ContentRange"].rpartition("/")[2]), version_in(answer))
            self.answered_encoding = encoding_of(answer.get("ContentEncoding"))
            while piece := await answer["Body"].read(PIECE_BYTES):
                yield piece
        finally:
            answer["Body"].close()


class GcsStore(SystemStore):
    """Objects in Google Cloud Storage, which sends the stored bytes to a client that accepts gzip."""

    def encoding_in(self, info: Mapping[str, Any]) -> str:
        return encoding_of(info.get("contentEncoding"))

    def _verbatim(self) -> tuple[Any, str]:
        return self.resolve(session_kwargs={**self.resolve()[0].session_kwargs, "auto_decompress": False})

    async def stored_range(self, listed: Listed, start: int, stop: int) -> bytes:
        if not listed.encoding:
            return await super().stored_range(listed, start, stop)
        system, path = await in_thread(self._verbatim)
        return bytes(await system._cat_file(path, start=start, end=stop))


class AzureStore(SystemStore):
    """Objects in Azure Blob Storage or Data Lake Storage."""

    def encoding_in(self, info: Mapping[str, Any]) -> str:
        return encoding_of(getattr(info.get("content_settings"), "content_encoding", None))

    async def stored_range(self, listed: Listed, start: int, stop: int) -> bytes:
        if not listed.encoding:
            return await super().stored_range(listed, start, stop)
        system, path = await in_thread(self.resolve)
        container, name, version = system.split_path(path)
        async with system.service_client.get_blob_client(container, name) as blob:
            download = await blob.download_blob(start, stop - start, version_id=version, decompress=False)
            return bytes(await download.readall())
