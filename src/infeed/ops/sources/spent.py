"""Noticing a generator that an earlier pass has used up, however it is wrapped."""

import weakref
from collections.abc import Iterator
from contextlib import closing
from types import GeneratorType
from typing import Any

from infeed.errors import never_skipped
from infeed.plan.retained import Key
from infeed.plan.stream import Stream

_READ: "weakref.WeakSet[Any]" = weakref.WeakSet()
_HAD_ROWS: "weakref.WeakSet[Key]" = weakref.WeakSet()
_REMEDY = "pass from_generator a function that makes a new generator each time that it is called"


def unread(iterator: Iterator[Any]) -> Iterator[Any]:
    """Return the iterator, unless it is a generator that some pass has begun: that one has read ahead."""
    if isinstance(iterator, GeneratorType):
        if iterator in _READ:
            raise never_skipped(ValueError(f"this generator has been read already: {_REMEDY}"))
        _READ.add(iterator)
    return iterator


def unless_spent(blocks: Stream, key: Key, stage: str, from_start: bool) -> Stream:
    """Yield a pass's blocks. It is an error if there are none, where an earlier pass had some."""
    is_empty = from_start
    with closing(blocks):
        for block in blocks:
            is_empty = False
            _HAD_ROWS.add(key)
            yield block
    if is_empty and key in _HAD_ROWS:
        problem = f"{stage} gave rows before, and gives none now, so its iterator has been read already"
        raise never_skipped(ValueError(f"{problem}: {_REMEDY}"))
