"""Rewrite the generated parts of docs/performance.md and README.md, and the chart, from the results."""

import argparse
import re
from pathlib import Path

from benchmarks import results as stored
from benchmarks.report import chart, tables
from benchmarks.report.figures import duration, rate, size, table, times
from benchmarks.runner import library

_HEADLINES = {
    "tokens": "TFRecord tokens: parse, shuffle, pad",
    "table": "TFRecord table of 35 features",
    "arrays": "Arrays in memory: shuffle, batch",
    "images": "JPEGs: random resized crop",
    "recipe": "JPEGs: crop, flip, normalise",
    "randaugment": "The same with RandAugment",
    "cifar": "CIFAR in memory: pad, crop, flip, normalise",
    "cached": "Cached photos: random resized crop",
    "port": "A torchvision `ImageFolder`, unchanged",
    "python": "A tokeniser in pure Python",
}


def _headline(results):
    entries, rows = results["workloads"], []
    for name in (name for name in _HEADLINES if name in entries):
        ours, peer = entries[name]["sides"]["infeed"], entries[name]["best_peer"]
        ratio = times(ours["ratio"])
        peer_rate = rate(entries[name]["sides"][peer]["rate"])
        rows.append([_HEADLINES[name], rate(ours["rate"]), f"{peer_rate}, {library(peer)}", ratio])
    lines = []
    if "tokens" in entries:
        lines.append(f"Measured on {results['machines'][entries['tokens']['machine']].partition(';')[0]}.")
    if start := results["measurements"].get("start"):
        ours, peer = (duration(start["sides"][side]["seconds"]) for side in ("infeed", start["best_peer"]))
        lines.append(
            f"A new process has its first batch in {ours} (tf.data: {peer}), or in "
            f"{duration(start['first_run']['seconds'])} the very first time, when kernels compile."
        )
    if resume := results["measurements"].get("resume"):
        costs = [each for run in resume["runs"] if run["side"] == "infeed" for each in run["at"].values()]
        state, restore = (max(each[key] for each in costs) for key in ("state_bytes", "restore_seconds"))
        lines.append(f"A saved position took at most {size(state)}, and {duration(restore)} to restore.")
    return table(["Workload", "infeed, rows/s", "Best peer", "Ratio"], rows) + "\n\n" + "\n".join(lines)


def _parts(results):
    def written(write, entry, name):
        return write(entry) if entry else f"Not measured yet: run `python -m benchmarks {name}`."

    workloads, measurements = results["workloads"], results["measurements"]
    return {
        "machines": tables.machines(results),
        "main": tables.suite_table("main", workloads, usage=True),
        "interfaces": written(tables.interface_costs, workloads.get("tokens"), "tokens"),
        "start": written(tables.start_table, measurements.get("start"), "start"),
        "memory": written(tables.memory_table, measurements.get("memory"), "memory"),
        "indexes": written(tables.indexes_table, measurements.get("indexes"), "indexes"),
        "ranks": written(tables.ranks_line, measurements.get("ranks"), "ranks"),
        "large-job": written(tables.large_job_table, measurements.get("large-job"), "large-job"),
        "resume": written(tables.resume_table, measurements.get("resume"), "resume"),
        "variants": tables.suite_table("variants", workloads),
        "formats": tables.suite_table("formats", workloads),
        "sweep": written(tables.sweep_tables, results["sweep"], "sweep"),
    }


def rewrite(path, parts):
    """Replace what lies between `<!-- name -->` and `<!-- /name -->`."""
    text = path.read_text()
    for name, part in parts.items():
        found = re.search(rf"<!-- {name} -->(.*?)<!-- /{name} -->", text, re.DOTALL)
        if not found:
            raise ValueError(f"{path} has no markers for {name!r}")
        text = f"{text[: found.start(1)]}\n\n{part.strip()}\n\n{text[found.end(1) :]}"
    path.write_text(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("--results", type=Path, default=stored.PATH)
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parents[2], help="holds README.md and docs/"
    )
    options = parser.parse_args()
    if not options.results.exists():
        parser.error(f"there is no {options.results}: run `python -m benchmarks` first")
    results = stored.load(options.results)
    rewrite(options.root / "docs" / "performance.md", _parts(results))
    rewrite(options.root / "README.md", {"headline": _headline(results)})
    chart.draw(results["workloads"], options.root / "docs" / "performance.svg")


if __name__ == "__main__":
    main()
