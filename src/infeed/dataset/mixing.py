"""The operator that draws rows from several datasets."""

from collections.abc import Iterable
from functools import partial, reduce
from typing import TYPE_CHECKING, cast

from infeed.block.spec import common_spec
from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.ops.combine.sample import Sample, checked_weights
from infeed.plan.node import static_spec

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


class MixingOperators(DatasetBase):
    @staticmethod
    def sample_from_datasets(
        datasets: Iterable["Dataset"],
        weights: "Iterable[float] | Dataset | None" = None,
        seed: int | None = None,
        stop_on_empty_dataset: bool = False,
        rerandomize_each_iteration: bool | None = True,
        name: str | None = None,
    ) -> "Dataset":
        """Draw each row from one of `datasets`, with chances in proportion to `weights`, by default equal.

        Each dataset keeps its order. When one ends, the others go on, unless `stop_on_empty_dataset`.
        `weights` may be a dataset with a vector for each draw, and then the mixture ends with it.

        >>> mixed = Dataset.sample_from_datasets([Dataset.range(2), Dataset.range(10, 13)], [1, 3], seed=0)
        >>> sorted(int(x) for x in mixed)
        [0, 1, 10, 11, 12]
        """
        inputs = [] if isinstance(datasets, DatasetBase) else list(datasets)
        if isinstance(datasets, DatasetBase) or not all(isinstance(each, DatasetBase) for each in inputs):
            raise TypeError("sample_from_datasets needs a list of datasets")
        if not inputs:
            raise ValueError("sample_from_datasets needs at least one dataset")
        reduce(common_spec, [spec for each in inputs if (spec := static_spec(each.plan)) is not None] or [()])
        shares = None
        if isinstance(weights, DatasetBase):
            inputs.append(cast("Dataset", weights).map(partial(checked_weights, len(inputs)), batched=True))
        else:
            (given,) = checked_weights(len(inputs), [[1] * len(inputs) if weights is None else list(weights)])
            if not given.any():
                return inputs[0].take(0, name)
            inputs = [each for each, weight in zip(inputs, given, strict=True) if weight]
            shares = tuple(given[given > 0].tolist())
        rerandomize = rerandomize_each_iteration is None or bool(rerandomize_each_iteration)
        plan = Sample(
            inputs=tuple(each.plan for each in inputs),
            weights=shares,
            seed=checks.seed(seed),
            stop_on_empty=bool(stop_on_empty_dataset),
            rerandomize=rerandomize,
            name=name,
        )
        return DatasetBase._derive(plan, inputs, random=rerandomize)
