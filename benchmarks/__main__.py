"""Run benchmarks by name or by suite."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.runner import compare, data_folder, show
from benchmarks.workload import all_workloads


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", default=["main"], help="workloads, or suites of them")
    parser.add_argument("--seed", type=int, default=0, help="draws other data")
    parser.add_argument("--seconds", type=float, default=2.0, help="time each side for at least this long")
    parser.add_argument("--only", default="", help="run only the sides whose name contains this")
    parser.add_argument("--data", type=Path, default=Path(tempfile.gettempdir(), "infeed-benchmarks"))
    parser.add_argument("--save", type=Path, help="merge the results into this JSON file")
    options = parser.parse_args()
    chosen = [each for each in all_workloads().values() if {each.name, each.suite} & set(options.names)]
    if not chosen:
        parser.error(f"no such workload; there are {', '.join(all_workloads())}")
    for workload in chosen:
        if reason := workload.unavailable():
            print(f"\n{workload.name}: not measured, because {reason}")
            continue
        comparison = compare(
            workload, data_folder(workload, options.data, options.seed), options.seconds, options.only
        )
        show(workload.name, comparison)
        if options.save:
            saved = json.loads(options.save.read_text()) if options.save.exists() else {}
            options.save.write_text(json.dumps(saved | {workload.name: comparison}, indent=1) + "\n")


if __name__ == "__main__":
    main()
