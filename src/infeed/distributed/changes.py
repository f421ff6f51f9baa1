"""Resuming a job that has changed: another batch size, other weights, or added and removed sources.

A state describes its job. From that and the new plan, the old plan is built again and run to the saved step, to
see how far each source had been read. The new plan then starts each source there.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

from infeed.execution.data_digest import data_digests
from infeed.execution.state import digest
from infeed.io.urls import shown
from infeed.ops.batch.batch import Batch
from infeed.ops.cache.node import Cache
from infeed.ops.combine.repeat import Repeat
from infeed.ops.combine.sample import Sample
from infeed.ops.interleave.node import Interleave
from infeed.ops.pack.node import Pack
from infeed.ops.select.filter import Filter
from infeed.ops.sharding.restarts import Absent, Reached, StartAt, Tap
from infeed.plan.context import Context
from infeed.plan.node import Node
from infeed.plan.retained import AutoSeed
from infeed.planner.analysis import Analysis, analyse
from infeed.planner.describe import signature
from infeed.planner.traversal import run_of, stacked

_LOGGER = logging.getLogger("infeed")
_SIZE, _WEIGHTS = "batch_size", "weights"


def _trunk(plan: Node) -> tuple[Node, list[Node]]:
    """Return the plan's last mixture or its source, and the stages after it."""
    return run_of(plan, lambda node: len(node.inputs) == 1 and not isinstance(node, Sample))


def _identity(nodes: Iterable[Node]) -> str:
    """A digest of all that must not change in these nodes."""
    parts: list[Any] = []
    for node in nodes:
        arguments = {key: value for key, value in node.arguments().items() if key != _WEIGHTS}
        if isinstance(node, Batch):
            del arguments[_SIZE]
        files = [(shown(file.path).rpartition("/")[2], file.size) for file in node.files]
        parts += [(node.kind, arguments, files, getattr(node, "nesting", 0))] * (not node.is_passthrough)
    return digest(repr(parts))


def _source_identity(source: Node) -> str:
    return digest([_identity(source.walk()), signature(source), data_digests(source)])


def _sources(mixture: Node) -> dict[str, Node]:
    """Return a mixture's sources by name, those of weight 0 last. One with no name goes by what it is."""
    if type(mixture) is not Sample or not mixture.weights:
        return {}
    found: dict[str, Node] = {}
    for number, source in enumerate((*mixture.inputs, *mixture.unused)):
        names = [node.name for node in source.walk() if node.name]
        name = mixture.keys[number] if mixture.keys else names[0] if names else _source_identity(source)
        found[name if name not in found else f"{name} {number}"] = source
    return found


def _auto_seeds(nodes: Iterable[Node]) -> list[AutoSeed]:
    return [node.auto_seed for node in nodes if node.auto_seed]


def _rest(plan: Node) -> list[Node]:
    """The nodes that are in none of the mixture's sources."""
    mixture, above = _trunk(plan)
    return [mixture, *above] if _sources(mixture) else plan.walk()


def _last_batch(above: Sequence[Node]) -> Batch | None:
    return next((node for node in reversed(above) if isinstance(node, Batch)), None)


def described(plan: Node, seeds: Mapping[AutoSeed, int]) -> dict[str, Any]:
    """Return what a changed job needs to know of this one."""
    mixture, above = _trunk(plan)
    batch, rest, sources = _last_batch(above), _rest(plan), _sources(mixture)
    weights = cast(Sample, mixture).weights if sources else None
    return {
        "rest": [_identity(rest), [seeds[each] for each in _auto_seeds(rest)]],
        _SIZE: batch and batch.size,
        "sources": [
            [name, _source_identity(source), [seeds[each] for each in _auto_seeds(source.walk())], weight]
            for (name, source), weight in zip(sources.items(), weights or (), strict=False)
        ],
    }


def _differs(saved: Mapping[str, Any], job: Mapping[str, Any]) -> bool:
    """Whether a state is of a job with another batch size or mixture. Format 1 does not tell."""

    def arguments(described: Mapping[str, Any]) -> list[Any]:
        return [described[_SIZE], [(identity, weight) for _, identity, _, weight in described["sources"]]]

    return "job" in saved and arguments(saved["job"]) != arguments(job)


def has_changed(saved: Mapping[str, Any], plan: Node, strict: bool) -> bool:
    """Whether the batch size or the mixture differs from the state's. With `strict`, that is an error."""
    job = described(plan, defaultdict(int))
    if not _differs(saved, job):
        return False
    # Other differences have errors that say more.
    sources = [{name: identity for name, identity, *_ in each["sources"]} for each in (job, saved["job"])]
    is_same = all(sources[1].get(name, identity) == identity for name, identity in sources[0].items())
    if strict and is_same and saved["job"]["rest"][0] == job["rest"][0]:
        what = "mixture" if saved["job"][_SIZE] == job[_SIZE] else f"batch size, {saved['job'][_SIZE]}"
        raise ValueError(
            f"the state is of another pipeline, which has another {what}. If you have changed that on purpose, "
            "pass strict=False"
        )
    return not strict


def _places(plan: Node, at_mixture: bool) -> tuple[Node, list[Node]]:
    """Return the stage that is to start in the middle, and the stages after it, which start afresh."""
    mixture, above = _trunk(plan)
    if at_mixture:
        return mixture, above
    first = above.index(cast(Node, _last_batch(above)))
    return run_of(above[first].input, lambda node: node.is_passthrough)[0], above[first:]


def _heights(plan: Node) -> dict[Node, str]:
    """Number the last stages from the end, in a way that neither hints nor the cutting of sources change."""
    mixture, above = _trunk(plan)
    return {
        node: str(n)
        for n, node in enumerate(node for node in [*above[::-1], mixture] if not node.is_passthrough)
    }


def with_starts(
    plan: Node, starts: Mapping[str, Any] | None, taps: Mapping[str, Reached] | None = None
) -> Node:
    """Return a shard's plan in which some stages start where `Change.resolved` found that they should."""
    if not starts and not taps:
        return plan
    (mixture, above), heights = _trunk(plan), _heights(plan)
    for stage in (mixture, *above):
        plan, height = stage if stage is mixture else stage.over(plan), heights.get(stage, "")
        if taps and height in taps:
            plan = Tap(inputs=(plan,), reached=taps[height])
        if starts and height in starts:
            plan = StartAt(inputs=(plan,), pass_key=starts[height][0], start=starts[height][1])
    return plan


class Change:
    """A loaded state of a job that has changed since. `seeds` has those of the new plan that it holds."""

    def __init__(
        self,
        state: dict[str, str],
        saved: Mapping[str, Any],
        position: Any,
        analysis: Analysis,
        shards: Callable[[Analysis], Any],
    ) -> None:
        self.state, self._position, job, plan = state, position or {}, saved["job"], analysis.plan
        mixture, above = _trunk(plan)
        if job["rest"][0] != _identity(rest := _rest(plan)):
            raise ValueError(
                "the state is of another pipeline: with strict=False, only the batch size, and the weights and "
                "sources of the last sample_from_datasets, may change"
            )
        self.seeds = dict(zip(_auto_seeds(rest), job["rest"][1], strict=True))
        sources, inputs = _sources(mixture), list[Node | None]()
        for name, identity, seeds, _ in job["sources"]:
            if name in sources and identity != _source_identity(sources[name]):
                raise ValueError(
                    f"the source {name!r} has changed since the state was saved: give it a new name"
                )
            inputs.append(sources.get(name))
            self.seeds |= zip(_auto_seeds(sources[name].walk() if name in sources else ()), seeds, strict=False)
        self._at_mixture = _differs(saved, described(plan, defaultdict(int)) | {_SIZE: job[_SIZE]})
        for stage in _places(plan, self._at_mixture)[1]:
            if not (stage.is_shardable or isinstance(stage, Batch | Pack)) or isinstance(
                stage, Cache | Interleave
            ):
                raise ValueError(f"strict=False cannot be used, because {stage.label} would start again")
        if self._at_mixture and not mixture.is_shardable:
            raise ValueError("strict=False cannot change a mixture that stops with its first empty dataset")
        # For each of the new mixture's inputs, its place in the old.
        self._old_places = [inputs.index(each) if each in inputs else None for each in mixture.inputs]
        if inputs:
            # Until the plan has been cut, any source stands in for one that is gone.
            mixture = mixture.replace(
                inputs=tuple(each or mixture.input for each in inputs),
                weights=tuple(each[3] for each in job["sources"]),
            )
        batch = _last_batch(above)
        old = stacked(mixture, [stage.replace(size=job[_SIZE]) if stage is batch else stage for stage in above])
        self._old, self._gone = shards(analyse(old, analysis.version)), [each is None for each in inputs]

    def resolved(self, context: Context, new: Any, shards: Iterable[int], step: int) -> dict[str, list[Any]]:
        """Return the new job's position for these shards. It is at `step`, with nothing read yet."""
        # Without threads, nothing is read ahead.
        context = context._replace(seeds={**context.seeds, **self.seeds}, probing=True, order_log=None)
        context = context._replace(metrics=context.metrics.input("replay", "replay"))
        found = {str(shard): self._starts(self._old.within(context, shard), shard, step) for shard in shards}
        if skips := sum(skipped for _, skipped in found.values()):
            _LOGGER.warning(
                "the job has changed, so it skips the rows that were waiting in buffers: about %d",
                skips * new.scheme.shards // len(found),
            )
        return {shard: [step, None, starts] for shard, (starts, _) in found.items()}

    def _starts(self, context: Context, shard: int, step: int) -> tuple[Any, int]:
        first, state, starts = self._position.get(str(shard), (0, None, None))
        if not step:
            return None, 0
        mixture, above = _trunk(self._old.sharder.rows(self._old.scheme, shard))
        if any(self._gone):
            mixture = mixture.over(
                *[Absent() if gone else each for each, gone in zip(mixture.inputs, self._gone, strict=True)]
            )
        elif first < step - 1:
            first, state = (
                step - 1,
                self._old.planned(shard, starts).state_after(context, state, step - 1 - first),
            )
        heights = _heights(rows := stacked(mixture, above))
        cut, after = _places(rows, self._at_mixture)
        taps = {heights[node]: Reached() for node in [cut, *after] if node is cut or isinstance(node, Repeat)}
        tapped = dict(taps)
        if first == step and _last_batch(after):
            # From a position at the very step, one more row is enough for the buffers to fill as they were.
            tapped.setdefault(heights[_places(rows, at_mixture=False)[0]], Reached()).most = 1
        plan = self._old.steps_plan(with_starts(rows, starts, tapped), shard)
        plan.state_after(context, state, max(step - first, 1))
        own = taps.pop(heights[cut])
        start, skipped = own.mark(), sum(map(_buffered_rows, after)) + own.absent
        if first == step:
            start, skipped = (start, skipped + 1) if any(map(_holds_rows, after)) else (own.opened, 0)
        if self._at_mixture and start is not None:
            draws, states, ended = start
            kept = [None if place is None else states[place] for place in self._old_places]
            start = [draws, kept, [new for new, place in enumerate(self._old_places) if place in ended]]
        # A state may go back to where an earlier change began, below the cut.
        found = {height: each for height, each in (starts or {}).items() if int(height) > int(heights[cut])}
        found |= {height: [each.pass_key, [(each.mark() or [0])[0], None]] for height, each in taps.items()}
        return found | {heights[cut]: [own.pass_key, start]}, skipped


def _holds_rows(node: Node) -> bool:
    """Whether a stage may have read rows of its input that no step so far has had."""
    return not (node.is_passthrough or node.is_pure_map or isinstance(node, Batch | Filter | Repeat))


def _buffered_rows(node: Node) -> int:
    """About how many rows a stage holds."""
    return int(getattr(node, "buffer_size", 0) or 0) * (not node.is_passthrough) + getattr(node, "bins", 0)
