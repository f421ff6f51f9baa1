"""What a replica gets in each training step."""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

_FIELDS = ("batch", "mask", "count")


class Step:
    """`batch` is the data, `mask` is true for its real rows, and `count` is the real rows on all replicas.

    A step is a JAX and torch pytree of these three, so it can be passed whole to a `jit` function.
    """

    __slots__ = ("_count", "batch", "mask")

    def __init__(self, batch: Any, mask: Any, count: int | Callable[[], int]) -> None:
        self.batch, self.mask, self._count = batch, mask, count
        # Here, because infeed imports no framework, and the program may import one after infeed.
        for name in tuple(_unregistered):
            trees = sys.modules.get(name)
            if hasattr(trees, "tree_map") and (register := _unregistered.pop(name, None)):
                register(trees)

    @property
    def count(self) -> int:
        """Divide a summed loss by this. In an epoch's first step, it may have to wait for the other ranks."""
        if callable(self._count):
            self._count = self._count()
        return self._count

    def to(self, device: Any, non_blocking: bool = False) -> "Step":
        """The step with its torch tensors on `device`. Lightning and Accelerate call this to move it."""
        import torch
        from torch.utils._pytree import tree_map_only

        parts = self.batch, self.mask
        batch, mask = tree_map_only(torch.Tensor, lambda x: x.to(device, non_blocking=non_blocking), parts)
        return Step(batch, mask, self._count)

    def __iter__(self) -> NoReturn:
        raise TypeError("a Step does not unpack: use step.batch, step.mask and step.count")

    def __reduce__(self) -> tuple[Any, ...]:
        return Step, (self.batch, self.mask, self.count)

    def __repr__(self) -> str:
        count = "..." if callable(self._count) else self._count
        return f"Step(batch={self.batch!r}, mask={self.mask!r}, count={count})"


def _children(step: Step, key: Callable[[str], Any] | None = None) -> tuple[list[Any], None]:
    return [(key(name), getattr(step, name)) if key else getattr(step, name) for name in _FIELDS], None


def _register_with_jax(trees: Any) -> None:
    trees.register_pytree_with_keys(
        Step, lambda step: _children(step, trees.GetAttrKey), lambda _, parts: Step(*parts), _children
    )


def _register_with_torch(trees: Any) -> None:
    trees.register_pytree_node(
        Step,
        _children,
        lambda parts, _: Step(*parts),
        serialized_type_name="infeed.Step",
        flatten_with_keys_fn=lambda step: _children(step, trees.GetAttrKey),
    )


_unregistered = {"jax.tree_util": _register_with_jax, "torch.utils._pytree": _register_with_torch}
