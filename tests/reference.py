"""The meaning of each operator, as plain row-at-a-time Python.

A dataset here is a function from a pass key (which tells the passes of a repeat apart) to a list of rows, in
epoch 0. A failed row is its exception's type. Only the hash functions come from infeed.
"""

from bisect import bisect_right
from itertools import accumulate, count, cycle

import numpy as np

from infeed.block.hashing import hash_counters, hash_ints, hash_text, signed


class Row(dict):
    """A row with the key of its origin, which decides its random draws."""

    def __init__(self, fields, key):
        super().__init__(fields)
        self.key = signed(key)


def _like(row, fields):
    """What was made from a row keeps its key."""
    return Row(fields, row.key) if isinstance(row, Row) and not failed(fields) else fields


def _rekeyed(row, offset):
    return Row(row, _hash(0, row.key) + offset) if isinstance(row, Row) else row


def source(rows, pass_key):
    return [Row(row, record + pass_key) for record, row in enumerate(rows)]


def inner_key(row):
    """The pass key of the dataset that an interleave makes from this row."""
    return hash_ints(row.key)


def failed(row):
    return isinstance(row, type)


def call(function, row):
    try:
        return row if failed(row) else function(row)
    except Exception as error:
        return type(error)


def _hash(key, counter):
    return int(hash_counters(key, np.array([counter]))[0])


def map_(rows, function):
    return [_like(row, call(function, row)) for row in rows]


def random_map(rows, function, seed):
    def drawn(row):
        key = np.array([hash_ints(seed, hash_text("random_map"), 0), row.key]).view(np.uint64)
        return function(row, np.random.Generator(np.random.Philox(key=key)))

    return map_(rows, drawn)


def filter_(rows, predicate):
    return [verdict if failed(verdict) else row for row in rows if (verdict := call(predicate, row))]


def take_while(rows, predicate):
    refused = [index for index, row in enumerate(rows) if not call(predicate, row)]
    return rows[: min(refused, default=len(rows))]


def shuffle(rows, size, seed, pass_key):
    key = hash_ints(seed, hash_text("shuffle"), 0, pass_key)
    buffer, result = rows[:size], []
    for step, row in enumerate(rows[size:]):
        slot = (_hash(key, step) % 2**64 >> 24) * size >> 40
        result.append(buffer[slot])
        buffer[slot] = row
    return result + [buffer[slot] for slot in sorted(range(len(buffer)), key=lambda slot: _hash(~key, slot))]


def split_by_index(rows, start, stop, seed):
    key = hash_ints(seed, hash_text("shuffle"))
    order = sorted(range(len(rows)), key=lambda slot: _hash(~key, slot))
    return [rows[slot] for slot in order[round(start * len(rows)) : round(stop * len(rows))]]


def place_in_split(key, seed):
    """Where a stream's row falls, from 0 to 1."""
    return _hash(hash_ints(seed, hash_text("split")), key) % 2**52 / 2**52


def repeat(dataset, passes, depth, pass_key):
    keys = [signed(pass_key + _hash(depth, number) - _hash(depth, 0)) for number in range(passes)]
    return [row for each in keys for row in dataset(each)]


def cache(dataset, pass_key):
    """The first pass's rows, which draw anew in each pass."""
    return [row if failed(row) else Row(row, row.key + pass_key) for row in dataset(0)]


def concatenate(parts):
    return [_rekeyed(row, number) for number, rows in enumerate(parts) for row in rows]


def sample(parts, weights, stop_on_empty, seed, pass_key):
    key = hash_ints(seed, hash_text("sample_from_datasets"), 0, pass_key)
    parts, weights, result = [list(rows) for rows in parts], list(weights), []
    for step in count():
        if not any(weights):
            return result
        edges = list(accumulate(weight / max(weights) for weight in weights))
        number = bisect_right(edges, (_hash(key, step) % 2**64 >> 12) / 2**52 * edges[-1])
        if parts[number]:
            result.append(_rekeyed(parts[number].pop(0), number))
        elif stop_on_empty:
            return result
        else:
            weights[number] = 0
    raise AssertionError


def interleave(rows, function, cycle_length, block_length):
    inputs, slots, result = list(rows), [None] * cycle_length, []
    for slot in cycle(range(cycle_length)):
        if not inputs and all(each is None for each in slots):
            return result
        if slots[slot] is None and inputs:
            row = inputs.pop(0)
            slots[slot] = [row] if failed(row) else list(function(row))
        if slots[slot] is not None:
            taken, slots[slot] = slots[slot][:block_length], slots[slot][block_length:]
            result += taken
            if len(taken) < block_length:
                slots[slot] = None
    raise AssertionError


def group(rows, sizes, drop_remainder, collate):
    """A failed row goes ahead of its group, and takes no place in it."""
    sizes, result, held = cycle(sizes), [], []
    size = next(sizes)
    for row in rows:
        (result if failed(row) else held).append(row)
        if len(held) == size:
            result.append(collate(held))
            size, held = next(sizes), []
    return result + ([collate(held)] if held and not drop_remainder else [])


def bucket(rows, length, boundaries, sizes, collate):
    buckets, result = {}, []
    for row in rows:
        if failed(row):
            result.append(row)
            continue
        number = bisect_right(boundaries, length(row))
        buckets.setdefault(number, []).append(row)
        if len(buckets[number]) == sizes[number]:
            result.append(collate(buckets.pop(number)))
    return result + [collate(buckets[number]) for number in sorted(buckets)]


def pack(rows, length, split):
    """Pack the field "v". A failed row goes ahead of the row that is being filled."""

    def close():
        columns = zip(*places, *[(0, 0, 0)] * (length - len(places)), strict=True)
        fields = dict(zip(("v", "v_segment_ids", "v_positions"), map(np.array, columns), strict=True))
        result.append(Row(fields, key))
        places.clear()

    result, places, key = [], [], None
    for row in rows:
        if failed(row):
            result.append(row)
            continue
        if not split and len(places) + len(row["v"]) > length:
            close()
        for index, value in enumerate(row["v"]):
            if not places:
                key, segment, start = _rekeyed(row, index).key, 1, index
            elif not index:
                segment, start = segment + 1, 0
            places.append((value, segment, index - start))
            if len(places) == length:
                close()
    if places:
        close()
    return result


def pad(rows):
    """Stack dicts of scalars and vectors."""
    batch = {}
    for key, first in rows[0].items():
        width = max(np.size(row[key]) for row in rows)
        padded = [np.pad(row[key], (0, width - len(row[key]))) if np.ndim(first) else row[key] for row in rows]
        batch[key] = np.stack(padded)
    return _like(rows[0], batch)


def unbatch(batches):
    def rows_of(batch):
        rows = [{key: values[index] for key, values in batch.items()} for index in range(len(batch["id"]))]
        return [_rekeyed(_like(batch, row), index) for index, row in enumerate(rows)]

    return [row for batch in batches for row in ([batch] if failed(batch) else rows_of(batch))]


def zip_(left, right, combine):
    pairs = zip(left, right, strict=False)
    return [a if failed(a) else b if failed(b) else _like(a, combine(a, b)) for a, b in pairs]


def windows(rows, size, shift, stride):
    """A failed row goes out once the windows that were full before it have, and takes no place in one."""
    result, good, start = [], [], 0
    for row in rows:
        (result if failed(row) else good).append(row)
        if len(good) > start + (size - 1) * stride:
            result.append(good[start::stride])
            start += shift
    return result + [good[first::stride] for first in range(start, len(good), shift)]


def windows_by_key(rows, key_of, size):
    waiting, result = {}, []
    for row in rows:
        if failed(row):
            result.append(row)
            continue
        waiting.setdefault(key_of(row), []).append(row)
        if len(waiting[key_of(row)]) == size:
            result.append(waiting.pop(key_of(row)))
    return result + [waiting[key] for key in sorted(waiting)]


def flat_map_windows(each_window, function):
    """`function` gets a window's rows, whose keys differ from window to window."""

    def read(window):
        return function([Row(row, row.key + inner_key(window[0])) for row in window])

    return [row for window in each_window for row in ([window] if failed(window) else read(window))]


def scan(rows, state, function):
    result = []
    for row in rows:
        state, output = (state, row) if failed(row) else function(state, row)
        result.append(_like(row, output))
    return result
