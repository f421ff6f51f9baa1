"""What a dataset is to the layers that run it: a plan, options, and what lasts from one epoch to the next."""

from typing import NamedTuple

from infeed.block.hashing import hash_ints
from infeed.ops.sources.iterable import IterableSource
from infeed.ops.split import check_overlap
from infeed.options import Options
from infeed.plan.node import STATE_VERSION, Node
from infeed.plan.retained import AutoSeed
from infeed.planner.analysis import Analysis, analyse
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.generators import NAMES, RootSeed


class EpochCounter:
    """Counts epochs. Datasets derived from one another share one, so a `take` built anew goes on counting.

    A dataset whose rows do not depend on the epoch has a `provisional` counter. A random operator replaces
    it, so that two shuffles of one source count their own epochs.
    """

    __slots__ = ("_parts", "next", "provisional", "root_seeds", "version")

    def __init__(self, provisional: bool) -> None:
        self.next, self.provisional = 0, provisional
        # The state format whose rules its epochs follow. A loaded state brings its own.
        self.version = STATE_VERSION
        self.root_seeds: list[RootSeed] = []
        self._parts: dict[tuple[str, int, int], EpochCounter] = {}

    def of_shard(self, shards: int, index: int) -> "EpochCounter":
        """Shards count on their own: read one after another, they must all see the same epoch."""
        return self._parts.setdefault(("shard", shards, index), EpochCounter(self.provisional))

    def of_split(self, parts: int, index: int) -> "EpochCounter":
        """So do the parts of a split: reading the test rows must not move the training rows' epoch."""
        return self._parts.setdefault(("split", parts, index), EpochCounter(self.provisional))

    def of_worker(self, workers: int, index: int) -> "EpochCounter":
        """So do each worker's loaders: a look at the dataset on one rank must not put that rank ahead."""
        return self._parts.setdefault(("worker", workers, index), EpochCounter(self.provisional))


class Pipeline(NamedTuple):
    plan: Node
    options: Options
    counters: tuple[EpochCounter, ...]
    idle_workers: IdleWorkers
    is_parallel: bool = False

    def begin_epoch(self, epoch: int | None = None) -> int:
        """The next epoch, or the given one; later ones follow it."""
        check_overlap(self.plan, epoch)
        if epoch is None:
            epoch = max(counter.next for counter in self.counters)
        for counter in self.counters:
            counter.next = epoch + 1
        self.forget_starts()
        return epoch

    def forget_starts(self) -> None:
        """An iteration is about to begin from wherever the users' iterables are now."""
        for source in self.iterables():
            source.reading.start = None

    def analysis(self) -> Analysis:
        return analyse(self.plan, min(counter.version for counter in self.counters))

    def iterables(self) -> list[IterableSource]:
        return [node for node in self.plan.walk() if isinstance(node, IterableSource)]

    @property
    def restartable(self) -> bool:
        """Whether an interrupted iteration can go on from its last position, in this process."""
        return not any(node.has_outside_state for node in self.plan.walk())

    def auto_seeds(self) -> list[AutoSeed]:
        """Return those of the unseeded operators, and then those of the global generators."""
        counter = self.counters[0]
        counter.root_seeds = counter.root_seeds or list(map(RootSeed, NAMES))
        return [
            *dict.fromkeys(node.auto_seed for node in self.plan.walk() if node.auto_seed),
            *counter.root_seeds,
        ]

    def seeds(self) -> list[int]:
        """The seeds of the unseeded operators, in the order of the plan."""
        return [auto_seed.seed for auto_seed in self.auto_seeds()]

    def fixed_seeds(self) -> list[int]:
        """Seeds that every process knows without asking another."""
        return [hash_ints(place) % 2**48 for place in range(len(self.auto_seeds()))]

    def adopt(self, seeds: list[int]) -> None:
        """Use these seeds from now on, also in the other datasets that share the operators."""
        for auto_seed, seed in zip(self.auto_seeds(), seeds, strict=False):
            auto_seed.adopt(seed)
