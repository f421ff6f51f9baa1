"""Epochs, steps and states stay right under the loops and the functions that people write."""

import itertools
import os
import pickle
import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import eventually

import infeed
from infeed import AutoShardPolicy, Dataset, distribute

NAMES = [f"n{n:02}" for n in range(48)]


def real(steps):
    return [row for step in steps for row in step.batch[step.mask].tolist()]


def shuffled():
    return Dataset.from_tensor_slices(NAMES).shuffle(seed=0).batch(4)


def epoch(number):
    return [name for batch in shuffled().iterator(number) for name in batch]


def resumed(loader, dataset=None):
    (other := distribute(dataset or shuffled())).load_state_dict(loader.state_dict())
    return other


def test_a_new_loader_goes_on_with_its_workers_next_epoch():
    dataset = shuffled()
    for number in range(3):
        next(iter(dataset)), next(iter(distribute(dataset)))
        workers = [list(distribute(dataset, num_workers=2, worker_index=index)) for index in range(2)]
        assert real(itertools.chain(*zip(*workers, strict=True))) == epoch(number)
        assert real(distribute(dataset)) == epoch(number)


def test_a_new_loader_follows_a_loaded_state():
    loader, dataset = distribute(shuffled()), shuffled()
    loader.set_epoch(5, 2)
    assert real(resumed(loader, dataset)) + real(distribute(dataset)) == epoch(5)[8:] + epoch(6)


@pytest.mark.parametrize("keeps_peek", [False, True])
@pytest.mark.parametrize("done", [1, 5])
def test_a_peek_leaves_a_running_epochs_state_alone(done, keeps_peek):
    loader = distribute(shuffled())
    steps = iter(loader)
    real(itertools.islice(steps, done))
    state, peek = loader.state_dict(), iter(loader)
    assert loader.state_dict() == state
    next(peek)
    peek = keeps_peek and peek
    assert loader.state_dict() == state
    next(steps)
    assert real(resumed(loader)) == real(steps) == epoch(0)[4 * done + 4 :]
    assert real(resumed(loader)) == real(loader) == epoch(1)


def test_the_state_follows_the_epoch_after_a_break():
    loader = distribute(shuffled())
    steps = iter(loader)
    real(itertools.islice(steps, 3))
    steps = iter(loader)
    assert real(resumed(loader)) == epoch(1)
    next(steps)
    assert real(resumed(loader)) == epoch(1)[4:]
    next(steps)
    real(itertools.islice(loader, 2))
    assert real(resumed(loader)) == epoch(2)[8:]


SHORT_BATCHES = {
    "repeat": (lambda rows: rows.batch(6).repeat(4), 12),
    "padded": (lambda rows: rows.padded_batch(6).repeat(2).prefetch(1), 6),
    "concatenate": (lambda rows: rows.batch(6).concatenate(rows.take(13).batch(6)), 5),
    "shuffle": (lambda rows: rows.batch(6).repeat(3).shuffle(5, seed=0), 9),
    "map": (lambda rows: rows.batch(6).map(abs).repeat(2), 6),
    "rebatch": (lambda rows: rows.batch(8).rebatch(6).repeat(2), 6),
    "accumulation": (lambda rows: rows.batch(12, drop_remainder=True).rebatch(6), 2),
    "whole": (lambda rows: rows.batch(6, drop_remainder=True).repeat(3).take(7), 7),
}


@pytest.mark.parametrize("case", SHORT_BATCHES)
def test_drop_leaves_out_each_short_batch_and_goes_on(case):
    batched, length = SHORT_BATCHES[case]

    def loader():
        return distribute(batched(Dataset.range(20)), num_workers=2, worker_index=1, tail="drop")

    expected = [row for batch in batched(Dataset.range(20)) if len(batch) == 6 for row in batch[3:].tolist()]
    assert (real(loader()), len(loader()), len(expected)) == (expected, length, 3 * length)
    for done in range(length):
        steps, loaded, placed = iter(loader()), loader(), loader()
        real(itertools.islice(steps, done))
        loaded.load_state_dict(steps.state_dict())
        placed.set_epoch(0, done)
        assert real(loaded) == real(placed) == expected[3 * done :]


def test_drop_goes_on_where_a_worker_has_batches_of_its_own():
    by_hand = infeed.distribute_from_function(lambda *_: Dataset.range(5).batch(2).repeat(2), tail="drop")
    assert (real(by_hand), len(by_hand)) == ([0, 1, 2, 3] * 2, 4)
    options = infeed.Options()
    options.distribute.auto_shard_policy = AutoShardPolicy.OFF
    dataset = Dataset.range(5).batch(4).repeat(2).with_options(options)
    assert real(distribute(dataset, num_workers=2, worker_index=0, tail="drop")) == [0, 1, 2, 3] * 2


def test_drop_does_not_wait_for_ever_for_a_full_batch():
    with pytest.raises(ValueError, match="repeat the rows before batching"):
        next(iter(distribute(Dataset.range(3).batch(4).repeat(), tail="drop")))


@pytest.mark.parametrize(
    "collate",
    [
        np.array,
        lambda kept: {"x": torch.ones(len(kept), 3), "names": [str(n) for n in kept]},
        lambda kept: torch.utils.data.default_collate([(torch.ones(2), int(n)) for n in kept]),
    ],
)
def test_a_collate_fn_that_drops_rows_cannot_have_a_mask(collate):
    dataset = Dataset.range(8).batch(8, collate_fn=lambda rows: collate([n for n in rows if n % 4 != 1]))
    with pytest.raises(ValueError, match="collate_fn made a batch of 6 rows from 8"):
        list(distribute(dataset))
    assert len(list(distribute(dataset, tail="ragged").batches())) == 1


@pytest.mark.parametrize(
    "collate",
    [
        lambda rows: np.zeros((3, len(rows))),
        lambda rows: {"tokens": np.zeros((1, 5 * len(rows)))},
        lambda rows: tuple(zip(*[(np.zeros((3, 2)), {"boxes": np.zeros((3, 4))}) for _ in rows], strict=True)),
    ],
    ids=["time first", "joined", "a tuple for each field"],
)
def test_a_collate_fn_may_lay_its_rows_out_otherwise(collate):
    assert [step.count for step in distribute(Dataset.range(8).batch(8, collate_fn=collate))] == [8]


def test_a_mask_selects_text_on_a_replica_of_one_row():
    dataset = Dataset.from_tensor_slices(NAMES[:3]).batch(2)
    steps = list(distribute(dataset, "cpu", num_workers=2, worker_index=1))
    assert [step.batch[step.mask].tolist() for step in steps] == [["n01"], []]
    assert type(pickle.loads(pickle.dumps(steps[0].batch))) is type(steps[0].batch == "n01") is np.ndarray


READINGS = {
    "whole": lambda rows, index: rows,
    "loader": lambda rows, index: distribute(rows.batch(2)),
    "by rank only": lambda rows, index: rows.shard(2, 0),
    "shard": lambda rows, index: rows.shard(2, index),
    "by rank and worker": lambda rows, index: rows.shard(6, 4 + index),
    "by loader": lambda rows, index: distribute(rows.batch(2), num_workers=2, worker_index=index),
    "by hand": lambda rows, index: rows.skip(24 * index).take(24).shard(1, 0),
}


class Readings(torch.utils.data.IterableDataset):
    def __iter__(self):
        for name, read in READINGS.items():
            try:
                iter(read(Dataset.range(48), torch.utils.data.get_worker_info().id)).close()
            except ValueError as error:
                yield name, str(error)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [1, 2])
def test_dataloader_workers_must_be_told_apart(workers):
    refused = dict(torch.utils.data.DataLoader(Readings(), batch_size=None, num_workers=workers))
    assert set(refused) == ({"whole", "loader", "by rank only"} if workers > 1 else set())
    assert all("DataLoader's 2 workers" in text for text in refused.values())


def test_a_kept_error_keeps_no_thread(tmp_path):
    with infeed.TFRecordWriter(path := tmp_path / "cut.tfrecord") as writer:
        writer.write(bytes(9000))
    os.truncate(path, 5000)
    before, failures = set(threading.enumerate()), []
    for dataset in (
        infeed.TFRecordDataset(path).map(len, 2),
        Dataset.range(10**6).map(lambda n: 1 // int(n), 2),
    ):
        with pytest.raises((infeed.DataLossError, ZeroDivisionError)) as failure:
            list(dataset.prefetch(2))
        failures.append(failure.value)
    assert eventually(lambda: set(threading.enumerate()) <= before)


class Files:
    def __init__(self, names):
        self.names, self.texts = [f"{name}.txt" for name in names], [None] * len(names)

    def __len__(self):
        return len(self.names)

    def __getitem__(self, index):
        self.texts[index] = f"the text of {index}"
        return self.texts[index]


IN_MEMORY = {
    "text": lambda names: Dataset.from_tensor_slices({"path": names}),
    "numbers": lambda names: Dataset.from_tensor_slices(np.array([[int(name[1:])] * 300 for name in names])),
    "ragged": lambda names: Dataset.from_tensor_slices([[1] * int(name[1:]) + [2] for name in names]).map(len),
    "list": lambda names: Dataset.from_sequence([{"name": name} for name in names]),
    "iterable": Dataset.from_iterable,
    "dataset of files": lambda names: Dataset.from_sequence(Files(names)),
    "subset": lambda names: Dataset.from_sequence(
        torch.utils.data.Subset(NAMES, list(map(NAMES.index, names)))
    ),
}


@pytest.mark.parametrize("source", IN_MEMORY)
@pytest.mark.parametrize("reader", [iter, distribute])
def test_a_state_of_other_rows_is_refused(source, reader):
    saved, same, other = (reader(IN_MEMORY[source](names).batch(4)) for names in (NAMES, NAMES[:], NAMES[::-1]))
    next(iter(saved))
    same.load_state_dict(saved.state_dict())
    assert len(list(same)) == 11
    with pytest.raises(ValueError, match="the state is of other rows"):
        other.load_state_dict(saved.state_dict())


def test_paths_in_memory_may_move_together():
    saved, moved = (iter(Dataset.from_tensor_slices([f"/job{job}/{name}" for name in NAMES])) for job in (1, 2))
    next(saved)
    moved.load_state_dict(saved.state_dict())
    assert next(moved) == "/job2/n01"


class Wrapper:
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows


ONE_SHOT = {
    "bare": Dataset.from_iterable,
    "wrapped": lambda rows: Dataset.from_iterable(Wrapper(rows)),
    "captured": lambda rows: Dataset.from_generator(lambda: rows),
    "passed on": lambda rows: Dataset.from_generator(lambda: (row for row in rows)),
    "an argument": lambda rows: Dataset.from_generator(map, args=(str, rows)),
    "inner": lambda rows: Dataset.range(1).flat_map(lambda _: Dataset.from_generator(lambda: rows)),
}


@pytest.mark.parametrize("how", ONE_SHOT)
def test_a_second_epoch_of_a_one_shot_generator_is_an_error(how):
    dataset = ONE_SHOT[how](name for name in NAMES).ignore_errors()
    assert list(dataset) == NAMES
    with pytest.raises(ValueError, match="has been read already"):
        list(dataset)


def test_a_generator_that_a_peek_has_begun_is_an_error():
    dataset = ONE_SHOT["wrapped"](name for name in NAMES)
    next(iter(dataset))
    with pytest.raises(ValueError, match="has been read already"):
        list(dataset)


def test_repeating_fewer_files_than_an_interleave_opens_warns():
    files = Dataset.from_tensor_slices(NAMES[:4]).shuffle()
    with pytest.warns(UserWarning, match="put repeat after interleave") as caught:
        files.repeat().interleave(Dataset.from_tensors)
    assert caught[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        files.repeat().interleave(Dataset.from_tensors, 4)
        files.interleave(Dataset.from_tensors).repeat()


def test_a_list_that_fills_while_a_dataset_is_read_leaves_states_valid():
    rows = iter(Dataset.from_sequence(Files(NAMES)))
    list(rows)
    (fresh := iter(Dataset.from_sequence(Files(NAMES)))).load_state_dict(rows.state_dict())
    assert list(fresh) == []
