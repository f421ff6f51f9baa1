"""The operators that decode records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.formats.example import ParseExample
from infeed.formats.features import Feature
from infeed.options import AUTOTUNE

if TYPE_CHECKING:
    from infeed.dataset.dataset import Dataset


def _features(name: str, features: Mapping[str, Feature]) -> dict[str, Feature]:
    valid = isinstance(features, Mapping) and all(
        isinstance(key, str) and isinstance(feature, Feature) for key, feature in features.items()
    )
    if not valid:
        raise TypeError(f"{name} must map names to FixedLenFeature or VarLenFeature, but it is {features!r}")
    return dict(features)


class ParsingOperators(DatasetBase):
    def parse_example(
        self,
        features: Mapping[str, Feature],
        num_parallel_calls: int | None = AUTOTUNE,
        name: str | None = None,
    ) -> "Dataset":
        """Parse serialised Examples into dicts, on as many threads as there are cores.

        >>> records = Dataset.from_tensors(encode_example({"tokens": [1, 2]}))
        >>> list(records.parse_example({"tokens": VarLenFeature("int64")}))
        [{'tokens': array([1, 2])}]
        """
        if not (checked := _features("features", features)):
            raise ValueError("parse_example needs at least one feature")
        return self._then(
            ParseExample, features=checked, **checks.execution(num_parallel_calls, True, None), name=name
        )
