"""A stage that reads an unordered interleave again must meet the same order, however the timing has changed."""

import itertools
import threading
import time
from collections import Counter

import numpy as np
import pytest
from helpers import EVENT_SECONDS, restored

import infeed
from infeed import Dataset, MultiDeviceIterator
from infeed.plan.order_log import OrderLog
from infeed.planner.rules import optimize

INPUTS, ROWS = 4, 30
ALL = list(range(INPUTS * ROWS))


def merged(slow, calls=INPUTS, deterministic=False):
    """Input `slow` starts late. No test depends on that: it only makes the orders differ."""

    def rows(index):
        time.sleep(0.02 * (index == slow % INPUTS))
        yield from range(ROWS * index, ROWS * (index + 1))

    def inner(index):
        return Dataset.from_generator(rows, args=[index])

    return Dataset.range(INPUTS).interleave(inner, INPUTS, 1, calls, deterministic)


# What is built on the interleave, and how often that holds each row.
PIPELINES = {
    "shuffle": (lambda d: d.shuffle(60, 0), 1),
    "two shuffles": (lambda d: d.shuffle(20, 0).prefetch(3).shuffle(40, 1), 1),
    "shuffle, repeat, batch": (lambda d: d.shuffle(50, 0).repeat(2).batch(3), 2),
    "repeat, shuffle": (lambda d: d.repeat(3).prefetch(200).shuffle(15, 0), 3),
    "repeats, shuffle": (lambda d: d.repeat(2).repeat(2).shuffle(90, 0), 4),
    "concatenate": (lambda d: d.concatenate(d).shuffle(20, 0), 2),
    "zip": (lambda d: Dataset.zip(d, d).shuffle(20, 0), 2),
    "sample": (lambda d: Dataset.sample_from_datasets([d, d], seed=0).shuffle(20, 0), 2),
    "inner": (lambda d: Dataset.range(2).flat_map(lambda _: d).shuffle(20, 0), 2),
    "inner shuffle": (lambda d: Dataset.range(2).interleave(lambda _: d.shuffle(40, 0), 2, 1, 2), 2),
    "outer": (lambda d: d.interleave(lambda i: Dataset.range(i, i + 1), 40, 1, 2, False), 1),
    "unordered map": (lambda d: d.map(int, 3, False), 1),
    "late shuffle": (lambda d: d.take(ROWS * INPUTS).repeat(2).shuffle(200, 0).shuffle(9, 1), 2),
    "unbatch": (lambda d: d.batch(50).unbatch(), 1),
    "bucket": (lambda d: d.bucket_by_sequence_length(lambda i: i % 3, [1, 2], [25, 2, 3]), 1),
}


def flat(element):
    return np.ravel(element).tolist()


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("steps", [(1, 1, 5), (25, 3, 70, 10)], ids=str)
def test_each_row_comes_once(name, steps):
    build, times = PIPELINES[name]
    iterator, seen = iter(build(merged(0))), []
    for turn, count in enumerate(steps, 1):
        seen += itertools.islice(iterator, count)
        state = iterator.state_dict()
        iterator.close()
        iterator = restored(build(merged(turn)), state)
    assert Counter(row for element in [*seen, *iterator] for row in flat(element)) == Counter(ALL * times)


@pytest.mark.parametrize("first", range(3))
def test_the_settings_may_change(first):
    settings = [{}, {"calls": None}, {"deterministic": True}]
    iterator, seen = iter(merged(0, **settings[first]).repeat(3).shuffle(60, 0)), []
    for turn in range(1, 7):
        seen += itertools.islice(iterator, 35)
        dataset = merged(turn, **settings[(first + turn) % 3]).repeat(3).shuffle(60, 0)
        iterator = restored(dataset, iterator.state_dict())
    assert sorted([*seen, *iterator]) == sorted(ALL * 3)


@pytest.mark.parametrize("calls", [INPUTS, None])
def test_a_neglected_device_gets_its_own_rows(calls):
    with MultiDeviceIterator(merged(0, calls), ["numpy"] * 2) as first:
        seen, state = [first.get_next(1) for _ in range(40)], first.state_dict()
    with MultiDeviceIterator(merged(2), ["numpy"] * 2) as second:
        second.load_state_dict(state)
        assert sorted(seen + [row for rows in second for row in rows if row is not None]) == ALL


def test_one_workers_state_goes_on_as_several():
    def loader(slow, workers, worker):
        return infeed.distribute(merged(slow).shuffle(10, 0).batch(6), num_workers=workers, worker_index=worker)

    with loader(0, 1, 0) as first:
        steps, state = list(itertools.islice(first, 3)), first.state_dict()
    for worker in range(3):
        with loader(worker + 1, 3, worker) as second:
            second.load_state_dict(state)
            steps += second
    assert sorted(row for step in steps for row in step.batch[step.mask]) == ALL


def test_the_script_does_not_grow_with_the_position():
    rows = Dataset.range(3).interleave(lambda i: Dataset.range(5), 3, 1, 3, False).repeat().shuffle(10, 0)
    with iter(rows) as iterator:
        assert len(list(itertools.islice(iterator, 6000))) == 6000
        assert iterator.state_dict()["infeed"].count('"/ ') < 40


def test_a_stalled_call_holds_up_no_batch():
    released = threading.Event()

    def function(number):
        return number if number or released.wait(EVENT_SECONDS) else None

    with iter(Dataset.range(100).map(function, 4, False, executor="threads").batch(2)) as iterator:
        first = next(iterator).tolist()
        released.set()
        assert 0 not in first
        assert sorted(itertools.chain(first, *iterator)) == list(range(100))


@pytest.mark.parametrize("calls", [(3, 3, 3), (None, 3, None), (3, None, 3)], ids=str)
@pytest.mark.parametrize("count", range(1, 9))
def test_each_error_ahead_of_a_batch_comes_once(calls, count):
    def build(turn):
        def function(number):
            time.sleep(0.002 * (number % 3 == turn))
            if number % 4 < 2:
                raise KeyError(int(number))
            return number

        return Dataset.range(30).map(function, calls[turn], False, executor="threads").batch(5)

    iterator, seen = iter(build(0)), []
    for turn in range(3):
        iterator = restored(build(turn), iterator.state_dict())
        for _ in range(count if turn < 2 else 30):
            try:
                seen += next(iterator, np.arange(0)).tolist()
            except KeyError as error:
                seen += error.args
    assert sorted(seen) == list(range(30))


def test_a_later_script_replaces_the_one_that_an_earlier_restore_left():
    order_log = OrderLog(restored=True)
    assert order_log.load({"before": {"before": 7, "scripts": {"/ 0": [1]}}, "scripts": {"/ 0": [1, 2]}}) == 7
    assert order_log.attach_order_log()(7) == {"before": 7, "scripts": {"/ 0": [1, 2]}}


def test_a_failed_batch_of_unordered_rows_covers_the_same_rows_after_a_restore():
    def checked(batch):
        if 0 in batch:
            raise KeyError(*batch.tolist())
        return batch

    def build(slow):
        rows = Dataset.range(24).map(
            lambda i: time.sleep(0.05 * (i == slow)) or i, 2, False, executor="threads"
        )
        return rows.batch(6).map(checked).batch(2)

    with iter(build(3)) as first, pytest.raises(KeyError) as caught:
        next(first)
    rest = [row for batch in restored(build(-1), first.state_dict()) for row in flat(batch)]
    assert sorted([*caught.value.args, *rest]) == list(range(24))


def holding_one_row(gate, calls=None, prefetch=0, name=None):
    """Row 2 waits for the gate, so a state that is saved before then has a gap."""

    def late(number):
        return number if number != 2 or gate.wait(EVENT_SECONDS) else None

    numbers = Dataset.range(60).map(abs, calls, name=name).prefetch(prefetch).map(int)
    return numbers.filter(lambda number: number % 2 == 0).map(late, 3, False, executor="threads")


# The hints, and whether the rules run.
ENGINES = {
    "plain": ({}, True),
    "parallel": ({"calls": 2}, True),
    "named and prefetched": ({"prefetch": 2, "name": "first"}, True),
    "no rules": ({}, False),
}


@pytest.mark.parametrize(("saver", "loader"), list(itertools.permutations(ENGINES, 2)))
@pytest.mark.parametrize("after", ["nothing", "map, take", "repeat, batch"])
def test_a_state_with_a_gap_loads_under_other_hints_and_rules(saver, loader, after, monkeypatch):
    gate, all_rules = threading.Event(), list(optimize.RULES)

    def build(engine):
        hints, has_rules = ENGINES[engine]
        monkeypatch.setattr(optimize, "RULES", all_rules if has_rules else [])
        rows = holding_one_row(gate, **hints)
        return {"nothing": rows, "map, take": rows.map(abs).take(99), "repeat, batch": rows.repeat(1).batch(2)}[
            after
        ]

    with iter(build(saver)) as running:
        seen, state = list(itertools.islice(running, 4)), running.state_dict()
        gate.set()
    assert 2 not in flat(seen)
    seen += restored(build(loader), state)
    assert sorted(flat(seen)) == list(range(0, 60, 2))
