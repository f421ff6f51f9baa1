"""How a group of rows becomes one batch: by stacking, by padding, or by a user's function."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np

from infeed.block.arrays import Indices, starts_of
from infeed.block.block import Block
from infeed.block.columns import LARGE_ROW_BYTES, Column, Dense, Objects, Ragged, is_cheap_to_share
from infeed.block.origins import BATCH, SUB
from infeed.block.results import BatchCapacity
from infeed.block.spec import Shape, Signature, Spec, TensorSpec, batched_spec, shape_of
from infeed.block.stacking import BadRow, Padding, Stacker, padding_item
from infeed.block.structure import MIXED, OBJECT_LEAF, Structure, flatten, structure_of
from infeed.ops.map.calling import EachRow
from infeed.ops.map.chain import Chain
from infeed.ops.map.chain_runner import ChainRunner, in_turn
from infeed.ops.map.draws import Draws, Seeded
from infeed.ops.map.read_only import ReadOnlyRows, may_hide_views
from infeed.plan import sizing
from infeed.plan.context import Context
from infeed.plan.node import SpecUnknown, function_name
from infeed.runtime.threads.task_queue import Task

_VIEWED_BYTES = 1 << 19
_MANY_ROWS = 32


def batch_origins(rows: Block, sizes: Indices) -> Indices:
    origins = rows.origins[starts_of(sizes)]
    origins[:, SUB] = BATCH
    return origins


def worth_a_view(rows: Block) -> bool:
    """Whether to finish the batch that an earlier block began on its own, to spare these rows a copy."""
    return sum([column.nbytes for column in rows.columns if isinstance(column, Dense)]) >= _VIEWED_BYTES


def affordable(rows: Block, sizes: Indices) -> int:
    """How many of these batches to make at once, at least one. A few long rows can make padding vast."""
    budget, count = 4 * sizing.BLOCK_BYTES, len(sizes)
    for column in rows.columns:
        if count > 1 and isinstance(column, Ragged) and column.shapes.shape[1] and not column.is_bytes:
            itemsize = column.dtype.itemsize
            if math.prod(int(axis.max()) for axis in column.shapes.T) * itemsize * len(rows) > budget:
                largest = np.maximum.reduceat(column.shapes[: sizes.sum()], starts_of(sizes), axis=0)
                nbytes = (largest.prod(axis=1, dtype=float) * sizes * itemsize).cumsum()
                count = min(count, max(int(nbytes.searchsorted(budget)), 1))
    return count


@dataclass(frozen=True, eq=False)
class Stack:
    """Each field's rows, which must have one shape, become one array."""

    parallel: bool | None = dataclasses.field(default=None, kw_only=True)
    # The last structure seen, with each field's name and padding.
    _last: list[Any] = dataclasses.field(default_factory=lambda: [(None, [])], init=False, repr=False)

    def arguments(self) -> dict[str, Any]:
        return {}

    def spec(self, row: Spec, size: int | None) -> Spec:
        return batched_spec(row, size)

    def _paddings(self, structure: Structure) -> Sequence[Padding | None]:
        return [None] * len(structure.paths())

    def _fields(self, structure: Structure) -> list[tuple[str, Padding | None]]:
        last, fields = self._last[0]
        if structure != last:
            fields = list(zip(structure.fields(), self._paddings(structure), strict=True))
            self._last[0] = structure, fields
        return list(fields)

    def __call__(self, context: Context, rows: Block, sizes: Indices) -> Block:
        """One row for each size. The rows have no faults. Raises `BadRow` for the first that does not fit."""
        rows = rows.uniform()
        if rows.structure == MIXED:
            return self._each_batch(context, rows, sizes)
        columns: list[Column] = []
        bad_rows = []
        for (field, padding), column in zip(self._fields(rows.structure), rows.columns, strict=True):
            try:
                stacker = Stacker(field, padding, context.batch_memory, self.parallel)
                columns.append(self.stacked(stacker, column, sizes))
            except BadRow as bad:
                bad_rows.append(bad)
        if bad_rows:
            raise min(bad_rows, key=lambda bad: bad.index)
        return Block(rows.structure, columns, batch_origins(rows, sizes))

    def stacked(self, stacker: Stacker, column: Column, sizes: Indices) -> Column:
        """Return one field's batches."""
        return stacker(column, sizes)

    def _each_batch(self, context: Context, rows: Block, sizes: Indices) -> Block:
        if len(sizes) == 1:
            first, *others = map(structure_of, rows.rows())
            odd = next((i for i, other in enumerate(others) if set(other.paths()) != set(first.paths())), 0)
            problem = f"the row has {others[odd]}, but its batch's first row has {first}"
            if any(leaf is None for row in rows.rows() for leaf in flatten(row)[1]):
                problem += ": for a null in a table, pass the reader a value in fill_nulls="
            raise BadRow(odd + 1, ValueError(problem))
        batches = []
        for start, stop in pairwise([0, *sizes.cumsum().tolist()]):
            try:
                batches.append(self(context, rows.slice(start, stop), np.array([stop - start])))
            except BadRow as bad:
                raise BadRow(start + bad.index, bad.error) from None
        return Block.join(batches)


@dataclass(frozen=True, eq=False)
class Pad(Stack):
    """`shapes` and `values` are as the user gave them. `static` is the rows' spec, if the plan tells it."""

    shapes: Any = None
    values: Any = None
    multiple: int = 1
    left: bool = False
    static: Spec | None = None

    def __post_init__(self) -> None:
        _check_shapes(self.shapes)
        if self.static is not None:
            self.spec(self.static, None)

    def arguments(self) -> dict[str, Any]:
        return {
            "padded_shapes": _plain(self.shapes),
            "padding_values": _plain(self.values),
            "pad_to_multiple_of": None if self.multiple == 1 else self.multiple,
            "padding_side": "left" if self.left else None,
        }

    def _paddings(self, structure: Structure) -> list[Padding]:
        known = (
            {}
            if self.static is None
            else dict(zip(structure_of(self.static).paths(), flatten(self.static)[1], strict=True))
        )
        shapes = _per_leaf(structure, self.shapes, "padded_shapes")
        values = _per_leaf(structure, self.values, "padding_values")
        paddings = []
        for path, shape, value in zip(structure.paths(), shapes, values, strict=True):
            leaf = known.get(path)
            if leaf and value is None and leaf.dtype in (bytes, str):
                value = leaf.dtype()
            if shape is None and leaf and leaf.dtype is not object:
                shape = leaf.shape
            paddings.append(
                Padding(None if shape is None else shape_of(shape), value, self.multiple, self.left)
            )
        return paddings

    def spec(self, row: Spec, size: int | None) -> Spec:
        structure, leaves = flatten(row)
        padded = []
        for field, leaf, padding in zip(structure.fields(), leaves, self._paddings(structure), strict=True):
            shape: Shape = leaf.shape if padding.shape is None else padding.shape
            if leaf.dtype is not object:
                padding_item(padding.value, leaf.dtype, field)
                if len(shape) != len(leaf.shape):
                    raise ValueError(
                        f"{field} has rank {len(leaf.shape)}, but its padded shape is {list(shape)}"
                    )
                for axis, (limit, actual) in enumerate(zip(shape, leaf.shape, strict=True)):
                    if limit is not None and actual is not None and actual > limit:
                        raise ValueError(
                            f"{field} has size {actual} on axis {axis}, above its padded size {limit}"
                        )
            padded.append(TensorSpec((size, *shape), leaf.dtype))
        return structure.build(padded)


def _is_size(size: Any) -> bool:
    return size is None or (hasattr(size, "__index__") and not np.ndim(size))


def _check_shapes(shapes: Any) -> None:
    """Refuse what no element could nest as."""
    if isinstance(shapes, dict | tuple):
        for part in shapes.values() if isinstance(shapes, dict) else shapes:
            _check_shapes(part)
    elif not _is_shape(shapes):
        raise TypeError(f"padded_shapes must hold lists of sizes, nested in tuples and dicts, not {shapes!r}")


def _is_shape(shape: Any) -> bool:
    return _is_size(shape) or (isinstance(shape, Iterable) and all(map(_is_size, shape)))


def _plain(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _plain(value) for key, value in sorted(tree.items(), key=repr)}
    if isinstance(tree, tuple | list):
        return [_plain(value) for value in tree]
    if isinstance(tree, np.ndarray | np.generic):
        return tree.tolist()
    return tree if tree is None or isinstance(tree, int | float | str | bytes) else type(tree).__name__


def _per_leaf(structure: Structure, given: Any, argument: str) -> list[Any]:
    """A value for each leaf. None, or one padding value, stands for all the leaves below it."""
    if structure.kind is None:
        if isinstance(given, dict):
            raise ValueError(f"{argument} has fields {list(given)} where the element has a single value")
        if argument == "padded_shapes" and not _is_shape(given):
            raise ValueError(f"{argument} has the shapes {given!r} where the element has a single value")
        return [given]
    if given is None or (argument == "padding_values" and not isinstance(given, dict | tuple | list)):
        return [given] * len(structure.paths())
    if structure.kind is dict and isinstance(given, dict) and given.keys() <= set(structure.keys):
        parts = [given.get(key) for key in structure.keys]
    elif structure.kind is not dict and structure.fits(given):
        parts = list(given)
    else:
        raise ValueError(
            f"{argument} must nest as the element does, which has {structure}, but it is {given!r}"
        )
    return [
        leaf
        for child, part in zip(structure.children, parts, strict=True)
        for leaf in _per_leaf(child, part, argument)
    ]


class _LazyGroup:
    """Rows that are copied only for a call. They are then in the cache, and a second call needs no spares."""

    def __init__(self, rows: Block) -> None:
        self.rows = rows

    def __deepcopy__(self, _: object) -> "_LazyGroup":
        return self


def _groups(rows: Block, sizes: Indices) -> list[Any]:
    is_worth_a_step = len(rows) >= _MANY_ROWS * len(sizes) or rows.nbytes >= LARGE_ROW_BYTES * len(sizes)
    if is_worth_a_step and all(map(is_cheap_to_share, rows.columns)):
        spans = pairwise([0, *sizes.cumsum().tolist()])
        return [_LazyGroup(rows.slice(*span)) for span in spans]
    values = iter(rows.each_row())
    return [list(islice(values, size)) for size in sizes.tolist()]


def _call_on_group(function: Callable[[list[Any]], Any], read_only: ReadOnlyRows, group: Any) -> Any:
    if type(group) is not _LazyGroup:
        return function(group)
    if views := read_only.of(group.rows):
        with suppress(Exception):
            if not may_hide_views(batch := function(list(views.each_row()))):
                return batch
        read_only.has_failed = True
    return function(list(group.rows.shared().each_row()))


@dataclass(frozen=True, eq=False)
class ByFunction(Stack):
    function: Callable[[list[Any]], Any]
    signature: Signature | None = None
    draw_number: int = 0

    def arguments(self) -> dict[str, Any]:
        return {"collate_fn": function_name(self.function)}

    def spec(self, row: Spec, size: int | None) -> Spec:
        if self.signature is None:
            raise SpecUnknown
        return self.signature.spec

    def __call__(self, context: Context, rows: Block, sizes: Indices) -> Block:
        assert context.scope is not None
        groups = Block(OBJECT_LEAF, [Objects(_groups(rows, sizes))], batch_origins(rows, sizes))
        runner = context.scope.hold(self, partial(self._runner, context))
        return Block.join([task.block for task in in_turn(runner, (Task(each) for each in [groups]))])

    def _runner(self, context: Context) -> ChainRunner:
        stage = context.metrics.name
        call = partial(_call_on_group, self.function, ReadOnlyRows(self.function))
        step = EachRow(call, self.signature, stage, BatchCapacity())
        seeded = Seeded(step, Draws.of(context, self.draw_number), not context.nested)
        return ChainRunner(context, Chain([seeded], [stage]))
