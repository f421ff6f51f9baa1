"""`distribute`: a dataset of global batches as one worker's training steps."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

from infeed.block.spec import unbatched_spec
from infeed.dataset import checks
from infeed.dataset.dataset import Dataset
from infeed.distributed import cluster as clusters
from infeed.distributed.gather import gather
from infeed.distributed.loader_state import LoaderState
from infeed.distributed.placement import Placement
from infeed.distributed.progress import Start
from infeed.distributed.step import Step
from infeed.distributed.step_iterator import StepIterator
from infeed.ops.sharding.full_steps import full_batches
from infeed.options import AutoShardPolicy
from infeed.plan.node import function_name
from infeed.plan.specs import static_spec
from infeed.planner.describe import before_and_after
from infeed.planner.rules.sharding import repeated_work, steps_of
from infeed.runtime.metrics.stats import Stats

_TAILS = ("pad", "drop", "ragged", "short")
_TIMEOUT_SECONDS = 30.0


class Loader:
    """Iterable, once for each epoch. Reading only the first step, on any ranks, does not advance the epoch."""

    def __init__(self, shared: LoaderState, masked: bool = True) -> None:
        self._shared, self._masked = shared, masked

    def __iter__(self) -> StepIterator:
        return StepIterator(self._shared, self._masked)

    def batches(self) -> "Loader":
        """The same loader, giving bare batches instead of `Step`s."""
        if self._shared.tail in ("pad", "short"):
            raise ValueError(
                "without a mask, padding would pass for real rows: use tail='drop' or tail='ragged'"
            )
        return Loader(self._shared, False)

    def set_epoch(self, epoch: int, step: int | None = None) -> None:
        """Make the next iteration start at this epoch and step, by default its first. Call it on every rank.

        Straight after `load_state_dict`, naming the loaded epoch without a step keeps the loaded position.
        """
        shared, epoch = self._shared, checks.integer("epoch", epoch, 0)
        if step is not None or not shared.was_loaded or epoch != shared.start.epoch:
            shared.start, shared.was_loaded = (
                Start(epoch, checks.integer("step", step or 0, 0)),
                False,
            )
        shared.followed.clear()

    def state_dict(self) -> dict[str, str]:
        """The position after the last step delivered; once an epoch has ended, the start of the next."""
        return self._shared.write(self._shared.followed.place() or self._shared.start)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Make the next iteration go on from a position that any one rank saved. Call it on every rank.

        With `strict=False`, the dataset may have another batch size, other weights in its mixture, and added or
        removed sources. No row repeats then, but those that were waiting in buffers are skipped.
        """
        self._shared.load(state, strict)

    def gather(self, values: Any, step: Step | Sequence[Step]) -> Any:
        """The real rows of `values` from all ranks, in order, for metrics. Call it on every rank.

        `values` is a tensor, an array or a list with an item for each row of the step, or a tuple or dict of
        those. JAX arrays come back as NumPy arrays. With `devices`, pass a list with each device's values.

        >>> loader = distribute(Dataset.range(3).batch(2))
        >>> [loader.gather(step.batch * 10, step).tolist() for step in loader]
        [[0, 10], [20]]
        """
        return gather(values, step, self._shared.workers, self._shared.worker)

    def _length(self) -> int:
        shared, local = self._shared, self._shared.local
        if local.scheme.policy != "DATA" or (shared.rules.own_rows and shared.workers > 1):
            return local.sharder.length(local.scheme, local.drop)
        steps = full_batches(shared.pipeline.plan) if local.drop else local.planned(0).plan.cardinality
        if steps <= 0:
            return steps
        return steps // local.per_step if local.drop else -(-steps // local.per_step)

    def __len__(self) -> int:
        """The steps in a whole epoch, where that is known."""
        if (length := self._length()) < 0:
            raise TypeError("the number of steps is infinite or unknown")
        return length

    def __bool__(self) -> bool:
        return True

    def explain(self) -> str:
        """How the work is divided and why, the plan as written and as run, and work that workers repeat."""
        shared, local = self._shared, self._shared.local
        scheme, own, replicas = local.scheme, local.own, shared.placement.replicas
        lines = [
            f"Worker {shared.worker} of {shared.workers}, with {replicas} replica{'s' * (replicas > 1)}.",
            f"Sharding: {shared.policy}, because {shared.reason}.",
        ]
        if shared.rules.shares_positions:
            what = "whole files" if scheme.policy == "FILE" else "its own pieces of each source"
            which = f"shard {own[0]}" if len(own) == 1 else f"shards {own[0]} to {own[-1]}"
            lines.append(f"Each of {scheme.shards} logical shards reads {what}. This worker runs {which}.")
        lines.append(before_and_after(local.analysis.plan, local.planned(own[0]).plan))
        rows = local.sharder.rows(scheme, own[0])
        work = repeated_work(steps_of(rows, local.layout) if shared.policy == "DATA" else rows)
        names = [
            f"{each.label}({function_name(each.user_function)})"
            for each in work
            if each.user_function is not None
        ]
        if names and shared.workers > 1:
            lines.append(f"Every worker runs these on every row: {', '.join(names)}.")
        return "\n".join(lines)

    def stats(self) -> Stats:
        """The statistics of the latest iteration."""
        if self._shared.stats is None:
            raise ValueError("there are no statistics before the first step")
        return self._shared.stats()

    def close(self) -> None:
        """Close its iterators, leave the process group and end idle workers, as garbage collection does."""
        for iterator in list(self._shared.iterators):
            iterator.close()
        self._shared.close()
        self._shared.pipeline.idle_workers.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _policy(given: AutoShardPolicy | str) -> AutoShardPolicy:
    if isinstance(given, AutoShardPolicy):
        return given
    if not isinstance(given, str) or given.upper() not in AutoShardPolicy.__members__:
        raise ValueError(f"policy must be 'AUTO', 'DATA', 'FILE', 'OFF' or an AutoShardPolicy, not {given!r}")
    return AutoShardPolicy[given.upper()]


def _loader(
    source: Any,
    by_function: bool,
    placement: Placement,
    num_workers: int | None,
    worker_index: int | None,
    tail: str,
    timeout: float,
    policy: AutoShardPolicy | str | None = None,
    num_shards: int | None = None,
) -> Loader:
    if tail not in _TAILS:
        raise ValueError(f"tail must be 'pad', 'drop', 'ragged' or 'short', not {tail!r}")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    if (num_workers is None) != (worker_index is None):
        raise ValueError("num_workers and worker_index are given together")
    cluster, sharded = clusters.discover(), placement.sharded
    workers, worker = (sharded.workers, sharded.worker) if sharded else (cluster.size, cluster.rank)
    if num_workers is not None:
        given = checks.integer("num_workers", num_workers, 1), checks.integer("worker_index", worker_index, 0)
        if sharded and given != (workers, worker):
            raise ValueError(
                f"the sharding makes this worker {worker} of {workers}, not {given[1]} of {given[0]}"
            )
        workers, worker = given
    if worker >= workers:
        raise ValueError(f"worker_index must be below num_workers, {workers}, not {worker}")
    if sharded and tail in ("ragged", "short"):
        raise ValueError("a JAX global array cannot be ragged: use tail='pad' or tail='drop'")
    placement.empties = tail != "short"
    dataset = source(worker, workers) if by_function else source
    if not isinstance(dataset, Dataset):
        raise TypeError(f"expected a Dataset to distribute, not a {type(dataset).__name__}")
    size, replicas = dataset.plan.batch_size, workers * placement.replicas
    if tail == "drop" and not by_function and size is not None and size < replicas:
        raise ValueError(f"no step would be full: the batch size, {size}, is below the {replicas} replicas")
    if (spec := static_spec(dataset.plan)) is not None:
        unbatched_spec(spec)
    chosen = dataset.options().distribute.auto_shard_policy if policy is None else _policy(policy)
    shards = None if num_shards is None else checks.integer("num_shards", num_shards, 1, checks.MOST_PARTS)
    if (chosen is AutoShardPolicy.DATA and shards not in (None, 1)) or (
        chosen is AutoShardPolicy.OFF and shards
    ):
        raise ValueError(f"num_shards={shards} needs the AUTO or the FILE policy, not {chosen.name}")
    return Loader(
        LoaderState(
            dataset.pipeline, placement, cluster, (workers, worker), tail, by_function, timeout, chosen, shards
        )
    )


def distribute(
    dataset: Dataset,
    device: Any = "numpy",
    *,
    devices: Sequence[Any] | None = None,
    num_workers: int | None = None,
    worker_index: int | None = None,
    tail: str = "pad",
    timeout: float = _TIMEOUT_SECONDS,
    policy: AutoShardPolicy | str | None = None,
    num_shards: int | None = None,
) -> Loader:
    """Shard a batched dataset over the workers, split each global batch over all replicas, and prefetch.

    The loader yields a `Step`, or a tuple of them with `devices`. A `jax.sharding.Sharding` as `device`
    gives global arrays. Workers come from `torch.distributed`, `jax.distributed` or torchrun's variables,
    unless `num_workers` and `worker_index` are given. `tail` says what a step that is not full becomes:
    "pad" fills it with masked copies, "drop" leaves it out, and "ragged" leaves it short or empty. "short"
    is like "ragged", but a replica with no rows gets masked copies. A rank that has died is reported once
    another has waited for it for `timeout` seconds.

    `policy` is an `AutoShardPolicy` or its name, and overrides the dataset's option. `num_shards` is the
    number of logical shards: by default that of the workers. A loaded state brings its own.

    >>> loader = distribute(Dataset.range(5).batch(4), num_workers=2, worker_index=1)
    >>> [(step.batch.tolist(), step.mask.tolist(), step.count) for step in loader]
    [([2, 3], [True, True], 4), ([4, 4], [False, False], 1)]
    """
    return _loader(
        dataset, False, Placement(device, devices), num_workers, worker_index, tail, timeout, policy, num_shards
    )


def distribute_from_function(
    fn: Callable[[int, int], Dataset],
    device: Any = "numpy",
    *,
    devices: Sequence[Any] | None = None,
    num_workers: int | None = None,
    worker_index: int | None = None,
    tail: str = "pad",
    timeout: float = _TIMEOUT_SECONDS,
) -> Loader:
    """As `distribute`, for sharding by hand: `fn(worker_index, num_workers)` gives this worker's dataset.

    Its elements are batches for one replica each.

    >>> loader = distribute_from_function(lambda index, count: Dataset.range(3).shard(count, index).batch(2))
    >>> [step.mask.tolist() for step in loader]
    [[True, True], [True, False]]
    """
    return _loader(
        checks.function("fn", fn), True, Placement(device, devices), num_workers, worker_index, tail, timeout
    )
