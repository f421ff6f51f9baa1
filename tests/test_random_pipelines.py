"""The engine against the reference interpreter, whatever the hints, the block sizes and the rewrite rules."""

import contextlib
import random
from typing import NamedTuple
from unittest import mock

import numpy as np
import reference
from helpers import block_sizes, outcomes, plain, restored
from hypothesis import given, note, settings
from hypothesis import strategies as st
from random_pipelines import NO_HINTS, Hint, pipelines, random_hints

import infeed
from infeed.planner.rules import optimize as rules


class Engine(NamedTuple):
    """All that may differ between two runs without changing a row or invalidating a state."""

    block_rows: int = 8192
    disabled_rules: frozenset[int] = frozenset()
    hints: tuple[Hint, ...] = NO_HINTS


def random_engine(rng):
    disabled = frozenset(index for index in range(len(rules.RULES)) if rng.random() < 0.3)
    return Engine(rng.choice([1, 2, 3, 7, 8192]), disabled, random_hints(rng))


def random_stops(rng):
    return [(rng.choice([0, 1, 2, 3, 5, 8, 13]), random_engine(rng)) for _ in range(rng.randint(1, 4))]


generators = st.integers(0, 2**32).map(random.Random)
engines, stops = generators.map(random_engine), generators.map(random_stops)


@contextlib.contextmanager
def running_on(engine):
    note(engine)
    enabled = [rule for index, rule in enumerate(rules.RULES) if index not in engine.disabled_rules]
    with block_sizes(engine.block_rows), mock.patch.object(rules, "RULES", enabled):
        yield


def expected_rows(pipeline):
    return [plain(row) for row in pipeline.rows(0)]


def multiset(rows):
    return sorted(rows, key=repr)


@given(pipelines(), engines)
def test_rows_match_the_reference(pipeline, engine):
    expected = expected_rows(pipeline)
    with running_on(engine), iter(dataset := pipeline.build(engine.hints)) as iterator:
        assert outcomes(iterator) == expected
    # A failed row takes no place in a batch, which a length cannot foresee.
    if pipeline.has_length or "picky" not in pipeline.text:
        assert dataset.cardinality() == len(expected) or (
            not pipeline.has_length and dataset.cardinality() == infeed.UNKNOWN_CARDINALITY
        )


def interrupted(pipeline, stops, state=None):
    """The rows of an iteration that is saved and restored, on another engine, after each run of rows."""
    found, state = [], state or iter(pipeline.build()).state_dict()
    for count, engine in [*stops, (None, Engine())]:
        with running_on(engine), restored(pipeline.build(engine.hints), state) as iterator:
            found += outcomes(iterator, count)
            state = iterator.state_dict()
    return found


@given(pipelines(), stops)
def test_resuming_on_another_engine_changes_nothing(pipeline, stops):
    assert interrupted(pipeline, stops) == expected_rows(pipeline)


@given(pipelines(unordered=True), stops)
def test_unordered_rows_come_exactly_once_across_resumes(pipeline, stops):
    assert multiset(interrupted(pipeline, stops)) == multiset(expected_rows(pipeline))


@given(pipelines(seeds="equal") | pipelines(seeds="none"), st.integers(0, 2), stops)
def test_the_engine_does_not_show_with_equal_seeds_or_none(pipeline, epoch, stops):
    """The reference knows neither these draws nor later epochs, so a run without hints stands in for it."""
    with pipeline.build().iterator(epoch) as iterator:
        start, expected = iterator.state_dict(), outcomes(iterator)
    assert interrupted(pipeline, stops, start) == expected


@given(pipelines(), st.integers(1, 7), st.integers(1, 3), st.integers(1, 2), st.booleans(), engines)
def test_workers_share_each_global_batch(pipeline, size, workers, replicas, map_after, engine):
    rows = [row for row in pipeline.rows(0) if not reference.failed(row)]
    batches = [batch["id"].tolist() for batch in reference.group(rows, [size], False, reference.pad)]

    def steps_of(worker):
        dataset = pipeline.build(engine.hints)
        dataset = dataset.ignore_errors(False) if len(rows) < len(pipeline.rows(0)) else dataset
        dataset = dataset.padded_batch(size).map(dict) if map_after else dataset.padded_batch(size)
        return list(
            infeed.distribute(dataset, devices=["numpy"] * replicas, num_workers=workers, worker_index=worker)
        )

    with running_on(engine):
        steps = [sum(step, ()) for step in zip(*map(steps_of, range(workers)), strict=True)]
    assert [
        np.concatenate([each.batch["id"][each.mask] for each in step]).tolist() for step in steps
    ] == batches
    for step, batch in zip(steps, batches, strict=True):
        assert {each.count for each in step} == {len(batch)}
        assert {len(each.batch["v"]) for each in step} == {-(-size // (workers * replicas))}
        assert all(set(each.batch["id"].tolist()) <= set(batch) for each in step)


@settings(max_examples=6)
@given(pipelines().filter(lambda pipeline: "map" in pipeline.text), st.integers(1, 5))
def test_states_pass_between_worker_processes_and_this_one(pipeline, stop):
    in_processes = (Hint(num_parallel_calls=1, executor="processes"),)
    stops = [(stop, Engine()), (stop, Engine(hints=in_processes))]
    assert interrupted(pipeline, stops) == expected_rows(pipeline)


@settings(max_examples=6)
@given(pipelines(), st.integers(0, 9))
def test_worker_processes_change_nothing(pipeline, stop):
    def doubled(row):
        return {**row, "id": 2 * row["id"]}

    def build():
        pairs = pipeline.build().map(doubled, 1, executor="processes")
        return pairs.interleave(
            lambda row: infeed.Dataset.from_tensors(row).repeat(2), 2, 1, 1, executor="processes"
        )

    expected = reference.interleave(reference.map_(pipeline.rows(0), doubled), lambda row: [row, row], 2, 1)
    with iter(build()) as iterator:
        found = outcomes(iterator, stop)
        found += outcomes(restored(build(), iterator.state_dict()))
    assert found == [plain(row) for row in expected]
