"""Writes the data of one benchmark of `benchmarks.gpu`, or measures it."""

import os
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import results
from benchmarks.runner import compare, data_folder, show
from benchmarks.workload import all_workloads

# An epoch must be long enough to time on many cores, and short enough on one.
ROWS = {
    "feed": 20_000,
    "images-gpu": 16_384,
    "cores-tokens": 1_400_000,
    "cores-images": 4096,
    "cores-python": 60_000,
}
SECONDS = 2.0


def core_counts(cores):
    """The powers of two below `cores`, and `cores`."""
    return [*(1 << power for power in range((cores - 1).bit_length())), cores]


def curve(workload, folder, seconds):
    """infeed's figures by the number of cores that its process may use."""
    cores, points = sorted(os.sched_getaffinity(0)), {}
    alone = replace(workload, sides={"infeed": workload.sides["infeed"]})
    print(f"\n{workload.name}, by cores")
    for count in core_counts(len(cores)):
        os.sched_setaffinity(0, cores[:count])
        points[count] = point = compare(alone, folder, seconds)["sides"]["infeed"]
        point["ratio"] = point["rate"] / points[1]["rate"]
        print(
            f"  {count:4}{point['rate']:>13,.0f} rows/s ±{point['spread']:4.0%}{point['ratio']:7.2f}x one core"
            f"{point['cpu_seconds']:8.2f} CPU s/epoch"
        )
    return {"cores": points}


def main(action, step, data, scale, save):
    workload = all_workloads()[step.removeprefix("cores-")]
    workload = replace(workload, data=step, make=partial(workload.make, rows=int(ROWS[step] * float(scale))))
    folder, seconds = data_folder(workload, Path(data), 0), SECONDS * float(scale)
    if action == "write":
        return
    if step.startswith("cores-"):
        results.merge(Path(save), "measurements", {step: curve(workload, folder, seconds)})
    else:
        show(step, comparison := compare(workload, folder, seconds))
        results.merge(Path(save), "workloads", {step: comparison})


if __name__ == "__main__":
    main(*sys.argv[1:])
