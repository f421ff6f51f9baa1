"""Peak memory over an epoch of tokens, as the data grows. Run as a module, this file is that epoch."""

import json
import sys
import tempfile
from pathlib import Path

from benchmarks.runner import data_folder, run_module
from benchmarks.side import peak_bytes
from benchmarks.workloads import tokens

# The peak must be under the first, and larger data may raise it by no more than the second, as a share.
_LARGE_FILE_BYTES = 5e9
_RUNS = 5


def _epoch(folder, rows):
    """The median run: how many blocks are alive at the worst moment depends on the threads' timing."""
    result = sorted((run_module("memory", folder) for _ in range(_RUNS)), key=lambda run: run["peak_bytes"])[
        _RUNS // 2
    ]
    if result["rows"] != rows:
        raise RuntimeError(f"{folder} gave {result['rows']} rows instead of {rows}")
    return result | {"data_bytes": sum(path.stat().st_size for path in folder.glob("*.tfrecord"))}


def _one_large_file(shards, root):
    """The shards end to end, as often as it takes."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        copies = 0
        with Path(folder, "all.tfrecord").open("wb") as file:
            while file.tell() < _LARGE_FILE_BYTES:
                file.writelines(path.read_bytes() for path in shards.glob("*.tfrecord"))
                copies += 1
        return _epoch(Path(folder), copies * tokens.ROWS)


def measure(root, seed):
    shards, ten_times = (data_folder(each, root, seed) for each in (tokens.TOKENS, tokens.TOKENS_X10))
    # Compiling kernels takes memory of its own, which "start" reports.
    _epoch(shards, tokens.ROWS)
    return {
        "runs": {
            "tokens": _epoch(shards, tokens.ROWS),
            "ten times the data": _epoch(ten_times, 10 * tokens.ROWS),
            "one large file": _one_large_file(shards, root),
        }
    }


if __name__ == "__main__":
    delivered = sum(map(tokens.TOKENS.rows, tokens.infeed_dataset(Path(sys.argv[1]))))
    print(json.dumps({"rows": delivered, "peak_bytes": peak_bytes()}))
