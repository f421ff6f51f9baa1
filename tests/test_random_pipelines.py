"""The engine against the reference interpreter, whatever the block sizes and the rewrite rules."""

import contextlib
from unittest import mock

import numpy as np
import reference
from helpers import block_sizes, outcomes, plain, restored
from hypothesis import given, settings
from hypothesis import strategies as st
from random_pipelines import pipelines

import infeed
from infeed.planner.rules import optimize as rules

engines = st.tuples(st.sampled_from([1, 2, 3, 7, 8192]), st.sets(st.integers(0, len(rules.RULES) - 1)))


@contextlib.contextmanager
def running_on(engine):
    rows, disabled = engine
    enabled = [rule for index, rule in enumerate(rules.RULES) if index not in disabled]
    with block_sizes(rows), mock.patch.object(rules, "RULES", enabled):
        yield


def expected_rows(pipeline):
    return [plain(row) for row in pipeline.rows(0)]


@given(pipelines(), engines)
def test_rows_match_the_reference(pipeline, engine):
    dataset, expected = pipeline.build(), expected_rows(pipeline)
    with running_on(engine):
        assert outcomes(iter(dataset)) == expected
    assert (
        dataset.cardinality() in (infeed.UNKNOWN_CARDINALITY, len(expected))
        or pipeline.may_fail
        or "picky" in pipeline.text
    )


def interrupted(pipeline, stops):
    """The rows of an iteration that is saved and restored, on another engine, after each run of rows."""
    found, state = [], iter(pipeline.build()).state_dict()
    for count, engine in stops:
        with running_on(engine), restored(pipeline.build(), state) as iterator:
            found += outcomes(iterator, count)
            state = iterator.state_dict()
    return found + outcomes(restored(pipeline.build(), state))


stops = st.lists(st.tuples(st.integers(0, 12), engines), min_size=1, max_size=5)


@given(pipelines(), stops)
def test_resuming_changes_nothing(pipeline, stops):
    assert interrupted(pipeline, stops) == expected_rows(pipeline)


@given(pipelines(unordered=True), stops)
def test_unordered_rows_come_exactly_once_across_resumes(pipeline, stops):
    # The rules stay as they are: an unordered map's state belongs to its place in the plan.
    stops = [(count, (rows, set())) for count, (rows, _) in stops]
    assert sorted(interrupted(pipeline, stops), key=repr) == sorted(expected_rows(pipeline), key=repr)


@given(pipelines(), st.integers(1, 7), st.integers(1, 3), st.integers(1, 2), st.booleans(), engines)
def test_workers_share_each_global_batch(pipeline, size, workers, replicas, map_after, engine):
    rows = [row for row in pipeline.rows(0) if not reference.failed(row)]
    batches = [batch["id"].tolist() for batch in reference.group(rows, [size], False, reference.pad)]

    def steps_of(worker):
        dataset = (
            pipeline.build().ignore_errors(False) if len(rows) < len(pipeline.rows(0)) else pipeline.build()
        )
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
