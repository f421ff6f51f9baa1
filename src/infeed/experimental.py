"""The spellings of `tf.data.experimental`. Those that return a function are for `Dataset.apply`.

>>> from infeed import experimental
>>> [int(x) for x in Dataset.range(2).repeat(2).apply(experimental.unique())]
[0, 1]
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from infeed.block.spec import Spec
from infeed.dataset.dataset import Dataset
from infeed.options import AUTOTUNE, AutoShardPolicy, DistributeOptions
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY

__all__ = [
    "AUTOTUNE",
    "INFINITE_CARDINALITY",
    "UNKNOWN_CARDINALITY",
    "AutoShardPolicy",
    "Counter",
    "DistributeOptions",
    "RandomDataset",
    "assert_cardinality",
    "at",
    "bucket_by_sequence_length",
    "cardinality",
    "choose_from_datasets",
    "dense_to_ragged_batch",
    "enumerate_dataset",
    "from_list",
    "get_single_element",
    "get_structure",
    "group_by_window",
    "ignore_errors",
    "map_and_batch",
    "parallel_interleave",
    "rejection_resample",
    "sample_from_datasets",
    "scan",
    "shuffle_and_repeat",
    "take_while",
    "unbatch",
    "unique",
]

Transformation = Callable[[Dataset], Dataset]


def _for_apply(method: str) -> Callable[..., Transformation]:
    def transformation(*args: Any, **kwargs: Any) -> Transformation:
        return operator.methodcaller(method, *args, **kwargs)

    transformation.__doc__ = f"`Dataset.{method}`, for `apply`."
    return transformation


assert_cardinality = _for_apply("assert_cardinality")
bucket_by_sequence_length = _for_apply("bucket_by_sequence_length")
dense_to_ragged_batch = _for_apply("ragged_batch")
enumerate_dataset = _for_apply("enumerate")
group_by_window = _for_apply("group_by_window")
ignore_errors = _for_apply("ignore_errors")
rejection_resample = _for_apply("rejection_resample")
scan = _for_apply("scan")
take_while = _for_apply("take_while")
unbatch = _for_apply("unbatch")
unique = _for_apply("unique")

Counter = Dataset.counter
RandomDataset = Dataset.random
sample_from_datasets = Dataset.sample_from_datasets


def at(dataset: Dataset, index: int) -> Any:
    """`dataset[index]`. Files are indexed first, and a cache is filled."""
    return (dataset if dataset.plan.indexable else dataset.indexed())[index]


def cardinality(dataset: Dataset) -> int:
    """`dataset.cardinality()`."""
    return dataset.cardinality()


def choose_from_datasets(
    datasets: Iterable[Dataset], choice_dataset: Dataset, stop_on_empty_dataset: bool = False
) -> Dataset:
    """`Dataset.choose_from_datasets`, which here goes on by default when a dataset ends."""
    return Dataset.choose_from_datasets(datasets, choice_dataset, stop_on_empty_dataset)


def from_list(elements: Iterable[Any], name: str | None = None) -> Dataset:
    """A dataset of these elements."""
    return Dataset.from_sequence(list(elements), name=name)


def get_single_element(dataset: Dataset) -> Any:
    """`dataset.get_single_element()`."""
    return dataset.get_single_element()


def get_structure(dataset: Dataset) -> Spec:
    """`dataset.element_spec`."""
    return dataset.element_spec


def map_and_batch(
    map_func: Callable[..., Any],
    batch_size: int,
    num_parallel_batches: int | None = None,
    drop_remainder: bool = False,
    num_parallel_calls: int | None = None,
) -> Transformation:
    """`map` and then `batch`, for `apply`. Without `num_parallel_calls`, the map is tuned."""
    return lambda rows: rows.map(map_func, num_parallel_calls or AUTOTUNE).batch(batch_size, drop_remainder)


def parallel_interleave(
    map_func: Callable[..., Dataset],
    cycle_length: int,
    block_length: int = 1,
    sloppy: bool | None = False,
    buffer_output_elements: int | None = None,
    prefetch_input_elements: int | None = None,
) -> Transformation:
    """`interleave` with a thread for each open dataset, for `apply`. It sizes its own buffers.

    `sloppy=True` is `deterministic=False`, and None leaves that to the options.
    """
    deterministic = None if sloppy is None else not sloppy
    return lambda rows: rows.interleave(map_func, cycle_length, block_length, cycle_length, deterministic)


def shuffle_and_repeat(buffer_size: int, count: int | None = None, seed: int | None = None) -> Transformation:
    """`shuffle` and then `repeat`, for `apply`."""
    return lambda rows: rows.shuffle(buffer_size, seed).repeat(count)
