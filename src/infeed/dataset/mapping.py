"""The operators that call a function on each row."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from infeed.block.spec import Spec
from infeed.block.structure import flatten
from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.ops.interleave.node import DEFAULT_CYCLE_LENGTH, FlatMap, Interleave
from infeed.ops.map.map import BatchedMap, Map, SignatureCheck
from infeed.ops.map.random_map import RandomMap
from infeed.ops.map.stateful_map import StatefulMap
from infeed.ops.select.filter import Filter, TakeWhile
from infeed.ops.select.ignore_errors import IgnoreErrors
from infeed.options import AUTOTUNE
from infeed.plan.node import static_spec
from infeed.planner.listing import listed_paths

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


class MappingOperators(DatasetBase):
    def map(
        self,
        map_func: Callable[..., Any],
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        batched: bool = False,
        stateful: bool = False,
        executor: str | None = None,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """Apply a function to each row. A tuple is unpacked into its arguments.

        The function is taken to be pure: it may run early, out of order, or not at all for an unwanted row.
        `stateful=True` calls it on every row, in order. With `batched=True` it takes and returns columns
        (arrays, or lists for text and for rows whose size may vary), and must treat each row on its own.
        `executor` is "threads", "processes" or "ray"; None means threads, except that `AUTOTUNE` moves a
        function that holds the GIL to processes.

        >>> [int(x) for x in Dataset.range(3).map(lambda x: x * x)]
        [0, 1, 4]
        """
        fields = {
            "function": checks.function("map_func", map_func),
            "signature": checks.signature(output_signature),
        }
        how = checks.execution(num_parallel_calls, deterministic, executor)
        if stateful:
            if how["parallelism"] not in (None, 1, AUTOTUNE) or executor or batched:
                raise ValueError("a stateful map sees one row at a time, so it cannot be parallel or batched")
            return self._then(StatefulMap, **fields, name=name)
        if not batched:
            return self._then(Map, **fields, **how, name=name)
        structure, leaves = flatten(static_spec(self.plan) or ())
        ragged = {path: None in leaf.shape for path, leaf in zip(structure.paths(), leaves, strict=True)}
        return self._then(BatchedMap, **fields, **how, ragged=ragged, name=name)

    def random_map(
        self,
        map_func: Callable[..., Any],
        seed: int | None = None,
        num_parallel_calls: int | None = None,
        deterministic: bool | None = None,
        name: str | None = None,
        *,
        executor: str | None = None,
        output_signature: Spec | None = None,
    ) -> "Dataset":
        """As `map`, with a `numpy.random.Generator` for this row and epoch as the last argument.

        The values are the same under any executor, sharding or resume. Use the generator only in the call.

        >>> noisy = Dataset.range(3).random_map(lambda x, rng: x + rng.random(), seed=0)
        >>> list(noisy.iterator(epoch=0)) == list(noisy.iterator(epoch=0))
        True
        """
        return self._then(
            RandomMap,
            function=checks.function("map_func", map_func),
            signature=checks.signature(output_signature),
            seed=checks.seed(seed),
            **checks.execution(num_parallel_calls, deterministic, executor),
            name=name,
            random=True,
        )

    def filter(
        self, predicate: Callable[..., Any], name: str | None = None, *, output_signature: Spec | None = None
    ) -> "Dataset":
        """Keep the rows for which `predicate` is true.

        >>> [int(x) for x in Dataset.range(5).filter(lambda x: x % 2)]
        [1, 3]
        """
        kept = self._then(Filter, predicate=checks.function("predicate", predicate), name=name)
        return _checked(kept, output_signature)

    def take_while(
        self, predicate: Callable[..., Any], name: str | None = None, *, output_signature: Spec | None = None
    ) -> "Dataset":
        """End before the first row for which `predicate` is false.

        >>> [int(x) for x in Dataset.range(9).take_while(lambda x: x < 2)]
        [0, 1]
        """
        kept = self._then(TakeWhile, predicate=checks.function("predicate", predicate), name=name)
        return _checked(kept, output_signature)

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
        merged = self._then(
            Interleave,
            function=checks.function("map_func", map_func),
            cycle_length=DEFAULT_CYCLE_LENGTH if cycle == AUTOTUNE else cycle,
            block_length=1 if block_length is None else checks.integer("block_length", block_length, 1),
            other_arguments=tuple(other_arguments),
            listed=listed_paths(self.plan),
            **checks.execution(num_parallel_calls, deterministic, executor),
            name=name,
        )
        return _checked(merged, output_signature)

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
        return _checked(
            self._then(
                FlatMap,
                function=checks.function("map_func", map_func),
                listed=listed_paths(self.plan),
                name=name,
            ),
            output_signature,
        )

    def ignore_errors(
        self, log_warning: bool = True, name: str | None = None, *, max_errors: int | None = None
    ) -> "Dataset":
        """Skip the rows that failed, and no others. The one after `max_errors` in an epoch is raised.

        Each is logged to the "infeed" logger and counted in `stats()`. A damaged file counts as one.

        >>> [int(x) for x in Dataset.from_tensor_slices(["1", "?", "3"]).map(int).ignore_errors(False)]
        [1, 3]
        """
        most = None if max_errors is None else checks.integer("max_errors", max_errors, 0)
        return self._then(IgnoreErrors, log_warning=bool(log_warning), max_errors=most, name=name)


def _checked(dataset: "Dataset", output_signature: Spec | None) -> "Dataset":
    if output_signature is None:
        return dataset
    return dataset._then(
        SignatureCheck, function=None, signature=checks.signature(output_signature), name=dataset.plan.name
    )
