"""The contract that every source and operator keeps, as pytest tests.

A test class that inherits `Contract` and has a fixture `case`, which gives a `Case`, runs them all.
"""

import json
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from infeed.block.structure import flatten
from infeed.dataset.dataset import Dataset
from infeed.execution.iterator import DatasetIterator
from infeed.plan import sizing
from infeed.plan.node import UNKNOWN_CARDINALITY

LENGTH = 11


@dataclass
class Case:
    """One use of a source or an operator, and the rows that it should give.

    `apply` gets a dataset of the integers below `LENGTH`, or an empty one; a source ignores it. `expected` gets
    those integers as a list. With `any_order`, the order of the rows is not compared.
    """

    apply: Callable[[Dataset], Dataset]
    expected: Callable[[list[Any]], Iterable[Any]]
    any_order: bool = False
    is_source: bool = False
    # Whether a failed input row may be passed over, or takes other rows' places with it.
    may_hide_errors: bool = False
    has_length: bool = True

    def build(self, length: int = LENGTH) -> Dataset:
        return self.apply(Dataset.range(length))


def plain(value: Any) -> Any:
    """Return an element as comparable data that shows its dtypes and shapes."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map(plain, value))
    if isinstance(value, np.ndarray | np.generic):
        items = list(map(plain, value.flat)) if value.dtype == object else value.ravel().tolist()
        return str(value.dtype), value.shape, [repr(item) if item != item else item for item in items]
    return value


def outcomes(iterator: Iterator[Any], limit: int | None = None) -> list[Any]:
    """Return the iterator's next rows, with the type of each error in its row's place."""
    found: list[Any] = []
    while limit is None or len(found) < limit:
        try:
            found.append(plain(next(iterator)))
        except StopIteration:
            break
        except Exception as error:
            found.append(type(error))
            if found[-500:].count(type(error)) == 500:
                raise
    return found


@contextmanager
def block_sizes(rows: int, read_bytes: int | None = None) -> Iterator[None]:
    """Make blocks, and reads of files, this small for a while."""
    before = sizing.BLOCK_ROWS, sizing.READ_BYTES
    sizing.BLOCK_ROWS, sizing.READ_BYTES = rows, read_bytes or sizing.READ_BYTES
    try:
        yield
    finally:
        sizing.BLOCK_ROWS, sizing.READ_BYTES = before


def restored(dataset: Dataset, state: Any) -> DatasetIterator:
    (iterator := iter(dataset)).load_state_dict(json.loads(json.dumps(state)))
    return iterator


def assert_resumes_everywhere(build: Callable[[], Dataset], every: int = 1) -> None:
    """Check that a dataset built anew goes on from each position, also if saved again straight away."""
    iterator, states, rows = iter(build()), list[Any](), list[Any]()
    while len(states) == len(rows):
        states.append(iterator.state_dict())
        rows += outcomes(iterator, 1)
    for done, state in [*list(enumerate(states))[::every], (len(rows), iterator.state_dict())]:
        again = restored(build(), restored(build(), state).state_dict())
        assert outcomes(again, 1) == rows[done : done + 1], f"after {done} rows"
        assert outcomes(restored(build(), again.state_dict())) == rows[done + 1 :], f"after {done} + 1 rows"
        assert outcomes(again) == rows[done + 1 :], f"after {done} rows"


def _fail_on_one(value: int) -> int:
    if value == 1:
        raise KeyError("one")
    return value


class Contract:
    """The tests of a source or an operator. Inherit them, and add a fixture `case` that gives a `Case`."""

    def check_rows(self, case: Case, length: int) -> list[Any]:
        found = outcomes(iter(case.build(length)))
        expected = [plain(row) for row in case.expected(list(np.arange(length)))]
        assert sorted(found, key=repr) == sorted(expected, key=repr) if case.any_order else found == expected
        return found

    def test_rows_do_not_depend_on_block_sizes(self, case: Case) -> None:
        rows = self.check_rows(case, LENGTH)
        for size in (1, 2, 5):
            with block_sizes(size, read_bytes=7 * size):
                assert self.check_rows(case, LENGTH) == rows

    def test_empty_input(self, case: Case) -> None:
        assert case.build(0).cardinality() in (UNKNOWN_CARDINALITY, len(self.check_rows(case, 0)))

    def test_spec_covers_the_rows(self, case: Case) -> None:
        structure, specs = flatten((dataset := case.build()).element_spec)
        for row in dataset.as_numpy_iterator():
            for leaf, spec in zip(structure.leaves(row), specs, strict=True):
                if isinstance(spec.dtype, np.dtype):
                    assert leaf.dtype == spec.dtype
                if isinstance(leaf, np.ndarray | np.generic) and spec.dtype is not object:
                    assert all(want in (None, size) for want, size in zip(spec.shape, leaf.shape, strict=True))
                else:
                    assert isinstance(leaf, spec.dtype)

    def test_length(self, case: Case) -> None:
        length = len(outcomes(iter(case.build())))
        assert case.build().cardinality() == (length if case.has_length else UNKNOWN_CARDINALITY)

    def test_an_error_arrives_as_itself_and_resumes(self, case: Case) -> None:
        def build() -> Dataset:
            return case.apply(Dataset.range(LENGTH).map(_fail_on_one))

        errors = [row for row in outcomes(iter(build())) if isinstance(row, type)]
        assert set(errors) == {KeyError} or (not errors and (case.is_source or case.may_hide_errors))
        if errors:
            assert_resumes_everywhere(build)

    def test_rows_belong_to_their_receiver(self, case: Case) -> None:
        expected = outcomes((dataset := case.build()).iterator(epoch=0))
        for _ in range(2):
            for row, wanted in zip(dataset.iterator(epoch=0), expected, strict=True):
                assert plain(row) == wanted
                for leaf in flatten(row)[1]:
                    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf":
                        leaf[...] = 99

    def test_close_ends_it_and_its_threads(self, case: Case) -> None:
        before = set(threading.enumerate())
        with block_sizes(1), iter(case.build()) as iterator:
            next(iterator)
        assert outcomes(iterator) == []
        for thread in set(threading.enumerate()) - before:
            if thread.name.startswith("infeed"):
                thread.join(120)
                assert not thread.is_alive(), thread.name

    def test_resumes_at_every_position(self, case: Case) -> None:
        for size in (2, 1000):
            with block_sizes(size, read_bytes=20 * size):
                assert_resumes_everywhere(case.build)
