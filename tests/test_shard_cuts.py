"""Pipelines whose rows would change if their sources were cut in the wrong place."""

import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from simulated_ranks import on_ranks
from test_logical_shards import run

import infeed
from infeed import Dataset


def real(step):
    return step.batch[step.mask].tolist()


def kept(count):
    return Dataset.range(count).filter(lambda _: True)


def flat(batches):
    return sorted(row for batch in batches for row in batch)


@pytest.mark.parametrize("name", ["flat_map", "batches", "sequences"])
def test_shards_give_the_rows_of_one_process(name, tmp_path):
    for file in range(3):
        (tmp_path / f"{file}.txt").write_text("".join(f"{40 * file + n}\n" for n in range(40)))

    def build(_):
        if name == "sequences":
            return kept(63).batch(3).batch(4)
        if name == "batches":
            pairs = Dataset.range(6).repeat(2).batch(2)
            return pairs.flat_map(lambda pair: Dataset.from_tensor_slices(np.repeat(pair, 5))).batch(8)
        files = Dataset.list_files(str(tmp_path / "*.txt"), shuffle=False).repeat(2)
        numbers = files.interleave(lambda path: infeed.TextLineDataset(path).map(int), cycle_length=2)
        return numbers.flat_map(lambda n: Dataset.range(n * 10, n * 10 + 3)).batch(8)

    assert flat(run(4, build, rows=real)[0]) == flat(batch.tolist() for batch in build(0))


@pytest.mark.parametrize("keep", [bool, lambda n: n % 4 != 0])
def test_a_filtered_repeat_of_few_rows_serves_each_as_often(keep):
    batches, _ = run(4, lambda _: Dataset.range(8).repeat().filter(keep).batch(8), steps=70, rows=real)
    counts = Counter(flat(batches))
    assert set(counts) == set(filter(keep, range(8))) and max(counts.values()) <= 1.1 * min(counts.values())


def test_generators_that_differ_are_found_out():
    def build(rank):
        return Dataset.from_generator(lambda: random.Random(rank).sample(range(40), 40)).filter(bool).batch(8)

    def job(rank):
        with infeed.distribute(build(rank)) as loader, pytest.raises(infeed.WorkerError, match="diverged"):
            list(loader)

    on_ranks(4, job)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_map_that_enlarges_batches_resumes_on_another_cluster(ranks):
    def build(_):
        return kept(96).batch(8).map(lambda batch: np.concatenate([batch, batch + 1000]))

    batches, states = run(4, build, rows=real)
    assert run(ranks, build, states[1], rows=real)[0] == batches[1:]


def test_the_batch_size_may_change_under_a_repeat():
    before, states = run(2, lambda _: kept(42).batch(4).repeat(2), steps=3, rows=real)
    after, _ = run(2, lambda _: kept(42).batch(8).repeat(2), states[-1], strict=False, rows=real)
    counts = Counter(flat(before + after))
    assert max(counts.values()) == 2 and counts.total() >= 2 * 42 - 4


@pytest.mark.parametrize("source", ["array", "generator", "seeded shuffle", "objects"])
def test_a_function_with_a_generator_of_its_own_gets_whole_files(source, tmp_path):
    for file, rows in enumerate([range(200), range(200, 230), range(230, 300)]):
        (tmp_path / f"{file}.txt").write_text("".join(f"{n}\n" for n in rows))

    def read(path):
        rng = np.random.default_rng()
        if source == "seeded shuffle":
            return infeed.TextLineDataset(path).map(int).shuffle(300, int(rng.integers(1 << 30))).take(300)
        rows = rng.permutation(np.loadtxt(path, int))
        if source == "objects":
            return Dataset.from_generator(lambda: map(Fraction, rows.tolist())).map(int)
        return Dataset.from_tensor_slices(rows) if source == "array" else Dataset.from_generator(rows.tolist)

    def build(_):
        return Dataset.list_files(str(tmp_path / "*.txt")).interleave(read, cycle_length=2).batch(8)

    assert flat(run(4, build, rows=real)[0]) == list(range(300))


def test_a_function_that_draws_from_numpy_has_its_files_cut(tmp_path):
    np.savetxt(tmp_path / "0.txt", range(400), "%d")

    def build(_):
        files = Dataset.list_files(str(tmp_path / "*.txt"))
        return files.flat_map(
            lambda path: Dataset.from_tensor_slices(np.random.permutation(np.loadtxt(path, int)))
        )

    np.random.seed(0)
    loaders = [
        infeed.distribute(build(n).batch(8), num_workers=4, worker_index=n, num_shards=4) for n in range(4)
    ]
    rows = [[row for step in loader for row in real(step)] for loader in loaders]
    assert list(map(len, rows)) == [100] * 4 and flat(rows) == list(range(400))
    assert np.random.random() == np.random.RandomState(0).random()


def test_a_function_that_gives_each_rank_another_order_is_found_out(tmp_path):
    (tmp_path / "0.txt").write_text("text")

    def job(rank):
        files = Dataset.list_files(str(tmp_path / "*.txt"))
        # As a set of strings does, whose order depends on the process.
        rows = files.flat_map(lambda _: Dataset.from_tensor_slices(random.Random(rank).sample(range(40), 40)))
        with (
            infeed.distribute(rows.batch(8)) as loader,
            pytest.raises(infeed.WorkerError, match="Sort any set"),
        ):
            list(loader)

    on_ranks(2, job)
