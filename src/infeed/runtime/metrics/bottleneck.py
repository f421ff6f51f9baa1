"""Which stage limits the rate, and what to try.

The training loop's wait is handed down the tree of stages. A stage keeps the part spent in its own code. The
rest belongs to its tasks and its inputs, in proportion if they take turns, and wholly to the slower of the two
if they overlap. So a slow stage that a buffer hides is not blamed. Nor is one that only waits for the GIL.
"""

import ast
from collections.abc import Iterator
from typing import NamedTuple

from infeed.plan.metrics import Metrics
from infeed.runtime.budget import default_cpu_budget

_FUNCTIONS = ("map", "random_map", "from_sequence")
_KERNELS = ("parse_example", "parse_sequence_example", "decode_image", "transform_image")
_ADVICE = {
    "to devices": "send smaller dtypes, such as uint8, and convert them on the device",
    "delivery": "use larger batches with fewer fields, as handing them over takes longer than making them",
    "other ranks": "look at stats() on the other ranks, one of which is slower than this",
    "filter": "compute the test in a map with num_parallel_calls=AUTOTUNE, and filter on its result",
    "from_generator": "move the generator's work into a map with num_parallel_calls=AUTOTUNE",
    "from_iterable": "move the iterable's work into a map with num_parallel_calls=AUTOTUNE",
    "flat_map": "use interleave with num_parallel_calls=AUTOTUNE",
    "batch": "move any work in collate_fn into a map with num_parallel_calls=AUTOTUNE, or use smaller dtypes",
}


class Place(NamedTuple):
    """A stage, with the interleaves that it is inside, outermost first."""

    metrics: Metrics
    within: tuple[Metrics, ...]

    @property
    def host(self) -> Metrics:
        """The stage whose workers run it: itself, or else the nearest interleave that has any."""
        return next((each for each in (self.metrics, *reversed(self.within)) if each.executor), self.metrics)


def workers(metrics: Metrics) -> int:
    """How many processes, or else threads, run a stage."""
    return metrics.processes or metrics.parallelism


def kind_and_name(label: str) -> tuple[str, str]:
    """Undoes `Node.label`. An unnamed stage goes by its kind."""
    kind, _, name = label.partition(" ")
    return (kind, ast.literal_eval(name)) if name.startswith(("'", '"')) else (label, label)


def _in_slot(metrics: Metrics, slot: str) -> list[Metrics]:
    return [each for key, each in metrics.inputs.items() if isinstance(key, tuple) and key[0] == slot]


def _parts(metrics: Metrics) -> tuple[list[Metrics], list[Metrics], list[Metrics]]:
    """Its inputs, its inner datasets, and the stages fused into it."""
    inner, fused = _in_slot(metrics, "inner"), _in_slot(metrics, "fused")
    return [each for each in metrics.inputs.values() if each not in inner + fused], inner, fused


def in_order(parent: Metrics, within: tuple[Metrics, ...] = ()) -> Iterator[Place]:
    """The stages that feed `parent`, in the order in which a row meets them."""
    inputs, inner, fused = _parts(parent)
    for metrics in inputs + inner + fused:
        around = (*within, parent) if metrics in inner else within
        yield from in_order(metrics, around)
        yield Place(metrics, around)


def _held_up(metrics: Metrics) -> float:
    """How long it kept its consumer. A stage that is not read through a `Reader` has no `elapsed`."""
    return metrics.elapsed or metrics.waiting or metrics.load


def as_read(root: Metrics) -> Metrics:
    """A copy in which the thread that feeds the devices, if there is one, has the stages that it reads."""
    root = root.copy()
    if devices := root.inputs.pop("devices", None):
        devices.inputs |= root.inputs
        root.inputs = {"devices": devices}
    return root


def delivery(root: Metrics) -> Metrics | None:
    """The time between the last stage and the loop, such as making tensors, if that is most of a real wait."""
    seconds = root.waiting - sum(map(_held_up, root.inputs.values()))
    return Metrics("delivery", work=seconds, load=seconds) if seconds > max(root.waiting / 2, 0.05) else None


def _blame(metrics: Metrics, seconds: float) -> Iterator[tuple[float, Metrics]]:
    inputs, inner, fused = _parts(metrics)
    upstream = {each: _held_up(each) for each in inputs}
    tasks = {each: each.load for each in (metrics, *fused)}
    tasks |= {each: _held_up(each) / workers(metrics) for each in inner}
    shares = max(upstream, tasks, key=lambda side: sum(side.values())) if metrics.executor else upstream | tasks
    own = seconds * min(metrics.busy / metrics.elapsed, 1) if metrics.elapsed > 0 else 0.0
    scale = (seconds - own) / (sum(shares.values()) or 1)
    yield own + scale * shares.pop(metrics, 0), metrics
    for each, share in shares.items():
        yield from _blame(each, scale * share)


def _holds_gil(place: Place, elapsed: float) -> bool:
    """Whether it is a user's function that uses about one core of this process, however many threads it has."""
    here, metrics = place.host.executor in ("", "threads"), place.metrics
    return here and kind_and_name(metrics.name)[0] in _FUNCTIONS and 0.3 < metrics.cpu / elapsed < 1.2


def slowest(root: Metrics, elapsed: float, waited_for: bool) -> Place | None:
    """The stage that the loop has waited for most; if it has hardly waited, the one with the least headroom."""
    places = {place.metrics: place for place in in_order(root)}
    times = [
        ((metrics.busy + metrics.load) / (1 if place.host is metrics else workers(place.host)), metrics)
        for metrics, place in places.items()
    ]
    if waited_for:
        # A stage that never rests sets the rate, even if a later one overlaps most of its time.
        times = [(seconds, metrics) for seconds, metrics in times if seconds > 0.85 * elapsed]
        times += [(seconds, metrics) for seconds, metrics in _blame(root, root.waiting) if metrics is not root]
        # Beside such a function, every stage's clock runs on while it waits for the GIL.
        times += [(each.cpu / 0.75, each) for each, place in places.items() if _holds_gil(place, elapsed)]
    seconds, metrics = max(times, key=lambda pair: pair[0], default=(0.0, root))
    return places[metrics] if seconds > 0 else None


def caveat(place: Place, elapsed: float) -> str:
    """A warning if the stage may slow the loop through the GIL, which never shows as waiting for a row."""
    if not _holds_gil(place, elapsed):
        return ""
    return f", unless {place.metrics.name} holds the GIL, which executor='processes' would leave to the loop"


def what_to_try(place: Place, root: Metrics, elapsed: float) -> str:
    """Advice for speeding up the stage at `place`."""
    metrics, host = place.metrics, place.host
    kind = kind_and_name(metrics.name)[0]
    if kind in ("to devices", "delivery", "other ranks"):
        return _ADVICE[kind]
    if metrics.serial_because:
        return f"pass it executor='threads' if it is thread-safe and draws nothing, as {metrics.serial_because}"
    if host.executor:
        return _for_workers(place, elapsed)
    overlaps = any(each.metrics.fills for each in in_order(root)) or root.waiting > 0.8 * elapsed
    prefetch = "" if overlaps else ", and end the pipeline with prefetch(AUTOTUNE)"
    if place.within:
        return f"read its inputs with interleave(num_parallel_calls=AUTOTUNE){prefetch}"
    if kind in (*_FUNCTIONS, *_KERNELS, "interleave"):
        return f"pass it num_parallel_calls=AUTOTUNE{prefetch}"
    if kind.endswith("Dataset"):
        return f"split the data into several files and pass num_parallel_reads=AUTOTUNE{prefetch}"
    return _ADVICE.get(kind, "cache() its rows, or give it fewer or smaller ones") + prefetch


def _for_workers(place: Place, elapsed: float) -> str:
    metrics, host = place.metrics, place.host
    count, cores = workers(host), default_cpu_budget()
    if cores > 1 and _holds_gil(place, elapsed):
        whom = "it" if host is metrics else host.name
        return f"pass {whom} executor='processes', as its threads use only one core between them"
    if kind_and_name(host.name)[0] == "interleave":
        return f"raise cycle_length and num_parallel_calls of {host.name}, to read more inputs at once"
    if host.executor != "threads" and metrics.work < 0.4 * metrics.load * count:
        return "return smaller rows or use executor='threads', as moving the rows costs more than making them"
    if metrics.cpu < 0.3 * metrics.load:
        return f"raise num_parallel_calls above {count}, as it mostly waits"
    if host.executor == "ray":
        return f"raise num_parallel_calls above {count}, or add nodes to the cluster"
    if count < cores:
        return f"raise num_parallel_calls from {count} to {cores}, or pass AUTOTUNE"
    return "cache() its rows, or add cores with executor='ray', as it has a worker on every core"
