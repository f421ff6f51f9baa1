"""A snapshot of an iterator's metrics."""

from dataclasses import asdict
from typing import Any

from infeed.plan.metrics import Metrics
from infeed.runtime.metrics import bottleneck
from infeed.runtime.metrics.bottleneck import Place, as_read, in_order
from infeed.runtime.metrics.stats_table import StageStats, Table, duration

# A loop that waits for less of its time than this has little to gain from a faster input.
_INPUT_BOUND_SHARE = 0.1
# Start-up is left out of the summary once the loop has run for this share of the time that it took.
_SETTLED_SHARE = 0.25


def _stage(place: Place) -> StageStats:
    metrics, host = place.metrics, place.host
    kind, name = bottleneck.kind_and_name(metrics.name)
    return StageStats(
        name=name,
        kind=kind,
        label=metrics.name,
        depth=len(place.within),
        rows=metrics.rows,
        bytes=metrics.nbytes,
        busy_seconds=metrics.busy + metrics.work,
        waiting_seconds=metrics.waiting,
        parallelism=bottleneck.workers(host),
        executor=host.executor or None,
        buffer_fill=min(metrics.fill / metrics.fills, 1.0) if metrics.fills else None,
        skipped_errors=metrics.skipped,
    )


class Stats:
    """What each stage has done in this epoch so far, and which limits the rate. It prints as a table.

    `bottleneck` is the slowest stage's `name=`, or else its kind. `input_bound` says whether the training
    loop waits for it, `waited_share` for how much of its time, and `advice` what to try.

    >>> import time
    >>> from infeed import Dataset
    >>> rows = iter(Dataset.range(5).map(lambda x: time.sleep(0.02), name="nap"))
    >>> _ = list(rows)
    >>> rows.stats().bottleneck, rows.stats().advice
    ('nap', 'pass it num_parallel_calls=AUTOTUNE')
    """

    def __init__(self, root: Metrics, elapsed: float) -> None:
        whole = as_read(root)
        measured, first = whole.copy(), whole.at_first_item or whole
        self.elapsed_seconds, self.waited_seconds, self.startup_seconds = elapsed, whole.waiting, first.waiting
        self._settled = first is not whole and elapsed - first.waiting > _SETTLED_SHARE * first.waiting
        if self._settled:
            measured.add(as_read(first), -1)
            elapsed -= first.waiting
        if last := bottleneck.delivery(measured):
            whole.inputs["delivery"] = measured.inputs["delivery"] = last
        self.stages = [_stage(place) for place in in_order(whole)]
        self._measured_seconds = elapsed
        self.waited_share = min(measured.waiting / elapsed, 1.0) if elapsed > 0 else 0.0
        self.input_bound = self.waited_share >= _INPUT_BOUND_SHARE
        place = bottleneck.slowest(measured, elapsed, self.input_bound) if elapsed > 0 else None
        self._slowest = self.stages[list(in_order(measured)).index(place)] if place else None
        self.bottleneck = self._slowest.name if self._slowest else None
        if not place:
            self.advice = "read some rows first"
        elif self.input_bound:
            self.advice = bottleneck.what_to_try(place, measured, elapsed)
        else:
            self.advice = "the input is not what limits training" + bottleneck.caveat(place, elapsed)

    def _summary(self) -> list[str]:
        if not self._slowest:
            return ["Nothing has been read yet."]
        seconds, startup = duration(self._measured_seconds), duration(self.startup_seconds)
        waited = f"The training loop waited for {self.waited_share:.0%} of {seconds}"
        waited += f", after {startup} of start-up." if self._settled else ", start-up included."
        if self.input_bound:
            return [waited, f"The bottleneck is {self._slowest.label}.", f"To speed it up, {self.advice}."]
        return [waited, f"So {self.advice}.", f"The slowest stage is {self._slowest.label}."]

    def to_dict(self) -> dict[str, Any]:
        """Plain data for a logger. `stages` is keyed by name; a name that repeats gets `_2`, `_3` and so on."""
        stages: dict[str, Any] = {}
        for stage in self.stages:
            key, number = stage.name, 1
            while key in stages:
                key = f"{stage.name}_{(number := number + 1)}"
            stages[key] = asdict(stage)
        return {
            "bottleneck": self.bottleneck,
            "input_bound": self.input_bound,
            "advice": self.advice,
            "waited_share": self.waited_share,
            "waited_seconds": self.waited_seconds,
            "startup_seconds": self.startup_seconds,
            "elapsed_seconds": self.elapsed_seconds,
            "stages": stages,
        }

    def _table(self) -> Table:
        return Table(self.stages, self._slowest if self.input_bound else None, self._summary())

    def __repr__(self) -> str:
        return self._table().text()

    def __rich__(self) -> Any:
        return self._table().styled()

    def _repr_html_(self) -> str:
        return self._table().html()
