"""Calling code that is not thread-safe, such as a dataset that opens its file on first use.

In this process, it gets one call at a time. A worker process gets it as it was before it opened anything.
"""

import copy
import io
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

_DEPTH, _MOST_ITEMS = 5, 64
# An object, its attributes' names, and those of its attributes that were None or empty.
Unopened = tuple[tuple[Any, frozenset[str], dict[str, Any]], ...]
_LOCKS: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def unopened(function: Any) -> Unopened:
    """Note which attributes of the objects around a function have no value yet."""
    found, level = {}, [function]
    for _ in range(_DEPTH):
        objects, level = level, []
        for each in objects:
            if type(each) in (list, tuple):
                level += each[:_MOST_ITEMS]
            elif isinstance(each, MethodType):
                level.append(each.__self__)
            elif isinstance(each, partial):
                level += [each.func, *each.args, *each.keywords.values()]
            elif isinstance(each, FunctionType):
                level += [cell.cell_contents for cell in each.__closure__ or () if _is_filled(cell)]
            elif type(fields := getattr(each, "__dict__", None)) is dict and not isinstance(each, ModuleType):
                empty = {
                    k: copy.copy(v)
                    for k, v in fields.items()
                    if v is None or (type(v) in (dict, list) and not v)
                }
                found[id(each)] = each, frozenset(fields), empty
                level += list(fields.values())[:_MOST_ITEMS]
        del level[_MOST_ITEMS**2 :]
    return tuple(found.values())


class OneAtATime:
    """Calls `step`, which calls `function`, under the locks of that function and of the datasets that it holds.

    So two `Subset`s of one dataset never use its file at once.
    """

    def __init__(self, step: Callable[[Any], Any], function: Any, before: Unopened) -> None:
        self.step, self._before = step, before
        datasets = [each for each, _, _ in before if hasattr(type(each), "__getitem__")][:_MOST_ITEMS]
        owners = sorted(set(map(id, [getattr(function, "__self__", function), *datasets])))
        self._locks = [_LOCKS.setdefault(owner, threading.RLock()) for owner in owners]

    def __call__(self, argument: Any) -> Any:
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            return self.step(argument)

    def stand_ins(self, is_picklable: Callable[[Any], bool]) -> dict[int, Any]:
        """Return, by id, copies of the objects that have opened a handle since, without it."""
        copies = {}
        for each, names, empty in self._before:
            new = {
                name: value for name, value in vars(each).copy().items() if name in empty or name not in names
            }
            if opened := [
                name for name, value in new.items() if isinstance(value, io.IOBase) or not is_picklable(value)
            ]:
                copies[id(each)] = twin = object.__new__(type(each))
                kept = {name: value for name, value in vars(each).copy().items() if name not in opened}
                vars(twin).update(kept, **{name: empty[name] for name in opened if name in empty})
        return copies
