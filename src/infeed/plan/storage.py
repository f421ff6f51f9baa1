"""`storage_options`: the credentials and settings that go with remote files, and with nothing else."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_ORIGIN = re.compile(r".*://[^/?#]*")


class StorageOptions:
    """The arguments of one of fsspec's file systems. They decide no row, and no text or digest shows them."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = dict(values)

    def __repr__(self) -> str:
        return "StorageOptions(...)"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StorageOptions) and self.values == other.values

    def __hash__(self) -> int:
        return hash(frozenset(self.values))


def checked_storage(given: Mapping[str, Any] | None) -> StorageOptions | None:
    """Return a user's `storage_options` argument in its wrapper."""
    if not isinstance(given, Mapping | None):
        raise TypeError(f"storage_options must be a dict, not a {type(given).__name__}")
    return None if given is None else StorageOptions(given)


# Options by URL, by a URL's protocol and host or bucket, or under "" for every URL.
Inherited = Mapping[str, StorageOptions]
_INHERITED: ContextVar[Inherited] = ContextVar("infeed storage options")


def _keys(url: str) -> list[str]:
    return [url, *_ORIGIN.findall(url)]


def for_every_url(options: StorageOptions | None) -> Inherited:
    return {} if options is None else {"": options}


def passed_on(files: Iterator[tuple[str, StorageOptions]]) -> Inherited:
    """Return what readers inherit from these files. A credential goes to no other host or bucket."""
    return {**_INHERITED.get({}), **{key: options for url, options in files for key in _keys(url)}}


@contextmanager
def inheriting(inherited: Inherited) -> Iterator[None]:
    """Give these options to the sources that are made within the block, unless they have their own."""
    token = _INHERITED.set(inherited)
    try:
        yield
    finally:
        _INHERITED.reset(token)


def inherited_by(url: str) -> StorageOptions | None:
    """Return the options that the enclosing `inheriting` block has for a URL."""
    inherited = _INHERITED.get({})
    return next((inherited[key] for key in ("", *_keys(url)) if key in inherited), None)
