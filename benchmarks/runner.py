"""Runs each side of a workload in turn, and compares them."""

import json
import os
import statistics
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np

from benchmarks.workload import Workload

DALI_PYTHON = os.environ.get("DALI_PYTHON", ".venv-dali/bin/python")
QUIET_PEERS = {"TF_CPP_MIN_LOG_LEVEL": "3", "HF_HUB_OFFLINE": "1", "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


def data_folder(workload: Workload, root: Path, seed: int) -> Path:
    folder = root / f"{workload.data}-{seed}"
    if not (folder / ".complete").exists():
        folder.mkdir(parents=True, exist_ok=True)
        workload.make(folder, np.random.default_rng([seed, zlib.crc32(workload.data.encode())]))
        (folder / ".complete").touch()
    return folder


def run_module(module: str, *arguments: object, python: str = sys.executable, **variables: str) -> dict:
    """What a module of this package prints last, as JSON."""
    command = [python, "-m", f"benchmarks.{module}", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | QUIET_PEERS | variables)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def library(side: str) -> str:
    return side.partition(":")[0]


def median_and_spread(values: list[float]) -> tuple[float, float]:
    """The spread is the interquartile range, as a share of the median."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return median, (high - low) / median


def compare(workload: Workload, folder: Path, seconds: float, only: str = "") -> dict:
    sides = {}
    for side in (side for side in workload.sides if only in side):
        module, python = ("with_dali", DALI_PYTHON) if library(side) == "DALI" else ("side", sys.executable)
        if not os.path.exists(python):
            print(f"{workload.name}: {side} is not measured, because {python} is missing: run `make dali`")
            continue
        result = run_module(module, workload.name, side, folder, seconds, python=python)
        rate, spread = median_and_spread(result.pop("rates"))
        sides[side] = {**result, "rate": rate, "spread": spread}
    delivered = {side: (result["rows"], result["checksum"]) for side, result in sides.items()}
    if len(set(delivered.values())) > 1:
        raise RuntimeError(f"{workload.name}: the sides delivered different rows: {delivered}")
    peers = [side for side in sides if library(side) in workload.against]
    best = max(peers, key=lambda side: sides[side]["rate"], default=None)
    for result in sides.values():
        result["ratio"] = result["rate"] / sides[best]["rate"] if best else None
    return {"sides": sides, "best_peer": best, "required": workload.required, "suite": workload.suite}


def show(name: str, comparison: dict) -> None:
    required = f", required {comparison['required']}x" if comparison["required"] else ""
    print(f"\n{name} (ratios to {comparison['best_peer']}{required})")
    for side, result in comparison["sides"].items():
        ratio = f"{result['ratio']:7.2f}x" if result["ratio"] else " " * 8
        print(
            f"  {side:34}{result['rate']:>13,.0f} rows/s ±{result['spread']:4.0%}{ratio}"
            f"{result['cpu_seconds']:8.2f} CPU s/epoch{result['peak_bytes'] / 1e6:7.0f} MB",
            flush=True,
        )
