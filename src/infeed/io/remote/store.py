"""What every kind of remote storage provides."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from infeed.io.remote.failures import Changed
from infeed.plan.storage import StorageOptions

Pieces = AsyncGenerator[bytes, None]
_ENCODINGS = {"gzip": "GZIP", "x-gzip": "GZIP", "deflate": "ZLIB", "zstd": "ZSTD", "br": "BROTLI"}


def encoding_of(header: str | None) -> str:
    """The compression that a `Content-Encoding` names. Uploads may leave other words there, like "utf-8"."""
    words = [word.strip() for word in (header or "").lower().split(",")]
    return " and ".join(_ENCODINGS[word] for word in words if word in _ENCODINGS)


class Listed(NamedTuple):
    """An object as it was found. A `serial` one is best read in one go, from its start."""

    url: str
    size: int
    version: str | None
    serial: bool = False
    # What its `Content-Encoding` has packed it with, as a `compression_type`. None if only a read will tell.
    encoding: str | None = ""
    # Its name in the store for this very version, if there is one.
    pinned: str | None = None

    def check(self, size: int | None, version: str | None) -> None:
        """Compare with what a later answer says, as far as it does."""
        if size not in (None, self.size):
            raise Changed(f"it had {self.size} bytes, and now has {size}")
        if version and self.version and version != self.version:
            raise Changed("it has been replaced by another of the same size")


class Store:
    """The storage behind one URL or pattern. A method makes one attempt, and raises its library's errors."""

    # The encoding that the latest of `pieces` came in, where a listing does not tell it.
    answered_encoding = ""

    def __init__(self, url: str, storage: StorageOptions | None) -> None:
        self.url, self.storage, self.options = url, storage, storage.values if storage else {}

    @property
    def may_be_pattern(self) -> bool:
        raise NotImplementedError

    async def probe(self) -> Listed:
        """The object of exactly this name."""
        raise NotImplementedError

    async def matches(self) -> list[Listed | str]:
        """The objects that this pattern names, or their URLs if they have yet to be probed."""
        raise NotImplementedError

    def pieces(self, listed: Listed, start: int, stop: int) -> Pieces:
        """The bytes from `start` on, up to `stop` at most, as they are stored."""
        raise NotImplementedError
