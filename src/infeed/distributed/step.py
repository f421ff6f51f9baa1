"""What a replica gets in each training step."""

from collections.abc import Callable
from typing import Any, NoReturn


class Step:
    """`batch` is the data, `mask` is true for its real rows, and `count` is the real rows on all replicas."""

    __slots__ = ("_count", "batch", "mask")

    def __init__(self, batch: Any, mask: Any, count: int | Callable[[], int]) -> None:
        self.batch, self.mask, self._count = batch, mask, count

    @property
    def count(self) -> int:
        """Divide a summed loss by this. In an epoch's first step, it may have to wait for the other ranks."""
        if callable(self._count):
            self._count = self._count()
        return self._count

    def __iter__(self) -> NoReturn:
        raise TypeError("a Step does not unpack: use step.batch, step.mask and step.count")

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.batch, self.mask, self.count)

    def __repr__(self) -> str:
        count = "..." if callable(self._count) else self._count
        return f"Step(batch={self.batch!r}, mask={self.mask!r}, count={count})"
