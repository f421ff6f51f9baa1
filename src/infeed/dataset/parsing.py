"""The operators that decode records."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from infeed.dataset import checks
from infeed.dataset.base import DatasetBase
from infeed.formats.example.features import Feature
from infeed.formats.example.parser import ParseExample
from infeed.formats.example.sequence_parser import ParseSequenceExample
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

    def parse_sequence_example(
        self,
        context_features: Mapping[str, Feature] | None = None,
        sequence_features: Mapping[str, Feature] | None = None,
        num_parallel_calls: int | None = AUTOTUNE,
        name: str | None = None,
    ) -> "Dataset":
        """Parse serialised SequenceExamples into pairs of dicts: `(context, sequences)`.

        A sequence feature describes one step. `FixedLenFeature` and `FixedLenSequenceFeature` give an array
        with the steps on axis 0; `VarLenFeature` gives an object array with a 1-D array for each step. A
        missing list has no steps, except that `FixedLenSequenceFeature` asks for `allow_missing=True`.

        >>> record = bytes.fromhex("12170a150a017812100a061a040a0201020a061a040a020304")
        >>> steps = {"x": FixedLenFeature((2,), "int64")}
        >>> [lists["x"].tolist() for _, lists in Dataset.from_tensors(record).parse_sequence_example({}, steps)]
        [[[1, 2], [3, 4]]]
        """
        context = _features("context_features", {} if context_features is None else context_features)
        lists = _features("sequence_features", {} if sequence_features is None else sequence_features)
        if not context and not lists:
            raise ValueError("parse_sequence_example needs at least one feature")
        execution = checks.execution(num_parallel_calls, True, None)
        return self._then(ParseSequenceExample, features=context, lists=lists, **execution, name=name)
