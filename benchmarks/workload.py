"""What a benchmark is made of."""

import importlib
import pkgutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import workloads

# Builds a loader over the data in a folder, and returns a function that starts an epoch.
Side = Callable[[Path], Callable[[], Iterable[Any]]]


@dataclass(frozen=True)
class Workload:
    """A side is named "library" or "library: spelling". Ratios are to the best side of the `against` libraries.

    `make(folder, rng)` writes the data; workloads with the same `data` name share it. `rows(batch)` runs in
    the timed loop. `checksum(batch)` runs in the warm-up epoch, and its sum must be the same on every side.
    """

    name: str
    data: str
    make: Callable[[Path, np.random.Generator], None]
    sides: dict[str, Side]
    rows: Callable[[Any], int]
    checksum: Callable[[Any], int]
    against: tuple[str, ...]
    required: float | None = None
    # The suite that runs it: "main", "variants", "formats" or "sweep".
    suite: str = "main"
    # Why it cannot run on this machine, or None.
    unavailable: Callable[[], str | None] = lambda: None


def all_workloads() -> dict[str, Workload]:
    names = [module.name for module in pkgutil.iter_modules(workloads.__path__)]
    modules = [importlib.import_module(f"{workloads.__name__}.{name}") for name in names]
    return {each.name: each for module in modules for each in getattr(module, "WORKLOADS", ())}
