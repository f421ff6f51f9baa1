"""Rewrites, names and execution choices never show in the rows, and plans scale."""

import errno
import itertools
import os
import resource
import sys
import threading
import time
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import infeed
from infeed import Dataset
from infeed.extend.testing import block_sizes, restored
from infeed.ops.combine import repeat
from infeed.ops.combine.concatenate import Concatenate
from infeed.plan import starvation
from infeed.planner.rules import optimize

WORDS = [f"w{n:02}" for n in range(60)]


def draw(row, rng):
    return f"{row}:{rng.integers(10**6)}"


# Rewrites that show.


def test_a_copying_map_changes_nothing_under_repeat():
    tossed = Dataset.from_tensor_slices(["a", "b"]).random_map(
        lambda w, rng: {"word": w, "die": rng.integers(4)}, seed=11
    )
    plain, copied = (
        list(each.filter(lambda row: row["die"] == 0).repeat(80).iterator(epoch=0))
        for each in (tossed, tossed.map(dict))
    )
    assert len(plain) > 20
    assert copied == plain


def test_an_endless_repeat_of_a_rare_random_filter_goes_on():
    rare = Dataset.range(2).random_map(lambda _, rng: rng.random(), seed=3).filter(lambda x: x < 0.1)
    assert len(list(rare.repeat().take(100))) == 100


@pytest.mark.parametrize("join", ["enumerate", "zip", "concatenate"])
def test_a_full_shuffle_keeps_the_parallel_calls(join):
    threads, words = set(), Dataset.from_tensor_slices(WORDS)
    slow = words.map(
        lambda word: threads.add(threading.get_ident()) or time.sleep(0.01) or word, 5, executor="threads"
    )
    joined = {
        "enumerate": slow.enumerate(),
        "zip": Dataset.zip({"x": slow, "y": words}),
        "concatenate": slow.concatenate(words),
    }
    list(joined[join].shuffle(seed=4))
    assert len(threads) >= 3


@pytest.mark.parametrize(("saved_with", "loaded_with"), [(None, 2), (2, None)])
def test_an_unordered_state_loads_under_other_parallelism(saved_with, loaded_with):
    gate = threading.Event()

    def build(calls):
        even = (
            Dataset.from_tensor_slices(WORDS)
            .map(str.upper, calls)
            .map(str.lower)
            .filter(lambda w: w[-1] in "02468")
        )
        return even.map(lambda word: (word != "w02" or gate.wait(5)) and word, 3, deterministic=False)

    with iter(build(saved_with)) as running:
        before, state = [next(running) for _ in range(12)], running.state_dict()
        gate.set()
    (resumed := iter(build(loaded_with))).load_state_dict(state)
    assert sorted(before + list(resumed)) == WORDS[::2]


def test_a_warm_cache_follows_a_loaded_state():
    words = Dataset.from_tensor_slices(WORDS)
    saved, warm = (infeed.distribute(words.random_map(draw).map(str.upper).cache().batch(20)) for _ in range(2))
    list(warm)
    warm.load_state_dict(saved.state_dict())
    assert [step.batch.tolist() for step in warm] == [step.batch.tolist() for step in saved]


@pytest.mark.parametrize("hint", ["name", "prefetch"])
def test_hints_between_concatenates_change_no_draw(hint):
    a, b, c = (Dataset.from_tensor_slices(WORDS[n : n + 5]) for n in (0, 5, 10))
    hinted = a.concatenate(b, name="web") if hint == "name" else a.concatenate(b).prefetch(infeed.AUTOTUNE)
    found, expected = (list(ab.concatenate(c).random_map(draw, seed=9)) for ab in (hinted, a.concatenate(b)))
    assert sum(x != y for x, y in zip(found, expected, strict=True)) == 0


# Scale.


@pytest.mark.parametrize("stage", ["map", "skip", "prepend"])
def test_a_plan_of_a_thousand_stages(stage):
    add = {"map": lambda d: d.map(abs), "skip": lambda d: d.skip(0), "prepend": Dataset.range(0).concatenate}[
        stage
    ]
    dataset = Dataset.range(5)
    for _ in range(1000):
        dataset = add(dataset)
    assert list(dataset) == [0, 1, 2, 3, 4]


def test_a_mixture_of_a_thousand_ranges_holds_small_blocks():
    mixture = Dataset.sample_from_datasets([Dataset.range(10**7)] * 1000, seed=0).batch(10_000)
    next(iter(mixture))
    tracemalloc.start()
    try:
        next(iter(mixture))
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


def test_appending_does_a_constant_amount_of_work(monkeypatch):
    visits, properties = [], Concatenate.properties
    monkeypatch.setattr(Concatenate, "properties", lambda node: visits.extend(node.inputs) or properties(node))
    dataset = Dataset.from_tensor_slices(["first"])
    for number in range(1000):
        dataset = dataset.concatenate(Dataset.from_tensor_slices([str(number)]))
    assert len(list(dataset)) == 1001 and len(visits) < 20_000


def test_skip_seeks_through_concatenate():
    read = []
    first, second = (
        Dataset.from_tensor_slices(np.arange(n, n + 3000)).map(lambda x: read.append(x) or x) for n in (0, 3000)
    )
    assert list(first.concatenate(second).skip(5990)) == list(range(5990, 6000))
    assert len(read) < 100


def test_a_shuffle_buffer_of_small_rows_is_small():
    list(Dataset.range(99).filter(bool).shuffle(9))  # Loads the kernels.
    tracemalloc.start()
    try:
        rows = sum(
            map(len, Dataset.range(1_500_000).batch(10_000).unbatch().shuffle(500_000, seed=0).batch(10_000))
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert rows == 1_500_000 and peak / 500_000 < 120


# ignore_errors.


def test_an_endless_repeat_of_failing_rows_ends():
    calls = itertools.count()

    def label(row):
        if next(calls) > 300_000:
            pytest.fail("still going after 60,000 passes without a row")
        return row["lable"]

    labels = Dataset.from_tensor_slices({"label": np.arange(5)}).map(label)
    with pytest.raises(ValueError, match="endless repeat"):
        list(labels.repeat().ignore_errors(log_warning=False).batch(2))


@pytest.mark.parametrize("reader", [infeed.CsvDataset, infeed.JsonlDataset])
def test_ignore_errors_does_not_hide_a_misspelt_column(reader, tmp_path):
    (tmp_path / "part").write_text(
        "id,label\n1,2\n" if reader is infeed.CsvDataset else '{"id": 1, "label": 2}\n'
    )
    with pytest.raises((ValueError, KeyError), match="lable"):
        list(reader(tmp_path / "part", columns=["id", "lable"]).ignore_errors(log_warning=False))


def test_ignore_errors_does_not_hide_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "a.txt.zst").write_bytes(
        pytest.importorskip("pyarrow").compress(b"one\ntwo\n", "zstd", asbytes=True)
    )
    for module in ("backports.zstd", "compression.zstd"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError):
        assert list(infeed.TextLineDataset(tmp_path / "a.txt.zst").ignore_errors(log_warning=False)) == [
            "one",
            "two",
        ]


def test_ignore_errors_does_not_hide_too_many_open_files(tmp_path):
    for number in range(40):
        (tmp_path / f"{number}.txt").write_text(("x" * 999 + "\n") * 2500)
    lines = (
        Dataset.list_files(tmp_path / "*.txt", seed=0)
        .interleave(infeed.TextLineDataset, 40)
        .ignore_errors(False)
    )
    assert sum(1 for _ in lines) == 100_000
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 10, limits[1]))
    try:
        with suppress(OSError):
            assert sum(1 for _ in lines) == 100_000
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def as_run(dataset):
    lines = dataset.explain().partition("As run:\n")[2].splitlines()
    return [" + ".join(stage.partition("(")[0] for stage in line.strip().split(" + ")) for line in lines]


@pytest.mark.parametrize(
    ("rule", "dataset", "expected"),
    [
        (
            optimize.run_maps_late,
            Dataset.range(9).map(abs).shuffle(3).take(2).filter(bool).map(abs).batch(2).skip(1),
            ["range", "shuffle", "take", "map", "filter", "map", "batch", "skip"],
        ),
        (
            optimize.fuse_maps,
            Dataset.range(9).map(abs).map(abs).map(abs, 2).random_map(max, 0, 2).take(1).map(abs),
            ["range", "map + map", "map + random_map", "take", "map"],
        ),
        (
            optimize.fuse_into_remote_interleave,
            Dataset.range(9)
            .interleave(Dataset.range, executor="processes")
            .map(abs, executor="processes")
            .map(abs),
            ["range", "interleave + map", "map"],
        ),
    ],
)
def test_each_rule_makes_the_expected_plan(rule, dataset, expected, monkeypatch):
    monkeypatch.setattr(optimize, "RULES", [rule])
    assert as_run(dataset) == expected


@pytest.mark.parametrize("stages", ["map filter", "map skip", "filter", "append", "append prefetch", "prepend"])
def test_long_chains_run_resume_and_distribute(stages):
    one = Dataset.range(1, 2)
    steps = {
        "map": (lambda d: d.map(abs), lambda rows: rows),
        "filter": (lambda d: d.filter(lambda n: n != 700), lambda rows: [n for n in rows if n != 700]),
        "skip": (lambda d: d.skip(1), lambda rows: rows[1:]),
        "append": (lambda d: d.concatenate(one), lambda rows: [*rows, 1]),
        "prepend": (one.concatenate, lambda rows: [1, *rows]),
        "prefetch": (lambda d: d.prefetch(1), lambda rows: rows),
    }
    dataset, rows = Dataset.range(710), list(range(710))
    for stage in stages.split() * 600:
        dataset, rows = steps[stage][0](dataset), steps[stage][1](rows)
    with iter(dataset) as running:
        assert [next(running) for _ in range(9)] + list(restored(dataset, running.state_dict())) == rows
    assert dataset.element_spec == infeed.TensorSpec((), "int64") and dataset.explain()
    steps = infeed.distribute(dataset.batch(64), tail="ragged")
    assert [n for step in steps for n in step.batch.tolist()] == rows


@pytest.mark.parametrize(
    "stage",
    [
        lambda d: d.take(9),
        lambda d: d.shuffle(2, 0),
        lambda d: d.batch(2).rebatch(3).unbatch(),
        lambda d: d.flat_map(Dataset.from_tensors),
        lambda d: d.skip(0).filter(np.isfinite),
        lambda d: d.cache(),
    ],
)
def test_other_plans_run_up_to_the_limit_and_are_then_refused(stage):
    datasets = [Dataset.range(3)]
    with pytest.raises(ValueError, match="more than 128 stages deep"):
        for _ in range(200):
            datasets.append(stage(datasets[-1]))
            datasets[-1].explain()
    deepest = datasets[-2]
    with iter(deepest) as running:
        assert sorted([next(running), *restored(deepest, running.state_dict())]) == [0, 1, 2]


def test_a_plan_that_doubles_is_refused():
    dataset = Dataset.range(1)
    with pytest.raises(ValueError, match="counting each use"):
        for _ in range(40):
            dataset = dataset.concatenate(dataset)


@pytest.mark.parametrize(
    "starved",
    [
        lambda d: d.filter(lambda _: False).repeat(),
        lambda d: d.repeat().filter(lambda _: False),
        lambda d: d.batch(5).map(lambda batch: batch[:0]).repeat().unbatch(),
        lambda d: d.repeat().flat_map(lambda _: Dataset.range(0)),
        lambda d: d.map(lambda _: 1 // 0).repeat().ignore_errors(False),
    ],
)
def test_an_endless_repeat_without_rows_is_an_error(starved, monkeypatch):
    monkeypatch.setattr(starvation, "MOST_DROPPED_ROWS", 100)
    monkeypatch.setattr(repeat, "_MOST_EMPTY_PASSES", 100)
    with block_sizes(20), pytest.raises(ValueError, match="endless repeat"):
        next(iter(starved(Dataset.range(5))))


def test_a_long_pass_may_begin_with_any_number_of_dropped_rows(monkeypatch):
    monkeypatch.setattr(starvation, "MOST_DROPPED_ROWS", 100)
    with block_sizes(20):
        assert list(Dataset.range(2000).repeat().filter(lambda n: n == 1999).take(2)) == [1999] * 2


@pytest.mark.parametrize("error", [ImportError(), MemoryError(), NameError(), OSError(errno.ENOSPC, "full")])
def test_ignore_errors_raises_what_is_not_bad_data(error):
    def fail(_):
        raise error

    with pytest.raises(type(error)):
        list(Dataset.range(3).map(fail).ignore_errors(False))
