"""Shorthand for building vector code, which LLVM turns into the instructions that the CPU has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir


def address_as(builder: Any, address: Any, kind: Any, offset: int = 0) -> Any:
    return builder.inttoptr(builder.add(address, address.type(offset)), kind.as_pointer())


def constant(like: Any, value: int) -> Any:
    return like.type([value] * like.type.count)


def picked(builder: Any, first: Any, second: Any, indices: Sequence[int]) -> Any:
    """A vector of the elements at `indices`, which count through both vectors."""
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(indices))(list(indices)))


def narrowed(builder: Any, vector: Any, dtype: type[np.integer[Any]]) -> Any:
    """Signed integers, clipped to a smaller type."""
    limits = np.iinfo(dtype)
    for beyond, limit in (("<", constant(vector, limits.min)), (">", constant(vector, limits.max))):
        vector = builder.select(builder.icmp_signed(beyond, vector, limit), limit, vector)
    return builder.trunc(vector, ir.VectorType(ir.IntType(limits.bits), vector.type.count))
