"""The meaning of each operator, as plain row-at-a-time Python.

A dataset here is a function from a salt (which tells the passes of a repeat apart) to a list of rows. A
failed row is its exception's type.
"""

from itertools import cycle

import numpy as np

from infeed.block.hashing import hash_counters, hash_ints, hash_text, signed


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
    return [call(function, row) for row in rows]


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


def repeat(dataset, count, depth, pass_key):
    salts = [signed(pass_key + _hash(depth, number) - _hash(depth, 0)) for number in range(count)]
    return [row for each in salts for row in dataset(each)]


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


def pad(rows):
    """Stack dicts of scalars and vectors."""
    batch = {}
    for key, first in rows[0].items():
        width = max(np.size(row[key]) for row in rows)
        padded = [np.pad(row[key], (0, width - len(row[key]))) if np.ndim(first) else row[key] for row in rows]
        batch[key] = np.stack(padded)
    return batch


def unbatch(batches):
    def rows_of(batch):
        return [{key: values[index] for key, values in batch.items()} for index in range(len(batch["id"]))]

    return [row for batch in batches for row in ([batch] if failed(batch) else rows_of(batch))]


def zip_(left, right, combine):
    return [a if failed(a) else b if failed(b) else combine(a, b) for a, b in zip(left, right, strict=False)]
