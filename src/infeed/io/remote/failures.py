"""Which failed requests are tried again, and the errors that users see.

A library's exception may hold the whole URL, so it is never raised or chained: a new one takes its text.
"""

import errno
import random
import re
import time
from asyncio import sleep
from collections.abc import Awaitable, Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from http.client import responses
from typing import Any, Protocol, TypeVar

from infeed.io.urls import shown, without_secrets

T = TypeVar("T")
# The longest pause in seconds before each further attempt. Any progress starts the list anew.
PAUSES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10.0, 10.0)
# A server that asks for a longer pause is tried again after this many seconds.
LONGEST_PAUSE = 120.0
_BY_STATUS: dict[int, type[OSError]] = {
    **dict.fromkeys((401, 403, 407), PermissionError),
    **dict.fromkeys((404, 410), FileNotFoundError),
    **dict.fromkeys((408, 429, *range(500, 600)), ConnectionError),
}
_KEPT_KINDS = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, MemoryError, ValueError)
# Each storage SDK has its own exception classes, and none of them is imported here.
_NETWORK_NAMES = re.compile("Connect|Timeout|Payload|Incomplete|HTTPClient|Transport|ServiceRe|^EOF|^gaierror")
_NETWORK_ERRNOS = (errno.EIO, errno.EBUSY, errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
# The jitter must not use up the numbers of a user's seeded `random`.
_JITTER = random.SystemRandom()


class Target(Protocol):
    """What a request is about."""

    url: str
    options: dict[str, Any]


class Refused(Exception):
    """The server answered with an error."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"the server answered {status} {responses.get(status, '')}".strip())
        self.status, self.headers = status, headers


class Changed(Exception):
    """The object is not the one that was listed."""


class ListingFailed(Exception):
    """Carries an error through fsspec's `walk`, which takes any OSError for an empty folder.

    A final one has been tried again and redacted already.
    """

    def __init__(self, error: Exception, is_final: bool = False) -> None:
        super().__init__()
        self.error, self.is_final = error, is_final


def _retry_after(error: BaseException | None) -> float:
    """The seconds that the answer in an SDK's error, or in its cause, asks a client to wait."""
    if error is None:
        return 0.0
    response = getattr(error, "response", error)
    headers = getattr(response, "headers", None)
    if isinstance(response, dict):
        headers = response.get("ResponseMetadata", {}).get("HTTPHeaders")
    text = str((headers or {}).get("retry-after", "")).strip()
    if text.isdecimal():
        return float(text)
    return mktime_tz(date) - time.time() if (date := parsedate_tz(text)) else _retry_after(error.__cause__)


def _status(error: BaseException | None) -> int | None:
    """The HTTP status in an SDK's error, or in its cause."""
    if error is None:
        return None
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        found = [response.get("ResponseMetadata", {}).get("HTTPStatusCode")]
    else:
        names = ("status", "status_code", "code")
        found = [getattr(holder, "__dict__", {}).get(name) for holder in (error, response) for name in names]
    return next((each for each in found if isinstance(each, int) and each >= 400), _status(error.__cause__))


def _kind(error: Exception) -> type[Exception]:
    names = [kind.__name__ for kind in type(error).__mro__]
    if any(map(_NETWORK_NAMES.search, names)):
        return OSError if "Certificate" in names[0] else ConnectionError
    if status := _status(error):
        return _BY_STATUS.get(status, OSError)
    # gcsfs gives a 403 no status and no class of its own.
    if "Credential" in names[0] or str(error).startswith("Forbidden"):
        return PermissionError
    if getattr(error, "errno", None) in _NETWORK_ERRNOS:
        return ConnectionError
    return next((kind for kind in _KEPT_KINDS if isinstance(error, kind)), OSError)


def redact_error(error: Exception, target: Target) -> Exception:
    """A new error with no secret in it. A ConnectionError is worth another attempt."""
    url, error = target.url, error.error if isinstance(error, ListingFailed) else error
    if isinstance(error, Changed):
        # With an errno it counts as transient, since another worker may have read the object in time.
        return OSError(errno.ESTALE, f"{shown(url)} has changed since it was listed: {error}")
    text = str(error) if isinstance(error, Refused) else f"{type(error).__name__}: {error}".rstrip(": ")
    redacted = _kind(error)(f"{shown(url)}: {without_secrets(text, url, target.options)}")
    vars(redacted)["retry_after"] = _retry_after(error)
    return redacted


async def back_off(error: Exception, failures: int) -> None:
    """Pause after this many failures in a row, or raise the last if there is to be no other attempt."""
    if not isinstance(error, ConnectionError):
        raise error
    if failures > len(PAUSES):
        raise ConnectionError(f"{error} (gave up after {failures} attempts)")
    asked = min(max(getattr(error, "retry_after", 0.0), 0.0), LONGEST_PAUSE)
    await sleep(asked + PAUSES[failures - 1] * _JITTER.uniform(0.5, 1))


async def with_retries(request: Callable[[], Awaitable[T]], target: Target) -> T:
    """Await a request, and repeat it after a pause while it fails with a network error."""
    failures = 0
    while True:
        try:
            return await request()
        except Exception as caught:
            if isinstance(caught, ListingFailed) and caught.is_final:
                error = caught.error
                break
            error, failures = redact_error(caught, target), failures + 1
        await back_off(error, failures)
    raise error
