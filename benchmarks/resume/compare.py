"""Runs each side of the resume benchmark in turn."""

import json

from benchmarks.resume.sides import SIDES
from benchmarks.runner import data_folder, median_and_spread, run_module
from benchmarks.workloads import tokens


def measure(root, seed):
    shards, ten_times = (data_folder(each, root, seed) for each in (tokens.TOKENS, tokens.TOKENS_X10))
    runs = [
        {
            "side": side,
            "buffer": buffer,
            "at": run_module("resume.timing", side, ten_times, 10 * tokens.ROWS, json.dumps(buffer)),
        }
        for side, (_, buffers) in SIDES.items()
        for buffer in buffers
    ]
    ratio, spread = median_and_spread(run_module("resume.overhead", shards)["ratios"])
    return {"runs": runs, "loss": 1 - ratio, "loss_spread": spread}
