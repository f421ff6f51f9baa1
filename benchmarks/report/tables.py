"""The results as Markdown."""

import statistics

from benchmarks.report.figures import UNMEASURED, duration, peer_name, rate, size, table, times
from benchmarks.runner import library
from benchmarks.sweep.compare import ranked
from benchmarks.workload import all_workloads

_WORST_LINES = 15
_FIRST = (
    "tokens",
    "table",
    "arrays",
    "python",
    "images",
    "recipe",
    "randaugment",
    "cifar",
    "cached",
    "port",
    "slow-sources",
)


def workloads_in(suite):
    chosen = [each for each in all_workloads().values() if each.suite == suite]
    return sorted(chosen, key=lambda each: _FIRST.index(each.name) if each.name in _FIRST else len(_FIRST))


def _workload_row(workload, entry, usage):
    if not entry:
        return [workload.name, UNMEASURED, "", "", *[""] * (3 * usage)]
    ours, peer = entry["sides"]["infeed"], entry["sides"][entry["best_peer"]]
    row = [
        workload.name,
        rate(ours["rate"]),
        f"{rate(peer['rate'])}, {peer_name(entry['best_peer']) if usage else library(entry['best_peer'])}",
        times(ours["ratio"]),
    ]
    both = [
        f"{ours['spread']:.0%} / {peer['spread']:.0%}",
        f"{ours['cpu_seconds']:.2f} / {peer['cpu_seconds']:.2f}",
        f"{ours['peak_bytes'] / 1e6:,.0f} / {peer['peak_bytes'] / 1e6:,.0f}",
    ]
    return row + both * usage


def suite_table(suite, entries, usage=False):
    header = ["Workload", "infeed, rows/s", "Best peer, rows/s", "Ratio"]
    header += ["Spread", "CPU s an epoch", "Peak MB"] * usage
    return table(header, [_workload_row(each, entries.get(each.name), usage) for each in workloads_in(suite)])


def interface_costs(tokens):
    sides, costs = tokens["sides"], []
    for name in ("distribute", "MultiDeviceIterator"):
        side = sides[f"infeed: {name}"]
        change = side["rate"] / sides["infeed"]["rate"] - 1
        costs.append(
            f"through `{name}` at {rate(side['rate'])} rows/s ({change:+.0%}; spread {side['spread']:.0%})"
        )
    return f"tokens runs {', and '.join(costs)}."


def start_table(entry):
    ours, peer, first = entry["sides"]["infeed"], entry["sides"][entry["best_peer"]], entry["first_run"]
    speedup, share = peer["seconds"] / ours["seconds"], ours["peak_bytes"] / peer["peak_bytes"]
    rows = [
        [name, f"{duration(side['seconds'])}, spread {side['spread']:.0%}", size(side["peak_bytes"])]
        for name, side in (("infeed", ours), (peer_name(entry["best_peer"]), peer))
    ]
    rows += [
        ["Ratio", f"{times(speedup)} sooner", f"{share:.0%} as much"],
        ["infeed's very first run, which compiles", duration(first["seconds"]), size(first["peak_bytes"])],
    ]
    return table(["", "To the first batch", "Peak memory"], rows)


def memory_table(entry):
    base, rows = entry["runs"]["tokens"]["peak_bytes"], []
    for name, run in entry["runs"].items():
        change = "" if name == "tokens" else f"{run['peak_bytes'] / base - 1:+.0%}"
        rows.append([name, f"{run['data_bytes'] / 1e9:.2f}", size(run["peak_bytes"]), change])
    return table(["Data", "GB", "Peak memory", "Change"], rows)


def indexes_table(entry):
    rows = [
        [f"{warm['rows']:,}", rate(warm["rate"]), rate(cold["rate"]), size(warm["peak_bytes"])]
        for warm, cold in ((entry["warm"], entry["cold"]), (entry["warm x10"], entry["cold x10"]))
    ]
    build = entry["build"]
    return (
        table(["Records", "From the page cache, rows/s", "Cold, rows/s", "Peak memory"], rows)
        + f"\n\nFrom the page cache, the indexes are built at {rate(build['rate'])} rows/s, or "
        + f"{size(build['byte_rate'])}/s. They take {build['row_bytes']:.2f} bytes a row."
    )


def ranks_line(entry):
    return (
        f"One rank of {entry['ranks']} makes {rate(entry['among'])} tokens in a second of CPU time. "
        f"One rank alone makes {rate(entry['alone'])}, so the ratio is {entry['among'] / entry['alone']:.2f}."
    )


def large_job_table(entry):
    rows = [
        [
            f"{run['ranks']:,}",
            size(run["state_bytes"]),
            duration(run["save_seconds"]),
            f"{rate(run['call_rate'])} calls/s, {size(run['byte_rate'])}/s",
            f"{run['store_cores']:.0%}",
        ]
        for run in entry["runs"]
    ]
    return table(["Ranks", "State", "CPU time of `state_dict()`", "Load on the store", "Of one core"], rows)


def _resume_row(run):
    def cell(key, written):
        return " / ".join(written(costs[key]) for costs in run["at"].values())

    return [
        run["side"],
        f"{run['buffer']:,}" if run["buffer"] else "none: shuffles an index",
        cell("state_bytes", size),
        cell("save_seconds", duration),
        cell("restore_seconds", duration),
    ]


def resume_table(entry):
    header = ["At 1% / at 99%", "Shuffle buffer", "State", "Save", "Load to first batch"]
    return (
        table(header, list(map(_resume_row, entry["runs"])))
        + f"\n\nPositions cost a user who never saves {entry['loss']:.1%} of the throughput, with a spread of "
        + f"{entry['loss_spread']:.1%} between pairs of epochs."
    )


def _sweep_cell(line):
    if line is None:
        return ""
    if not line.peer:
        return f"{rate(line.rates[0])} rows/s; no peer"
    return " / ".join(f"{ratio:.1f}" if ratio >= 1 else f"**{ratio:.2f}**" for ratio in line.ratios)


def sweep_tables(entries):
    lines = ranked(entries)
    lowest = [min(line.ratios) for line in lines if line.peer]
    behind = sum(ratio < 1 for ratio in lowest)
    worst = [
        [f"`{line.case}`", line.size, _sweep_cell(line), f"{rate(line.peer_rate)}, {peer_name(line.peer)}"]
        for line in lines[: min(max(behind, 5), _WORST_LINES)]
        if line.peer
    ]
    found, sizes = {(line.case, line.size): line for line in lines}, ("tiny", "x10", "1MB")
    every = [[f"`{case}`", *(_sweep_cell(found.get((case, each))) for each in sizes)] for case in entries]
    return "\n\n".join(
        [
            f"In {len(lowest)} comparisons, the slowest interface has a median ratio of "
            f"{times(statistics.median(lowest))}, and is behind the best peer in {behind}. The lowest ratios:",
            table(["Case", "Size", "Ratios", "Best peer, rows/s"], worst),
            "<details><summary>Every case</summary>",
            table(["Case", *sizes], every),
            "</details>",
        ]
    )


def machines(results):
    """Each machine that measured something. All but the busiest say what."""
    names = {}
    for section in ("workloads", "measurements", "sweep"):
        for name, entry in results[section].items():
            names.setdefault(entry["machine"], {})["the sweep" if section == "sweep" else name] = None
    ordered = sorted(names, key=lambda number: -len(names[number]))
    labels = ["Measured on", *(f"Except {', '.join(names[number])}, on" for number in ordered[1:])]
    return "\n\n".join(f"{label} {results['machines'][n]}." for label, n in zip(labels, ordered, strict=False))
