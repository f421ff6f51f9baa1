"""The main suite's ratios, as a chart."""

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from benchmarks.report.figures import times
from benchmarks.report.tables import workloads_in
from benchmarks.runner import library

AHEAD, BEHIND, INK = "#2b6cb0", "#c53030", "#1a202c"
_STYLE = {"font.size": 10, "svg.fonttype": "none", "svg.hashsalt": "infeed", "text.color": INK}


def _draw_row(axes, place, ratio):
    axes.barh(place, ratio - 1, 0.6, left=1, color=AHEAD if ratio >= 1 else BEHIND)
    axes.annotate(times(ratio), (max(ratio, 1), place), (8, 0), textcoords="offset points", va="center")


def draw(entries, path):
    measured = [(each, entries[each.name]) for each in workloads_in("main") if each.name in entries]
    ratios = [entry["sides"]["infeed"]["ratio"] for _, entry in measured]
    with rc_context(_STYLE):
        figure = Figure(figsize=(8, 1.2 + 0.32 * len(measured)), layout="constrained", facecolor="white")
        axes = figure.subplots()
        axes.set_xscale("log")
        for place, ratio in enumerate(ratios):
            _draw_row(axes, place, ratio)
        ticks = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200, 500]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_xlim(0.8 * min([1, *ratios]), 3 * max([12, *ratios]))
        labels = [f"{workload.name}, against {library(entry['best_peer'])}" for workload, entry in measured]
        axes.set_yticks(range(len(measured)), labels)
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        axes.grid(axis="x", color="#e2e8f0")
        axes.set_axisbelow(True)
        axes.axvline(1, color=INK, linewidth=1, zorder=1.5)
        axes.set_title("infeed's rows per second, over the best peer's (log scale)", loc="left", fontsize=11)
        figure.savefig(path, metadata={"Date": None})
