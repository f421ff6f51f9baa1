"""Sparing a function the copies of large rows, where it cannot write to the rows themselves.

NumPy heeds an array's read-only flag, but torch and other native code may not. So only a function that can
reach nothing but NumPy gets read-only views. If it fails on them, or returns an object that could hold
one, it gets copies from then on.
"""

import builtins
import dis
import math
import re
from collections.abc import Iterator
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from infeed.block.block import Block
from infeed.block.capturing import IMMUTABLE
from infeed.block.columns import Column, Dense, Objects, Ragged, is_large, shared
from infeed.block.structure import MIXED

_BUILTINS = (
    "abs all any bool dict enumerate float int isinstance len list max min range round sorted sum tuple zip"
)
_HARMLESS = [np, math, *(getattr(builtins, name) for name in _BUILTINS.split())]
# These reach memory by its address, the global generator, or files. `ufunc.at` ignores the read-only flag.
_UNSAFE_NAME = re.compile(r"_.*|at|base|ctypes.*|lib|(set)?flags|random|save.*|memmap|tofile|dump")
# A handler could hide a refused write, and a generator could hand out a view later.
_UNSAFE_OPERATION = re.compile(r"IMPORT_NAME|(STORE|DELETE)_GLOBAL|LOAD_NAME|PUSH_EXC_INFO|RETURN_GENERATOR")
_MOST_NESTING = 6
# A smaller block is copied in less time than the bytecode takes to read.
_VIEWED_BLOCK_BYTES = 1 << 19


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _reached(function: FunctionType) -> Iterator[Any]:
    """The values from outside that a function names, and `NotImplemented` for what may do anything."""
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            yield NotImplemented
    for each in _instructions(function.__code__):
        name = each.argval if each.opcode in dis.hasname else ""
        is_nonlocal = each.opname == "STORE_DEREF" and each.argval in function.__code__.co_freevars
        if is_nonlocal or _UNSAFE_OPERATION.fullmatch(each.opname) or _UNSAFE_NAME.fullmatch(name):
            yield NotImplemented
        elif each.opname == "LOAD_GLOBAL":
            yield function.__globals__.get(name, getattr(builtins, name, NotImplemented))


def uses_only_numpy(value: Any, may_hold_arrays: bool, depth: int = _MOST_NESTING) -> bool:
    """Whether a function, and all that it can reach, is NumPy or plain Python with no state but arrays."""
    if type(value) in IMMUTABLE or isinstance(value, np.dtype) or any(value is each for each in _HARMLESS):
        return True
    if type(value) is np.ndarray:
        return may_hold_arrays and not value.dtype.hasobject
    name = getattr(value, "__name__", None) if callable(value) else None
    if isinstance(name, str) and vars(np).get(name) is value:
        return not _UNSAFE_NAME.fullmatch(name)
    parts: Any
    if type(value) is FunctionType:
        parts = _reached(value)
    elif type(value) is partial:
        parts = value.func, *value.args, *value.keywords.values()
    elif type(value) is tuple:
        parts = value
    else:
        return False
    return depth > 0 and all(uses_only_numpy(part, may_hold_arrays, depth - 1) for part in parts)


def _is_copied(column: Column) -> bool:
    return isinstance(column, Ragged) and column.flat is None and not column.is_bytes and is_large(column)


def _is_plain(block: Block) -> bool:
    """Whether it has no tensors or objects, whose methods could be handed a view."""
    has_objects = any(isinstance(column, Objects) and not column.text for column in block.columns)
    return not (
        has_objects or block.structure == MIXED or any(isinstance(t, type) for t in block.structure.tags())
    )


def may_hide_views(value: Any) -> bool:
    """Whether a result is or has something that a capture does not copy whole, such as a masked array."""
    if isinstance(value, Block):
        return any(may_hide_views(c.rows()) for c in value.columns if isinstance(c, Objects) and not c.text)
    if type(value) in (list, tuple, dict):
        return any(map(may_hide_views, value.values() if type(value) is dict else value))
    if type(value) is np.ndarray or isinstance(value, np.generic):
        return bool(value.dtype.hasobject)
    return type(value) not in IMMUTABLE


def _row_views(column: Column) -> Column:
    return Objects(column.views()) if isinstance(column, Ragged) and _is_copied(column) else column


def _whole_view(column: Column) -> Column:
    """One read-only array of all the rows, if they lie like that, and else a copy."""
    if isinstance(column, Dense) and column.array.flags.c_contiguous and not column.array.dtype.hasobject:
        view = column.array.view()
        view.flags.writeable = False
        return Dense(view) if view.flags.aligned else shared(column)
    if isinstance(column, Ragged) and not column.is_bytes:
        shape = column.shapes[0]
        if (column.shapes == shape).all() and column.lies_end_to_end().all():
            (whole,) = column.viewed(column.addresses[:1], np.array([[len(column), *shape]])).views()
            return _whole_view(Dense(whole))
    return shared(column)


def with_row_views(block: Block) -> Block:
    """Return the rows for infeed's own code to read: large ones that it would copy become read-only views."""
    if block.row_errors or not any(map(_is_copied, block.columns)) or not _is_plain(block):
        return block
    return block.with_values(block.structure, list(map(_row_views, block.columns)))


class ReadOnlyRows:
    """Gives read-only views of the rows that `function` would otherwise get copies of.

    Only a `pure` function may keep arrays of its own, since a second call could change them again.
    """

    def __init__(self, function: Any, pure: bool = True) -> None:
        self._function, self._pure, self.has_failed = function, pure, False

    @cached_property
    def _uses_only_numpy(self) -> bool:
        return uses_only_numpy(self._function, self._pure)

    def _is_safe(self, block: Block) -> bool:
        return not self.has_failed and self._uses_only_numpy and _is_plain(block)

    def of(self, block: Block) -> Block | None:
        """Return the same rows as views, if that is safe and saves a copy."""
        if not any(map(_is_copied, block.columns)) or not self._is_safe(block):
            return None
        return block.with_values(block.structure, list(map(_row_views, block.lent().columns)))

    def whole_columns(self, block: Block) -> Block | None:
        """As `of`, for a function that takes all the rows at once."""
        if block.nbytes < _VIEWED_BLOCK_BYTES or not self._is_safe(block):
            return None
        return block.with_values(block.structure, list(map(_whole_view, block.columns)))
