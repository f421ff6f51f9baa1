"""The split expressions of TensorFlow Datasets, such as `train[:95%]+test`."""

import re
from collections.abc import Mapping, Sequence

_TERM = re.compile(r"([\w-]+)(?:\[([^\]]+)\])?")
_BOUND = re.compile(r"(?:(-?[\d_.]+)(%|shard)?)?")
_FORMS = "'train', 'train[:1000]', 'train[10%:-10%]', 'train[2shard]', 'train+test' or 'all'"


def selected(expression: str, shard_lengths: Mapping[str, Sequence[int]]) -> list[tuple[str, range]]:
    """Return the split and the row numbers that each term names."""
    terms = []
    for term in map(str.strip, expression.split("+")):
        if not (match := _TERM.fullmatch(term)):
            raise ValueError(f"{term!r} is not a split: write it like {_FORMS}")
        name, selector = match.groups()
        if term == "all":
            terms += [(each, range(sum(lengths))) for each, lengths in shard_lengths.items()]
        elif name not in shard_lengths:
            raise ValueError(f"there is no split {name!r} to read or slice; there are {list(shard_lengths)}")
        else:
            terms.append((name, _rows(term, selector, shard_lengths[name])))
    return terms


def _bounds(selector: str) -> tuple[float | None, float | None, str | None]:
    """A start, a stop and their unit. A unit on one side holds for both."""
    matches = [_BOUND.fullmatch(part) for part in selector.split(":")]
    parts = [match.groups() for match in matches if match]
    units = {unit for _, unit in parts if unit}
    if len(parts) != len(matches) or len(units) > 1:
        raise ValueError(selector)
    unit = units.pop() if units else None
    values = [None if text is None else float(text) if unit == "%" else int(text) for text, _ in parts]
    if len(values) == 1 and unit == "shard" and values[0] is not None:
        values.append(values[0] + 1)
    start, stop = values
    if start is None and stop is None:
        raise ValueError(selector)
    return start, stop, unit


def _rows(term: str, selector: str | None, lengths: Sequence[int]) -> range:
    total = sum(lengths)
    try:
        start, stop, unit = _bounds(selector or "0:")
    except ValueError:
        raise ValueError(f"{term!r} is not a slice of a split: write it like {_FORMS}") from None
    if unit == "shard":
        # A stop of 0 means the end, as the one after `[-1shard]` must.
        return range(sum(lengths[: int(start or 0)]), sum(lengths[: int(stop or len(lengths))]))
    if max(abs(start or 0), abs(stop or 0)) > (100 if unit else total):
        raise ValueError(f"{term!r} reaches outside the split, which has {total} rows")
    bounds = [None if each is None else round(each * total / 100 if unit else each) for each in (start, stop)]
    return range(total)[slice(*bounds)]
