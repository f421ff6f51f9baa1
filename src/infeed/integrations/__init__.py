"""Adapters for Lightning, the Transformers Trainer, Accelerate and Keras. Each is imported on first use."""

import importlib
from types import ModuleType

_ADAPTERS = ("accelerate", "keras", "lightning", "transformers")


def __getattr__(name: str) -> ModuleType:
    if name not in _ADAPTERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
