"""The types and lengths of the values in each field of many rows."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from infeed.block.columns import Dense, Objects, Ragged

# Keys of dicts and places in tuples, with ITEMS for the items of a list.
Path = tuple[Any, ...]
ITEMS = None
MOST_FIELDS = 1000
_BINS = 10


@dataclass
class Field:
    """One field's counts. A length is of the first axis, or in bytes or characters."""

    types: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)
    nulls: int = 0

    def constant_length(self) -> int | None:
        return next(iter(self.lengths)) if len(self.lengths) == 1 else None

    def distribution(self) -> dict[str, Any] | None:
        if not self.lengths:
            return None
        values, counts = np.array(sorted(self.lengths.items())).T
        least, most, ranks = int(values[0]), int(values[-1]), counts.cumsum()
        width = (most - least) // _BINS + 1
        quantiles = {"median": 0.5, "p90": 0.9, "p99": 0.99}
        return {
            "min": least,
            **{name: int(values[ranks.searchsorted(share * ranks[-1])]) for name, share in quantiles.items()},
            "max": most,
            "mean": float(np.average(values, weights=counts)),
            "bin_width": width,
            "bins": np.bincount((values - least) // width, counts).astype(int).tolist(),
        }


class Profile:
    """Counts the types and lengths in each field of the columns that it is given."""

    def __init__(self) -> None:
        self.fields: dict[Path, Field] = {}
        self.complete = True

    def _field(self, path: Path) -> Field:
        if path not in self.fields and len(self.fields) >= MOST_FIELDS:
            self.complete = False
            return Field()
        return self.fields.get(path) or self.fields.setdefault(path, Field())

    def in_order(self) -> list[tuple[Path, Field]]:
        """As they were met, each after its parent. A struct's own entry, made for its nulls, is left out."""
        ranks: dict[Path, int] = {}
        for path in self.fields:
            for depth in range(len(path) + 1):
                ranks.setdefault(path[:depth], len(ranks))
        parents = {path[:-1] for path in ranks if path}
        listed = [(path, found) for path, found in self.fields.items() if found.types or path not in parents]
        return sorted(listed, key=lambda each: [ranks[each[0][: depth + 1]] for depth in range(len(each[0]))])

    def add(self, columns: Any, path: Path = ()) -> None:
        """Count a column, or columns that nest as the rows do."""
        if isinstance(columns, Objects):
            self._add_values(columns.array, path)
        elif isinstance(columns, Dense):
            shape, found = columns.array.shape, self._field(path)
            found.types[_array_type(columns.array.dtype, len(shape) - 1)] += shape[0]
            found.lengths.update(dict.fromkeys(shape[1:2], shape[0]))
        elif isinstance(columns, Ragged):
            rank, found = columns.shapes.shape[1], self._field(path)
            found.types["bytes" if columns.is_bytes else _array_type(columns.dtype, rank)] += len(columns)
            found.lengths.update(columns.shapes[:, :1].ravel().tolist())
        else:
            for key, part in columns.items() if isinstance(columns, dict) else enumerate(columns):
                self.add(part, (*path, key))

    def _add_values(self, values: Iterable[Any], path: Path) -> None:
        below: dict[Any, list[Any]] = {}
        leaves = []
        for value in values:
            if isinstance(value, dict | tuple):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    below.setdefault(key, []).append(item)
            else:
                leaves.append(value)
        found = self._field(path) if leaves else Field()
        for value in leaves:
            if value is None:
                found.nulls += 1
                continue
            found.types[kind := _type_of(value)] += 1
            if kind in ("list", "str", "bytes") or kind.endswith("[]"):
                found.lengths[len(value)] += 1
            if kind == "list":
                below.setdefault(ITEMS, []).extend(value)
        for key, items in below.items():
            self._add_values(items, (*path, key))


def _array_type(dtype: np.dtype[Any], rank: int) -> str:
    return dtype.name + "[]" * rank


def _type_of(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return "list" if value.dtype == object else _array_type(value.dtype, value.ndim)
    return type(value).__name__
