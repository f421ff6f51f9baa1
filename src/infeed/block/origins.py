"""Where rows came from: an int64 array with one line for each row.

LABEL stands for the source's name, RECORD is the row's number there, and SUB its number inside that
record. KEY differs between all the rows of an epoch, whatever the sharding and the folder of the files,
and so keys their randomness.
"""

from collections.abc import Mapping

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.hashing import hash_counters, signed

LABEL, RECORD, SUB, KEY = range(4)
WHOLE_RECORD = -1
BATCH = -2
_LINES_AT_ONCE = 16
_COUNTING = np.arange(1 << 14)[:, None] * np.array([0, 1, 0, 1])


def new_origins(label: int, records: Indices, salt: int) -> Indices:
    origins = np.array([[label, 0, WHOLE_RECORD, 0]]).repeat(len(records), axis=0)
    origins[:, RECORD] = records
    np.add(records, salt, out=origins[:, KEY])
    return origins


def consecutive_origins(label: int, first: int, count: int, salt: int) -> Indices:
    """`new_origins` for records in a row, in one pass."""
    if count > len(_COUNTING):
        return new_origins(label, np.arange(first, first + count), salt)
    # Adding whole lines of a wider array is far faster than broadcasting over lines of four.
    start = np.array([label, first, WHOLE_RECORD, signed(first + salt)] * _LINES_AT_ONCE)
    lines = _COUNTING[: count + -count % _LINES_AT_ONCE].reshape(-1, len(start))
    origins: Indices = (lines + start).reshape(-1, 4)[:count]
    return origins


def rekeyed(origins: Indices, offsets: Indices | int) -> Indices:
    """Origins for rows that would otherwise share a key, and that `offsets` tells apart."""
    result = origins.copy()
    result[:, KEY] = hash_counters(0, origins[:, KEY]) + offsets
    return result


def describe(origin: Indices, labels: Mapping[int, str]) -> str:
    label, record, sub = origin[:KEY].tolist()
    place = f"record {record} of {labels.get(label, 'the source')}"
    if sub == BATCH:
        return f"the batch that starts with {place}"
    return place if sub == WHOLE_RECORD else f"row {sub} of the element that starts with {place}"
