"""The feature lists of SequenceExamples, read as protobuf defines them. See `kernels.py`."""

import numpy as np

from infeed.block.arrays import Array, Indices
from infeed.block.jit import kernel
from infeed.formats.example.kernels import NO_KIND, entry_key, feature, field, find_key, item_bytes, key_table
from infeed.formats.example.varints import MALFORMED

_FIELD_1, _FIELD_2 = 0x0A, 0x12


@kernel
def locate(records: Indices, lengths: Indices, schema: Indices, entries: Indices, bad: Array) -> None:
    """Put the start and the end of each key's last entry in `entries[key, record]`, which starts as zeros."""
    table = key_table(schema)
    for row in range(len(records)):
        at, end = records[row], records[row] + lengths[row]
        while 0 <= at < end:
            tag, entry_at, at = field(at, end)
            while tag == _FIELD_2 and entry_at < at:
                entry_tag, start, entry_at = field(entry_at, at)
                key, length = entry_key(start, entry_at) if entry_tag == _FIELD_1 else (0, 0)
                if entry_at == MALFORMED or length == MALFORMED:
                    at = MALFORMED
                elif entry_tag == _FIELD_1:
                    index = find_key(key, length, schema, table)
                    if index >= 0:
                        entries[index, row, 0], entries[index, row, 1] = start, entry_at
        bad[row] = at == MALFORMED


@kernel
def decode(entries: Indices, wanted: int, out: int, out_end: int, counts: Indices, steps: Indices) -> int:
    """Append the values of one list of each record. Returns the address after them.

    `counts` gets each record's number of steps, or MALFORMED, and `steps` each step's kind and size.
    """
    total, item = 0, item_bytes(wanted)
    for row in range(len(entries)):
        at, end, before = entries[row, 0], entries[row, 1], total
        while 0 <= at < end:
            tag, step_at, at = field(at, end)
            while tag == _FIELD_2 and step_at < at:
                step_tag, start, step_at = field(step_at, at)
                if step_at == MALFORMED:
                    at = MALFORMED
                elif step_tag == _FIELD_1:
                    kind, after = feature(start, step_at, wanted, np.int64(NO_KIND), out, out, out_end)
                    if after == MALFORMED:
                        at = MALFORMED
                    else:
                        steps[total, 0], steps[total, 1] = kind, (after - out) // item
                        out, total = after, total + 1
        counts[row] = MALFORMED if at == MALFORMED else total - before
    return out
