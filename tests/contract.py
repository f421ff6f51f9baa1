"""What every source and operator promises. A test class with a fixture `case` inherits these tests."""

import gc
import threading
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, eventually, outcomes, plain

import infeed
from infeed.block.structure import flatten

LENGTH = 11


@dataclass
class Case:
    """`apply` gets a dataset of the integers below LENGTH, or of none; a source ignores it.

    `expected` gets those integers as a list. With `any_order`, only the rows are compared.
    """

    apply: Callable[[infeed.Dataset], infeed.Dataset]
    expected: Callable[[list], list]
    any_order: bool = False
    is_source: bool = False
    # Whether a failed input row may be passed over, or takes other rows' places with it.
    may_hide_errors: bool = False

    def build(self, length=LENGTH):
        return self.apply(infeed.Dataset.range(length))


def _fail_on_one(value):
    if value == 1:
        raise KeyError("one")
    return value


def _scribble(element):
    for leaf in flatten(element)[1]:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "iuf":
            leaf[...] = 99


def _own_threads():
    return [thread.name for thread in threading.enumerate() if thread.name.startswith("infeed")]


class Contract:
    def check_rows(self, case, length):
        found = outcomes(iter(case.build(length)))
        expected = [plain(row) for row in case.expected(list(np.arange(length)))]
        assert sorted(found, key=repr) == sorted(expected, key=repr) if case.any_order else found == expected
        return found

    def test_rows_do_not_depend_on_block_sizes(self, case):
        rows = self.check_rows(case, LENGTH)
        for size in (1, 2, 5):
            with block_sizes(size, read_bytes=7 * size):
                assert self.check_rows(case, LENGTH) == rows

    def test_empty_input(self, case):
        self.check_rows(case, 0)

    def test_spec_covers_the_rows(self, case):
        dataset = case.build()
        structure, specs = flatten(dataset.element_spec)
        for row in dataset:
            for leaf, spec in zip(structure.leaves(row), specs, strict=True):
                if isinstance(spec.dtype, np.dtype):
                    assert leaf.dtype == spec.dtype
                if isinstance(leaf, np.ndarray | np.generic) and spec.dtype is not object:
                    assert all(want in (None, size) for want, size in zip(spec.shape, leaf.shape, strict=True))
                else:
                    assert isinstance(leaf, spec.dtype)

    @pytest.mark.parametrize("length", [0, LENGTH])
    def test_length_is_right_where_known(self, case, length):
        dataset = case.build(length)
        assert dataset.cardinality() in (infeed.UNKNOWN_CARDINALITY, len(outcomes(iter(dataset))))

    def test_an_error_arrives_as_itself_and_resumes(self, case):
        def build():
            return case.apply(infeed.Dataset.range(LENGTH).map(_fail_on_one))

        errors = [row for row in outcomes(iter(build())) if isinstance(row, type)]
        assert set(errors) == {KeyError} or (not errors and (case.is_source or case.may_hide_errors))
        if errors:
            assert_resumes_everywhere(build)

    def test_rows_belong_to_their_receiver(self, case):
        dataset = case.build()
        expected = outcomes(dataset.iterator(epoch=0))
        for _ in range(2):
            for row, wanted in zip(dataset.iterator(epoch=0), expected, strict=True):
                assert plain(row) == wanted
                _scribble(row)

    def test_close_ends_it_and_its_threads(self, case):
        gc.collect()
        before = _own_threads()
        with block_sizes(1), iter(case.build()) as iterator:
            next(iterator)
        assert outcomes(iterator) == []
        assert eventually(lambda: len(_own_threads()) <= len(before)), _own_threads()

    @pytest.mark.parametrize("size", [2, 1000])
    def test_resumes_at_every_position(self, case, size):
        with block_sizes(size, read_bytes=20 * size):
            assert_resumes_everywhere(case.build)
