"""Translating a torch DataLoader into a plan. `sources` is the `Dataset` class, which imports this module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from infeed.errors import import_extra


class _Converted:
    """A dataset whose items each go through a function, as under a DataLoader that does not batch."""

    def __init__(self, items: Any, convert: Callable[[Any], Any]) -> None:
        self._items, self._convert = items, convert

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: int) -> Any:
        return self._convert(self._items[index])

    def __iter__(self) -> Any:
        return map(self._convert, self._items)


def _batch(items: Any, collate: Callable[[Any], Any], indices: Any) -> Any:
    fetch = getattr(items, "__getitems__", None)
    return collate(fetch(indices) if fetch else [items[index] for index in indices])


def from_dataloader(sources: Any, loader: Any) -> Any:
    """The dataset of the loader's batches."""
    data = import_extra("torch.utils.data", "torch")
    if not isinstance(loader, data.DataLoader):
        raise TypeError(f"from_dataloader needs a torch DataLoader, not a {type(loader).__name__}")
    if loader.num_workers and loader.worker_init_fn:
        raise ValueError(
            "a worker_init_fn cannot be translated. infeed seeds the random generators itself; "
            "open anything else on first use, in the dataset"
        )
    batches = loader.batch_sampler
    read = sources.from_sequence
    if loader.num_workers:
        read = partial(read, num_parallel_calls=loader.num_workers, executor="processes")
    if type(batches) in (list, tuple):
        return read(_Converted(batches, partial(_batch, loader.dataset, loader.collate_fn)))
    if batches is not None and type(batches) is not data.BatchSampler:
        raise ValueError(
            f"a {type(batches).__name__} as the batch_sampler cannot be translated: "
            "if its batches are the same in every epoch, pass list(batch_sampler)"
        )
    items = loader.dataset if batches is not None else _Converted(loader.dataset, loader.collate_fn)
    if isinstance(loader.dataset, data.IterableDataset):
        rows = sources.from_iterable(items)
    else:
        rows = _sampled(data, read, items, loader.sampler if batches is None else batches.sampler)
    if batches is None:
        return rows
    return rows.batch(batches.batch_size, batches.drop_last, collate_fn=loader.collate_fn)


def _sampled(data: Any, read: Callable[[Any], Any], items: Any, sampler: Any) -> Any:
    """The rows in the sampler's order. A subclass may have any order, so only exact types count."""
    kind, generator = type(sampler), getattr(sampler, "generator", None)
    seed = None if generator is None else generator.initial_seed() % 2**63

    def first(count: int) -> Any:
        return read(items if count == len(items) else data.Subset(items, range(count)))

    if kind in (list, tuple, range):
        return read(data.Subset(items, sampler))
    if kind is data.SequentialSampler:
        return first(len(sampler))
    if kind is data.SubsetRandomSampler:
        return read(data.Subset(items, sampler.indices)).shuffle(seed=seed)
    if kind is data.WeightedRandomSampler and sampler.replacement:
        return first(len(sampler.weights)).sample(sampler.weights.numpy(), len(sampler), seed)
    if kind is data.RandomSampler:
        rows = first(len(sampler.data_source))
        if sampler.replacement:
            return rows.sample(np.ones(len(rows)), len(sampler), seed)
        rows = rows.shuffle(seed=seed)
        return rows if len(sampler) == len(rows) else rows.repeat().take(len(sampler))
    if kind is data.DistributedSampler:
        raise ValueError(
            "with a DistributedSampler, the rows would be sharded twice: leave it out, multiply the batch size "
            "by the number of ranks, and pass the dataset to distribute"
        )
    detail = " without replacement" if getattr(sampler, "replacement", None) is False else ""
    raise ValueError(
        f"a {type(sampler).__name__}{detail} cannot be translated: make a dataset of its indices, "
        "and map the torch dataset's __getitem__ over it"
    )
