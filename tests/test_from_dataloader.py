"""`Dataset.from_dataloader`, against the DataLoader itself."""

import os

import numpy as np
import pytest
from helpers import restored

import infeed
from infeed import Dataset

torch = pytest.importorskip("torch")
data = torch.utils.data
ROWS = [(torch.full((2,), float(n)), {"n": n, "array": np.arange(2) + n}) for n in range(7)]


class Streamed(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Reversed(data.SequentialSampler):
    def __iter__(self):
        return reversed(range(7))


def numbers(batches):
    return [n for batch in batches for n in batch.tolist()]


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (ROWS, {"batch_size": 3}),
        (ROWS, {"batch_size": 3, "drop_last": True}),
        (ROWS, {"batch_size": None}),
        (ROWS, {"batch_size": 2, "collate_fn": lambda rows: torch.cat([row[0] for row in rows])}),
        (ROWS, {"batch_size": 2, "sampler": [5, 1, 1]}),
        (ROWS, {"batch_sampler": data.BatchSampler(data.SequentialSampler(range(5)), 2, True)}),
        (ROWS, {"batch_sampler": [[4, 0, 0], [6], (1, 2)]}),
        (data.Subset(ROWS, [3, 2, 1]), {"batch_sampler": ([2], [0, 1]), "collate_fn": lambda rows: rows[0][0]}),
        (Streamed(), {"batch_size": 3}),
        (Streamed(), {"batch_size": None, "collate_fn": lambda row: row[0] * 2}),
    ],
)
def test_the_same_batches(rows, options):
    loader = data.DataLoader(rows, **options)
    assert repr(list(Dataset.from_dataloader(loader))) == repr(list(loader))


@pytest.mark.parametrize(
    ("sampler", "rows"),
    [
        (data.RandomSampler(range(20)), [*range(20)]),
        (data.RandomSampler(range(20), num_samples=40), sorted([*range(20)] * 2)),
        (data.SubsetRandomSampler(range(1, 40, 2)), [*range(1, 40, 2)]),
    ],
)
def test_shuffling_samplers(sampler, rows):
    dataset = Dataset.from_dataloader(data.DataLoader(range(40), 4, sampler=sampler))
    first, second = numbers(dataset), numbers(dataset)
    assert first != second and sorted(first) == sorted(second) == rows


def test_samplers_with_replacement():
    weighted = data.WeightedRandomSampler([0, 1, 0, 1], 50)
    for sampler, rows in (weighted, {1, 3}), (data.RandomSampler(range(2), True, 50), {0, 1}):
        found = numbers(Dataset.from_dataloader(data.DataLoader(range(4), 8, sampler=sampler)))
        assert (len(found), set(found)) == (50, rows)


def test_a_generator_is_the_seed_and_the_result_resumes():
    def make(seed=1):
        generator = torch.Generator().manual_seed(seed)
        return Dataset.from_dataloader(data.DataLoader(range(20), 4, shuffle=True, generator=generator))

    iterator = iter(make())
    first = next(iterator).tolist()
    assert first + numbers(restored(make(), iterator.state_dict())) == numbers(make()) != numbers(make(2))


def test_workers_are_processes():
    class Process:
        def __len__(self):
            return 4

        def __getitem__(self, _):
            return os.getpid()

    found = numbers(Dataset.from_dataloader(data.DataLoader(Process(), 2, num_workers=1)))
    assert len(found) == 4 and os.getpid() not in found


def test_distribute_divides_its_batches():
    dataset = Dataset.from_dataloader(data.DataLoader(ROWS, 4))
    loader = infeed.distribute(dataset, "meta", num_workers=2, worker_index=1)
    assert [(step.batch[0].shape, step.batch[1]["n"].is_meta) for step in loader] == [((2, 2), True)] * 2


def test_listed_batches_are_divided_and_resume():
    dataset = Dataset.from_dataloader(data.DataLoader(range(9), batch_sampler=[[4, 0, 8, 1], [6], [2, 3]]))
    loaders = [infeed.distribute(dataset, num_workers=2, worker_index=index) for index in range(2)]
    steps = [numbers(each.batch[each.mask] for each in step) for step in zip(*loaders, strict=True)]
    assert steps == [[4, 0, 8, 1], [6], [2, 3]]
    next(iterator := iter(dataset))
    assert numbers(restored(dataset, iterator.state_dict())) == [6, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": Reversed(ROWS)}, "a Reversed cannot be translated"),
        ({"batch_sampler": iter([[0, 1]])}, "a list_iterator as the batch_sampler cannot be translated"),
        ({"sampler": data.WeightedRandomSampler([1, 1], 1, False)}, "Sampler without replacement"),
        ({"sampler": data.DistributedSampler(ROWS, 2, 0)}, "DistributedSampler.*twice"),
        ({"num_workers": 1, "worker_init_fn": print}, "worker_init_fn"),
    ],
)
def test_what_cannot_be_translated_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        Dataset.from_dataloader(data.DataLoader(ROWS, **options))
