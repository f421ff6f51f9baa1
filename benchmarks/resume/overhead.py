"""Times epochs of tokens with and without positions, in turn, and prints their ratios as JSON.

"Without" replaces the making, joining and cutting of `Positions` with functions that do nothing. What
operators note for their positions (the shuffle's oldest row, the interleave's snapshots) still runs, so
this is a lower bound on the cost of being able to save.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from time import perf_counter
from unittest import mock

from benchmarks.workloads import tokens
from infeed.block.positions import NO_POSITIONS, Positions, fixed

_PAIRS = 60


def _without_positions():
    start = fixed(None)
    nothing = dict.fromkeys(("of", "joined", "slice", "take"), staticmethod(lambda *_, **__: NO_POSITIONS))
    return mock.patch.multiple(Positions, mark=lambda *_: start, **nothing)


def _seconds(dataset, with_positions):
    with nullcontext() if with_positions else _without_positions():
        began = perf_counter()
        rows = sum(map(tokens.TOKENS.rows, dataset))
        seconds = perf_counter() - began
    if rows != tokens.ROWS:
        raise RuntimeError(f"an epoch gave {rows} rows instead of {tokens.ROWS}")
    return seconds


def relative_rates(dataset):
    _seconds(dataset, True)
    orders = [(True, False), (False, True)] * (_PAIRS // 2)
    pairs = [{each: _seconds(dataset, each) for each in order} for order in orders]
    return [pair[False] / pair[True] for pair in pairs]


if __name__ == "__main__":
    print(json.dumps({"ratios": relative_rates(tokens.infeed_dataset(Path(sys.argv[1])))}))
