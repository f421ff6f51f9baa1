"""Finding which features some serialised Examples or SequenceExamples have."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from infeed.block.arrays import address_of
from infeed.cli.reader_spec import Feature, Features
from infeed.formats.example.features import KIND_NAMES

_DELIMITED = 2


def _parts(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """Yield the number and the bytes of each field that has a length."""
    from infeed.formats.example.kernels import any_field

    at = base = address_of(np.frombuffer(message, np.uint8))
    while at < base + len(message):
        tag, start, at = any_field(at, base + len(message))
        if at < 0:
            raise ValueError("a field is malformed")
        if tag & 7 == _DELIMITED:
            yield tag >> 3, message[start - base : at - base]


def _features(record: bytes) -> Iterator[tuple[int, str, str]]:
    """Each feature's part (0 for an Example's or the context's, 1 for a sequence), key and dtype."""
    for number, mapping in _parts(memoryview(record)):
        for entry in (dict(_parts(entry)) for place, entry in _parts(mapping) if place == 1 and number <= 2):
            key, value = str(entry.get(1, b""), "utf-8"), entry.get(2, memoryview(b""))
            steps = [value] if number == 1 else (step for _, step in _parts(value))
            kinds = (kind for step in steps for kind, _ in _parts(step) if 1 <= kind <= len(KIND_NAMES))
            if kind := next(kinds, None):
                yield number - 1, key, KIND_NAMES[kind - 1]


def features_in(records: Sequence[bytes]) -> tuple[Features, ...]:
    """Return the features in the records, each of varying length; none unless most records are Examples."""
    dtypes: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    examples = 0
    for record in records:
        try:
            found = list(_features(record))
        except ValueError:
            continue
        examples += 1
        for part, key, dtype in found:
            dtypes[part, key][dtype] += 1
    if not dtypes or 2 * examples <= len(records):
        return ()
    parts: tuple[Features, Features] = {}, {}
    for (part, key), counts in sorted(dtypes.items()):
        parts[part][key] = Feature(counts.most_common(1)[0][0])
    return parts if parts[1] else parts[:1]
