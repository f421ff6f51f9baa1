"""What every dataset can do, whatever its operators: iterate, describe itself, and take options."""

from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any, ClassVar

from infeed.block.spec import Spec
from infeed.dataset import checks
from infeed.execution.execution import element_spec
from infeed.execution.iterator import DatasetIterator, compiled
from infeed.execution.pipeline import EpochCounter, Pipeline
from infeed.options import Options
from infeed.plan.node import INFINITE_CARDINALITY, Node, static_spec
from infeed.planner.describe import before_and_after
from infeed.runtime.executors.idle_workers import IdleWorkers

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset

_NO_OPTIONS = Options().freeze()


class DatasetBase:
    # `Dataset`, which is defined on top of the operator mixins that need it.
    _result_type: ClassVar[type["Dataset"]]

    def __init__(self, pipeline: Pipeline) -> None:
        self.pipeline = pipeline

    @property
    def plan(self) -> Node:
        return self.pipeline.plan

    @classmethod
    def _derive(cls, plan: Node, inputs: Sequence["DatasetBase"] = (), *, random: bool = False) -> "Dataset":
        """A dataset for `plan`, which inherits from its inputs. `random` rows depend on the epoch."""
        return cls._result_type(derived(plan, inputs, random=random))

    def _then(self, node: Callable[..., Node], *, random: bool = False, **fields: Any) -> "Dataset":
        return self._derive(node(inputs=(self.plan,), **fields), [self], random=random)

    def __iter__(self) -> DatasetIterator:
        return DatasetIterator(self.pipeline)

    def iterator(self, epoch: int | None = None) -> DatasetIterator:
        """Start the given epoch, or the next one as `iter` does."""
        return DatasetIterator(self.pipeline, None if epoch is None else checks.integer("epoch", epoch, 0))

    def as_numpy_iterator(self) -> DatasetIterator:
        """The same as `iter`: elements are NumPy values already."""
        return iter(self)

    @cached_property
    def element_spec(self) -> Spec:
        """A `TensorSpec` for each leaf. Past a function without `output_signature`, one row is probed."""
        return element_spec(self.pipeline)

    def cardinality(self) -> int:
        """The number of elements, `INFINITE_CARDINALITY` or `UNKNOWN_CARDINALITY`."""
        return self.plan.cardinality()

    def __len__(self) -> int:
        length = self.cardinality()
        if length < 0:
            raise TypeError(
                f"the dataset's length is {'infinite' if length == INFINITE_CARDINALITY else 'unknown'}"
            )
        return length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<infeed.Dataset {' > '.join(node.label for node in self.plan.walk())}>"

    def explain(self) -> str:
        """The plan as it was written, and as it runs after rewriting."""
        return before_and_after(self.plan, compiled(self.plan))

    def options(self) -> Options:
        """The merged options, read-only."""
        return self.pipeline.options

    def with_options(self, options: Options, name: str | None = None) -> "Dataset":
        """Set options for the whole pipeline. A field that is set again later wins."""
        if not isinstance(options, Options):
            raise TypeError(f"with_options needs an infeed.Options, not a {type(options).__name__}")
        return self._result_type(self.pipeline._replace(options=self.options().merge(options).freeze()))

    def apply(self, transformation_func: Callable[["Dataset"], "Dataset"]) -> "Dataset":
        """`transformation_func(self)`, to keep a chain of calls readable."""
        result = transformation_func(self._result_type(self.pipeline))
        if not isinstance(result, DatasetBase):
            raise TypeError(f"the function given to apply must return a Dataset, not a {type(result).__name__}")
        return result


def validated(dataset: "Dataset") -> "Dataset":
    """Raise now what the static shapes already reveal."""
    static_spec(dataset.plan)
    return dataset


def derived(plan: Node, inputs: Sequence[DatasetBase] = (), *, random: bool = False) -> Pipeline:
    if plan.name is not None and not isinstance(plan.name, str):
        raise TypeError(f"name must be a str, not {plan.name!r}")
    if not inputs:
        return Pipeline(plan, _NO_OPTIONS, (EpochCounter(provisional=not random),), IdleWorkers())
    parents = [each.pipeline for each in inputs]
    options = reduce(lambda earlier, later: earlier.merge(later).freeze(), [each.options for each in parents])
    clocks = tuple(dict.fromkeys(clock for each in parents for clock in each.clocks if not clock.provisional))
    # The inner datasets of an interleave may be random, so it does not share its source's count either.
    if not clocks and (random or plan.auto_seed):
        clocks = (EpochCounter(provisional=not random),)
    # The workers belong to the stage that needs them, and end with it.
    needs_workers = getattr(plan, "parallelism", None) and not any(
        getattr(n, "parallelism", None) for n in plan.input.walk()
    )
    return Pipeline(
        plan, options, clocks or parents[0].clocks, IdleWorkers() if needs_workers else parents[0].idle_workers
    )
