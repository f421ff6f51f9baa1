"""A digest of all that decides a plan's rows, the same in every process: it names a cache on disk.

Missing a change would give wrong rows, and seeing one too many only makes the cache again. So whatever a
function can reach counts, except the insides of installed libraries.
"""

import copyreg
import dis
import hashlib
import io
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields
from importlib.machinery import PathFinder
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from infeed.block.arrays import Array, address_of
from infeed.block.capturing import as_array
from infeed.block.columns import Dense, Objects, Ragged
from infeed.execution.pipeline import Pipeline
from infeed.formats.images.folder import ImageFiles
from infeed.ops.cache.store import Fingerprints
from infeed.ops.encoding import bytes_of
from infeed.ops.sources.tensor_slices import TensorSlices
from infeed.plan.node import STATE_VERSION, File, Node
from infeed.plan.retained import AutoSeed
from infeed.planner.analysis import analyse
from infeed.planner.describe import signature
from infeed.runtime.executors.module_state import is_installed, is_users_module, names_in, nested_code

_ATOMS = frozenset({type(None), bool, int, float, complex, str, type(...)})
_NOT_ABOUT_ROWS = frozenset(
    {
        "name",
        "inputs",
        "parallelism",
        "executor",
        "deterministic",
        "key",
        "filename",
        "location",
        "first_seeds",
        "unopened",
    }
) | {"storage"}
_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_DEREF", "LOAD_NAME"})
_HASHED_BYTES = 1 << 24


def fingerprints(plan: Node, version: str | None) -> Fingerprints:
    """Return the digests that name a cache. A `version` stands for the functions and the data in memory."""
    if version is not None:
        new, old = analyse(plan).plan, analyse(plan, 1).plan
        files = [node.files for node in new.walk() if not node.is_passthrough]
        released = _Digests().of([version, signature(old), [node.files for node in old.walk()]]).hex()
        today = _Digests().of([STATE_VERSION, version, signature(new), files]).hex()
        return Fingerprints((today, released), (released,))
    try:
        digest = _Digests().of(plan).hex()
        return Fingerprints((digest,), (f"1:{digest}",))
    except RecursionError:
        raise ValueError(
            "what the pipeline's functions hold nests too deeply to compare: pass version="
        ) from None


def _file(path: Any) -> Any:
    """A local file's size and time of change."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status.st_size, status.st_mtime_ns


def _names_read(code: CodeType, scope: Mapping[str, Any]) -> set[str]:
    """The outer variables that it uses, other than as tallies: `x.append(...)`, `x += 1` or `x[k] += 1`."""
    names = set()
    for each in nested_code(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for index, step in enumerate(steps):
            if step.opname in _LOADS:
                first, second, third, *_ = *steps[index + 1 : index + 4], step, step, step
                appends = first.opname in ("LOAD_METHOD", "LOAD_ATTR") and first.argval == "append"
                stores = third.opname.startswith("STORE") and third.argval == step.argval
                counts = (second.argrepr == "+=" and stores) or second.opname == third.opname == "COPY"
                if not ((appends or counts) and isinstance(scope.get(step.argval), list | dict | int | float)):
                    names.add(step.argval)
    return names


class _Digests:
    def __init__(self) -> None:
        # With the value, which keeps its id from being used again.
        self._known: dict[int, tuple[Any, bytes]] = {}

    def of(self, value: Any) -> bytes:
        if type(value) in _ATOMS:
            return ascii(value).encode()
        if type(value) is bytes:
            return hashlib.sha256(value).digest()
        if isinstance(value, Node) and value.is_passthrough:
            return self.of(value.input)
        if id(value) not in self._known:
            self._known[id(value)] = value, b"cycle"
            digest = hashlib.sha256(type(value).__name__.encode())
            for part in self._parts(value):
                data = part if isinstance(part, memoryview) else self.of(part)
                digest.update(len(data).to_bytes(8, "little"))
                digest.update(data)
            self._known[id(value)] = value, digest.digest()
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        """Values to digest in turn, or memory views to hash as they are."""
        kind = type(value)
        if isinstance(value, bytes | bytearray | memoryview):
            yield memoryview(bytes(value))
        elif kind is File:
            yield value.path, value.size, _file(value.path)
        elif kind in (list, tuple):
            yield from value
        elif kind is dict:
            yield from (part for item in list(value.items()) for part in item)
        elif isinstance(value, set | frozenset):
            yield from sorted(map(self.of, value))
        elif isinstance(value, Node):
            yield from (part for node in value.walk() if not node.is_passthrough for part in _node(node))
        elif isinstance(value, Pipeline):
            yield value.plan
        elif isinstance(value, Dense | Ragged):
            yield from _column(value)
        elif isinstance(value, np.memmap) and value.filename and value.mode == "r":
            yield from _mapped(value)
        elif (array := as_array(value)) is not None:
            yield from _array(array)
        elif isinstance(value, FunctionType | MethodType | BuiltinFunctionType | CodeType | ModuleType | type):
            yield from _program(value)
        elif not isinstance(value, AutoSeed):
            yield from _object(value)


def _node(node: Node) -> Iterator[Any]:
    yield type(node).__name__, len(node.inputs), node.files
    yield from (getattr(node, field.name) for field in fields(node) if field.name not in _NOT_ABOUT_ROWS)
    if isinstance(node, ImageFiles):
        yield list(map(_file, node.listing.paths))
    for column in node.columns if isinstance(node, TensorSlices) else ():
        values: Any = column.array if isinstance(column, Objects | Dense) and column.array.ndim == 1 else ()
        if len(values) and isinstance(values[0], str | bytes | os.PathLike) and _file(values[0]):
            yield [_file(path) for path in values if isinstance(path, str | bytes | os.PathLike)]


def _column(column: Dense | Ragged) -> Iterator[Any]:
    if isinstance(column, Dense):
        base = column.array
        while isinstance(base.base, np.ndarray) and not isinstance(base, np.memmap):
            base = base.base
        if isinstance(base, np.memmap) and base.mode == "r":
            yield base, address_of(column.array) - address_of(base), column.array.shape, column.array.strides
        else:
            yield column.array
        return
    yield str(column.dtype), column.shapes
    step = max(1, len(column) * _HASHED_BYTES // max(column.nbytes, 1))
    for start in range(0, len(column), step):
        yield bytes_of(column.slice(start, start + step).gathered()).data


def _mapped(array: np.memmap[Any, Any]) -> Iterator[Any]:
    """A read-only memory map goes by its file, which may be too large to read for this."""
    whole = array
    while isinstance(whole.base, np.memmap):
        whole = whole.base
    yield os.fspath(array.filename or ""), _file(array.filename), str(array.dtype), array.shape, array.strides
    yield whole.offset + address_of(array) - address_of(whole)


def _array(array: Array) -> Iterator[Any]:
    yield str(array.dtype), array.shape
    if array.dtype.hasobject:
        yield from array.reshape(-1).tolist()
        return
    rows = np.atleast_1d(array)
    step = max(1, _HASHED_BYTES // max(rows[:1].nbytes, 1))
    for start in range(0, len(rows), step):
        yield bytes_of(rows[start : start + step]).data


def _program(value: Any) -> Iterator[Any]:
    """Functions, classes and modules, without line numbers or file names."""
    if isinstance(value, CodeType):
        yield value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
    elif isinstance(value, MethodType | BuiltinFunctionType):
        yield getattr(value, "__func__", value.__name__), value.__self__
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__name__
        if is_users_module(value.__module__):
            yield value.__bases__
            members = vars(value).items()
            yield {name: member for name, member in members if callable(member) or not name.startswith("__")}
    else:
        yield from _function(value)


def _function(function: FunctionType) -> Iterator[Any]:
    code, own = function.__code__, is_users_module(function.__globals__.get("__name__"))
    yield code if own else (function.__module__, function.__qualname__)
    yield function.__defaults__, function.__kwdefaults__, vars(function) if own else None
    scope = dict(function.__globals__) if own else {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            scope[name] = cell.cell_contents
        except ValueError:  # The variable has no value yet.
            continue
    yield from _reached(scope, _names_read(code, scope), names_in(code), ())
    yield from _imported(code, function.__globals__.get("__package__") or "") if own else ()


def _imported(code: CodeType, package: str) -> Iterator[bytes]:
    """The source of the user's modules that the code imports when it runs. Nothing is imported for this."""
    for each in nested_code(code):
        steps = [step for step in dis.get_instructions(each) if step.opname != "EXTENDED_ARG"]
        for level, members, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                base = package.rsplit(".", level.argval - 1)[0] if level.argval else ""
                for member in ("", *(members.argval or ())):
                    path = _source_of(f"{base}.{step.argval}.{member}")
                    if path and os.path.isfile(path) and not is_installed(path):
                        yield Path(path).read_bytes()


def _source_of(module: str) -> str | None:
    folders, origin = sys.path, None
    for name in filter(None, module.split(".")):
        if (spec := PathFinder.find_spec(name, folders)) is None:
            return None
        # A namespace package's own list of folders would look for its parent among the imported modules.
        origin, folders = spec.origin, [os.path.join(folder, name) for folder in folders]
    return origin


def _reached(
    scope: Mapping[str, Any], names: set[str], attributes: set[str], seen: tuple[Any, ...]
) -> Iterator[Any]:
    """The named values, and whatever the function may take from those that are the user's modules."""
    for name in sorted(names & scope.keys()):
        yield (value := scope[name])
        if isinstance(value, ModuleType) and value not in seen and is_users_module(value.__name__):
            yield from _reached(vars(value), attributes, attributes, (*seen, value))


def _object(value: Any) -> Iterator[Any]:
    """The state that copying the object would keep. One that cannot be copied goes by its attributes."""
    yield type(value)
    if isinstance(value, property):
        yield value.fget
    elif isinstance(value, GeneratorType) and (frame := getattr(value, "gi_frame", None)):
        # What it will yield follows from its code, its place in that, and its variables.
        code, own = value.gi_code, is_users_module(frame.f_globals.get("__name__"))
        yield code if own else code.co_qualname, frame.f_lasti, dict(frame.f_locals)
        yield from (
            _reached(frame.f_globals, _names_read(code, frame.f_globals), names_in(code), ()) if own else ()
        )
    elif isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", None), str):
        yield name, _file(name)
    else:
        # A decorator's object, such as `functools.cache` makes, is copied by name.
        yield getattr(value, "__dict__", {}).get("__wrapped__") or getattr(value, "__func__", None)
        try:
            reducer = copyreg.dispatch_table.get(type(value))
            reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            yield getattr(value, "__dict__", None)
            return
        yield (
            reduced
            if isinstance(reduced, str)
            else (*reduced[:3], *(list(rest or ()) for rest in reduced[3:5]))
        )
