"""`Dataset`: its sources, and its operators gathered from their mixins."""

import builtins
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from infeed.block.spec import Spec, cast_exactly
from infeed.block.structure import flatten
from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.dataset.batching import BatchingOperators
from infeed.dataset.caching import CachingOperators
from infeed.dataset.grouping import GroupingOperators
from infeed.dataset.images import ImageOperators
from infeed.dataset.mapping import MappingOperators
from infeed.dataset.mixing import MixingOperators
from infeed.dataset.ordering import OrderingOperators
from infeed.dataset.parsing import ParsingOperators
from infeed.io.paths import PathLike, find_files
from infeed.ops.combine.zip import Zip
from infeed.ops.sources import tensor_slices
from infeed.ops.sources.generator import GeneratorSource
from infeed.ops.sources.iterable import IterableSource, Source
from infeed.ops.sources.range import Range
from infeed.ops.sources.sequence import SequenceSource


class Dataset(
    MappingOperators,
    OrderingOperators,
    GroupingOperators,
    BatchingOperators,
    MixingOperators,
    CachingOperators,
    ParsingOperators,
    ImageOperators,
):
    """An immutable description of a sequence of elements. Each `iter` runs its next epoch.

    Elements are tuples, named tuples and dicts around NumPy values, `bytes`, `str` and other objects.
    """

    @staticmethod
    def range(*args: int, output_type: Any = np.int64, name: str | None = None) -> "Dataset":
        """The numbers that Python's `range` gives for the same arguments.

        >>> [int(x) for x in Dataset.range(1, 6, 2)]
        [1, 3, 5]
        """
        values = builtins.range(*args)
        if values and not _fits(values, output_type):
            raise ValueError(f"{values} does not fit in {np.dtype(output_type)}")
        return Dataset._derive(Range(values=values, dtype=output_type, name=name))

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> "Dataset":
        """The rows along axis 0 of arrays, memory maps or lists, which may be ragged, in tuples and dicts.

        Arrays are not copied, so do not change them while the dataset is in use.

        >>> [(int(n), text) for n, text in Dataset.from_tensor_slices(([1, 2], ["a", "b"]))]
        [(1, 'a'), (2, 'b')]
        """
        return Dataset._derive(tensor_slices.slices_of(tensors, name))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> "Dataset":
        """A dataset with this one element.

        >>> list(Dataset.from_tensors([1, 2]))
        [array([1, 2])]
        """
        return Dataset._derive(tensor_slices.constant(tensors, name))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_signature: Spec | None = None,
        name: str | None = None,
        *,
        args: Iterable[Any] = (),
    ) -> "Dataset":
        """What `generator(*args)` yields. It is called for each epoch, and a restore replays it.

        >>> list(Dataset.from_generator(lambda: iter("ab")))
        ['a', 'b']
        """
        make = partial(checks.function("generator", generator), *args)
        return Dataset._derive(
            GeneratorSource(make=make, signature=checks.signature(output_signature), name=name)
        )

    @staticmethod
    def from_iterable(
        iterable: Iterable[Any], output_signature: Spec | None = None, name: str | None = None
    ) -> "Dataset":
        """The items of any iterable. A restore uses its `state_dict` if it has one, and otherwise replays it.

        >>> list(Dataset.from_iterable(["a", "b"]))
        ['a', 'b']
        """
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"from_iterable needs something to iterate over, not a {type(iterable).__name__}")
        return Dataset._derive(
            IterableSource(make=Source(iterable), signature=checks.signature(output_signature), name=name)
        )

    @staticmethod
    def from_sequence(
        sequence: Any,
        num_parallel_calls: int | None = None,
        name: str | None = None,
        *,
        executor: str | None = None,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """The items of anything with `__len__` and `__getitem__`, such as a torch or Hugging Face dataset.

        Only wanted items are read, through `__getitems__` where it exists, and in parallel as in `map`.

        >>> list(Dataset.from_sequence(["a", "b", "c"]).skip(1))
        ['b', 'c']
        """
        if not hasattr(sequence, "__len__") or not hasattr(sequence, "__getitem__"):
            raise TypeError(
                f"from_sequence needs __len__ and __getitem__, which a {type(sequence).__name__} lacks"
            )
        indices = Dataset._derive(Range(values=builtins.range(len(sequence)), source="from_sequence"))
        how = checks.execution(num_parallel_calls, None, executor)
        return indices._then(
            SequenceSource, function=sequence, signature=checks.signature(output_signature), **how, name=name
        )

    @staticmethod
    def list_files(
        file_pattern: PathLike | Iterable[PathLike],
        shuffle: bool | None = True,
        seed: int | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """The paths or URLs that match, as `str`: sorted, each once, and then shuffled anew for each epoch.

        A pattern that matches nothing is an error.
        """
        files = Dataset._derive(tensor_slices.file_list(sorted(set(find_files(file_pattern))), name))
        return files.shuffle(seed=seed) if shuffle or shuffle is None else files

    @staticmethod
    def zip(*args: Any, datasets: Any = None, name: str | None = None) -> "Dataset":
        """The rows of several datasets side by side, nested as they are, until the shortest ends.

        >>> [(int(a), int(b)) for a, b in Dataset.zip(Dataset.range(2), Dataset.range(5, 9))]
        [(0, 5), (1, 6)]
        """
        if args and datasets is not None:
            raise TypeError("zip takes its datasets as arguments or as datasets=, not both")
        structure, inputs = flatten(datasets if not args else args[0] if len(args) == 1 else args)
        if not inputs or not all(isinstance(each, DatasetBase) for each in inputs):
            raise TypeError(f"zip needs datasets, which may be nested in tuples and dicts, not {inputs!r}")
        return Dataset._derive(
            Zip(inputs=tuple(each.plan for each in inputs), structure=structure, name=name), inputs
        )


def _fits(values: range, dtype: Any) -> bool:
    ends = values[0], values[-1]
    if max(abs(ends[0]), abs(ends[1]), abs(ends[1] - ends[0]) + 1) >= 2**63:
        return False
    return dtype is np.int64 or cast_exactly(np.array(ends), np.dtype(dtype), round_floats=False) is not None


DatasetBase._result_type = Dataset
