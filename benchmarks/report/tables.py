"""The results as Markdown."""

import statistics

from benchmarks import memory, start
from benchmarks.report.figures import UNMEASURED, duration, judged, peer_name, rate, size, table, times
from benchmarks.resume import compare as resume
from benchmarks.runner import library
from benchmarks.sweep.compare import ranked
from benchmarks.workload import all_workloads

# What `distribute` and `MultiDeviceIterator` may cost on tokens.
REQUIRED_INTERFACE_COST = 0.15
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


def meets(workload, ratio):
    return ratio >= (workload.required or 0)


def _workload_row(workload, entry, usage):
    required = f"{workload.required:g}x" if workload.required else ""
    if not entry:
        return [workload.name, UNMEASURED, "", "", required, *[""] * (3 * usage)]
    ours, peer = entry["sides"]["infeed"], entry["sides"][entry["best_peer"]]
    row = [
        workload.name,
        rate(ours["rate"]),
        f"{rate(peer['rate'])}, {peer_name(entry['best_peer']) if usage else library(entry['best_peer'])}",
        judged(times(ours["ratio"]), meets(workload, ours["ratio"])),
        required,
    ]
    both = [
        f"{ours['spread']:.0%} / {peer['spread']:.0%}",
        f"{ours['cpu_seconds']:.2f} / {peer['cpu_seconds']:.2f}",
        f"{ours['peak_bytes'] / 1e6:,.0f} / {peer['peak_bytes'] / 1e6:,.0f}",
    ]
    return row + both * usage


def suite_table(suite, entries, usage=False):
    header = ["Workload", "infeed, rows/s", "Best peer, rows/s", "Ratio", "Required"]
    header += ["Spread", "CPU s an epoch", "Peak MB"] * usage
    return table(header, [_workload_row(each, entries.get(each.name), usage) for each in workloads_in(suite)])


def interface_costs(tokens):
    sides, costs = tokens["sides"], []
    for name in ("distribute", "MultiDeviceIterator"):
        side = sides[f"infeed: {name}"]
        change = side["rate"] / sides["infeed"]["rate"] - 1
        verdict = judged(f"{change:+.0%}", -change < REQUIRED_INTERFACE_COST)
        costs.append(
            f"through `{name}` at {rate(side['rate'])} rows/s ({verdict}; spread {side['spread']:.0%})"
        )
    return f"tokens runs {', and '.join(costs)}. Each may cost up to {REQUIRED_INTERFACE_COST:.0%}."


def start_table(entry):
    ours, peer, first = entry["sides"]["infeed"], entry["sides"][entry["best_peer"]], entry["first_run"]
    speedup, share = peer["seconds"] / ours["seconds"], ours["peak_bytes"] / peer["peak_bytes"]
    rows = [
        [name, f"{duration(side['seconds'])}, spread {side['spread']:.0%}", size(side["peak_bytes"])]
        for name, side in (("infeed", ours), (peer_name(entry["best_peer"]), peer))
    ]
    verdicts = [
        judged(f"{times(speedup)} sooner", speedup >= start.REQUIRED_SPEEDUP),
        judged(f"{share:.0%} as much", share < start.REQUIRED_MEMORY_SHARE),
    ]
    rows += [
        ["Ratio", *verdicts],
        ["Required", f"{start.REQUIRED_SPEEDUP}x sooner", f"under {start.REQUIRED_MEMORY_SHARE:.0%}"],
        ["infeed's very first run, which compiles", duration(first["seconds"]), size(first["peak_bytes"])],
    ]
    return table(["", "To the first batch", "Peak memory"], rows)


def memory_table(entry):
    base, rows = entry["runs"]["tokens"]["peak_bytes"], []
    for name, run in entry["runs"].items():
        peak = run["peak_bytes"]
        change = judged(f"{peak / base - 1:+.0%}", peak / base - 1 <= memory.REQUIRED_GROWTH)
        verdict = judged(size(peak), peak < memory.REQUIRED_BYTES)
        rows.append([name, f"{run['data_bytes'] / 1e9:.2f}", verdict, "" if name == "tokens" else change])
    required = [
        "Required",
        "",
        f"under {size(memory.REQUIRED_BYTES)}",
        f"at most {memory.REQUIRED_GROWTH:+.0%}",
    ]
    return table(["Data", "GB", "Peak memory", "Change"], [*rows, required])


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


def _resume_row(run):
    def cell(key, written, limit=float("inf")):
        values = [costs[key] for costs in run["at"].values()]
        return judged(" / ".join(map(written, values)), run["side"] != "infeed" or max(values) < limit)

    return [
        run["side"],
        f"{run['buffer']:,}" if run["buffer"] else "none: shuffles an index",
        cell("state_bytes", size, resume.REQUIRED_STATE_BYTES),
        cell("save_seconds", duration),
        cell("restore_seconds", duration, resume.REQUIRED_RESTORE_SECONDS),
    ]


def resume_table(entry):
    limits = (
        f"under {size(resume.REQUIRED_STATE_BYTES)}",
        "",
        f"under {duration(resume.REQUIRED_RESTORE_SECONDS)}",
    )
    rows = [*map(_resume_row, entry["runs"]), ["Required of infeed", "", *limits]]
    loss = judged(f"{entry['loss']:.1%}", entry["loss"] < resume.REQUIRED_LOSS)
    return (
        table(["At 1% / at 99%", "Shuffle buffer", "State", "Save", "Load to first batch"], rows)
        + f"\n\nThroughput lost to positions by a user who never saves: {loss}, with a spread of "
        + f"{entry['loss_spread']:.1%} between pairs of epochs. It must be under {resume.REQUIRED_LOSS:.0%}."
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
