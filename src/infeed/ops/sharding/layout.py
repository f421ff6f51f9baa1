"""How the rows of a step are divided among replicas."""

import functools
from dataclasses import dataclass

import numpy as np

from infeed.block.arrays import Indices

# More columns of the origins, from `ShardRows` on. COUNT is the step's real rows over all the layout's workers.
# ROWS is, on a step's first row, the number of rows that follow for it. DIGEST hashes the step's origins.
COUNT, ROWS, DIGEST = 4, 5, 6
STEP_COLUMNS = 8


@dataclass(frozen=True)
class Layout:
    """`replicas` is per worker. With `padded`, each gets at least `width` rows, real or not."""

    workers: int
    worker: int
    replicas: int
    padded: bool
    width: int = 0

    def sizes(self, counts: Indices, worker: int | None = None) -> Indices:
        """For each step, the real rows of each of a worker's replicas. They differ by one at most."""
        first = (self.worker if worker is None else worker) * self.replicas
        each, extra = np.divmod(counts[:, None], self.workers * self.replicas)
        sizes: Indices = each + (np.arange(first, first + self.replicas) < extra)
        return sizes

    def starts(self, counts: Indices) -> Indices:
        """For each step, where this worker's rows begin."""
        each, extra = np.divmod(counts, self.workers * self.replicas)
        first = self.worker * self.replicas
        starts: Indices = each * first + np.minimum(extra, first)
        return starts

    def all_pieces(self, counts: list[int]) -> tuple[list[list[int]], list[list[int]]]:
        """For each step: the real rows of each of this worker's replicas, and all its rows."""
        known = {count: self._pieces(count) for count in set(counts)}
        return [known[count][0] for count in counts], [known[count][1] for count in counts]

    @functools.lru_cache(256)  # noqa: B019
    def _pieces(self, count: int) -> tuple[list[int], list[int]]:
        real: list[int] = self.sizes(np.array([count]))[0].tolist()
        width = max(-(-count // (self.workers * self.replicas)), self.width)
        return real, [width] * self.replicas if self.padded else real

    def quotas(self, batch_size: int) -> tuple[int, ...]:
        """This worker's rows in successive full steps, if each reads its own. The larger shares go round."""
        size = np.array([batch_size])
        turns = range(self.workers if batch_size % (self.workers * self.replicas) else 1)
        return tuple(int(self.sizes(size, (self.worker + turn) % self.workers).sum()) for turn in turns)
