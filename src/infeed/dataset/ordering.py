"""The operators that pick, repeat and reorder rows without looking at them."""

from typing import TYPE_CHECKING

from infeed.block.spec import common_spec
from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.ops.combine.concatenate import Concatenate
from infeed.ops.combine.repeat import Repeat
from infeed.ops.prefetch import Prefetch
from infeed.ops.select.counting import Enumerate, Shard, Skip, Take, unseeded_order
from infeed.ops.shuffle.node import Shuffle
from infeed.options import AUTOTUNE
from infeed.plan.node import UNKNOWN_CARDINALITY, static_spec

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


class OrderingOperators(DatasetBase):
    def shuffle(
        self,
        buffer_size: int | None = None,
        seed: int | None = None,
        reshuffle_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> "Dataset":
        """Shuffle through a sliding buffer of `buffer_size` rows, or fully if it is None.

        A full shuffle needs a dataset that can be read by index: arrays or a sequence, through any of map,
        shuffle, shard, take, skip, repeat and cache.

        >>> sorted(int(x) for x in Dataset.range(4).shuffle(seed=0))
        [0, 1, 2, 3]
        """
        if buffer_size is None and not self.plan.indexable:
            culprit = next(node for node in self.plan.walk() if not node.indexable)
            raise ValueError(
                f"a full shuffle needs rows by index, which {culprit.label} cannot give: pass buffer_size"
            )
        if buffer_size == UNKNOWN_CARDINALITY:
            # tf.data's spelling of a full shuffle, `shuffle(ds.cardinality())`, holds every row.
            buffer_size = 1 << 62
        reshuffle = reshuffle_each_iteration is None or bool(reshuffle_each_iteration)
        return self._then(
            Shuffle,
            buffer_size=None if buffer_size is None else checks.integer("buffer_size", buffer_size, 1),
            seed=checks.seed(seed),
            reshuffle=reshuffle,
            name=name,
            random=reshuffle,
        )

    def take(self, count: int, name: str | None = None) -> "Dataset":
        """The first `count` rows, or all if it is -1.

        >>> [int(x) for x in Dataset.range(9).take(2)]
        [0, 1]
        """
        count = checks.integer("count", count, -1)
        return self._result_type(self.pipeline) if count == -1 else self._then(Take, count=count, name=name)

    def skip(self, count: int, name: str | None = None) -> "Dataset":
        """The rows after the first `count`, or none if it is -1.

        >>> [int(x) for x in Dataset.range(4).skip(2)]
        [2, 3]
        """
        count = checks.integer("count", count, -1)
        return self.take(0, name) if count == -1 else self._then(Skip, count=count, name=name)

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
        clocks = tuple(clock.of_shard(shards, shard) for clock in pipeline.clocks)
        return self._result_type(pipeline._replace(clocks=clocks))

    def enumerate(self, start: int = 0, name: str | None = None) -> "Dataset":
        """Pairs of a count and a row.

        >>> [(int(i), text) for i, text in Dataset.from_tensor_slices(["a", "b"]).enumerate(1)]
        [(1, 'a'), (2, 'b')]
        """
        return self._then(Enumerate, start=checks.integer("start", start), name=name)

    def concatenate(self, dataset: "Dataset", name: str | None = None) -> "Dataset":
        """These rows, and then those of `dataset`.

        >>> [int(x) for x in Dataset.range(2).concatenate(Dataset.range(1))]
        [0, 1, 0]
        """
        if not isinstance(dataset, DatasetBase):
            raise TypeError(f"concatenate needs a Dataset, not a {type(dataset).__name__}")
        specs = [static_spec(each.plan) for each in (self, dataset)]
        if None not in specs:
            common_spec(*specs)
        # One node for a whole chain, which would otherwise be too deep to walk.
        before = (
            self.plan.inputs if isinstance(self.plan, Concatenate) and self.plan.name == name else (self.plan,)
        )
        return self._derive(Concatenate(inputs=(*before, dataset.plan), name=name), [self, dataset])

    def prefetch(self, buffer_size: int | None = AUTOTUNE, name: str | None = None) -> "Dataset":
        """Make rows on another thread, at least `buffer_size` ahead, within the memory budget.

        >>> [int(x) for x in Dataset.range(2).prefetch(AUTOTUNE)]
        [0, 1]
        """
        size = AUTOTUNE if buffer_size is None else checks.integer("buffer_size", buffer_size, AUTOTUNE)
        return self._then(Prefetch, buffer_size=size, name=name) if size else self._result_type(self.pipeline)
