"""What a pass has depended on besides its plan, which decides whether a cache file may keep it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from urllib.error import URLError

from infeed.errors import WorkerError

# A file's size and time of change; None if it is missing.
Stamp = list[int] | None


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return [status.st_size, status.st_mtime_ns]


def first_changed(files: Mapping[str, Stamp]) -> str | None:
    return next((path for path, before in files.items() if stamp(path) != before), None)


@dataclass(eq=False)
class Provenance:
    """The local files that inner datasets opened or skipped rows lacked, and why else a row was lost."""

    files: dict[str, Stamp] = field(default_factory=dict)
    hole: str | None = None

    def opened(self, paths: Iterable[str]) -> None:
        for path in paths:
            if "://" not in path:
                self.files.setdefault(path, stamp(path))

    def skipped(self, error: BaseException) -> None:
        """A row was skipped. Bad data stays bad, but a failure of a disk, a network or a process may pass."""
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
            causes.append(cause)
        for cause in causes:
            name = getattr(cause, "filename", None)
            path = os.fsdecode(name) if isinstance(name, str | bytes | os.PathLike) else None
            if isinstance(cause, FileNotFoundError) and path and "://" not in path:
                self.files[path] = None
            elif _may_pass(cause):
                self.hole = self.hole or repr(cause)

    def update(self, other: "Provenance") -> None:
        for path, before in other.files.items():
            self.files.setdefault(path, before)
        self.hole = self.hole or other.hole


def _may_pass(error: BaseException) -> bool:
    # Decoders raise a bare OSError, without an errno, for bad data. HTTP clients attach the response.
    passing = ConnectionError | TimeoutError | FileNotFoundError | PermissionError | URLError | WorkerError
    return isinstance(error, passing) or bool(getattr(error, "errno", None)) or hasattr(error, "response")
