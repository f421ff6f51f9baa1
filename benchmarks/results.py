"""The file of results: sections of entries by name, each of which names the machine that measured it."""

import json
import os
import platform
import shutil
import subprocess
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

PATH = Path(__file__).with_name("results.json")
_PACKAGES = (
    "numpy numba pyarrow pillow tensorflow tensorflow-cpu torch torchdata grain spdl datasets webdataset"
)


def _hardware():
    lines = [line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines()]
    model = next((value.strip() for key, _, value in lines if key.strip() == "model name"), platform.machine())
    parts = [model, f"{len(os.sched_getaffinity(0))} cores", f"{psutil.virtual_memory().total / 2**30:.0f} GiB"]
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        asked = subprocess.run(query, capture_output=True, text=True)
        parts += [] if asked.returncode else asked.stdout.splitlines()[:1]
    return ", ".join(parts)


@cache
def machine():
    versions = [
        f"{name} {each.version}"
        for name in _PACKAGES.split()
        for each in list(metadata.distributions(name=name))[:1]
    ]
    return f"{_hardware()}; " + ", ".join([f"Python {platform.python_version()}", *versions])


def load(path):
    empty = {"machines": [], "workloads": {}, "measurements": {}, "sweep": {}}
    return empty | (json.loads(path.read_text()) if path.exists() else {})


def merge(path, section, entries):
    results = load(path)
    if machine() not in results["machines"]:
        results["machines"].append(machine())
    number = results["machines"].index(machine())
    results[section] |= {name: entry | {"machine": number} for name, entry in entries.items()}
    path.write_text(json.dumps(results, indent=1) + "\n")
