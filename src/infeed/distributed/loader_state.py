"""What a loader is, apart from its iterators: its plan, its group, and where the next iteration starts."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from infeed.block.block import Block
from infeed.distributed.changes import Change, described, has_changed
from infeed.distributed.cluster import Cluster
from infeed.distributed.coordinator import FirstRound, StepPolicy
from infeed.distributed.group import Group
from infeed.distributed.placement import Placement
from infeed.distributed.progress import Followed, Start
from infeed.distributed.proposals import DATA_IN_MEMORY, INNER_ROWS
from infeed.distributed.shards import Position, Shards, packed, unpacked
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.execution.state import KEY, StateSerializer, digest, parsed
from infeed.ops.sharding.files import all_rows
from infeed.ops.sharding.full_steps import is_short_only_at_end
from infeed.ops.sharding.layout import Layout
from infeed.ops.split import check_overlap
from infeed.options import AutoShardPolicy
from infeed.plan.node import Node
from infeed.planner.analysis import Analysis
from infeed.planner.describe import signature
from infeed.planner.physical import physical
from infeed.planner.rules.sharding import Scheme, Sharder
from infeed.runtime.generators import NAMES
from infeed.runtime.metrics.stats import Stats

_KIND = "distributed loader"
BY_FUNCTION = "distribute_from_function"
# Every rank makes its loaders in the same order, so this number pairs them.
_LOADERS = itertools.count()


class LoaderState:
    def __init__(
        self,
        pipeline: Pipeline,
        placement: Placement,
        cluster: Cluster,
        workers: tuple[int, int],
        tail: str,
        by_function: bool,
        timeout: float,
        policy: AutoShardPolicy,
        shards: int | None,
    ) -> None:
        check_overlap(pipeline.plan, None)
        self.pipeline, self.placement, self.tail = pipeline, placement, tail
        self.workers, self.worker = workers
        self._by_function, self.serializer = by_function, StateSerializer(pipeline, _KIND)
        has_group = self.workers > 1 and cluster.store is not None and cluster.size % self.workers == 0
        # Ranks with the same index must get the same rows, whatever the policy.
        self._twins = cluster.size > self.workers
        # A new loader goes on where this worker's earlier loaders of the dataset have got to.
        self._counters = [counter.of_worker(*workers) for counter in pipeline.counters]
        self.start, self.was_loaded = Start(max(counter.next for counter in self._counters)), False
        self.followed = Followed()
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.stats: Callable[[], Stats] | None = None
        self._attempt = 0
        self._first_rounds: list[FirstRound] = []
        self._seeds: list[int] | None = None
        if not has_group and (self._twins or (self.workers > 1 and not by_function)):
            self._use_fixed_seeds()
        self._policy, self._has_group = policy, has_group
        wanted = Scheme(
            "",
            shards or self.workers,
            placement.replicas if shards in (None, self.workers) else 1,
            tail == "drop",
        )
        if by_function:
            self._use(Scheme("DATA"), "the function shards the data")
        elif policy is AutoShardPolicy.AUTO and shards is None and self.workers > 1 and not has_group:
            self._use(Scheme("DATA"), "there is no process group in which to agree on the end")
        else:
            self._use(*self._sharder(self.serializer.analysis).choose(policy, wanted, shards is not None))
        seeds = pipeline.seeds() if has_group else []
        self.group = Group(cluster, next(_LOADERS), timeout, seeds) if has_group else None
        if self.group and self.group.rank == 0:
            # It must keep to these, even if loading another loader's state changes the operators' own.
            self._seeds = seeds
        self.close = weakref.finalize(self, _close, self.group, self._first_rounds)

    def _use_fixed_seeds(self) -> None:
        """With nobody to agree with, seeds that everyone knows are the only ones that make a partition."""
        for node in self.pipeline.plan.walk():
            if node.auto_seed and node.arguments().get("reshuffle_each_iteration") is False:
                raise ValueError(
                    f"without a process group, workers cannot share this {node.label}'s order: give it a seed"
                )
        self.pipeline.adopt(self.pipeline.fixed_seeds())

    def _sharder(self, analysis: Analysis) -> Sharder:
        return Sharder(analysis.plan, partial(_rows, self.pipeline, analysis))

    def _shards(self, analysis: Analysis, scheme: Scheme) -> Shards:
        replicas, padded = self.placement.replicas, self.tail == "pad"
        layout = (
            Layout(1, 0, 1, padded)
            if self._by_function
            else Layout(self.workers, self.worker, replicas, padded)
        )
        per_step = replicas if self._by_function else 1
        return Shards(analysis, self._sharder(analysis), scheme, layout, self.tail == "drop", per_step)

    def _use(self, scheme: Scheme, reason: str) -> None:
        self.local = local = self._shards(self.serializer.analysis, scheme)
        self.policy, self.reason = BY_FUNCTION if self._by_function else scheme.policy, reason
        own_rows, full, replicas = self.policy != "DATA", local.size, self.placement.replicas
        if self._by_function:
            least_own, full = (full or 0) * replicas, full and full * replicas * self.workers
        else:
            least_own = min(Layout(self.workers, self.worker, replicas, False).quotas(full)) if full else 0
        fewest = full or self.workers * replicas
        if own_rows and not self._by_function and not (full and is_short_only_at_end(local.analysis.plan)):
            # Shards that drop batches of their own no longer take turns at the larger shares.
            fewest = local.least_rows() * scheme.shards
        divided, same_shapes = self.policy in ("FILE", "PIECES"), bool(self.placement.sharded)
        self.rules = StepPolicy(
            self.workers, self.worker, own_rows, local.drop, full, least_own, fewest, same_shapes, divided
        )
        # A restore replays the steps since a snapshot, so a shard's order must repeat too.
        self.requires_determinism = self._twins or divided or (self.workers > 1 and not own_rows)

    def seeds(self) -> list[int]:
        if self._seeds is None:
            if self.group and self.group.rank and self.pipeline.auto_seeds():
                theirs = self.group.seeds()
                # Plans that differ are found out in the first round, with a better message.
                if len(theirs) == len(self.pipeline.auto_seeds()):
                    self.pipeline.adopt(theirs)
            self._seeds = self.pipeline.seeds()
        return self._seeds

    def first_round(self, start: Start) -> FirstRound | None:
        """The first round of an iteration from `start`."""
        if self.group is None:
            return None
        # A function's datasets differ from worker to worker, and so may their seeds.
        seeds = self.seeds()
        tag = [self._attempt, start.epoch, start.step, "" if self._by_function else digest(seeds)]
        if not self._first_rounds or self._first_rounds[0].tag != tag:
            if self._first_rounds and self._first_rounds[0].tag[0] == self._attempt:
                self._first_rounds[0].withdraw()
            about: dict[str, Any] = {
                "workers, replicas, policy and tail": [
                    self.workers,
                    self.placement.replicas,
                    *([self.policy] if self._by_function else self.local.scheme),
                    self.tail,
                ]
            }
            if not self._by_function:
                files = self.serializer.files
                about = {
                    "files": [files["count"], files["bytes"], files["digest"]],
                    "pipelines": signature(self.serializer.analysis.plan),
                    **about,
                }
                # Under OFF, each worker may bring rows of its own.
                if self.policy != "OFF":
                    about[DATA_IN_MEMORY] = digest(self.serializer.data)
                about[INNER_ROWS] = self.local.sharder.inner_digests(self.local.scheme)
            self._first_rounds[:] = [FirstRound(self.group, tag, about)]
        return self._first_rounds[0]

    def enter(self, start: Start) -> None:
        """An iteration from `start` has gone past its first step, so it was no peek."""
        if self.group:
            # An iterator of an earlier epoch may still be open, and a rank may be waiting for it.
            self.group.leave(self._attempt - 1, wait=False)
        self._attempt += 1
        for counter in self._counters:
            counter.next = start.epoch + 1
        if self.start is start:
            self.start, self.was_loaded = Start(start.epoch + 1), False

    def give_up(self, entered: bool) -> None:
        """An iteration has failed. If that was in its first round, the next one needs a round of its own."""
        if not entered and self._first_rounds and self._first_rounds[0].decision.done():
            self._attempt += 1

    @property
    def _is_personal(self) -> bool:
        """Whether each worker may have data of its own, so that no other's state tells its place."""
        return self.policy in ("OFF", BY_FUNCTION)

    @property
    def _key(self) -> str:
        return f"{KEY}.worker{self.worker}"

    def _owner(self) -> list[int]:
        return [self.worker, self.workers, self.placement.replicas]

    def write(self, place: Start) -> dict[str, str]:
        if isinstance(place.position, Change):
            return place.position.state
        content = {
            **place._asdict(),
            "position": place.position and packed(place.position),
            "seeds": self.seeds(),
            "policy": self.policy,
            "scheme": self.local.scheme,
            "owner": self._owner() if self._is_personal else None,
            "job": self._job,
        }
        return self.serializer.write(content, self._key if self._is_personal and self.workers > 1 else KEY)

    @cached_property
    def _job(self) -> dict[str, Any] | None:
        return described(
            self.serializer.analysis.plan, dict(zip(self.pipeline.auto_seeds(), self.seeds(), strict=True))
        )

    def load(self, state: Mapping[str, Any], strict: bool = True) -> None:
        saved, plan = parsed(state, self._key), self.serializer.analysis.plan
        if saved["kind"] == _KIND and not self._is_personal and has_changed(saved, plan, strict):
            self._check_owner(saved)
            position: Any = self._change(dict(state), saved)
        else:
            saved = self.serializer.read(state, self._key, self._check_owner)
            position = _position(saved)
        scheme = _scheme(saved)
        self._use(
            scheme, self.reason if scheme[:3] == self.local.scheme[:3] else "the loaded state was saved so"
        )
        self._seeds = self.pipeline.seeds()
        vars(self).pop("_job", None)
        self.followed.clear()
        self.start, self.was_loaded = Start(saved["epoch"], saved["step"], position), True

    def _change(self, state: dict[str, str], saved: dict[str, Any]) -> Change:
        analysis = self.serializer.analysis
        change = Change(state, saved, _position(saved), analysis, lambda old: self._shards(old, _scheme(saved)))
        # An added source has no saved seeds, and the ranks must agree on it without asking.
        seeds = zip(self.pipeline.auto_seeds(), self.pipeline.fixed_seeds(), strict=True)
        self.pipeline.adopt(
            [change.seeds.get(each, seed) for each, seed in seeds][: -len(NAMES)]
            + saved["seeds"][-len(NAMES) :]
        )
        return change

    def _check_owner(self, saved: Mapping[str, Any]) -> None:
        policy, owner = saved["policy"], saved["owner"]
        if owner is None and not self._is_personal:
            # With one worker, every policy gives DATA.
            if self._policy is AutoShardPolicy.AUTO or policy in (self.policy, self._policy.name):
                return
        elif owner == self._owner() and (
            policy == self.policy or (policy, self._policy.name) == ("FILE", "AUTO")
        ):
            return
        by = " by worker {} of {} with {} devices".format(*owner) if owner else ""
        raise ValueError(
            f"the state was saved under {policy}{by}, but this is worker {self.worker} of {self.workers} with "
            f"{self.placement.replicas} devices, under {self.policy}: load it with the policy, and where it "
            "names a worker on the worker, that saved it"
        )


def _rows(pipeline: Pipeline, analysis: Analysis, plan: Node) -> Block | None:
    # The scheme must not depend on seeds, which the ranks have yet to share.
    return evaluate(pipeline, partial(all_rows, physical(analysis._replace(plan=plan))), pipeline.fixed_seeds())


def _scheme(saved: Mapping[str, Any]) -> Scheme:
    if "scheme" in saved:
        return Scheme(*saved["scheme"])
    # Format 1 has a state for each worker that read files of its own.
    return (
        Scheme(saved["policy"], *saved["owner"][1:]) if saved["policy"] in ("FILE", "OFF") else Scheme("DATA")
    )


def _position(saved: Mapping[str, Any]) -> Position | None:
    if saved["position"] is None or "scheme" in saved:
        return unpacked(saved["position"]) if saved["position"] else None
    return {
        str(saved["owner"][0] if _scheme(saved).shards > 1 else 0): [saved["step"], saved["position"], None]
    }


def _close(group: Group | None, first_rounds: list[FirstRound]) -> None:
    for first_round in first_rounds:
        first_round.withdraw()
    if group:
        group.close()
