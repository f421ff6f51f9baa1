"""Machine code on disk, in place of Numba's own cache.

Numba's notices changes only to a kernel's own file, and raises if a write fails or a file is damaged. Here each
file is named by a digest of all that went into it, and begins with a checksum. Any fault is a miss.
"""

import contextlib
import functools
import hashlib
import pickle
import sys
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import CompileResultCacheImpl
from numba.core.serialize import dumps

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that a function, or one inside it, may read."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Digest:
    """A hash of a function and of all that it reaches in its package. Paths and line numbers are left out."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.hash = hashlib.sha256()
        self._packages = {"infeed", function.__module__.partition(".")[0]}
        self._seen: dict[Any, int] = {}
        self.add(function)

    def add(self, value: Any, names: tuple[str, ...] = ()) -> None:
        """`names` are the attributes that may be read, if the value is a module."""
        parts = self._parts(value, names)
        self.hash.update(f"{type(value).__name__} {repr(value) if parts is None else len(parts)};".encode())
        names = tuple(_names(value.__code__)) if isinstance(value, FunctionType) else names
        for part in parts or ():
            self.add(part, names)

    def _parts(self, value: Any, names: tuple[str, ...]) -> list[Any] | None:
        """What a value is made of, or None if its `repr` says it all."""
        if isinstance(value, tuple | list):
            return [*getattr(value, "_fields", ()), *value]
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, set | frozenset):
            return sorted(value, key=repr)
        if isinstance(value, np.ndarray):
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, FunctionType | ModuleType | type):
            return self._definition(value, names)
        if hasattr(value, "__wrapped__"):  # Another kernel, an intrinsic, or a decorated function.
            return [value.__wrapped__, getattr(value, "targetoptions", None)]
        return None

    def _definition(self, value: Any, names: tuple[str, ...]) -> list[Any]:
        is_module = isinstance(value, ModuleType)
        home = value.__name__ if is_module else value.__module__ or ""
        if home.partition(".")[0] not in self._packages:
            return [home, value.__name__]
        if (key := (value, names if is_module else ())) in self._seen:
            return [self._seen[key]]
        self._seen[key] = len(self._seen)
        if is_module:
            return [(name, vars(value)[name]) for name in names if name in vars(value)]
        if isinstance(value, type):
            members = [each for each in vars(value).items() if each[0] == "__init__" or each[0][:2] != "__"]
            return [value.__name__, value.__bases__, members]
        scope = value.__globals__
        read = [(name, scope[name]) for name in _names(value.__code__) if name in scope]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [home, value.__qualname__, value.__code__, value.__defaults__, value.__kwdefaults__, cells, read]


@functools.cache
def _announce() -> None:
    with contextlib.suppress(AttributeError, OSError, ValueError):  # There may be no stderr, or a closed one.
        if sys.stderr.isatty():
            print(
                "infeed: compiling kernels, which takes a few seconds. Later runs reuse them.", file=sys.stderr
            )


class KernelCache:
    """The compiled versions of one kernel, with the methods that Numba's dispatcher calls on its cache."""

    def __init__(self, dispatcher: Any) -> None:
        self._function, self._options = dispatcher.py_func, dict(dispatcher.targetoptions)

    @functools.cached_property
    def _codec(self) -> Any:
        """It raises if Numba finds no folder that it can write to."""
        return CompileResultCacheImpl(self._function)

    @property
    def cache_path(self) -> Path:
        folder = Path(self._codec.locator.get_cache_path())
        # Numba would give each installation a folder of its own.
        return folder.with_name("infeed") if folder.parent == Path(numba.config.CACHE_DIR) else folder

    def _path(self, signature: Any, codegen: Any) -> Path:
        digest = _Digest(self._function)
        versions = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__
        settings = self._options, numba.config.BOUNDSCHECK, int(numba.config.OPT)
        named_tuples = [getattr(kind, "instance_class", None) for kind in signature]
        digest.add([str(signature), named_tuples, codegen.magic_tuple(), versions, settings])
        return self.cache_path / f"{self._function.__name__}.{digest.hash.hexdigest()[:32]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        with contextlib.suppress(Exception):
            stored = self._path(signature, context.codegen()).read_bytes()
            checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(data).digest() == checksum:
                return self._codec.rebuild(context, pickle.loads(data))
        _announce()
        return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            if not self._codec.check_cachable(compiled):
                return
            path, data = self._path(signature, compiled.codegen), dumps(self._codec.reduce(compiled))
            path.parent.mkdir(exist_ok=True)
            unfinished = path.with_suffix(f".{uuid.uuid4().hex}")
            try:
                unfinished.write_bytes(hashlib.sha256(data).digest() + data)
                unfinished.replace(path)
            finally:
                unfinished.unlink(missing_ok=True)
