"""What every kind of remote storage provides."""

from collections.abc import AsyncGenerator
from typing import NamedTuple

from infeed.io.remote.failures import Changed
from infeed.plan.storage import StorageOptions

Pieces = AsyncGenerator[bytes, None]


class Listed(NamedTuple):
    """An object as it was found. A `serial` one is best read in one go, from its start."""

    url: str
    size: int
    version: str | None
    serial: bool = False

    def check(self, size: int | None, version: str | None) -> None:
        """Compare with what a later answer says, as far as it does."""
        if size not in (None, self.size):
            raise Changed(f"it had {self.size} bytes, and now has {size}")
        if version and self.version and version != self.version:
            raise Changed("it has been replaced by another of the same size")


class Store:
    """The storage behind one URL or pattern. A method makes one attempt, and raises its library's errors."""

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
        """The bytes from `start` on, up to `stop` at most."""
        raise NotImplementedError
