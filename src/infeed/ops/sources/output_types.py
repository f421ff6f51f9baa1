"""The signature that `from_generator` makes of `output_types` and `output_shapes`."""

from typing import Any

import numpy as np

from infeed.block.spec import Signature, Spec, TensorSpec, conformed
from infeed.block.structure import flatten, map_leaves


class _AnyRank(Signature):
    """Leaves the rank open in the fields named in `open_fields`, so only a row tells the spec."""

    def __init__(self, spec: Spec, open_fields: set[str]) -> None:
        super().__init__(spec)
        self.spec, self._open_fields = None, open_fields

    def leaf(self, value: Any, spec: TensorSpec, field: str) -> Any:
        if field in self._open_fields and spec.dtype is not object:
            spec = TensorSpec([None] * np.ndim(value), spec.dtype)
        return conformed(value, spec, field)


def generator_signature(types: Any, shapes: Any, spec: Spec | None) -> Signature | None:
    """`shapes` nests as `types` does. None, for all of it or for a field, allows any shape."""
    if spec is not None and (types is not None or shapes is not None):
        raise TypeError("output_signature cannot go with output_types or output_shapes")
    if types is None:
        if shapes is not None:
            raise TypeError("output_shapes needs output_types")
        return None if spec is None else Signature(spec)
    structure, dtypes = flatten(_with_tuples(types))
    if any(isinstance(dtype, TensorSpec) for dtype in dtypes):
        if shapes is not None:
            raise TypeError(f"output_shapes={shapes!r} cannot go with a signature: pass a name as name=")
        return Signature(types)
    if isinstance(shapes, list) and structure.kind is not None:
        shapes = tuple(shapes)
    try:
        each = [None] * len(dtypes) if shapes is None else structure.leaves(shapes)
    except ValueError as error:
        raise TypeError(f"output_shapes must nest as output_types does: {error}") from None
    spec = structure.build(map(TensorSpec, [() if shape is None else shape for shape in each], dtypes))
    open_fields = {field for field, shape in zip(structure.fields(), each, strict=True) if shape is None}
    return _AnyRank(spec, open_fields) if open_fields else Signature(spec)


def _with_tuples(types: Any) -> Any:
    return map_leaves(lambda leaf: _with_tuples(tuple(leaf)) if isinstance(leaf, list) else leaf, types)
