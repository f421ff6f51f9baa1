"""What a loader is, apart from its iterators: its plan, its group, and where the next iteration starts."""

import itertools
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from infeed.block.block import Block
from infeed.distributed.cluster import Cluster
from infeed.distributed.coordinator import FirstRound, StepPolicy
from infeed.distributed.group import Group
from infeed.distributed.local_steps import LocalSteps
from infeed.distributed.placement import Placement
from infeed.distributed.progress import Followed, Start
from infeed.distributed.proposals import DATA_IN_MEMORY
from infeed.execution.execution import evaluate
from infeed.execution.pipeline import Pipeline
from infeed.execution.state import KEY, StateSerializer, digest
from infeed.ops.sharding.files import ShardFiles
from infeed.ops.sharding.full_steps import FullSteps, is_short_only_at_end
from infeed.ops.sharding.layout import Layout
from infeed.ops.split import check_overlap
from infeed.options import AUTOTUNE, AutoShardPolicy
from infeed.planner.describe import signature
from infeed.planner.physical import physical
from infeed.planner.rules.sharding import shard
from infeed.runtime.metrics.stats import Stats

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
    ) -> None:
        check_overlap(pipeline.plan, None)
        self.pipeline, self.placement, self.tail = pipeline, placement, tail
        self.workers, self.worker = workers
        self._by_function, self.serializer = by_function, StateSerializer(pipeline, "distributed loader")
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
        self._shard(pipeline.options.distribute.auto_shard_policy, has_group)
        self.group = Group(cluster, next(_LOADERS), timeout, pipeline.seeds()) if has_group else None
        if self.group and self.group.rank == 0:
            # It must keep to these, even if loading another loader's state changes the operators' own.
            self._seeds = pipeline.seeds()
        self.close = weakref.finalize(self, _close, self.group, self._first_rounds)

    def _use_fixed_seeds(self) -> None:
        """With nobody to agree with, seeds that everyone knows are the only ones that make a partition."""
        for node in self.pipeline.plan.walk():
            if node.auto_seed and node.arguments().get("reshuffle_each_iteration") is False:
                raise ValueError(
                    f"without a process group, workers cannot share this {node.label}'s order: give it a seed"
                )
        self.pipeline.adopt(self.pipeline.fixed_seeds())

    def _shard(self, policy: AutoShardPolicy, has_group: bool) -> None:
        analysis = self.serializer.analysis
        plan, replicas, padded = analysis.plan, self.placement.replicas, self.tail == "pad"
        layout = (
            Layout(1, 0, 1, padded)
            if self._by_function
            else Layout(self.workers, self.worker, replicas, padded)
        )
        # The choice must not depend on seeds, which the ranks have yet to share.
        seeds = self.pipeline.fixed_seeds()
        sharded = shard(plan, policy, layout, has_group, partial(self._names, seeds=seeds))
        self.policy = BY_FUNCTION if self._by_function else sharded.policy.name
        self.reason = "the function shards the data" if self._by_function else sharded.reason
        own_rows, full = self.policy != "DATA", plan.batch_size
        if self._by_function:
            least_own, full = (full or 0) * replicas, full and full * replicas * self.workers
        else:
            least_own = min(layout.quotas(full)) if full else 0
        steps, drop, fewest = sharded.plan, self.tail == "drop", full or self.workers * replicas
        if drop and not is_short_only_at_end(plan):
            least = (least_own or replicas) if own_rows else fewest
            steps = FullSteps(inputs=(steps,), rows=least // replicas if self._by_function else least)
            # Workers that drop batches of their own no longer take turns at the larger shares.
            fewest = least * self.workers if own_rows else fewest
        per_step = replicas if self._by_function else 1
        self.local = LocalSteps(physical(analysis._replace(plan=steps), AUTOTUNE), sharded.layout, per_step)
        self.rules = StepPolicy(
            self.workers, self.worker, own_rows, drop, full, least_own, fewest, bool(self.placement.sharded)
        )
        self.requires_determinism = self._twins or (self.workers > 1 and not own_rows)

    def _names(self, share: ShardFiles, seeds: list[int]) -> Block | None:
        planned = share.over(physical(self.serializer.analysis._replace(plan=share.input)))
        return evaluate(self.pipeline, planned.names, seeds)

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
                    self.policy,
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
    def _key(self) -> str:
        return f"{KEY}.worker{self.worker}" if self.rules.own_rows and self.workers > 1 else KEY

    def _owner(self) -> list[int] | None:
        return [self.worker, self.workers, self.placement.replicas] if self.rules.own_rows else None

    def write(self, place: Start) -> dict[str, str]:
        content = {**place._asdict(), "seeds": self.seeds(), "policy": self.policy, "owner": self._owner()}
        return self.serializer.write(content, self._key)

    def load(self, state: Mapping[str, Any]) -> None:
        version = self.serializer.analysis.version
        content = self.serializer.read(state, self._key, self._check_owner)
        if content["policy"] != self.policy:
            self._shard(AutoShardPolicy.DATA, self.group is not None)
            self.reason = "the loaded state was saved under it"
        elif version != self.serializer.analysis.version:
            self._shard(
                AutoShardPolicy.__members__.get(self.policy, AutoShardPolicy.DATA), self.group is not None
            )
        self._seeds = content["seeds"]
        self.followed.clear()
        self.start, self.was_loaded = Start(content["epoch"], content["step"], content["position"]), True

    def _check_owner(self, content: Mapping[str, Any]) -> None:
        automatic = self.pipeline.options.distribute.auto_shard_policy is AutoShardPolicy.AUTO
        if content["owner"] is None and (self.policy == "DATA" or (automatic and not self._by_function)):
            return
        if (content["policy"], content["owner"]) != (self.policy, self._owner()):
            saved = (
                ""
                if content["owner"] is None
                else " by worker {} of {} with {} devices".format(*content["owner"])
            )
            raise ValueError(
                f"the state was saved under {content['policy']}{saved}, but this is worker {self.worker} of "
                f"{self.workers} with {self.placement.replicas} devices, under {self.policy}: only a state "
                "saved under AutoShardPolicy.DATA can move to other workers"
            )


def _close(group: Group | None, first_rounds: list[FirstRound]) -> None:
    for first_round in first_rounds:
        first_round.withdraw()
    if group:
        group.close()
