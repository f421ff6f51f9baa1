"""Data in memory, or mapped into it: a stage that turns indices into rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.capturing import as_array, capture_as_numpy, numbers_in
from infeed.block.columns import Column, Dense, Objects, Ragged, are_large_arrays, take_borrowed
from infeed.block.spec import Spec, TensorSpec, leaf_spec
from infeed.block.structure import LEAF, MIXED, Structure, flatten, keys_of, kind_of
from infeed.block.values import column_of, columns_of
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.ops.sources.range import Range
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import Fetch, File, Node, SpecOf, SpecUnknown

_BYTE = np.dtype(np.uint8)


class TensorSlices(MapNode):
    kind = "from_tensor_slices"
    releases_gil = True

    structure: Structure
    columns: Sequence[Column]

    def arguments(self) -> dict[str, Any]:
        return {"fields": ", ".join(self.structure.paths()) or None}

    def first_task_rows(self, block_bytes: int) -> int:
        if any(isinstance(column, Objects) and not column.text for column in self.columns):
            return 1
        row_bytes = sum(column.nbytes for column in self.columns) // max(len(self.columns[0]), 1)
        return max(1, min(block_bytes // max(row_bytes, 1), sizing.BLOCK_ROWS))

    def spec(self, of: SpecOf) -> Spec:
        if self.structure == MIXED:
            raise SpecUnknown
        return self.structure.build(map(_column_spec, self.columns))

    def step(self, context: Context) -> BlockFunction:
        def look_up(block: Block) -> Block:
            (indices,) = block.columns
            assert isinstance(indices, Dense)
            columns = [take_borrowed(column, indices.array) for column in self.columns]
            return block.with_values(self.structure, [_plain(column) for column in columns])

        return look_up

    def index(self, context: Context) -> Fetch:
        if self.fused:
            return super().index(context)
        fetch, look_up = self.input.index(context), self.step(context)
        return lambda indices: look_up(fetch(indices))


class Constant(TensorSlices):
    kind = "from_tensors"


class FileList(TensorSlices):
    kind = "list_files"

    listed: tuple[File, ...]

    @property
    def files(self) -> tuple[File, ...]:
        return self.listed


def _over_range(kind: type[TensorSlices], columns: Sequence[Column], **fields: Any) -> TensorSlices:
    indices = Range(values=range(len(columns[0])), source=kind.kind)
    return kind(inputs=(indices,), columns=columns, **fields)


def slices_of(tree: Any, name: str | None) -> TensorSlices:
    """The rows of `tree`, whose arrays are not copied."""
    found: list[Column | None] = []
    structure = _sliced(tree, found)
    sizes = [len(column) for column in found if column is not None]
    if not sizes:
        raise ValueError("from_tensor_slices needs at least one array or list")
    columns = [Objects(np.full(sizes[0], None)) if each is None else each for each in found]
    lengths = dict(zip(structure.fields(), map(len, columns), strict=True))
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{field} has {length}" for field, length in lengths.items())
        raise ValueError(f"from_tensor_slices needs the same number of rows in every field, but {listed}")
    return _over_range(TensorSlices, columns, structure=structure, name=name)


def constant(element: Any, name: str | None) -> TensorSlices:
    structure, leaves = flatten(capture_as_numpy(element))
    if not leaves:
        raise ValueError("from_tensors needs at least one value")
    return _over_range(Constant, list(map(_one_row, leaves)), structure=structure, name=name)


def _one_row(leaf: Any) -> Column:
    return Dense(leaf[None]) if type(leaf) is np.ndarray and not leaf.dtype.hasobject else column_of([leaf])


def file_list(files: Sequence[File], name: str | None = None) -> TensorSlices:
    paths = Objects([file.path for file in files], text=True)
    return _over_range(FileList, [paths], structure=LEAF, listed=tuple(files), name=name)


def _sliced(tree: Any, columns: list[Column | None], top: bool = True) -> Structure:
    if tree is None:
        columns.append(None)
        return LEAF
    if hasattr(tree, "keys") and not isinstance(tree, dict):
        tree = dict(tree) if not hasattr(tree, "__array__") or hasattr(tree, "columns") else tree
    elif isinstance(tree, Sequence) and not isinstance(tree, list | tuple | range | str | bytes | bytearray):
        tree = list(tree)
    keys = keys_of(tree)
    if keys is not None:
        return Structure(kind_of(tree), keys, tuple([_sliced(tree[key], columns, False) for key in keys]))
    array = as_array(tree)
    if isinstance(tree, list) and are_large_arrays(tree):
        columns.append(Ragged.of_arrays(tree))
        return LEAF
    if array is None and isinstance(tree, list | range):
        array = numbers_in(list(tree))
        array = _text_in(tree) if array is None else array
    elif array is None and hasattr(tree, "__array__") and not np.ma.isMaskedArray(tree):
        # pandas would turn integers with a missing value into floats.
        array = np.asarray(tree, None if isinstance(getattr(tree, "dtype", _BYTE), np.dtype) else object)
    if array is not None and array.ndim and array.dtype != object:
        columns.append(Dense(array))
        return LEAF
    rows = tree if array is None else array
    if not isinstance(rows, list) and (array is None or not array.ndim):
        raise ValueError(f"from_tensor_slices needs arrays or lists to slice, not a {type(tree).__name__}")
    structure, parts = columns_of([capture_as_numpy(row) for row in rows])
    columns.extend(_one_dtype(part) for part in parts)
    return structure if top or structure != MIXED else LEAF


def _text_in(rows: Sequence[Any]) -> Any:
    """An object array for a rectangular list of lists of text, else None."""
    if not rows or not all(isinstance(row, list) and len(row) == len(rows[0]) for row in rows):
        return None
    array = np.array(rows, object)
    return array if set(map(type, array.flat)) in ({str}, {bytes}) else None


def _one_dtype(column: Column) -> Column:
    """The rows of a ragged list share a dtype, as those of a rectangular one do."""
    rows = column.rows() if isinstance(column, Objects) and not column.text else ()
    if any(isinstance(row, list) for row in rows):
        return Objects([[] if getattr(row, "shape", None) == (0,) else row for row in rows])
    if not rows or not all(isinstance(row, np.ndarray) and row.dtype.kind in "biuf" for row in rows):
        return column
    dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
    if any(
        row.size and not np.array_equal(row.astype(dtype).astype(row.dtype), row, equal_nan=True)
        for row in rows
    ):
        return column
    rows = [row.astype(dtype, copy=False) for row in rows]
    return Ragged.of_arrays(rows) if len({row.ndim for row in rows}) == 1 else Objects(rows)


def _plain(column: Column) -> Column:
    """NumPy's own strings as `str` and `bytes`, and numbers in this machine's byte order."""
    dtype = column.array.dtype if not isinstance(column, Ragged) else column.dtype
    return (
        column_of([capture_as_numpy(row) for row in column.rows()])
        if dtype.kind in "SUT" or not dtype.isnative
        else column
    )


def _column_spec(column: Column) -> TensorSpec:
    if isinstance(column, Dense):
        return TensorSpec(
            column.array.shape[1:],
            column.array.dtype if column.array.dtype.isnative else column.array.dtype.newbyteorder("="),
        )
    if isinstance(column, Ragged):
        sizes = [int(axis[0]) if (axis == axis[0]).all() else None for axis in column.shapes.T]
        return TensorSpec(sizes, column.dtype)
    kinds = set(map(type, column.array))
    if column.text and len(kinds) == 1:
        return TensorSpec((), kinds.pop())
    if len(column) == 1 or kinds == {type(None)}:
        return leaf_spec(column.array[0])
    raise SpecUnknown


def listed_paths(plan: Node) -> Sequence[str]:
    """Return the plan's first column of text, such as the paths of `list_files`, or nothing."""
    for node in plan.walk():
        for column in node.columns if isinstance(node, TensorSlices) else ():
            if isinstance(column, Objects) and column.text:
                return column.rows()
    return ()
