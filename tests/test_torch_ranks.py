"""Real processes in a gloo group. Each group size is launched once, and runs all its scenarios."""

import functools
from itertools import chain

import pytest
from ranks import launch
from sharded_data import CASES, ROWS, kept, write_files

pytestmark = pytest.mark.xdist_group("torch ranks")

FILES = [f"files {case} {policy}" for case in CASES for policy in ("AUTO", "DATA", "FILE", "OFF")]
FAILURES = {
    "raises": "rank 2 failed with KeyError: 'a bad row'",
    "files": "rank 2 has diverged from rank 0: their files differ",
    "seed": "rank 2 has diverged from rank 0: their pipelines differ",
    "epoch": "has diverged from rank",
    "data": "rank 2 has diverged from rank 0: their data in memory differ",
    "iterable": "rank 2 has diverged from rank 0: their generators or iterables begin with other rows",
    "rows": "rank 2 has diverged from rank 0: their rows differ",
}
SCENARIOS = {
    1: ["model whole"],
    2: ["model resume"],
    3: [
        *(
            "model whole",
            "model stop",
            "by_function",
            "train_and_evaluate",
            "keys_left",
            "no_rows",
            "leaves_early",
            "leaves_for_the_next_epoch",
            "loaders_made_anew",
            "holds_the_gil",
            "reads_alone",
        ),
        *("files unequal FILE drop", "files unequal FILE ragged"),
        *(
            f"{name} {policy}"
            for name in ("peek_alone", "peek_in_mid_epoch", "resume_in_place")
            for policy in ("DATA", "FILE")
        ),
        *(f"fails {how}" for how in FAILURES),
        "is_killed",
    ],
    4: [*FILES, "twins DATA", "twins FILE"],
}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """`on(size, scenario)` is each rank's result."""
    folder = write_files(tmp_path_factory.mktemp("ranks"))
    launched = functools.cache(lambda size: launch("torch", size, folder, ["to_twenty", *SCENARIOS[size]]))
    return lambda size, scenario: [results.get(scenario) for results in launched(size)]


def all_rows(steps_by_rank):
    assert all(isinstance(steps, list) for steps in steps_by_rank), steps_by_rank
    assert len(set(map(len, steps_by_rank))) == 1
    return sorted(chain.from_iterable(chain.from_iterable(steps_by_rank)))


@pytest.mark.parametrize("size", [1, 3, 2, 4], ids=str)
def test_every_row_once_in_equal_steps(on, size):
    if size == 2:
        on(3, "model stop")
    assert all_rows(on(size, "to_twenty")) == list(range(21))


@pytest.mark.parametrize("scenario", FILES)
def test_awkward_files_under_every_policy(on, scenario):
    (_, case, policy), results = scenario.split(), on(4, scenario)
    if (case, policy) == ("one", "FILE"):
        assert all("1 files for 4 workers" in result for result in results)
        return
    automatic = "FILE" if case in ("even", "filtered", "shuffled") else "PIECES"
    assert {result["policy"] for result in results} == {automatic if policy == "AUTO" else policy}
    expected = sorted([number for number in range(ROWS) if kept(case, number)] * (4 if policy == "OFF" else 1))
    assert [all_rows([result["epochs"][epoch] for result in results]) for epoch in range(2)] == [expected] * 2


def test_other_tails_under_file_sharding(on):
    ragged, dropped = (
        [each["epochs"][0] for each in on(3, f"files unequal FILE {tail}")] for tail in ("ragged", "drop")
    )
    assert all_rows(ragged) == list(range(ROWS))
    assert len(all_rows(dropped)) == 7 * len(dropped[0]) == 14


def test_a_model_learns_the_same_on_any_number_of_ranks(on):
    ((expected,), _) = on(1, "model whole"), on(3, "model stop")
    for weights in (*on(3, "model whole"), *on(2, "model resume")):
        assert weights == pytest.approx(expected, rel=1e-9)
    assert on(3, "model stop")[0] != pytest.approx(expected, rel=1e-3)


def test_sharding_by_hand(on):
    assert on(3, "by_function") == [[[0], []], [[10, 11], []], [[20, 21], [22]]]


@pytest.mark.parametrize("policy", ["DATA", "FILE"])
def test_ranks_with_one_index_get_the_same_rows(on, policy):
    first, first_twin, second, second_twin = on(4, f"twins {policy}")
    assert (first, second) == (first_twin, second_twin)
    assert all_rows([[rows for rows, _ in steps] for steps in (first, second)]) == list(range(ROWS))
    assert sum(count for _, count in first) == ROWS


def test_two_loaders_at_once_and_early_exits(on):
    for epoch in zip(*on(3, "train_and_evaluate"), strict=True):
        assert all_rows(epoch) == list(range(ROWS))


@pytest.mark.parametrize("policy", ["DATA", "FILE"])
def test_one_rank_may_peek(on, policy):
    peeks, epochs = zip(*on(3, f"peek_alone {policy}"), strict=True)
    assert all_rows(epochs) == list(range(ROWS))
    assert set(peeks[1]) == set(epochs[1][0])


@pytest.mark.parametrize("policy", ["DATA", "FILE"])
def test_resume_through_distributed_checkpoints(on, policy):
    assert on(3, f"resume_in_place {policy}") == [[True] * 7] * 3


@pytest.mark.parametrize("policy", ["DATA", "FILE"])
def test_one_rank_may_peek_in_the_middle_of_an_epoch(on, policy):
    first, second, states = zip(*on(3, f"peek_in_mid_epoch {policy}"), strict=True)
    assert all_rows(first) == all_rows(second) == list(range(ROWS))
    assert all(before == after for before, after in states)


def test_loaders_made_anew_go_on_together(on):
    epochs = list(zip(*on(3, "loaders_made_anew"), strict=True))
    assert [all_rows(epoch) for epoch in epochs] == [list(range(21))] * 2
    assert epochs[0] != epochs[1]


def test_a_rank_that_holds_the_gil_is_not_dead(on):
    assert on(3, "holds_the_gil") == [10] * 3


def test_a_loader_that_one_rank_reads_says_so(on):
    (warning,), *others = on(3, "reads_alone")
    assert "rank 0 is waiting for rank 1" in warning and "num_workers=1" in warning
    assert others == [[], []]


def test_a_rank_that_goes_on_to_the_next_epoch_alone_is_named(on):
    first, _, third = on(3, "leaves_for_the_next_epoch")
    assert "rank 1 has left epoch 0 early" in first and first == third


def test_no_key_is_left(on):
    assert on(3, "keys_left") == [0] * 3


@pytest.mark.parametrize("how", FAILURES)
def test_a_rank_that_goes_wrong_is_named_on_the_others(on, how):
    *others, own = on(3, f"fails {how}")
    assert all(
        error.startswith("WorkerError") and FAILURES[how] in error and "rank 2" in error for error in others
    )
    assert own.startswith("KeyError" if how == "raises" else "WorkerError")


def test_a_worker_without_rows_is_an_error_everywhere(on):
    assert all("worker 0 has no rows at all" in error for error in on(3, "no_rows"))


def test_a_rank_that_leaves_alone_or_is_killed_is_named(on):
    first, left, third = on(3, "leaves_early")
    assert left == 3 and "rank 1 has left epoch 0 early" in first and first == third
    first, killed, third = on(3, "is_killed")
    assert killed is None and "rank 1 has not been heard from" in first and first == third
