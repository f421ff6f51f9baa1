"""`Dataset`: its sources, and the operators that order, select and combine rows. It inherits the others."""

import builtins
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any

import numpy as np

from infeed.block.copying import copy_of
from infeed.block.spec import Spec, common_spec
from infeed.block.structure import flatten
from infeed.dataset import checks, dataloader, indexing
from infeed.dataset.base import validated, with_signature
from infeed.dataset.batching import Batching
from infeed.dataset.decoding import Decoding
from infeed.dataset.row_functions import RowFunctions
from infeed.execution.execution import element_spec
from infeed.execution.iterator import DatasetIterator
from infeed.execution.pipeline import EpochCounter, Pipeline
from infeed.io.paths import PathLike, find_files
from infeed.io.urls import is_url
from infeed.ops.cache.node import Cache
from infeed.ops.combine.choose import Choose, choice_weights
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.combine.sample import Sample, checked_weights
from infeed.ops.combine.sample_by_size import SampleBySize
from infeed.ops.combine.zip import Zip
from infeed.ops.interleave.node import DEFAULT_CYCLE_LENGTH, FlatMap, Interleave
from infeed.ops.prefetch import Prefetch
from infeed.ops.select.assert_cardinality import AssertCardinality
from infeed.ops.select.by_index import Draw, Slice
from infeed.ops.select.counting import Enumerate, Shard, Skip, Take, unseeded_order
from infeed.ops.shuffle.node import Shuffle
from infeed.ops.sources import tensor_slices
from infeed.ops.sources.endless import Counter, Random
from infeed.ops.sources.generator import GeneratorSource
from infeed.ops.sources.iterable import IterableSource
from infeed.ops.sources.output_types import generator_signature
from infeed.ops.sources.range import Range
from infeed.ops.sources.sequence import SequenceSource, by_position
from infeed.ops.sources.tensor_slices import listed_paths
from infeed.ops.split import split
from infeed.ops.window.by_key import GroupByWindow
from infeed.ops.window.flat_map import flat_mapped_windows
from infeed.ops.window.interleaved import WindowDatasets
from infeed.ops.window.sliding import Window
from infeed.options import AUTOTUNE, Options
from infeed.plan.node import INFINITE_CARDINALITY, UNKNOWN_CARDINALITY, Node
from infeed.plan.specs import static_spec
from infeed.plan.storage import checked_storage
from infeed.planner.describe import before_and_after
from infeed.planner.physical import for_iterator
from infeed.planner.traversal import run_of, stacked
from infeed.runtime.executors.idle_workers import IdleWorkers
from infeed.runtime.generators import NAMES

_NO_OPTIONS = Options().freeze()


class Dataset(RowFunctions["Dataset"], Batching["Dataset"], Decoding["Dataset"]):
    """An immutable description of a sequence of elements. Each `iter` runs its next epoch.

    Elements are tuples, named tuples and dicts around NumPy values, `bytes`, `str` and other objects.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    def _then(self, node: Callable[..., Node], *, random: bool = False, **fields: Any) -> "Dataset":
        return derived(node(inputs=(self.plan,), **fields), [self], random=random)

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self.pipeline)

    def iterator(self, epoch: int | None = None) -> DatasetIterator:
        """Start the given epoch, or the next one as `iter` does."""
        return DatasetIterator(self.pipeline, None if epoch is None else checks.integer("epoch", epoch, 0))

    def as_numpy_iterator(self) -> DatasetIterator:
        """As `iter`, with lists of numbers and tensors as NumPy arrays, and mappings as dicts."""
        return DatasetIterator(self.pipeline, numpy=True)

    @cached_property
    def element_spec(self) -> Spec:
        """A `TensorSpec` for each leaf. Past a function without `output_signature`, one row is probed."""
        return element_spec(self.pipeline)

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        return self.plan.cardinality

    def __len__(self) -> int:
        length = self.cardinality()
        if length < 0:
            raise TypeError(
                f"the dataset's length is {'infinite' if length == INFINITE_CARDINALITY else 'unknown'}"
            )
        return length

    def __getitem__(self, key: int | slice) -> Any:
        """A row of epoch 0, or for a slice a dataset. Files need `indexed()` first.

        >>> [int(x) for x in Dataset.range(9)[2:5]], int(Dataset.range(9)[-1])
        ([2, 3, 4], 8)
        """
        if not self.plan.indexable:
            raise indexing.subscript_error(self.pipeline)
        rows = builtins.range(len(self))
        if isinstance(key, slice):
            return self._then(Slice, rows=rows[key])
        if not -len(rows) <= checks.integer("an index", key) < len(rows):
            raise IndexError(f"there is no row {key} in a dataset of {len(rows)} rows")
        return indexing.row_at(self.pipeline, rows[key])

    def __bool__(self) -> bool:
        return True

    def __deepcopy__(self, memo: Any) -> "Dataset":
        return self

    def __repr__(self) -> str:
        return f"<infeed.Dataset {' > '.join(node.label for node in self.plan.walk())}>"

    def explain(self) -> str:
        """The plan as it was written, and as it runs after rewriting."""
        return before_and_after((analysis := self.pipeline.analysis()).plan, for_iterator(analysis))

    def options(self) -> Options:
        """The merged options, read-only."""
        return self.pipeline.options

    def with_options(self, options: Options, name: str | None = None) -> "Dataset":
        """Set options for the whole pipeline. A field that is set again later wins."""
        if not isinstance(options, Options):
            raise TypeError(f"with_options needs an infeed.Options, not a {type(options).__name__}")
        return Dataset(self.pipeline._replace(options=self.options().merge(options).freeze()))

    def apply(self, transformation_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        """`transformation_func(self)`, to keep a chain of calls readable."""
        result = transformation_func(Dataset(self.pipeline))
        if not isinstance(result, Dataset):
            raise TypeError(f"the function given to apply must return a Dataset, not a {type(result).__name__}")
        return result

    @staticmethod
    def range(*args: int, output_type: Any = np.int64, name: str | None = None) -> "Dataset":
        """The numbers that Python's `range` gives for the same arguments.

        >>> [int(x) for x in Dataset.range(1, 6, 2)]
        [1, 3, 5]
        """
        values = builtins.range(*args)
        if values and not checks.range_fits(values, output_type):
            raise ValueError(f"{values} does not fit in {np.dtype(output_type)}")
        return derived(Range(values=values, dtype=output_type, name=name))

    @staticmethod
    def counter(start: float = 0, step: float = 1, dtype: Any = np.int64, name: str | None = None) -> "Dataset":
        """Count from `start` in steps of `step`, without end.

        >>> [int(x) for x in Dataset.counter(10, -3).take(3)]
        [10, 7, 4]
        """
        first, stride = checks.numbers_of(dtype, start=start, step=step)
        return derived(Counter(start=first, step=stride, dtype=dtype, name=name))

    @staticmethod
    def random(
        seed: int | None = None, rerandomize_each_iteration: bool | None = None, name: str | None = None
    ) -> "Dataset":
        """Random int64 values from 0 to 2**32 - 1, without end.

        Every epoch gives the same values, unless `rerandomize_each_iteration` is true.

        >>> draws = Dataset.random(seed=4).take(3)
        >>> list(draws) == list(draws)
        True
        """
        rerandomize = bool(rerandomize_each_iteration)
        return derived(Random(seed=checks.seed(seed), rerandomize=rerandomize, name=name), random=rerandomize)

    @staticmethod
    def from_tensor_slices(tensors: Any, name: str | None = None) -> "Dataset":
        """The rows along axis 0 of arrays, memory maps or lists, which may be ragged, in tuples and dicts.

        Arrays are not copied, so do not change them while the dataset is in use. A field that is None is None
        in every row.

        >>> [(int(n), text) for n, text in Dataset.from_tensor_slices(([1, 2], ["a", "b"]))]
        [(1, 'a'), (2, 'b')]
        """
        return derived(tensor_slices.slices_of(tensors, name))

    @staticmethod
    def from_tensors(tensors: Any, name: str | None = None) -> "Dataset":
        """A dataset with this one element.

        >>> list(Dataset.from_tensors([1, 2]))
        [array([1, 2])]
        """
        return derived(tensor_slices.constant(tensors, name))

    @staticmethod
    def from_generator(
        generator: Callable[..., Iterable[Any]],
        output_types: Any = None,
        output_shapes: Any = None,
        args: Iterable[Any] | None = None,
        output_signature: Spec | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """What `generator(*args)` yields. It is called for each epoch, and a restore replays it.

        The rows are cast to `output_signature`, or to the dtypes in `output_types` and, if they are given,
        the shapes in `output_shapes`. `output_types` may also be a signature.

        >>> list(Dataset.from_generator(lambda: iter("ab")))
        ['a', 'b']
        """
        make = partial(checks.function("generator", generator), *(() if args is None else args))
        signature = generator_signature(output_types, output_shapes, output_signature)
        return derived(GeneratorSource(make=make, signature=signature, name=name))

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
        return derived(IterableSource(make=iterable, signature=checks.signature(output_signature), name=name))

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

        Only wanted items are read, through `__getitems__` where it exists. pandas objects are read by position.
        The length must not change. `num_parallel_calls` counts worker processes, each of which makes one call
        at a time, unless `executor` is "threads".

        >>> list(Dataset.from_sequence(["a", "b", "c"]).skip(1))
        ['b', 'c']
        """
        if not hasattr(sequence, "__len__") or not hasattr(sequence, "__getitem__"):
            raise TypeError(
                f"from_sequence needs __len__ and __getitem__, which a {type(sequence).__name__} lacks"
            )
        indices = derived(Range(values=builtins.range(len(sequence)), source="from_sequence"))
        how = checks.execution(num_parallel_calls, None, executor)
        return indices._then(
            SequenceSource,
            function=by_position(sequence),
            length=len(sequence),
            signature=checks.signature(output_signature),
            **how,
            name=name,
        )

    @staticmethod
    def from_dataloader(loader: Any) -> "Dataset":
        """The batches of a torch `DataLoader`, from its dataset, sampler, batch size, workers and `collate_fn`.

        A random sampler gives other orders than torch's, seeded by its `generator` if it has one. A sampler
        that cannot be translated is a `ValueError`. Under `distribute`, the batch size is the global one.

        >>> from torch.utils.data import DataLoader
        >>> [batch.tolist() for batch in Dataset.from_dataloader(DataLoader(range(3), batch_size=2))]
        [[0, 1], [2]]
        """
        translated: Dataset = dataloader.from_dataloader(Dataset, loader)
        return translated

    @staticmethod
    def list_files(
        file_pattern: PathLike | Iterable[PathLike],
        shuffle: bool | None = True,
        seed: int | None = None,
        name: str | None = None,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """The paths or URLs that match, as `str`: sorted, each once, and then shuffled anew for each epoch.

        A pattern that matches nothing is an error. `storage_options` goes to fsspec, and on to the readers
        that `interleave` or `flat_map` opens on these URLs.
        """
        found = find_files(file_pattern, checked_storage(storage_options))
        files = derived(tensor_slices.file_list(sorted(set(found)), name))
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
        if not inputs or not all(isinstance(each, Dataset) for each in inputs):
            raise TypeError(f"zip needs datasets, which may be nested in tuples and dicts, not {inputs!r}")
        return derived(Zip(inputs=tuple(each.plan for each in inputs), structure=structure, name=name), inputs)

    @staticmethod
    def sample_from_datasets(
        datasets: "Iterable[Dataset] | Mapping[Any, Dataset]",
        weights: "Iterable[float] | Mapping[Any, float] | Dataset | None" = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = True,
        name: str | None = None,
        *,
        size_fn: Callable[..., Any] | None = None,
    ) -> "Dataset":
        """Draw each row from one of `datasets`, with chances in proportion to `weights`, by default equal.

        Each dataset keeps its order. When one ends, the others go on, unless `stop_on_empty_dataset`.
        `weights` may be a dataset with a vector for each draw, and then the mixture ends with it.
        `datasets` and `weights` may be dicts with the same keys.
        With `size_fn`, which gives a row's number of tokens, the weights are shares of tokens, not of rows.

        >>> mixed = Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(10, 13)], [1, 3], seed=0)
        >>> sorted(int(x) for x in mixed)
        [0, 1, 10, 11, 12]
        """
        keys, unused = list(map(str, datasets)) if isinstance(datasets, Mapping) else [], list[Node]()
        datasets, weights = checks.paired(datasets, weights)
        inputs = _alike("sample_from_datasets", datasets)
        shares = None
        if isinstance(weights, Dataset):
            inputs.append(weights.map(partial(checked_weights, len(inputs)), batched=True))
        else:
            (given,) = checked_weights(len(inputs), [[1] * len(inputs) if weights is None else list(weights)])
            if not given.any():
                return inputs[0].take(0, name)
            unused = [each.plan for each, weight in zip(inputs, given, strict=True) if not weight]
            keys = keys and [keys[number] for number in (given == 0).argsort(kind="stable")]
            inputs = [each for each, weight in zip(inputs, given, strict=True) if weight]
            shares = tuple(given[given > 0].tolist())
        rerandomize = rerandomize_each_iteration is None or bool(rerandomize_each_iteration)
        node: Callable[..., Node] = Sample
        if size_fn is not None:
            if shares is None:
                raise ValueError("size_fn needs fixed weights, not a dataset of them")
            node = partial(SampleBySize, function=checks.function("size_fn", size_fn))
        plan = node(
            inputs=tuple(each.plan for each in inputs),
            weights=shares,
            seed=checks.seed(seed),
            stop_on_empty=bool(stop_on_empty_dataset),
            rerandomize=rerandomize,
            unused=tuple(unused),
            keys=tuple(keys),
            name=name,
        )
        return derived(plan, inputs, random=rerandomize)

    @staticmethod
    def choose_from_datasets(
        datasets: Iterable["Dataset"],
        choice_dataset: "Dataset",
        stop_on_empty_dataset: bool = True,
        name: str | None = None,
    ) -> "Dataset":
        """For each number in `choice_dataset`, take the next row of the dataset with that number.

        Choosing a dataset that has ended ends the result, or gives no row if `stop_on_empty_dataset` is false.

        >>> both = [Dataset.range(3), Dataset.range(10, 13)]
        >>> [int(x) for x in Dataset.choose_from_datasets(both, Dataset.from_tensor_slices([1, 1, 0]))]
        [10, 11, 0]
        """
        inputs = _alike("choose_from_datasets", datasets)
        if not isinstance(choice_dataset, Dataset):
            raise TypeError(f"choice_dataset must be a Dataset, not a {type(choice_dataset).__name__}")
        inputs.append(choice_dataset.map(partial(choice_weights, len(inputs)), batched=True))
        plans = tuple(each.plan for each in inputs)
        return derived(Choose(inputs=plans, stop_on_empty=bool(stop_on_empty_dataset), name=name), inputs)

    def reduce(
        self, initial_state: Any, reduce_func: Callable[[Any, Any], Any], name: str | None = None
    ) -> Any:
        """Run an epoch, replace the state with `reduce_func(state, row)` for each row, and return the last.

        >>> int(Dataset.range(5).reduce(0, lambda total, x: total + x))
        10
        """
        with iter(self) as rows:
            return reduce(checks.function("reduce_func", reduce_func), rows, copy_of(initial_state))

    def get_single_element(self, name: str | None = None) -> Any:
        """Return the dataset's only element. It is a `ValueError` if there is none, or more than one.

        >>> Dataset.range(3).batch(3).get_single_element()
        array([0, 1, 2])
        """
        with iter(self) as rows:
            found = list(islice(rows, 2))
        if len(found) != 1:
            raise ValueError(f"the dataset has {'more than one element' if found else 'no element'}")
        return found[0]

    def window(
        self,
        size: int,
        shift: int | None = None,
        stride: int = 1,
        drop_remainder: bool = False,
        name: str | None = None,
    ) -> "Dataset":
        """Windows of `size` rows that are `stride` apart. One begins every `shift` rows, by default `size`.

        A window is a dataset. If the rows are tuples or dicts, it is a tuple or dict with a dataset for each
        field. `drop_remainder` drops the last windows if they are short. For arrays, see `batch(size, shift=)`.

        >>> windows = Dataset.range(4).window(3, shift=1, drop_remainder=True)
        >>> [batch.tolist() for batch in windows.flat_map(lambda window: window.batch(3))]
        [[0, 1, 2], [1, 2, 3]]
        """
        return self._then(
            Window,
            size=checks.integer("size", size, 1),
            shift=checks.integer("shift", size if shift is None else shift, 1),
            stride=checks.integer("stride", stride, 1),
            drop_remainder=bool(drop_remainder),
            wrap=_Window,
            static=static_spec(self.plan),
            name=name,
        )

    def group_by_window(
        self,
        key_func: Callable[..., Any],
        reduce_func: Callable[[Any, "Dataset"], "Dataset"],
        window_size: int | None = None,
        window_size_func: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> "Dataset":
        """Gather rows by the integer from `key_func`, and read `reduce_func(key, window)` for each window.

        A window is a dataset of `window_size`, or `window_size_func(key)`, rows with one key. It goes out when
        it is full. At the end, the rest go in the order of their keys.

        >>> grouped = Dataset.range(5).group_by_window(lambda x: x % 2, lambda _, rows: rows.batch(2), 2)
        >>> [batch.tolist() for batch in grouped]
        [[0, 2], [1, 3], [4]]
        """
        if (window_size is None) == (window_size_func is None):
            raise ValueError("group_by_window needs either window_size or window_size_func")
        return self._then(
            GroupByWindow,
            key_function=checks.function("key_func", key_func),
            function=checks.function("reduce_func", reduce_func),
            size=checks.function("window_size_func", window_size_func)
            if window_size is None
            else checks.integer("window_size", window_size, 1),
            wrap=_Window,
            static=static_spec(self.plan),
            name=name,
        )

    def interleave(
        self,
        map_func: Callable[..., "Dataset"],
        cycle_length: int | None = None,
        block_length: int | None = 1,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        other_arguments: Iterable[Any] = (),
        executor: str | None = None,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """Turn each row into a dataset, and take `block_length` rows in turn from `cycle_length` of those.

        The order is tf.data's at any parallelism; `cycle_length` is 16 by default. With `deterministic=False`
        a stalled dataset holds up no other. `other_arguments` follow the row's in each call.

        >>> [int(x) for x in Dataset.range(2).interleave(lambda i: Dataset.range(10 * i, 10 * i + 2))]
        [0, 10, 1, 11]
        """
        cycle = AUTOTUNE if cycle_length is None else checks.tunable("cycle_length", cycle_length)
        if cycle > checks.MOST_PARTS and self.cardinality() >= 0:
            # Slots beyond the number of inputs stay empty.
            cycle = max(self.cardinality(), 1)
        checks.integer("cycle_length", cycle, most=checks.MOST_PARTS)
        checks.warn_of_repeated_files(self.plan, DEFAULT_CYCLE_LENGTH if cycle == AUTOTUNE else cycle)
        merged = self._then(
            Interleave,
            function=checks.function("map_func", map_func),
            cycle_length=DEFAULT_CYCLE_LENGTH if cycle == AUTOTUNE else cycle,
            block_length=1 if block_length is None else checks.integer("block_length", block_length, 1),
            other_arguments=tuple(other_arguments),
            listed=listed_paths(self.plan),
            fetcher=WindowDatasets,
            **checks.execution(num_parallel_calls, deterministic, executor),
            name=name,
        )
        return with_signature(merged, output_signature)

    def flat_map(
        self,
        map_func: Callable[..., "Dataset"],
        name: str | None = None,
        *,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """Turn each row into a dataset, and read those one after another.

        >>> [int(x) for x in Dataset.range(4).flat_map(Dataset.range)]
        [0, 0, 1, 0, 1, 2]
        """
        function = checks.function("map_func", map_func)
        plan = flat_mapped_windows(self.plan, function, name) or FlatMap(
            inputs=(self.plan,),
            function=function,
            listed=listed_paths(self.plan),
            fetcher=WindowDatasets,
            name=name,
        )
        return with_signature(derived(plan, [self]), output_signature)

    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> "Dataset":
        """Shuffle through a sliding buffer of `buffer_size` rows, or fully if it is None.

        A full shuffle works on arrays, sequences, files and caches. This call builds the files' indexes, or
        fills the cache, and the order is then a true permutation. Parquet, CSV, compressed and remote files
        have no index: many pieces of them are read at once, and mixed in a buffer.

        >>> sorted(int(x) for x in Dataset.range(4).shuffle(seed=0))
        [0, 1, 2, 3]
        """
        if buffer_size == UNKNOWN_CARDINALITY:
            # tf.data's spelling of a full shuffle, `shuffle(ds.cardinality())`, holds every row.
            buffer_size = 1 << 62
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        shuffle = partial(Shuffle, seed=checks.seed(seed), reshuffle=reshuffle, name=name)
        if buffer_size is None:
            return derived(indexing.shuffled(self.pipeline, shuffle), [self], random=reshuffle)
        return self._then(shuffle, buffer_size=checks.integer("buffer_size", buffer_size, 1), random=reshuffle)

    def indexed(self) -> "Dataset":
        """The same rows in the same order, with `len` and `[]`. It indexes the files, or fills a cache.

        >>> odd = Dataset.range(9).filter(lambda x: x % 2).cache().indexed()
        >>> len(odd), int(odd[-1])
        (4, 7)
        """
        return Dataset(self.pipeline._replace(plan=indexing.indexed(self.pipeline, "indexed()")))

    def sample(
        self, weights: Any, count: int | None = None, seed: int | None = None, name: str | None = None
    ) -> "Dataset":
        """Draw `count` rows with replacement, anew in each epoch, with chances in proportion to `weights`.

        There is a weight for each row, and `count` is by default their number. Files are indexed first.

        >>> [int(x) for x in Dataset.range(3).sample([0, 1, 0], 2)]
        [1, 1]
        """
        # Maps run after the draw, so that a random one treats each copy of a row differently.
        rows, maps = run_of(indexing.indexed(self.pipeline, "sample()"), lambda node: node.is_pure_map)
        draw = Draw(
            inputs=(rows,),
            sums=checks.row_weights(weights, rows.cardinality).cumsum(),
            count=rows.cardinality if count is None else checks.integer("count", count, 0),
            seed=checks.seed(seed),
            name=name,
        )
        return derived(stacked(draw, maps), [self], random=True)

    def take(self, count: int, name: str | None = None) -> "Dataset":
        """The first `count` rows, or all if it is -1.

        >>> [int(x) for x in Dataset.range(9).take(2)]
        [0, 1]
        """
        count = checks.integer("count", count, -1)
        return Dataset(self.pipeline) if count == -1 else self._then(Take, count=count, name=name)

    def skip(self, count: int, name: str | None = None) -> "Dataset":
        """The rows after the first `count`, or none if it is -1.

        >>> [int(x) for x in Dataset.range(4).skip(2)]
        [2, 3]
        """
        count = checks.integer("count", count, -1)
        return self.take(0, name) if count == -1 else self._then(Skip, count=count, name=name)

    def split(self, fractions: Iterable[float] | Mapping[Any, float], seed: int = 0) -> Any:
        """Divide the rows at random into a list of datasets, the same in every epoch, process and run.

        `fractions` add up to 1; a dict of them gives a dict of datasets. Where rows can be read by index, the
        sizes are exact and may be numbers of rows instead. Otherwise each row goes by a hash of its origin.

        >>> train, test = Dataset.range(10).shuffle().split([0.8, 0.2])
        >>> len(train), len(test), set(train) & set(test)
        (8, 2, set())
        """
        plans = split(self.plan, checks.fractions(fractions), checks.integer("seed", seed))
        parts = []
        for index, plan in builtins.enumerate(plans):
            pipeline = derived(plan, [self]).pipeline
            counters = tuple(counter.of_split(len(plans), index) for counter in pipeline.counters)
            parts.append(Dataset(pipeline._replace(counters=counters)))
        return dict(builtins.zip(fractions, parts, strict=True)) if isinstance(fractions, Mapping) else parts

    def repeat(self, count: int | None = None, name: str | None = None) -> "Dataset":
        """`count` passes over the rows, or endless ones if it is None or -1. Each is shuffled anew.

        >>> [int(x) for x in Dataset.range(2).repeat(2)]
        [0, 1, 0, 1]
        """
        passes = -1 if count is None else checks.integer("count", count, -1)
        return self._then(Repeat, count=None if passes == -1 else passes, name=name)

    def shard(self, num_shards: int, index: int, name: str | None = None) -> "Dataset":
        """Every `num_shards`-th row, from row `index`. The shards are an exact partition, or this raises.

        >>> [int(x) for x in Dataset.range(6).shard(3, 1)]
        [1, 4]
        """
        shards, shard = checks.integer("num_shards", num_shards, 1), checks.integer("index", index, 0)
        if shard >= shards:
            raise ValueError(f"index must be below num_shards, {shards}, not {shard}")
        if shards > 1 and (culprit := unseeded_order(self.plan)):
            raise ValueError(
                f"shard comes after an unseeded {culprit.label}, so the shards would lose and repeat rows: "
                "give it a seed (list_files shuffles too), or let infeed.distribute do the sharding"
            )
        pipeline = self._then(Shard, shards=shards, shard=shard, name=name).pipeline
        counters = tuple(counter.of_shard(shards, shard) for counter in pipeline.counters)
        return Dataset(pipeline._replace(counters=counters))

    def enumerate(self, start: int = 0, name: str | None = None) -> "Dataset":
        """Pairs of a count and a row.

        >>> [(int(i), text) for i, text in Dataset.from_tensor_slices(["a", "b"]).enumerate(1)]
        [(1, 'a'), (2, 'b')]
        """
        return self._then(Enumerate, start=checks.integer("start", start), name=name)

    def assert_cardinality(self, expected_cardinality: int, name: str | None = None) -> "Dataset":
        """Declare the number of rows, so that `len` works. Another number is a `ValueError` when it shows.

        >>> len(Dataset.range(6).filter(lambda x: x % 2).assert_cardinality(3))
        3
        """
        count = checks.integer("expected_cardinality", expected_cardinality, INFINITE_CARDINALITY)
        if count == self.cardinality():
            return Dataset(self.pipeline)
        return self._then(AssertCardinality, count=count, name=name)

    def concatenate(self, dataset: "Dataset", name: str | None = None) -> "Dataset":
        """These rows, and then those of `dataset`.

        >>> [int(x) for x in Dataset.range(2).concatenate(Dataset.range(1))]
        [0, 1, 0]
        """
        if not isinstance(dataset, Dataset):
            raise TypeError(f"concatenate needs a Dataset, not a {type(dataset).__name__}")
        return validated(derived(Concatenate(inputs=(self.plan, dataset.plan), name=name), [self, dataset]))

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> "Dataset":
        """Make rows on another thread, at least `buffer_size` ahead, within the memory budget.

        >>> [int(x) for x in Dataset.range(2).prefetch(AUTOTUNE)]
        [0, 1]
        """
        size = AUTOTUNE if buffer_size is None else checks.integer("buffer_size", buffer_size, AUTOTUNE)
        return self._then(Prefetch, buffer_size=size, name=name) if size else Dataset(self.pipeline)

    def cache(
        self, filename: PathLike = "", name: str | None = None, *, version: str | None = None
    ) -> "Dataset":
        """Keep the rows of the first whole pass without errors, and give them from then on.

        The rows are always those of epoch 0, so shuffle and augment after the cache. With a `filename`
        they go to `<filename>.<digest>.infeed`, which other processes use too. The digest covers the
        operators, the files, the data in memory, and the functions with all that they refer to, so a
        changed pipeline gets a new file. A `version` stands in for the functions and the data in memory.

        >>> squares = Dataset.range(3).map(lambda x: x * x).cache()
        >>> [int(x) for x in squares.repeat(2)]
        [0, 1, 4, 0, 1, 4]
        """
        path = os.fsdecode(filename)
        if version is not None and not isinstance(version, str):
            raise TypeError(f"version must be a str, not {version!r}")
        if not path:
            if version is not None:
                raise ValueError("version tells cache files apart, and there is no filename")
            return self._then(Cache, name=name)
        if is_url(path):
            raise ValueError("a cache needs a local path, or a mounted one, not a URL")
        from infeed.dataset.fingerprint import fingerprints

        # The file outlives this process, so unseeded operators must give the same rows in the next.
        self.pipeline.adopt(self.pipeline.fixed_seeds()[: -len(NAMES)])
        path = os.path.expanduser(path)
        prefix = os.path.abspath(os.path.join(path, "cache") if path.endswith(os.sep) else path)
        return self._then(Cache, location=(prefix, fingerprints(self.plan, version)), filename=path, name=name)


class _Window(Dataset):
    """The rows of one window. Windows are many, so each makes its plan only when it is used."""

    def __init__(self, make_plan: Callable[[], Node]) -> None:
        self._make_plan = make_plan

    @cached_property
    def pipeline(self) -> Pipeline:  # type: ignore[override]
        return derived(self._make_plan()).pipeline

    def __deepcopy__(self, _: object) -> "_Window":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Only its own rows travel, not those of its neighbours.
        return derived, (self.plan,)


def _alike(method: str, datasets: Iterable[Dataset]) -> list[Dataset]:
    """Return the datasets as a list, if there are some and their elements are not known to differ."""
    inputs = [] if isinstance(datasets, Dataset) else list(datasets)
    if isinstance(datasets, Dataset) or not all(isinstance(each, Dataset) for each in inputs):
        raise TypeError(f"{method} needs a list of datasets")
    if not inputs:
        raise ValueError(f"{method} needs at least one dataset")
    reduce(common_spec, [spec for each in inputs if (spec := static_spec(each.plan)) is not None] or [()])
    return inputs


def derived(plan: Node, inputs: Sequence[Dataset] = (), *, random: bool = False) -> Dataset:
    """Return a dataset for `plan`, which inherits from its inputs. `random` rows depend on the epoch."""
    if plan.name is not None and not isinstance(plan.name, str):
        raise TypeError(f"name must be a str, not {plan.name!r}")
    if not inputs:
        return Dataset(Pipeline(plan, _NO_OPTIONS, (EpochCounter(provisional=not random),), IdleWorkers()))
    parents = [each.pipeline for each in inputs]
    options = reduce(lambda earlier, later: earlier.merge(later).freeze(), [each.options for each in parents])
    counters = tuple(dict.fromkeys(one for each in parents for one in each.counters if not one.provisional))
    # The inner datasets of an interleave may be random, so it does not share its source's count either.
    if not counters and (random or plan.auto_seed):
        counters = (EpochCounter(provisional=not random),)
    # The workers belong to the first stage that needs them, and end with it.
    parallel = bool(getattr(plan, "parallelism", None))
    workers = IdleWorkers() if parallel and not parents[0].is_parallel else parents[0].idle_workers
    return Dataset(
        Pipeline(plan, options, counters or parents[0].counters, workers, parallel or parents[0].is_parallel)
    )
