import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, lists, outcomes

import infeed
from infeed import Dataset
from infeed.extend.testing import Case, Contract
from infeed.ops.combine import sample as sampling

sample = Dataset.sample_from_datasets


class TestSample(Contract):
    @pytest.fixture(params=["list", "dataset"])
    def case(self, request):
        weights = [3, 1, 1e-12] if request.param == "list" else Dataset.from_tensors([3, 1, 1]).repeat()
        return Case(
            lambda numbers: sample([numbers, Dataset.range(20, 24), Dataset.range(30, 32)], weights, seed=1),
            lambda numbers: [*numbers, *np.arange(20, 24), *np.arange(30, 32)],
            any_order=True,
            has_length=request.param == "list",
        )


def constants(count):
    return [Dataset.range(number, number + 1).repeat() for number in range(count)]


def test_shares_follow_the_weights_and_inputs_keep_their_order():
    inputs = [Dataset.range(number, 10**9, 4) for number in range(4)]
    (rows,) = sample(inputs, [5, 0, 2, 3], seed=0).batch(40_000).take(1)
    assert np.bincount(rows % 4) / len(rows) == pytest.approx([0.5, 0, 0.2, 0.3], abs=0.01)
    assert all((np.diff(rows[rows % 4 == number]) == 4).all() for number in range(4))


def test_the_order_of_a_seed_never_changes():
    assert lists(sample(constants(3), seed=0).take(12)) == [2, 1, 0, 2, 1, 1, 1, 2, 0, 2, 1, 0]


def test_each_epoch_and_pass_has_its_own_order_unless_told():
    for rerandomize, orders in [(True, 4), (None, 4), (False, 1)]:
        dataset = sample(constants(2), rerandomize_each_iteration=rerandomize).take(64).repeat(2).batch(64)
        assert len({tuple(batch) for _ in range(2) for batch in dataset}) == orders


@pytest.mark.parametrize("size", [1, 100])
def test_stops_at_the_first_draw_from_an_empty_dataset(size):
    def build(stop=True):
        return sample([Dataset.range(3), Dataset.range(10, 99)], seed=3, stop_on_empty_dataset=stop)

    endless = lists(sample([Dataset.range(9), Dataset.range(10, 99)], seed=3))
    with block_sizes(size):
        assert lists(build()) == endless[: endless.index(3)]
        assert_resumes_everywhere(build)
    assert (build().cardinality(), len(build(False))) == (infeed.UNKNOWN_CARDINALITY, 92)


def test_an_unseeded_mixture_resumes():
    assert_resumes_everywhere(lambda: sample([Dataset.range(5).shuffle(), Dataset.range(5, 9).shuffle(2)]))


@pytest.mark.parametrize("size", [1, 100])
def test_a_dataset_of_weights_steers_each_draw(size):
    def build():
        schedule = [[1, 0], [0, 1], [1, 0], [1, 0], [0, 0], [-1, 1], [0, 2], [1, 0], [0, 1]]
        return sample([Dataset.range(2), Dataset.range(10, 99)], Dataset.from_tensor_slices(schedule))

    with block_sizes(size):
        found = [row if isinstance(row, type) else row[2][0] for row in outcomes(iter(build()))]
        assert found == [0, 10, 1, ValueError, 11, 12]
        assert_resumes_everywhere(build)
    assert lists(sample(constants(2), Dataset.from_tensor_slices(([1, 0, 0], [0, 1, 1])))) == [0, 1, 1]


def test_endless_weights_for_ended_datasets_do_not_hang(monkeypatch):
    monkeypatch.setattr(sampling, "_MOST_IDLE_STEPS", 100)
    with pytest.raises(ValueError, match="no dataset with rows left"):
        list(sample([Dataset.range(2), Dataset.range(2)], Dataset.from_tensors([1, 0]).repeat()))


def test_equal_inputs_get_their_own_randomness():
    numbers = Dataset.range(20)
    assert len(set(sample([numbers, numbers]).random_map(lambda _, rng: rng.random(), seed=0))) == 40


def test_workers_partition_an_unseeded_mixture():
    def rows(index):
        dataset = sample([Dataset.range(15), Dataset.range(15, 25)]).batch(4)
        loader = infeed.distribute(dataset, num_workers=2, worker_index=index)
        return [row for step in loader for row in step.batch[step.mask].tolist()]

    assert sorted(rows(0) + rows(1)) == list(range(25))


def test_no_weight_means_no_rows():
    assert list(sample(constants(2), [0, 0])) == []


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (([],), ValueError, "at least one"),
        ((Dataset.range(2),), TypeError, "list of datasets"),
        (([[1]],), TypeError, "list of datasets"),
        ((constants(2), [1]), ValueError, "2 datasets"),
        ((constants(2), [1, -1]), ValueError, "at least 0"),
        ((constants(2), [1, np.nan]), ValueError, "finite"),
        (([Dataset.range(2), Dataset.from_tensors("a")],), TypeError, "differ"),
    ],
)
def test_bad_arguments_are_refused_at_once(arguments, error, text):
    with pytest.raises(error, match=text):
        sample(*arguments)


def test_dicts_pair_datasets_and_weights_by_key():
    first, second = Dataset.range(50), Dataset.range(50, 100)
    by_key = Dataset.sample_from_datasets({1: first, 2: second}, {2: 1, 1: 9}, seed=0)
    assert list(by_key) == list(Dataset.sample_from_datasets([first, second], [9, 1], seed=0))
    assert len(Dataset.sample_from_datasets({"a": first, "b": second})) == 100
    for datasets, weights, text in [
        ([first, second], {0: 9, 1: 1}, "datasets must be a dict"),
        ({0: first, 1: second}, [9, 1], "weights must be a dict"),
        ({0: first, 1: second}, {0: 9, 2: 1}, "has the keys"),
        ([first, second], {9, 1}, "a set has no order"),
    ]:
        with pytest.raises((TypeError, ValueError), match=text):
            Dataset.sample_from_datasets(datasets, weights)
