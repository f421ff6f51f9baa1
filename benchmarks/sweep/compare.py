"""Runs the sweep's libraries in turn, and compares them."""

import importlib.util
import json
from typing import NamedTuple

from benchmarks.runner import library, run_module
from benchmarks.sweep.cases import CASES

# Each library's module, and the package that it needs.
_LIBRARIES = {
    "infeed": ("with_infeed", "infeed"),
    "tf.data": ("with_tf", "tensorflow"),
    "Grain": ("with_grain", "grain"),
    "DataLoader": ("with_loader", "torch"),
    "SPDL": ("with_spdl", "spdl"),
}
INTERFACES = ("infeed", "infeed: MultiDeviceIterator", "infeed: distribute")
# Each side is first timed this long. That cannot settle a ratio below the second figure.
_FIRST_SECONDS, _CLEAR_RATIO = 0.1, 1.3


def chosen_cases(names):
    return [
        name for name, case in CASES.items() if {"sweep", f"sweep-{name}", f"sweep-{case.part}"} & set(names)
    ]


def _rates(sizes, root, seed, only, seconds):
    runs = [
        run_module("sweep.timing", module, json.dumps(sizes), root, seed, seconds)
        for name, (module, package) in _LIBRARIES.items()
        if only in name and importlib.util.find_spec(package)
    ]
    results = {name: {"sizes": {}} for name in sizes}
    for name in sizes:
        for size in sizes[name]:
            sides = {side: result for run in runs for side, result in run.get(name, {}).get(size, {}).items()}
            delivered = {side: result["rows"] for side, result in sides.items() if result["rows"] is not None}
            if len(set(delivered.values())) > 1:
                raise RuntimeError(f"{name}, {size}: the sides delivered different rows: {delivered}")
            if size != "check":
                results[name]["sizes"][size] = {side: round(sides[side]["rate"]) for side in sides}
    return results


def compare(names, root, seed, only="", sizes=None, settle_seconds=0.0):
    """For each case and size, the rate of each side. Close calls are timed again, for `settle_seconds`."""
    chosen = {name: ["check", *(s for s in CASES[name].sizes if not sizes or s in sizes)] for name in names}
    results, close = _rates(chosen, root, seed, only, _FIRST_SECONDS), {}
    for line in ranked(results):
        if line.peer and min(line.ratios) < _CLEAR_RATIO:
            close.setdefault(line.case, []).append(line.size)
    if close and settle_seconds:
        for name, entry in _rates(close, root, seed, only, settle_seconds).items():
            results[name]["sizes"] |= entry["sizes"]
    return results


class Line(NamedTuple):
    """One case at one size. `rates` are infeed's, by interface. There is no peer if none has the case."""

    case: str
    size: str
    rates: list[int]
    peer: str | None
    peer_rate: int

    @property
    def ratios(self):
        return [rate / self.peer_rate for rate in self.rates] if self.peer else []


def ranked(results):
    """The lowest ratio first."""
    lines = []
    for name, entry in results.items():
        for size, rates in entry["sizes"].items():
            peer = max((side for side in rates if library(side) != "infeed"), key=rates.get, default=None)
            lines.append(
                Line(name, size, [rates.get(each, 0) for each in INTERFACES], peer, rates.get(peer, 0))
            )
    return sorted(lines, key=lambda line: min(line.ratios, default=float("inf")))


def show(results):
    print(
        f"\n{'sweep: rows/s, and ratio':34}{'iter':>22}{'MultiDeviceIterator':>22}{'distribute':>22}  best peer"
    )
    for line in ranked(results):
        ratios = [f"{ratio:.2f}x" for ratio in line.ratios] or [""] * len(line.rates)
        cells = "".join(f"{rate:13,}{ratio:>9}" for rate, ratio in zip(line.rates, ratios, strict=True))
        peer = f"{line.peer}, {line.peer_rate:,}" if line.peer else "none"
        print(f"  {line.case:27}{line.size:5}{cells}  {peer}", flush=True)
