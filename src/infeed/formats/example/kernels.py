"""The protocol buffer encoding of Examples, read as protobuf defines it.

Everything works on addresses. A function that reads returns the address after what it read, or MALFORMED.
Values are decoded into an arena, in which a record may take `ARENA_FACTOR` times its own size: an
int64 takes a byte at least, and a bytes value, stored as its address and length, takes two.
"""

from typing import Any

import numpy as np

from infeed.block.arrays import Indices
from infeed.block.jit import inline, kernel, memcpy, prefetch, prefetch_row, subroutine
from infeed.formats.common.wire import check, load_8, load_32, load_64, store_64
from infeed.formats.example.varints import MALFORMED, TOP_BITS, squeezed, varint, varints

ARENA_FACTOR = 8
ARENA_FULL = -1
_RECORDS_AHEAD = 5
# A Feature's kinds are its field numbers.
NO_KIND, BYTES, FLOAT, INT64 = range(4)
# In place of a kind: the value is in its output already.
_STORED = -1
# The columns of a schema. SIZE is -1 for a variable length; DEFAULT is an address, or 0.
KEY, KEY_LENGTH, KIND, SIZE, DEFAULT, OUTPUT = range(6)
OK, BAD_ENCODING, MISSING, WRONG_KIND, WRONG_SIZE = range(5)
_VARINT, _FIXED_64, _DELIMITED, _GROUP_START, _GROUP_END, _FIXED_32 = range(6)


@inline
def item_bytes(kind: int) -> int:
    return 16 if kind == BYTES else 4 if kind == FLOAT else 8


@subroutine
def _any_field(at: int, end: int) -> tuple[Any, int, int]:
    """As `field`, without its fast path."""
    depth, first_tag, first_start = 0, 0, 0
    while True:
        tag, start = varint(at, end)
        if start == MALFORMED or not 8 <= tag < 1 << 32:
            return 0, 0, MALFORMED
        wire, at = tag & 7, start
        if wire == _VARINT:
            _, at = varint(start, end)
        elif wire == _DELIMITED:
            length, start = varint(start, end)
            at = start + length if start != MALFORMED and 0 <= length <= end - start else MALFORMED
        elif wire in (_FIXED_64, _FIXED_32):
            at += 8 if wire == _FIXED_64 else 4
        elif wire == _GROUP_START or (wire == _GROUP_END and (depth > 1 or tag == first_tag + 1)):
            depth += 1 if wire == _GROUP_START else -1
        else:
            at = MALFORMED
        if at == MALFORMED or at > end:
            return 0, 0, MALFORMED
        if not first_tag:
            first_tag, first_start = tag, start
        if not depth:
            return first_tag, first_start, at


@kernel
def any_field(at: int, end: int) -> Any:
    """`field`, for Python to call."""
    return _any_field(at, end)


@inline
def field(at: int, end: int) -> tuple[Any, int, int]:
    """Return a field's tag, and the start and the end of its payload."""
    if at + 3 <= end:
        tag, length, start = load_8(at, end), load_8(at + 1, end), at + 2
        if length >= 128:
            length, start = length - 128 + (load_8(start, end) << 7), start + 1
        if (tag & 0x87) == _DELIMITED and tag >= 8 and length < 1 << 14 and start + length <= end:
            return tag, start, start + length
    result: tuple[Any, int, int] = _any_field(at, end)
    return result


@inline
def _values(at: int, end: int, kind: int, out: int, out_end: int) -> int:
    """Append the values of a BytesList, FloatList or Int64List."""
    while at < end:
        tag, start, at = field(at, end)
        if at == MALFORMED:
            return MALFORMED
        if kind == INT64 and tag in (0x0A, 0x08):
            out = varints(start, at, out, out_end)
            if out == MALFORMED:
                return MALFORMED
        elif kind == FLOAT and tag in (0x0A, 0x0D):
            if (at - start) & 3:
                return MALFORMED
            check(out + at - start, out_end)
            if at - start == 4:
                memcpy(out, start, 4)
            else:
                memcpy(out, start, at - start)
            out += at - start
        elif kind == BYTES and tag == 0x0A:
            store_64(out, start, out_end)
            store_64(out + 8, at - start, out_end)
            out += 16
    return out


@inline
def feature(at: int, end: int, wanted: int, kind: int, first: int, out: int, out_end: int) -> tuple[int, int]:
    """Merge a Feature into one of `kind` whose values lie in `first:out`. Returns the new kind and `out`."""
    while at < end:
        tag, start, at = field(at, end)
        if at == MALFORMED:
            return kind, MALFORMED
        if tag in (0x0A, 0x12, 0x1A):
            if tag >> 3 != kind:
                kind, out = tag >> 3, first
            if kind == wanted:
                out = _values(start, at, kind, out, out_end)
                if out == MALFORMED:
                    break
    return kind, out


@inline
def entry_key(at: int, end: int) -> tuple[int, int]:
    """Return the address and the length of a map entry's key; the length is MALFORMED if the entry is."""
    key, length = at, 0
    while at < end:
        tag, start, at = field(at, end)
        if at == MALFORMED:
            return 0, MALFORMED
        if tag == 0x0A:
            key, length = start, at - start
    return key, length


@inline
def _same(a: int, b: int, length: int) -> bool:
    if length >= 8:
        for offset in range(0, length - 8, 8):
            if load_64(a + offset, a + length) != load_64(b + offset, b + length):
                return False
        return bool(load_64(a + length - 8, a + length) == load_64(b + length - 8, b + length))
    if length >= 4:
        same_start = load_32(a, a + length) == load_32(b, b + length)
        return bool(same_start and load_32(a + length - 4, a + length) == load_32(b + length - 4, b + length))
    differences = 0
    for offset in range(length):
        differences |= load_8(a + offset, a + length) ^ load_8(b + offset, b + length)
    return differences == 0


@inline
def key_hash(key: int, length: int) -> Any:
    value = length
    for offset in range(length):
        value = value * 31 + load_8(key + offset, key + length)
    return ((value * 0x2545F4914F6CDD1D) >> 40) & 0xFFFFFF


@subroutine
def key_table(schema: Indices) -> Indices:
    """Return an open-addressed table from a key's hash to its row in the schema."""
    size = 8
    while size < 4 * len(schema):
        size *= 2
    table = np.empty(size, np.int64)
    table[:] = -1
    for index in range(len(schema)):
        slot = key_hash(schema[index, KEY], schema[index, KEY_LENGTH]) & (size - 1)
        while table[slot] >= 0:
            slot = (slot + 1) & (size - 1)
        table[slot] = index
    return table


@subroutine
def find_key(key: int, length: int, schema: Indices, table: Indices) -> int:
    """Return the key's row in the schema, or -1."""
    slot = key_hash(key, length) & (len(table) - 1)
    index: int = table[slot]
    while index >= 0 and not (schema[index, KEY_LENGTH] == length and _same(schema[index, KEY], key, length)):
        slot = (slot + 1) & (len(table) - 1)
        index = table[slot]
    return index


@inline
def _plain_scalar(at: int, end: int, key: int, length: int, kind: int, out: int) -> int:
    """Store at `out` the one number of an entry with this key, laid out as every writer does; else return 0.

    Tables are mostly such entries, and this takes them with few branches that depend on their values.
    """
    if end - at < length + 11:
        return 0
    head, value = load_32(at, end), at + 4 + length
    size = ((head >> 8) & 255) - length - 8
    if head & 0xFFFF80FF != 0x0A000A | length << 24 or not (size == 4 if kind == FLOAT else 0 < size <= 8):
        return 0
    tags = 0x12 | (size + 4) << 8 | (kind << 3 | _DELIMITED) << 16 | (size + 2) << 24 | 0x0A << 32 | size << 40
    # Both loads end where their bytes do, so that they never pass the end of the record.
    after = value + 6 + size
    if kind == BYTES or after > end or load_64(value - 2, end) >> 16 != tags or not _same(key, at + 4, length):
        return 0
    if kind == FLOAT:
        memcpy(out, after - 4, 4)
        return int(after)
    word = load_64(after - 8, end) >> (64 - 8 * size)
    if (~word & TOP_BITS) << (64 - 8 * size) != -1 << 63:
        return 0
    store_64(out, squeezed(word), out + 8)
    return int(after)


@kernel
def parse(
    records: Indices, lengths: Indices, schema: Indices, out: int, out_end: int, problems: Indices
) -> int:
    """Parse the features (field 1) of each record. Returns the number of records with a problem, or
    ARENA_FULL if a record might not fit in what is left of the arena.

    A fixed-length feature goes to row r of its OUTPUT. A variable one's OUTPUT gets the address and the
    number of its values, as rows r and `len(records) + r`. `problems` gets a code, a feature and a detail.
    """
    table = key_table(schema)
    found = np.empty((len(schema), 3), np.int64)
    # Writers mostly keep one order of keys, so the key that came next last time is tried first.
    following = np.zeros(len(schema) + 1, np.int64)
    rows, failures = len(records), 0
    keeps_values = False
    for index in range(len(schema)):
        keeps_values |= schema[index, SIZE] < 0
    for row in range(rows):
        if row + _RECORDS_AHEAD < rows:
            prefetch_row(records[row + _RECORDS_AHEAD], lengths[row + _RECORDS_AHEAD])
        if out_end - out < ARENA_FACTOR * lengths[row]:
            return ARENA_FULL
        row_start, previous, culprit = out, len(schema), -1
        for index in range(len(schema)):
            found[index, 0] = NO_KIND
        at, end = records[row], records[row] + lengths[row]
        while 0 <= at < end:
            tag, entry_at, at = field(at, end)
            features_end = at
            while tag == 0x0A and at != MALFORMED and entry_at < features_end:
                index = following[previous]
                # An unsigned index spares Numba its tests for a negative one.
                guess = np.uint64(index)
                if len(schema) and schema[guess, SIZE] == 1:
                    key, length, kind = schema[guess, KEY], schema[guess, KEY_LENGTH], schema[guess, KIND]
                    output = schema[guess, OUTPUT] + row * item_bytes(kind)
                    # The CPU follows only a few streams by itself, and a table has one for each feature.
                    prefetch(output + 128)
                    after = _plain_scalar(entry_at, features_end, key, length, kind, output)
                    if after:
                        found[guess, 0], entry_at, previous = _STORED, after, index
                        continue
                entry_tag, start, entry_at = field(entry_at, features_end)
                key, length = entry_key(start, entry_at) if entry_tag == 0x0A else (0, 0)
                if entry_at == MALFORMED or length == MALFORMED:
                    at = MALFORMED
                if at == MALFORMED or entry_tag != 0x0A or not len(schema):
                    continue
                if schema[index, KEY_LENGTH] != length or not _same(schema[index, KEY], key, length):
                    index = find_key(key, length, schema, table)
                    if index < 0:
                        continue
                    following[previous] = index
                previous, kind, first = index, NO_KIND, out
                while start < entry_at and out != MALFORMED:
                    part_tag, value_start, start = field(start, entry_at)
                    if part_tag == 0x12:
                        kind, out = feature(value_start, start, schema[index, KIND], kind, first, out, out_end)
                if out == MALFORMED:
                    at, culprit = MALFORMED, index
                found[index, 0], found[index, 1], found[index, 2] = kind, first, out - first
                out = (out + 7) & -8
        code, detail = BAD_ENCODING if at == MALFORMED else OK, 0
        for index in range(len(schema) if code == OK else 0):
            if found[index, 0] == _STORED:
                continue
            kind, first, nbytes = found[index, 0], found[index, 1], found[index, 2]
            wanted, size, output = schema[index, KIND], schema[index, SIZE], schema[index, OUTPUT]
            item = item_bytes(wanted)
            if kind == NO_KIND:
                first, nbytes = (row_start, 0) if size < 0 else (schema[index, DEFAULT], size * item)
            if not first or (kind != NO_KIND and kind != wanted) or (size >= 0 and nbytes != size * item):
                code = MISSING if kind == NO_KIND else WRONG_KIND if kind != wanted else WRONG_SIZE
                culprit, detail = index, kind if code == WRONG_KIND else nbytes // item
                break
            if size < 0:
                store_64(output + 8 * row, first, output + 16 * rows)
                store_64(output + 8 * (rows + row), nbytes // item, output + 16 * rows)
            elif nbytes == 8:
                memcpy(output + 8 * row, first, 8)
            elif nbytes == 4:
                memcpy(output + 4 * row, first, 4)
            else:
                memcpy(output + nbytes * row, first, nbytes)
        problems[row, 0], problems[row, 1], problems[row, 2] = code, culprit, detail
        failures += code != OK
        if code != OK or not keeps_values:
            out = row_start
    return failures
