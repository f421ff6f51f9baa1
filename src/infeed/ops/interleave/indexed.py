"""The order of an interleave, worked out from the lengths of its inner datasets, so that it has an index."""

import heapq
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, counting, starts_of
from infeed.ops.select.by_index import PickRows
from infeed.plan.context import Context
from infeed.plan.node import Fetch


def interleaved(lengths: Indices, firsts: Indices, cycle: int, block: int) -> Callable[[Indices], Indices]:
    """Return a map from an interleave's row numbers to its inputs'. Input i has the rows from `firsts[i]` on.

    A lap visits each slot once. Between the laps at which an input begins or ends, all laps look alike.
    """
    free, placed = [(0, slot) for slot in range(min(cycle, len(lengths)))], []
    for length in lengths.tolist():
        placed.append(free[0])
        # An input keeps its slot up to the visit that finds it finished.
        heapq.heapreplace(free, (free[0][0] + length // block + 1, free[0][1]))
    begins, slots = np.array(placed).T
    full, rest = np.divmod(lengths, block)
    edges = np.unique(np.concatenate([begins, begins + full, begins + full + 1]))
    # An entry for each input in each phase that it is open in, in the order of the phases and the slots.
    first_phases, last_phases = edges.searchsorted(np.stack([begins, begins + full]))
    counts = last_phases + 1 - first_phases
    inputs = np.arange(len(lengths)).repeat(counts)
    phases = first_phases[inputs] + counting(counts)
    order = np.lexsort([slots[inputs], phases])
    inputs, phases = inputs[order], phases[order]
    laps_done = edges[phases] - begins[inputs]
    widths = np.where(laps_done < full[inputs], block, rest[inputs])
    rows, places = firsts[inputs] + laps_done * block, starts_of(widths)
    lap_rows = np.bincount(phases, widths, len(edges) - 1).astype(np.int64)
    phase_starts, phase_places = starts_of(lap_rows * np.diff(edges)), starts_of(lap_rows)

    def input_rows(indices: Indices) -> Indices:
        phase = phase_starts.searchsorted(indices, "right") - 1
        lap, within = np.divmod(indices - phase_starts[phase], lap_rows[phase])
        place = phase_places[phase] + within
        entry = places.searchsorted(place, "right") - 1
        found: Indices = rows[entry] + lap * widths[entry] + place - places[entry]
        return found

    return input_rows


class IndexedInterleave(PickRows):
    """Its first input has the rows of the inner datasets end to end, and `lengths` says how many each has.

    A second input gives the outer rows, if their order changes. `names` then has the `repr` of each.
    """

    kind = "interleave"

    lengths: tuple[int, ...]
    names: tuple[str, ...]
    cycle_length: int
    block_length: int

    def arguments(self) -> dict[str, Any]:
        return {"cycle_length": self.cycle_length, "block_length": self.block_length}

    def length(self) -> int:
        return self.input.cardinality

    def _order(self, context: Context) -> Indices:
        if len(self.inputs) == 1:
            return np.arange(len(self.lengths))
        places = defaultdict(list)
        for place, name in reversed(list(enumerate(self.names))):
            places[name].append(place)
        with context._replace(requires_determinism=True, order_log=None).open(self.inputs[1]) as reader:
            return np.array([places[repr(row)].pop() for block in reader for row in block.rows()])

    def index(self, context: Context) -> Fetch:
        fetch, order, lengths = self.input.index(context), self._order(context), np.array(self.lengths)
        input_rows = interleaved(
            lengths[order], starts_of(lengths)[order], self.cycle_length, self.block_length
        )
        return lambda indices: fetch(input_rows(indices))
