"""The seed sequence behind a re-keyed generator, so that `rng.spawn` depends on the row too."""

from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence


class RowSeeds(ISpawnableSeedSequence):
    def __init__(self) -> None:
        self.key, self.spawned = [0, 0], 0

    def _sequence(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self.key, n_children_spawned=self.spawned)

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return self._sequence().generate_state(n_words, dtype)

    def spawn(self, n_children: int) -> Any:
        children = self._sequence().spawn(n_children)
        self.spawned += n_children
        return children
