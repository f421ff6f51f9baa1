"""Where rows came from: an int64 array with one line for each row.

LABEL stands for the source's name, RECORD is the row's number there, and SUB its number inside that
record. KEY differs between all the rows of an epoch, whatever the sharding and the folder of the files,
and so keys their randomness.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.hashing import hash_counters

LABEL, RECORD, SUB, KEY = range(4)
WHOLE_RECORD = -1
BATCH = -2


def new_origins(label: int, records: Indices | range, pass_key: int) -> Indices:
    numbers = np.arange(records.start, records.stop, records.step) if isinstance(records, range) else records
    origins = np.array([[label, 0, WHOLE_RECORD, 0]]).repeat(len(numbers), axis=0)
    origins[:, RECORD] = numbers
    np.add(numbers, pass_key, out=origins[:, KEY])
    return origins


def rekeyed(origins: Indices, offsets: Indices | int) -> Indices:
    """Origins for rows that would otherwise share a key, and that `offsets` tells apart."""
    result = origins.copy()
    result[:, KEY] = hash_counters(0, origins[:, KEY]) + offsets
    return result


class FileNames(str):
    """The name of a source whose records are whole files, so that errors name those. A copy is plain text."""

    paths: Sequence[str]

    @classmethod
    def of(cls, source: str, paths: Sequence[str]) -> "FileNames":
        (name := cls(source)).paths = paths
        return name

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def describe(origin: Indices, labels: Mapping[int, str]) -> str:
    label, record, sub = origin[:KEY].tolist()
    source = labels.get(label, "the source")
    place = (
        f"the file {source.paths[record]}" if isinstance(source, FileNames) else f"record {record} of {source}"
    )
    if sub == BATCH:
        return f"the batch that starts with {place}"
    return place if sub == WHOLE_RECORD else f"row {sub} of the element that starts with {place}"
