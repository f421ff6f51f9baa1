"""Taking each row from the input that a dataset of numbers names: a mixture whose weights are all 0 but one."""

from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.errors import never_skipped
from infeed.ops.combine.sample import Sample
from infeed.plan.retained import AutoSeed


def choice_weights(count: int, choices: Any) -> Array:
    """Return a line of weights for each choice among `count` datasets."""
    numbers = np.asarray(choices)
    if numbers.ndim != 1 or numbers.dtype.kind not in "iu":
        raise never_skipped(TypeError(f"choice_dataset must give one integer for each row, not {choices[0]!r}"))
    if numbers.min() < 0 or numbers.max() >= count:
        raise ValueError(f"there are {count} datasets to choose from, but choice_dataset gave {choices[0]}")
    return np.asarray(numbers[:, None] == np.arange(count))


class Choose(Sample):
    """The last input gives `choice_weights`."""

    kind = "choose_from_datasets"

    weights: tuple[float, ...] | None = None
    seed: int | AutoSeed = 0
    rerandomize: bool = False

    def arguments(self) -> dict[str, Any]:
        return {"stop_on_empty_dataset": self.stop_on_empty}
