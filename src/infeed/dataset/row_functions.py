"""The methods of `Dataset` that call a function on each row, or drop rows."""

from collections.abc import Callable, Iterable
from typing import Any

from infeed.block.copying import copy_of
from infeed.block.spec import Spec
from infeed.block.structure import flatten
from infeed.dataset import checks
from infeed.dataset.base import D, DatasetBase, validated, with_signature
from infeed.ops.map.map import BatchedMap, Map
from infeed.ops.map.random_map import RandomMap
from infeed.ops.map.stateful_map import StatefulMap
from infeed.ops.resample import RejectionResample, checked_shares
from infeed.ops.scan import Scan
from infeed.ops.select.filter import Filter, TakeWhile
from infeed.ops.select.ignore_errors import IgnoreErrors
from infeed.ops.select.unique import Unique
from infeed.options import AUTOTUNE
from infeed.plan.specs import static_spec


class RowFunctions(DatasetBase[D]):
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
        synchronous: bool | None = None,
        use_unbounded_threadpool: bool = False,
    ) -> D:
        """Apply a function to each row. A tuple is unpacked into its arguments.

        The function is taken to be pure: it may run early, out of order, again, or not at all for an unwanted
        row. It gets lists, tensors and mappings as they were made. Its draws from `random`, `np.random` and
        torch are seeded for each row.

        `stateful=True` calls it on every row, in order. With `batched=True` it takes and returns columns
        (arrays, or lists for text and for rows whose size may vary), and must treat each row on its own.
        `executor` is "threads", "processes" or "ray". With None, a number of parallel calls means threads, and
        `AUTOTUNE` makes one call at a time in each process, in as many processes as help.

        As in tf.data, `synchronous=True` refuses parallel calls, and `use_unbounded_threadpool=True` runs
        them on threads.

        >>> [int(x) for x in Dataset.range(3).map(lambda x: x * x)]
        [0, 1, 4]
        """
        fields = {
            "function": checks.function("map_func", map_func),
            "signature": checks.signature(output_signature),
        }
        if synchronous and (num_parallel_calls is not None or executor):
            raise ValueError("synchronous=True cannot go with num_parallel_calls or an executor")
        if use_unbounded_threadpool and num_parallel_calls is not None:
            executor = executor or "threads"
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
    ) -> D:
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

    def scan(
        self,
        initial_state: Any,
        scan_func: Callable[[Any, Any], tuple[Any, Any]],
        name: str | None = None,
        *,
        output_signature: Spec | None = None,
    ) -> D:
        """Map with a memory: `scan_func(state, row)` returns the next state and the row to give.

        Each pass begins with a copy of `initial_state`. A checkpoint holds the state if it is made of numbers,
        text and NumPy arrays, in tuples, lists, sets and dicts. With any other state, a restore replays the
        pass.

        >>> [int(x) for x in Dataset.range(5).scan(0, lambda total, x: (total + x, total + x))]
        [0, 1, 3, 6, 10]
        """
        function, signature = checks.function("scan_func", scan_func), checks.signature(output_signature)
        return self._then(
            Scan, initial=copy_of(initial_state), function=function, signature=signature, name=name
        )

    def filter(
        self, predicate: Callable[..., Any], name: str | None = None, *, output_signature: Spec | None = None
    ) -> D:
        """Keep the rows for which `predicate` is true.

        >>> [int(x) for x in Dataset.range(5).filter(lambda x: x % 2)]
        [1, 3]
        """
        kept = self._then(Filter, function=checks.function("predicate", predicate), name=name)
        return with_signature(kept, output_signature)

    def take_while(
        self, predicate: Callable[..., Any], name: str | None = None, *, output_signature: Spec | None = None
    ) -> D:
        """End before the first row for which `predicate` is false.

        >>> [int(x) for x in Dataset.range(9).take_while(lambda x: x < 2)]
        [0, 1]
        """
        kept = self._then(TakeWhile, function=checks.function("predicate", predicate), name=name)
        return with_signature(kept, output_signature)

    def unique(self, name: str | None = None) -> D:
        """Keep the first row with each value. Each row must be one integer or one text.

        The values are held in memory, and a restore reads the pass again to find them.

        >>> list(Dataset.from_tensor_slices(["b", "a", "b"]).unique())
        ['b', 'a']
        """
        return validated(self._then(Unique, name=name))

    def rejection_resample(
        self,
        class_func: Callable[..., Any],
        target_dist: Iterable[float],
        initial_dist: Iterable[float] | None = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> D:
        """Drop rows at random so that the classes have the shares in `target_dist`. Gives `(class, row)` pairs.

        `class_func` returns a row's class, from 0. `initial_dist` has the classes' shares in this dataset,
        which are otherwise estimated from the rows so far. No row is repeated.

        >>> odd = Dataset.range(6).rejection_resample(lambda x: x % 2, [0, 1], [0.5, 0.5])
        >>> [int(x) for _, x in odd]
        [1, 3, 5]
        """
        target, initial = checked_shares(target_dist, initial_dist)
        return self._then(
            RejectionResample,
            function=checks.function("class_func", class_func),
            target=target,
            initial=initial,
            seed=checks.seed(seed),
            name=name,
            random=True,
        )

    def ignore_errors(
        self, log_warning: bool = True, name: str | None = None, *, max_errors: int | None = None
    ) -> D:
        """Skip the rows that failed, and no others. The one after `max_errors` in an epoch is raised.

        Each is logged to the "infeed" logger and counted in `stats()`. A damaged file counts as one.

        >>> [int(x) for x in Dataset.from_tensor_slices(["1", "?", "3"]).map(int).ignore_errors(False)]
        [1, 3]
        """
        most = None if max_errors is None else checks.integer("max_errors", max_errors, 0)
        return self._then(IgnoreErrors, log_warning=bool(log_warning), max_errors=most, name=name)
