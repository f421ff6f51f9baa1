"""The exceptions that infeed raises, besides ValueError and TypeError for bad arguments."""

import errno
import importlib
from types import ModuleType
from typing import TypeVar

E = TypeVar("E", bound=BaseException)
_MARK = "infeed_never_skipped"
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.ENOBUFS)


class DataLossError(Exception):
    """A file is damaged or cut short."""


class WorkerError(RuntimeError):
    """A worker process or another rank died, failed or diverged."""


class OutOfRangeError(IndexError):
    """A `MultiDeviceIterator` has no more elements."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"this feature needs {module!r}: install infeed with its {extra!r} extra (infeed[{extra}])"
        ) from error


def never_skipped(error: E) -> E:
    """Mark an error as one of the program, such as a wrong argument, so that `ignore_errors` raises it."""
    vars(error)[_MARK] = True
    return error


def is_bad_data(error: BaseException) -> bool:
    """Whether `ignore_errors` may skip it: not a wrong program, a missing package or a lack of resources."""
    if isinstance(error, OSError) and error.errno in _EXHAUSTED:
        return False
    return not isinstance(error, ImportError | MemoryError | NameError) and _MARK not in vars(error)
