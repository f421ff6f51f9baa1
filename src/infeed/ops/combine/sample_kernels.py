"""The draws of `sample_from_datasets`. Saved states depend on these values, so they never change."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import brief_kernel, inline
from infeed.block.kernels import hash_counter


@inline
def _accumulate(weights: Array, live: Array, edges: Array) -> None:
    largest = total = 0.0
    for number in range(len(edges)):
        largest = max(largest, weights[number] * live[number])
    for number in range(len(edges)):
        total += weights[number] / largest if live[number] and largest > 0 else 0.0
        edges[number] = total


@brief_kernel
def draw(
    key: int,
    first: int,
    done: int,
    weights: Array,
    live: Array,
    available: Indices,
    edges: Array,
    guide: Array,
    picks: Array,
) -> int:
    """Fill `picks` from `done` on, and stop at the first pick of an input with no `available` row.

    `weights` has one line, or a line for each step. `edges` and `guide` keep the cumulative weights, and where
    to begin searching them, from one call to the next. The caller sets `guide[0]` to -1 if they are stale.
    """
    fixed = len(weights) == 1
    if fixed and guide[0] < 0:
        _accumulate(weights[0], live, edges)
        pick, width = 0, edges[-1] / len(guide)
        for cell in range(len(guide)):
            while pick < len(edges) and edges[pick] < (cell - 0.001) * width:
                pick += 1
            guide[cell] = pick
    for step in range(done, len(picks)):
        fraction = (hash_counter(key, first + step) >> np.uint64(12)) * 2.0**-52
        if not fixed:
            _accumulate(weights[step], live, edges)
        pick = guide[min(int(fraction * len(guide)), len(guide) - 1)] if fixed else 0
        while pick < len(edges) and edges[pick] <= fraction * edges[-1]:
            pick += 1
        picks[step] = pick if pick < len(edges) else -1
        if pick < len(edges):
            if not available[pick]:
                return step
            available[pick] -= 1
    return len(picks)
