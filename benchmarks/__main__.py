"""Run benchmarks by name or by suite, and merge what they measure into the file of results."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import indexes, large_job, memory, ranks, results, start
from benchmarks.report import tables
from benchmarks.resume import compare as resume
from benchmarks.runner import compare, data_folder, show
from benchmarks.sweep import compare as sweep
from benchmarks.sweep.cases import CASES, PARTS
from benchmarks.workload import all_workloads

SUITES = ("main", "variants", "formats", "sweep")
# What the "main" suite measures besides epochs, and how each is shown.
MEASUREMENTS = {
    "start": (start.measure, tables.start_table),
    "memory": (memory.measure, tables.memory_table),
    "indexes": (indexes.measure, tables.indexes_table),
    "ranks": (ranks.measure, tables.ranks_line),
    "large-job": (large_job.measure, tables.large_job_table),
    "resume": (resume.measure, tables.resume_table),
}


def _options():
    known = ["all", *SUITES, *MEASUREMENTS, *all_workloads(), *(f"sweep-{each}" for each in [*PARTS, *CASES])]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"names: {', '.join(known)}"
    )
    parser.add_argument("names", nargs="*", default=["main"], help="suites or their pieces; by default, main")
    parser.add_argument("--seed", type=int, default=0, help="draws other data")
    parser.add_argument(
        "--seconds", type=float, default=2.0, help="time each side of a workload at least this long"
    )
    parser.add_argument("--only", default="", help="run only the sides whose name contains this; saves nothing")
    parser.add_argument(
        "--sizes", nargs="+", choices=("tiny", "x10", "1MB"), help="sweep only these sizes; saves nothing"
    )
    parser.add_argument(
        "--settle", type=float, default=1.0, help="seconds for each side of the sweep's close calls"
    )
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "infeed-benchmarks"))
    parser.add_argument("--save", type=Path, default=results.PATH, help="the JSON file to merge results into")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"no benchmark is called {unknown[0]!r}; --help lists the names")
    options.names = set(SUITES if "all" in options.names else options.names)
    return options


def _run(options):
    """Each piece's section and entries, as soon as it has run."""
    for name, workload in all_workloads().items():
        if not {name, workload.suite} & options.names:
            continue
        if reason := workload.unavailable():
            print(f"\n{name}: not measured, because {reason}")
            continue
        folder = data_folder(workload, options.data, options.seed)
        show(name, comparison := compare(workload, folder, options.seconds, options.only))
        yield "workloads", {name: comparison}
    for name, (measure, table) in MEASUREMENTS.items():
        if {name, "main"} & options.names:
            measured = measure(options.data, options.seed)
            print(f"\n{name}\n{table(measured)}", flush=True)
            yield "measurements", {name: measured}
    if cases := sweep.chosen_cases(options.names):
        swept = sweep.compare(cases, options.data, options.seed, options.only, options.sizes, options.settle)
        sweep.show(swept)
        yield "sweep", swept


def main() -> None:
    options = _options()
    for section, entries in _run(options):
        if not (options.only or options.sizes):
            results.merge(options.save, section, entries)


if __name__ == "__main__":
    main()
