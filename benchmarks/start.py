"""From a new process to the first batch of tokens. Run as a module, this file is that process."""

import compileall
import importlib.util
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runner import data_folder, library, median_and_spread, run_module
from benchmarks.side import peak_bytes
from benchmarks.workloads.tokens import TOKENS

_RUNS = 3


def _once(side, folder, **variables):
    began = time.monotonic()
    result = run_module("start", side, folder, **variables)
    return {"seconds": result["clock"] - began, "peak_bytes": result["peak_bytes"]}


def _repeated(side, folder, **variables):
    runs = [_once(side, folder, **variables) for _ in range(_RUNS)]
    seconds, spread = median_and_spread([run["seconds"] for run in runs])
    return {
        "seconds": seconds,
        "spread": spread,
        "peak_bytes": statistics.median(r["peak_bytes"] for r in runs),
    }


def measure(root, seed):
    folder = data_folder(TOKENS, root, seed)
    # As pip does when it installs a package, and has done for the peers. A checkout may have no bytecode.
    compileall.compile_dir(Path(importlib.util.find_spec("infeed").origin).parent, quiet=1)
    with tempfile.TemporaryDirectory() as cache:
        first_run = _once("infeed", folder, NUMBA_CACHE_DIR=cache)
        sides = {"infeed": _repeated("infeed", folder, NUMBA_CACHE_DIR=cache)}
    peers = {side: _repeated(side, folder) for side in TOKENS.sides if library(side) in TOKENS.against}
    best = min(peers, key=lambda side: peers[side]["seconds"])
    return {"sides": sides | peers, "best_peer": best, "first_run": first_run}


if __name__ == "__main__":
    batches = iter(TOKENS.sides[sys.argv[1]](Path(sys.argv[2]))())
    next(batches)
    print(json.dumps({"clock": time.monotonic(), "peak_bytes": peak_bytes()}))
