"""How an element nests: tuples, named tuples and dicts around leaves."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple, cast


class Fields(list[Any]):
    """A list that was a list of tensors. Its items are batched each on its own, as a tuple's are."""

    @classmethod
    def _make(cls, items: Iterable[Any]) -> "Fields":
        return cls(items)


class Structure(NamedTuple):
    """`kind` is dict, tuple, a named tuple's class, `Fields`, or None for a leaf.

    A leaf's one key, if it has one, is a tag that says how its column's rows are handed to users' code.
    """

    kind: Any
    keys: tuple[Any, ...] = ()
    children: tuple["Structure", ...] = ()

    def paths(self, prefix: str = "") -> list[str]:
        """A name for each leaf, such as `['image'][0]`; a bare leaf has the empty name."""
        if self.kind is None:
            return [prefix]
        fields = getattr(self.kind, "_fields", None)
        steps = [f".{field}" for field in fields] if fields else [f"[{key!r}]" for key in self.keys]
        return [
            path
            for step, child in zip(steps, self.children, strict=True)
            for path in child.paths(prefix + step)
        ]

    def fields(self) -> list[str]:
        """How messages refer to each leaf."""
        return [f"field {path}" if path else "the element" for path in self.paths()]

    def tags(self) -> list[Any]:
        """Return each leaf's tag, or None for a leaf whose rows are handed out as they are stored."""
        if self.kind is None:
            return [self.keys[0] if self.keys else None]
        return [tag for child in self.children for tag in (child.tags() if child is not LEAF else (None,))]

    def grafted(self, leaves: Iterator["Structure"]) -> "Structure":
        """Return this structure with the next of `leaves` in place of each leaf."""
        if self.kind is None:
            return next(leaves)
        return Structure(self.kind, self.keys, tuple([child.grafted(leaves) for child in self.children]))

    def build(self, leaves: Iterable[Any]) -> Any:
        """The element with these leaves."""
        return next(iter(self.build_many([leaf] for leaf in leaves)))

    def build_many(self, columns: Iterable[Iterable[Any]], count: int = 1) -> Iterable[Any]:
        """`count` elements, from a sequence of values for each leaf."""
        remaining: Iterator[Iterable[Any]] = iter(columns)
        if self.kind is None:
            return next(remaining)
        children = [child.build_many(remaining, count) for child in self.children]
        rows = zip(*children, strict=False) if children else repeat((), count)
        if self.kind is dict:
            return map(dict, map(zip, repeat(self.keys), rows))
        return rows if self.kind is tuple else map(self.kind._make, rows)

    def leaves(self, element: Any) -> list[Any]:
        """The parts of `element` at this structure's leaves; ValueError if it nests differently."""
        if self.kind is None:
            return [element]
        if not self.fits(element):
            raise ValueError(f"expected {self}, got {structure_of(element)}")
        pairs = zip(self.keys, self.children, strict=True)
        return [leaf for key, child in pairs for leaf in child.leaves(element[key])]

    def fits(self, element: Any) -> bool:
        """Whether `element` has this container's keys."""
        if self.kind is dict:
            return isinstance(element, dict) and element.keys() == set(self.keys)
        return isinstance(element, tuple | Fields) and len(element) == len(self.keys)

    def __str__(self) -> str:
        return "a single value" if self.kind is None else f"fields {', '.join(self.paths())}"


LEAF = Structure(None)
# Marks a block whose rows nest differently: its one column holds whole elements.
MIXED = Structure(None, ("mixed",))
# Python's own numbers, and lists of them, in numeric columns. A tensor's tag is its class.
NUMBER_LEAF, LIST_LEAF = Structure(None, ("number",)), Structure(None, ("list",))
# Values as users' code made them, which may have another form in NumPy.
OBJECT_LEAF = Structure(None, ("object",))


def keys_of(element: Any) -> tuple[Any, ...] | None:
    """The keys of a container, or None for a leaf."""
    if isinstance(element, dict):
        return tuple(element)
    return tuple(range(len(element))) if isinstance(element, tuple | Fields) else None


def kind_of(container: Any) -> type:
    if isinstance(container, dict):
        return dict
    return type(container) if hasattr(container, "_make") else tuple


def structure_of(element: Any) -> Structure:
    keys = keys_of(element)
    if keys is None:
        return LEAF
    return Structure(kind_of(element), keys, tuple([structure_of(element[key]) for key in keys]))


def flatten(element: Any) -> tuple[Structure, list[Any]]:
    structure = structure_of(element)
    return structure, structure.leaves(element)


def map_leaves(change: Callable[[Any], Any], element: Any) -> Any:
    if isinstance(element, dict):
        return {key: map_leaves(change, value) for key, value in element.items()}
    if not isinstance(element, tuple | Fields):
        return change(element)
    items = [map_leaves(change, item) for item in element]
    kind: Any = kind_of(element)
    return tuple(items) if kind is tuple else kind._make(items)


def tuple_of(children: Sequence[Structure]) -> Structure:
    return Structure(tuple, tuple(range(len(children))), tuple(children))


def dict_of(keys: Sequence[Any]) -> Structure:
    """A flat dict."""
    return Structure(dict, tuple(keys), (LEAF,) * len(keys))


def map_values(change: Callable[[Any], Any], element: Any) -> Any:
    """As `map_leaves`, but also inside lists and any mappings, which keep their types."""
    if isinstance(element, dict | UserDict):
        result = copy.copy(element)
        for key, value in element.items():
            result[key] = map_values(change, value)
        return result
    if not isinstance(element, tuple | list):
        return change(element)
    items, kind = [map_values(change, item) for item in element], cast(Any, type(element))
    return kind._make(items) if hasattr(kind, "_make") else items if isinstance(element, list) else tuple(items)
