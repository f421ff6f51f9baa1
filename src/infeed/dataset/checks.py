"""Argument checks that several methods share."""

import operator
import warnings
from collections.abc import Iterable, Mapping, Set
from numbers import Real
from typing import Any

import numpy as np

from infeed.block.arrays import Array
from infeed.block.spec import Signature, Spec, cast_exactly
from infeed.formats.example.features import Feature
from infeed.io.opening import compression_of
from infeed.ops.combine.repeat import Repeat
from infeed.ops.interleave.node import DEFAULT_CYCLE_LENGTH
from infeed.ops.sources.tensor_slices import listed_paths
from infeed.options import AUTOTUNE
from infeed.plan.node import Node
from infeed.plan.retained import AutoSeed
from infeed.planner.traversal import run_of

# Of inputs open at once, and of replicas.
MOST_PARTS = 1 << 20
_EXECUTORS = (None, "threads", "processes", "ray")


def integer(name: str, value: Any, least: int | None = None, most: int | None = None) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def tunable(name: str, value: Any) -> int:
    number = integer(name, value)
    if number < 1 and number != AUTOTUNE:
        raise ValueError(f"{name} must be at least 1, or AUTOTUNE, not {number}")
    return number


def files_at_once(num_parallel_reads: Any) -> int:
    count = 1 if num_parallel_reads is None else tunable("num_parallel_reads", num_parallel_reads)
    return DEFAULT_CYCLE_LENGTH if count == AUTOTUNE else count


def compression(compression_type: str | None) -> str | None:
    """None leaves it to each file's extension."""
    return None if compression_type is None else compression_of("", compression_type)


def function(name: str, value: Any) -> Any:
    if not callable(value):
        raise TypeError(f"{name} must be callable, not a {type(value).__name__}")
    return value


def seed(value: Any) -> int | AutoSeed:
    return AutoSeed() if value is None else integer("seed", value)


def signature(spec: Spec | None) -> Signature | None:
    return None if spec is None else Signature(spec)


def execution(num_parallel_calls: Any, deterministic: Any, executor: Any) -> dict[str, Any]:
    """The fields that say how a parallel stage runs. Naming an executor implies AUTOTUNE."""
    if executor not in _EXECUTORS:
        raise ValueError(f"executor must be 'threads', 'processes', 'ray' or None, not {executor!r}")
    if deterministic not in (None, True, False):
        raise TypeError(f"deterministic must be True, False or None, not {deterministic!r}")
    if num_parallel_calls is None:
        parallelism = AUTOTUNE if executor else None
    else:
        parallelism = tunable("num_parallel_calls", num_parallel_calls)
    return {"parallelism": parallelism, "deterministic": deterministic, "executor": executor}


def features(name: str, given: Mapping[str, Feature]) -> dict[str, Feature]:
    valid = isinstance(given, Mapping) and all(
        isinstance(key, str) and isinstance(feature, Feature) for key, feature in given.items()
    )
    if not valid:
        raise TypeError(f"{name} must map names to FixedLenFeature or VarLenFeature, but it is {given!r}")
    return dict(given)


def row_weights(given: Any, rows: int) -> Array:
    """Return a weight for each row, without the zeros at the end."""
    weights = np.asarray(given, np.float64)
    if weights.shape != (rows,):
        raise ValueError(f"there are {rows} rows, but the weights have shape {weights.shape}")
    if not (np.isfinite(weights.sum()) and weights.any() and weights.min() >= 0):
        raise ValueError("weights must be finite and at least 0, and one must be above 0")
    return np.trim_zeros(weights, "b")


def pack_length(value: Any) -> int:
    # Positions are int32.
    return integer("length", value, 1, 2**31 - 1)


def numbers_by_field(name: str, given: Any) -> Any:
    """Return None, a Python number, or a dict of those."""

    def number(value: Any) -> Any:
        if value is not None and (np.ndim(value) or np.asarray(value).dtype.kind not in "biufc"):
            raise TypeError(f"{name} must be a number, or a dict with a number for a field, not {given!r}")
        return None if value is None else np.asarray(value).item()

    return {key: number(each) for key, each in given.items()} if isinstance(given, Mapping) else number(given)


def range_fits(values: range, dtype: Any) -> bool:
    ends = values[0], values[-1]
    if max(abs(ends[0]), abs(ends[1]), abs(ends[1] - ends[0]) + 1) >= 2**63:
        return False
    return dtype is np.int64 or cast_exactly(np.array(ends), np.dtype(dtype), round_floats=False) is not None


def numbers_of(dtype: Any, **values: Any) -> list[Any]:
    """Return the named values as Python numbers, if `dtype` holds them."""
    if np.dtype(dtype).kind not in "iuf":
        raise TypeError(f"dtype must be an integer or a float type, not {np.dtype(dtype)}")
    numbers = []
    for name, value in values.items():
        cast = cast_exactly(np.asarray(value), np.dtype(dtype), round_floats=True)
        if cast is None or cast.ndim:
            raise TypeError(f"{name} must be a number that {np.dtype(dtype)} holds, not {value!r}")
        numbers.append(cast.item())
    return numbers


def fractions(given: Any) -> list[float]:
    """Return the shares of a split, from a list or a dict."""
    if not isinstance(given, Iterable) or isinstance(given, str | Set):
        raise TypeError(f"fractions must be a list or a dict, such as [0.9, 0.1], not {given!r}")
    shares = list(given.values() if isinstance(given, Mapping) else given)
    if not shares or not all(isinstance(share, Real) and 0 <= float(share) < np.inf for share in shares):
        raise ValueError(f"fractions must be finite numbers that are at least 0, not {shares}")
    return list(map(float, shares))


def paired(datasets: Any, weights: Any) -> tuple[Any, Any]:
    """Return a mixture's datasets and weights in one order, if they are dicts."""
    if isinstance(datasets, Set) or isinstance(weights, Set):
        raise TypeError("a set has no order, so datasets and weights must be lists or dicts")
    if not isinstance(datasets, Mapping):
        if isinstance(weights, Mapping):
            raise TypeError("weights is a dict, so datasets must be a dict with the same keys")
        return datasets, weights
    if weights is not None and not isinstance(weights, Mapping):
        raise TypeError("datasets is a dict, so weights must be a dict with the same keys")
    if weights is not None and weights.keys() != datasets.keys():
        raise ValueError(f"datasets has the keys {list(datasets)}, but weights has {list(weights)}")
    return datasets.values(), weights and [weights[key] for key in datasets]


def warn_of_repeated_files(names: Node, cycle_length: int) -> None:
    """Warn if an interleave of this input would have one file open several times."""
    run = run_of(names, lambda node: node.is_pure_map or node.ignores_values)[1]
    files = next((node.input.cardinality for node in run if isinstance(node, Repeat) and node.count != 1), 0)
    if 0 < files < cycle_length and not 0 <= names.cardinality <= files and len(listed_paths(names)):
        warnings.warn(
            f"the interleave opens {cycle_length} files at once, but repeat gives it the same {files} again "
            "and again, so copies of each row will come side by side: put repeat after interleave",
            stacklevel=3,
        )
