"""`distribute` in one process, with explicit workers."""

import itertools
import json

import jax
import numpy as np
import pytest
from helpers import lists
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import infeed
from infeed import AutoShardPolicy, Dataset, DistributeOptions, Options, distribute


def under(policy, dataset):
    return dataset.with_options(
        Options(distribute=DistributeOptions(auto_shard_policy=AutoShardPolicy[policy]))
    )


def loaders(build, workers, **options):
    return [distribute(build(), num_workers=workers, worker_index=index, **options) for index in range(workers)]


def real(steps):
    return [step.batch[step.mask].tolist() for step in steps]


def global_batches(each):
    return [list(itertools.chain(*step)) for step in zip(*map(real, each), strict=True)]


@pytest.fixture
def files(tmp_path):
    """Eight uneven files with the numbers below 100."""
    for index, part in enumerate(np.split(np.arange(100), [3, 20, 28, 50, 55, 70, 91])):
        (tmp_path / f"{index}.txt").write_text("".join(f"{number:02}\n" for number in part))
    return lambda **options: Dataset.list_files(tmp_path / "*.txt", **options)


def numbers(names):
    return names.interleave(infeed.TextLineDataset, 2).map(int)


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("pad", [[[0, 1, 2], [7, 7, 7]], [[3, 4, 3], [8, 8, 8]], [[5, 6, 5], [8, 8, 8]]]),
        ("drop", [[[0, 1, 2]], [[3, 4]], [[5, 6]]]),
        ("ragged", [[[0, 1, 2], [7]], [[3, 4], [8]], [[5, 6], []]]),
    ],
)
def test_tails(tail, expected):
    each = loaders(lambda: Dataset.range(9).batch(7), 3, tail=tail)
    assert [lists(step.batch for step in loader) for loader in each] == expected
    assert [len(loader) for loader in each] == [len(expected[0])] * 3
    assert global_batches(each) == [list(range(7)), [7, 8]][: len(expected[0])]


def test_a_step_does_not_unpack_and_bare_batches_need_no_mask():
    dataset = Dataset.range(3).batch(2)
    with pytest.raises(TypeError, match="does not unpack"):
        _inputs, _labels = next(iter(distribute(dataset)))
    with pytest.raises(ValueError, match="tail='drop'"):
        distribute(dataset).batches()
    assert lists(distribute(dataset, "cpu", tail="ragged").batches()) == [[0, 1], [2]]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"num_workers": 2}, "together"),
        ({"num_workers": 2, "worker_index": 2}, "below num_workers"),
        ({"tail": "wrap"}, "tail must be"),
        ({"device": "gpu0"}, "not 'numpy'"),
    ],
)
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        distribute(Dataset.range(4).batch(2), **options)
    with pytest.raises(ValueError, match="batch the dataset first"):
        distribute(Dataset.range(4))


@pytest.mark.parametrize("policy", ["AUTO", "DATA", "FILE"])
def test_unseeded_and_unordered_stages_still_partition(files, policy):
    def build():
        rows = files().interleave(lambda name: infeed.TextLineDataset(name).shuffle(4), 3, 1, 3, False)
        return under(policy, rows.map(int, 2, False).shuffle(9).batch(7))

    each = loaders(build, 3)
    epochs = [[row for loader in each for rows in real(loader) for row in rows] for _ in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(100))
    assert epochs[0] != epochs[1]


def test_each_worker_maps_only_its_own_rows(files):
    calls = []

    def build():
        return (
            numbers(files(seed=0))
            .map(lambda n: calls.append(n) or n)
            .shuffle(9, 0)
            .batch(16)
            .repeat(2)
            .prefetch(1)
        )

    loader = loaders(build, 8)[1]
    assert sorted(itertools.chain(*real(loader))) == sorted(calls)
    assert len(calls) == 26


def test_explain_gives_the_policy_its_reason_and_repeated_work(files):
    text = loaders(lambda: numbers(files()).filter(bool).map(abs).batch(4), 2)[0].explain()
    assert "DATA, because there is no process group" in text
    assert "every row: interleave(TextLineDataset), map(int), filter(bool)." in text


def test_file_sharding_balances_and_deals_anew_for_each_pass(files):
    each = loaders(lambda: under("FILE", numbers(files(seed=0).repeat(3)).batch(8)), 2)
    rows = [list(itertools.chain(*real(loader))) for loader in each]
    assert sorted(rows[0] + rows[1]) == sorted(list(range(100)) * 3)
    assert abs(len(rows[0]) - len(rows[1])) <= 12
    assert len(set(rows[0])) > 60


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda d: d.take(5).batch(4), "take"),
        (lambda d: d.batch(4).skip(1), "skip"),
        (lambda d: d.enumerate().batch(4), "enumerate"),
        (lambda d: Dataset.zip(d, d).batch(4), "zip"),
        (lambda d: d.batch(4, drop_remainder=True), "drop_remainder"),
        (lambda d: d.concatenate(Dataset.range(3)).batch(4), "range reads no list of files"),
    ],
)
def test_explicit_file_sharding_refuses_to_change_the_rows(files, change, text):
    with pytest.raises(ValueError, match=text):
        loaders(lambda: under("FILE", change(numbers(files()))), 2)


def test_fewer_files_than_workers(files):
    def build(policy):
        return under(policy, numbers(files(shuffle=False).take(2)).batch(6))

    assert sorted(itertools.chain(*global_batches(loaders(lambda: build("AUTO"), 3)))) == list(range(20))
    with pytest.raises(ValueError, match="2 files for 3 workers"):
        loaders(lambda: build("FILE"), 3)


def test_off_gives_every_worker_everything_in_its_share_of_the_batch():
    each = loaders(lambda: under("OFF", Dataset.range(10).batch(5)), 2)
    assert [real(loader) for loader in each] == [
        [[0, 1, 2], [3, 4], [5, 6, 7], [8, 9]],
        [[0, 1], [2, 3, 4], [5, 6], [7, 8, 9]],
    ]


def test_collate_fn_gets_one_replicas_rows():
    loader = distribute(
        Dataset.range(5).batch(4, collate_fn=lambda rows: {"n": len(rows)}), devices=["numpy"] * 2
    )
    assert [[step.batch["n"] for step in steps] for steps in loader] == [[2, 2], [2, 2]]


def test_a_peek_is_not_an_epoch_and_a_break_is():
    dataset = Dataset.range(12).shuffle(seed=0).batch(4)
    expected, loader = [lists(dataset.iterator(epoch=epoch)) for epoch in range(4)], distribute(dataset)
    next(iter(loader))
    assert real(loader) == expected[0]
    assert real(itertools.islice(loader, 2)) == expected[1][:2]
    assert real(loader) == expected[2]


@pytest.mark.parametrize("seekable", [True, False])
def test_set_epoch_goes_to_a_step_without_mapping_the_rows_before_it(seekable):
    calls = []
    rows = Dataset.range(20).shuffle(None if seekable else 5, seed=0)
    loader = distribute(rows.map(lambda n: calls.append(n) or n).batch(4))
    loader.set_epoch(3, step=2)
    assert real(loader) == lists(rows.batch(4).iterator(epoch=3))[2:]
    assert len(calls) == 12
    assert real(loader) == lists(rows.batch(4).iterator(epoch=4))


def test_a_data_state_resumes_any_number_of_workers(files):
    def build():
        return numbers(files()).shuffle(9).batch(7)

    whole = loaders(build, 3)
    expected = global_batches(whole) + global_batches(whole)
    for stop, workers in [(0, 2), (1, 1), (6, 4), (15, 2)]:
        before = loaders(build, 3)
        done = global_batches([itertools.islice(loader, stop) for loader in before])
        assert before[0].state_dict() == before[2].state_dict()
        after = loaders(build, workers)
        for loader in after:
            loader.load_state_dict(json.loads(json.dumps(before[1].state_dict())))
            loader.set_epoch(0)
        assert done + global_batches(after) + global_batches(after) == expected


def test_a_state_from_after_the_end_starts_the_next_epoch():
    dataset = Dataset.range(8).shuffle(seed=0).batch(4)
    first, second = distribute(dataset), distribute(dataset)
    list(first)
    second.load_state_dict(first.state_dict())
    assert real(second) == real(first) == lists(dataset.iterator(epoch=1))


def test_a_file_state_from_outside_a_group_serves_the_other_workers_too(files):
    def build():
        return under("FILE", numbers(files()).shuffle(5).batch(7))

    running = [iter(loader) for loader in loaders(build, 2)]
    for iterator in running:
        next(iterator)
    state = running[1].state_dict()
    assert list(state) == ["infeed"]
    for resumed, iterator in zip(loaders(build, 2), running, strict=True):
        resumed.load_state_dict(state)
        assert real(resumed) == real(iterator)


def test_from_function_deals_consecutive_batches_to_the_replicas():
    def build():
        return infeed.distribute_from_function(lambda *_: Dataset.range(5).batch(2), devices=["numpy", "cpu"])

    loader, again = build(), build()
    steps = list(loader)
    assert [[each.mask.tolist() for each in step] for step in steps] == [[[1, 1], [1, 1]], [[1, 0], [0, 0]]]
    assert ([step[1].count for step in steps], len(loader)) == ([4, 1], 2)
    next(iter(loader))
    again.load_state_dict(loader.state_dict())
    assert [real(step) for step in again] == [[[4], []]]


@pytest.mark.parametrize("spec", [("a",), (("a", "b"),), ("b", "a"), ()])
def test_a_jax_sharding_gives_global_arrays(spec):
    sharding = NamedSharding(Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b")), PartitionSpec(*spec))
    dataset = Dataset.range(11).map(lambda n: {"v": [n] * (1 + n % 4), "n": n}).padded_batch(8, {"v": [4]})
    steps = list(distribute(dataset, sharding))
    assert all(step.batch["v"].sharding == sharding and step.batch["v"].shape == (8, 4) for step in steps)
    assert [np.asarray(step.batch["v"])[np.asarray(step.mask), 0].tolist() for step in steps] == [
        list(range(8)),
        [8, 9, 10],
    ]


def test_file_sharding_refuses_a_filter_of_batches_and_a_mixture_that_it_would_tilt(files):
    few = numbers(files(shuffle=False).take(1))
    with pytest.raises(ValueError, match="filter"):
        loaders(lambda: under("FILE", numbers(files()).batch(4).filter(len)), 2)
    with pytest.raises(ValueError, match="1 files for 2 workers"):
        loaders(lambda: under("FILE", Dataset.sample_from_datasets([numbers(files()), few]).batch(4)), 2)


def test_an_endless_repeat_does_not_leave_a_worker_with_the_same_files(files):
    loader = loaders(lambda: under("FILE", numbers(files(shuffle=False)).repeat().batch(20)), 2)[0]
    assert set(itertools.chain(*real(itertools.islice(loader, 60)))) == set(range(100))


def test_drop_knows_its_length_only_where_it_can_and_needs_a_row_for_each_replica():
    with pytest.raises(TypeError, match="unknown"):
        len(distribute(Dataset.range(20).batch(6).repeat(2).take(5), tail="drop"))
    with pytest.raises(ValueError, match="no step would be full"):
        loaders(lambda: Dataset.range(20).batch(2), 3, tail="drop")


def test_an_iterator_follows_its_loader():
    loader = distribute(Dataset.range(40).batch(4))
    iterator = iter(loader)
    loader.set_epoch(0, step=3)
    assert next(iterator).batch[0] == 12
    assert loader.state_dict() == iterator.state_dict()
    assert loader.stats().stages[-1].rows > 0
    loader.close()
    assert list(iterator) == []
