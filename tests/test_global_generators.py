"""Draws from `random`, `np.random` and torch repeat and resume, and leave the trainer's generators alone."""

import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch

import infeed
from infeed import AUTOTUNE, Dataset
from infeed.extend.testing import block_sizes
from infeed.ops.interleave import small
from infeed.runtime import generators

NAMES = [f"n{n:02}" for n in range(48)]


def real(steps):
    return [row for step in steps for row in step.batch[step.mask].tolist()]


def jitter(row):
    return f"{row} {random.random()} {np.random.rand()} {torch.rand(()).item()}"


def jittered():
    torch.manual_seed(8)
    return infeed.distribute(Dataset.from_tensor_slices(NAMES).map(jitter, AUTOTUNE).batch(4))


def test_global_generators_follow_manual_seed():
    assert real(jittered()) == real(jittered())


def test_global_generators_resume():
    steps = iter(jittered())
    real(next(steps) for _ in range(5))
    state, rest = steps.state_dict(), real(steps)
    (resumed := jittered()).load_state_dict(state)
    assert real(resumed) == rest


def test_a_collate_fn_leaves_the_trainers_generator_alone():
    loader = infeed.distribute(
        Dataset.range(40).batch(8, collate_fn=lambda rows: torch.tensor(rows)[torch.randperm(8)])
    )
    expected = torch.rand(5, generator=torch.Generator().manual_seed(2)).tolist()
    torch.manual_seed(2)
    assert [torch.rand(1).item() for _ in loader] == expected


def test_two_random_maps_with_one_seed_are_independent():
    flipped = Dataset.range(400).random_map(lambda n, rng: {"flip": rng.integers(2)}, seed=0)
    both = flipped.shuffle(16, seed=0).random_map(lambda row, rng: {**row, "blur": rng.integers(2)}, seed=0)
    assert 140 < sum(row["flip"] == row["blur"] for row in both) < 260


def noise():
    for n in range(48):
        yield jitter(n)


def rare(row):
    return jitter(row) if row >= "n30" else row


DRAWING = {
    "map": lambda d: d.map(jitter),
    "late": lambda d: d.map(rare),
    "threads": lambda d: d.map(jitter, 3),
    "batched": lambda d: d.map(lambda rows: [jitter(row) for row in rows], batched=True),
    "stateful": lambda d: d.map(jitter, stateful=True),
    "filter": lambda d: d.filter(lambda _: random.random() < 0.7).map(jitter),
    "flat_map": lambda d: d.flat_map(lambda row: Dataset.from_tensors(jitter(row)).map(jitter)),
    "generator": lambda _: Dataset.from_generator(noise),
    "second branch": lambda d: d.concatenate(d.map(jitter)),
    "in place": lambda d: d.map(lambda row: (row, np.zeros(1))).map(added),
}


def added(row, total):
    total += 1
    return f"{rare(row)} {total}"


def drawn(name, seed=8, **how):
    torch.manual_seed(seed)
    return infeed.distribute(DRAWING[name](Dataset.from_tensor_slices(NAMES)).batch(6), **how)


@pytest.mark.parametrize("name", DRAWING)
def test_draws_repeat_and_resume_and_move_nothing(name):
    loader = drawn(name)
    before = generators.states()
    steps = iter(loader)
    first, state = real([next(steps), next(steps)]), steps.state_dict()
    rest, second_epoch = real(steps), real(loader)
    assert generators.states() == before
    assert len(set(first + rest)) == len(first + rest) and second_epoch != first + rest
    with block_sizes(5):
        assert real(drawn(name)) == first + rest != real(drawn(name, seed=9))
    (resumed := drawn(name, seed=9)).load_state_dict(state)
    assert (real(resumed), real(resumed)) == (rest, second_epoch)
    assert all(row.endswith("[1.]") for row in rest) or name != "in place"


def test_draws_do_not_depend_on_workers_or_executors():
    state, rows = (loader := drawn("map")).state_dict(), real(loader)
    shares = [drawn("threads", seed=index, num_workers=3, worker_index=index) for index in range(3)]
    shares.append(
        infeed.distribute(Dataset.from_tensor_slices(NAMES).map(jitter, 1, executor="processes").batch(6))
    )
    for share in shares:
        share.load_state_dict(state)
    assert real(shares.pop()) == rows
    assert sorted(row for share in shares for row in real(share)) == rows


def test_without_torchs_seed_they_follow_their_own_generator():
    def rows(seed):
        torch.seed()
        np.random.seed(seed)
        return list(Dataset.range(5).map(lambda _: np.random.rand()))

    assert rows(1) == rows(1) != rows(2)


def test_two_views_of_one_row_are_independent():
    view = Dataset.from_tensor_slices(NAMES).map(jitter)
    assert all(a != b for a, b in Dataset.zip(view, view))


def test_a_trainer_that_draws_does_not_make_a_pure_function_look_random():
    expected = torch.rand(300, generator=torch.Generator().manual_seed(2)).tolist()
    torch.manual_seed(2)
    with block_sizes(3):
        loader = infeed.distribute(Dataset.range(600).map(lambda n: time.sleep(1e-4) or n, 3).batch(2))
        assert [torch.rand(1).item() for _ in loader] == expected


def test_stages_with_equal_seeds_are_independent_on_a_path_and_aligned_in_a_zip():
    twice = [list(Dataset.range(2).shuffle(seed=seed).shuffle(seed=seed)) for seed in range(20)]
    assert [1, 0] in twice
    both = Dataset.zip(*(Dataset.range(50).shuffle(9, 0).shuffle(9, 0) for _ in range(2)))
    assert all(a == b for a, b in both)
    inner = Dataset.range(1).flat_map(lambda _: Dataset.range(9).random_map(lambda _, rng: rng.random(), 0))
    assert all(a != b for a, b in inner.random_map(lambda x, rng: (x, rng.random()), 0))


def test_a_pure_stage_beside_one_that_draws_moves_nothing_and_runs_once():
    calls = []

    def slow_jitter(row):
        time.sleep(1e-3)
        return jitter(row)

    def pure(row):
        calls.append(row)
        time.sleep(1e-3)
        return row

    names, before = Dataset.from_tensor_slices(NAMES), generators.states()
    with block_sizes(2):
        list(Dataset.zip(names.map(slow_jitter).prefetch(4), names.map(pure).prefetch(4)))
    assert generators.states() == before and calls == NAMES


def test_a_predicate_that_remembers_loses_no_row_to_a_trainer_that_draws():
    seen, inside, drawn = set(), threading.Event(), threading.Event()

    def is_new(row):
        if row == 3:
            inside.set()
            drawn.wait(30)
        return row not in seen and not seen.add(row)

    with block_sizes(1):
        rows = iter(Dataset.range(9).filter(is_new).prefetch(8))
        first = next(rows)
        assert inside.wait(30)
        random.random()
        drawn.set()
        assert [first, *rows] == list(range(9))


def test_a_generator_may_read_an_iterator_that_has_threads():
    names = iter(Dataset.from_tensor_slices(NAMES).map(jitter).prefetch(2))
    assert [row[:3] for row in Dataset.from_generator(lambda: (row for row in names))] == NAMES


def test_a_generator_may_wait_for_a_pipeline_on_another_thread():
    rows, waiting = queue.Queue(), threading.Event()

    def feed():
        waiting.wait(30)
        for row in [*Dataset.from_tensor_slices(NAMES).map(str.lower), None]:
            rows.put(row)

    (feeder := threading.Thread(target=feed)).start()
    assert list(Dataset.from_generator(lambda: waiting.set() or iter(rows.get, None))) == NAMES
    feeder.join()


def test_small_inner_datasets_give_the_same_rows_in_bulk_as_in_streams():
    def late(n):
        return 1 // int(n != 40) if n < 70 else random.random()

    def rows():
        torch.manual_seed(0)
        inner = lambda i: Dataset.range(i, i + 3).map(abs).map(late)  # noqa: E731
        return list(Dataset.range(90).interleave(inner, 4).ignore_errors(log_warning=False))

    before = (torch.manual_seed(0), generators.states())[1]
    bulk = rows()
    assert generators.states() == before and len(bulk) == 267
    with mock.patch.object(small, "is_small", lambda _: False):
        assert rows() == bulk


def test_every_kind_of_numpy_draw_shows_and_is_undone():
    np.random.seed(0)
    # The second normal number is the spare of the first.
    for draw in [np.random.rand, np.random.randn, np.random.randn, np.random.rand]:
        with generators.borrowed() as before:
            value = draw()
            assert generators.moved(before, generators.states()) == {"numpy"}
        assert draw() == value


@pytest.mark.parametrize("torch_seed", [5, 1 << 60])
def test_a_new_pipeline_follows_the_trainers_seed_while_another_has_seeded_a_row(torch_seed):
    def root_seeds():
        return [generators.RootSeed(name).seed for name in generators.NAMES]

    def meanwhile(_):
        torch.rand(1), random.random(), np.random.rand()
        with ThreadPoolExecutor(1) as trainer:
            return trainer.submit(root_seeds).result() == expected and root_seeds() != expected

    torch.manual_seed(torch_seed)
    expected = root_seeds()
    assert all(Dataset.range(3).map(meanwhile))
