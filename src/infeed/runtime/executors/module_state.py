"""The globals of the user's own modules that a function reads.

A worker imports those modules afresh, so it would miss what the trainer has put there since, such as a
vocabulary loaded at start-up. These values travel with the function.
"""

import importlib
import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_INSTALLED = tuple({os.path.join(sysconfig.get_path(name), "") for name in ("stdlib", "purelib", "platlib")})

Global = tuple[str, str, Any]


def is_users_module(name: Any, importable: bool = False) -> bool:
    """Return whether a module is the user's own code; with `importable`, one that a worker can also import."""
    package = str(name).partition(".")[0]
    path = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if package == "__main__" or not path:
        return not importable and package != "infeed" and package not in sys.stdlib_module_names
    return not is_installed(path) and package != "infeed"


def is_installed(path: str) -> bool:
    """Return whether a module's file belongs to Python or to an installed package."""
    return path.startswith(_INSTALLED) or "site-packages" in path or "dist-packages" in path


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A code object and all those defined inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it names."""
    return {name for each in nested_code(code) for name in each.co_names}


def _read_by(function: FunctionType) -> Iterator[Global]:
    names = sorted(names_in(function.__code__))
    scopes, seen = [function.__globals__], set[str]()
    for scope in scopes:
        for name in (name for name in names if name in scope):
            value = scope[name]
            if not isinstance(value, ModuleType):
                yield scope.get("__name__", ""), name, value
            elif is_users_module(value.__name__, importable=True) and value.__name__ not in seen:
                seen.add(value.__name__)
                scopes.append(vars(value))


def reached_globals(code: Iterable[Any]) -> list[Global]:
    """The data that these functions and classes name, and that the user's code which they name does."""
    pending, seen = list(code), set[int]()
    found: dict[tuple[str, str], Any] = {}
    while pending:
        item = pending.pop()
        module = getattr(item, "__module__", None)
        if id(item) in seen or not (module == "__main__" or is_users_module(module, importable=True)):
            continue
        seen.add(id(item))
        if isinstance(item, type):
            members = [getattr(member, "__func__", member) for member in vars(item).values()]
            pending += [*item.__bases__, *(member for member in members if isinstance(member, FunctionType))]
        elif isinstance(item, FunctionType):
            pending += [vars(item)["__wrapped__"]] if "__wrapped__" in vars(item) else []
            for owner, name, value in _read_by(item):
                is_code = isinstance(value, type | FunctionType)
                pending.append(value if is_code else type(value))
                if not is_code and is_users_module(owner, importable=True) and not name.startswith("__"):
                    found[owner, name] = value
    return [(*key, value) for key, value in found.items()]


def restore_globals(found: Iterable[Global]) -> None:
    """Set what `reached_globals` found, in this process's copies of the modules."""
    for module, name, value in found:
        setattr(importlib.import_module(module), name, value)
