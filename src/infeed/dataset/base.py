"""What each group of `Dataset`'s methods needs of it. `D` is `Dataset`, which imports those groups."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from infeed.block.spec import Spec
from infeed.dataset import checks
from infeed.execution.pipeline import Pipeline
from infeed.ops.map.map import SignatureCheck
from infeed.plan.node import Node
from infeed.plan.specs import static_spec

D = TypeVar("D", bound="DatasetBase[Any]")


class DatasetBase(Generic[D]):
    pipeline: Pipeline

    @property
    def plan(self) -> Node:
        return self.pipeline.plan

    def _then(self, node: Callable[..., Node], *, random: bool = False, **fields: Any) -> D:
        """Return a dataset with one more node. `random` rows depend on the epoch."""
        raise NotImplementedError


def validated(dataset: D) -> D:
    """Raise now what the static shapes already reveal."""
    static_spec(dataset.plan)
    return dataset


def with_signature(dataset: D, output_signature: Spec | None) -> D:
    """Return a dataset whose rows are held to the signature, if there is one."""
    if output_signature is None:
        return dataset
    signature = checks.signature(output_signature)
    checked: D = dataset._then(SignatureCheck, function=None, signature=signature, name=dataset.plan.name)
    return checked
