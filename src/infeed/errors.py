"""The exceptions that infeed raises, besides ValueError and TypeError for bad arguments."""

import importlib
from types import ModuleType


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
