"""A snapshot of an iterator's meters."""

from dataclasses import dataclass

from infeed.plan.meter import Meter


@dataclass(frozen=True)
class StageStats:
    name: str
    rows: int
    bytes: int
    busy_seconds: float
    waiting_seconds: float
    parallelism: int
    skipped_errors: int


class Stats:
    def __init__(self, root: Meter, elapsed: float) -> None:
        self.stages = _stages(root)
        self.elapsed_seconds, self.waited_seconds = elapsed, root.waiting

    @property
    def bottleneck(self) -> str | None:
        """The stage that limits the rate."""
        slowest = max(self.stages, key=lambda stage: stage.busy_seconds / stage.parallelism, default=None)
        return slowest.name if slowest else None

    def __str__(self) -> str:
        return "\n".join(
            f"{s.name:24} {s.rows:>12,} rows {s.busy_seconds:8.3f} s busy {s.waiting_seconds:8.3f} s waited for"
            for s in self.stages
        )


def _stages(parent: Meter) -> list[StageStats]:
    stages = []
    for m in list(parent.inputs.values()):
        stages += [
            *_stages(m),
            StageStats(m.name, m.rows, m.nbytes, m.busy, m.waiting, m.parallelism, m.skipped),
        ]
    return stages
