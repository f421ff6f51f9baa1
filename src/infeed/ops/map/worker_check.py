"""Whether a function gives in a worker process what it gives here.

AUTOTUNE must never change the output, and a function may lean on something that a new process lacks.
"""

from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from infeed.block.block import Block
from infeed.block.row_errors import RowError
from infeed.ops.map.chain import Outcome

_ROWS = 16
RunChain = Callable[[tuple[Block, int]], Outcome]


def _same(a: Any, b: Any) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, RowError):
        return type(a.error) is type(b.error)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, np.ndarray) and a.dtype != object:
        return bool((a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes()))
    if isinstance(a, tuple | list | np.ndarray):
        return len(a) == len(b) and all(map(_same, a, b))
    if hasattr(a, "__dict__") and not any("__eq__" in vars(kind) for kind in type(a).__mro__[:-1]):
        return _same(vars(a), vars(b))
    return bool(a == b if isinstance(a, str | bytes | set) else cloudpickle.dumps(a) == cloudpickle.dumps(b))


def agrees(here: RunChain, there: RunChain, block: Block, step: int) -> bool:
    """Tries a few rows on both sides. A function that differs from itself here cannot be told apart."""

    def rows_from(run: RunChain) -> list[Any]:
        return run((block.slice(0, _ROWS).shared(), step)).block.rows()

    try:
        expected = rows_from(here)
        return all(map(_same, expected, rows_from(there))) or not all(map(_same, expected, rows_from(here)))
    except Exception:
        return False
