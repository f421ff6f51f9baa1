"""Running scenarios alone and on ranks. The frameworks import slowly, so one process imports them and forks."""

import importlib.util
import json
import multiprocessing
import os
import pkgutil
import socket
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

from ranks import join_torch

QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
}


def run_here(function, folder):
    """The traceback, or "" if the scenario passes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            function(Path(folder))
    except BaseException:
        return traceback.format_exc()
    return ""


def be_rank(function, folder, rank, size, listener):
    if size > 1:
        port = listener.getsockname()[1]
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        join_torch(rank, size, port, listener.fileno())
    failure = run_here(function, folder)
    Path(folder, f"result-{rank}").write_text(failure)
    if size > 1 and not failure:
        sys.modules["torch.distributed"].barrier()


def run_forked(function, folder, size):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        make = multiprocessing.get_context("fork").Process
        children = [make(target=be_rank, args=(function, folder, rank, size, listener)) for rank in range(size)]
        for child in children:
            child.start()
    for child in children:
        child.join()
    return "".join(Path(folder, f"result-{rank}").read_text() for rank in range(size))


def main(jobs):
    """Print each job's failure. A job is `module:function`, with the number of ranks unless it runs here."""
    # Lightning and Transformers import torchvision if it is installed.
    if os.environ["KERAS_BACKEND"] == "torch" and importlib.util.find_spec("torchvision"):
        importlib.import_module("pictures").import_torchvision()
    functions = [pkgutil.resolve_name(f"frameworks.{job.split()[0]}") for job in jobs]
    results = {}
    for job, function in zip(jobs, functions, strict=True):
        with tempfile.TemporaryDirectory() as folder:
            size = job.split()[1:]
            results[job] = run_forked(function, folder, int(*size)) if size else run_here(function, folder)
    print("\n" + json.dumps(results))
