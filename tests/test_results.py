"""What a user's code returns is taken whole and at once, by whichever quick path suits it."""

import numpy as np
import pytest
from helpers import block_sizes, outcomes, plain

import infeed
from infeed import AUTOTUNE, Dataset
from infeed.block.arrays import object_array
from infeed.block.columns import Objects
from infeed.block.detaching import detached
from infeed.plan import sizing

LARGE = 1 << 14
SOURCES = {
    "map": lambda make, count: Dataset.range(count).map(make),
    "threads": lambda make, count: Dataset.range(count).map(make, 1),
    "stateful": lambda make, count: Dataset.range(count).map(make, stateful=True),
    "random_map": lambda make, count: Dataset.range(count).random_map(lambda i, _: make(i)),
    "generator": lambda make, count: Dataset.from_generator(lambda: map(make, range(count))),
    "sequence": lambda make, count: Dataset.from_sequence(Computed(make, count)),
}


class Computed:
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]


def described(value):
    return (value.dtype, value.shape, value.tolist()) if isinstance(value, np.ndarray) else value


ODD_ONES = [
    np.arange(3, dtype=np.int8),
    np.arange(3.0),
    np.arange(5),
    np.arange(0),
    np.arange(6)[::2],
    np.arange(6).reshape(2, 3).T,
    np.zeros((0, 3), int),
    np.arange(LARGE),
    b"bytes",
    None,
]


@pytest.mark.parametrize("usual", [np.arange(3), np.arange(6).reshape(3, 2)], ids=["vectors", "matrices"])
def test_an_odd_row_among_small_arrays_keeps_its_own_type(source, usual):
    values = [value for odd in ODD_ONES for value in [usual] * 30 + [odd] * 2]
    for rows in (7, 1000):
        with block_sizes(rows):
            assert list(map(described, source(values.__getitem__, len(values)))) == list(map(described, values))


def test_a_failure_among_small_arrays_keeps_its_place():
    dataset = Dataset.range(40).map(lambda i: np.full(2, 1 // int(i - 20)))
    rows = [plain(np.full(2, 1 // (i - 20))) if i != 20 else ZeroDivisionError for i in range(40)]
    assert outcomes(iter(dataset)) == rows


@pytest.mark.parametrize("width", [4, LARGE])
def test_reused_buffers_reach_their_batches(source, width):
    buffer = np.empty((2, width))

    def make(index):
        buffer[0], buffer[1] = index, -index
        return (buffer[0], {"other": buffer[1], "index": index}) if width == LARGE else buffer

    batches = list(source(make, 203).batch(5))
    if width == LARGE:
        assert np.concatenate([more["index"] for _, more in batches]).tolist() == list(range(203))
        batches = [np.stack([first, more["other"]], axis=1) for first, more in batches]
    assert list(map(len, batches)) == [5] * 40 + [3]
    assert (np.concatenate(batches) == (np.arange(203)[:, None] * [1, -1])[:, :, None]).all()


def test_large_rows_of_changing_sizes_are_padded(source):
    sizes = [LARGE + (index % 7 == 3) for index in range(60)]
    batches = source(lambda index: np.full(sizes[index], index + 1), len(sizes)).padded_batch(4)
    rows = [row for batch in batches for row in batch]
    assert [(np.count_nonzero(row), row.sum()) for row in rows] == [
        (n, n * (i + 1)) for i, n in enumerate(sizes)
    ]


@pytest.mark.parametrize("calls", [None, AUTOTUNE])
def test_skipped_rows_leave_no_hole_in_large_batches(calls):
    rows = Dataset.range(90).map(lambda i: np.full(LARGE, i + 0 // int(i % 11)), calls, executor="threads")
    expected = [i for i in range(90) if i % 11]
    batches = [batch[:, -1].tolist() for batch in rows.batch(4).ignore_errors(False)]
    assert batches == [expected[start : start + 4] for start in range(0, len(expected), 4)]


def test_large_rows_reach_their_steps():
    rows = Dataset.range(50).map(lambda i: np.full(LARGE, i))
    steps = infeed.distribute(rows.batch(8), num_workers=2, worker_index=1)
    assert [i for step in steps for i in step.batch[step.mask, -1]] == [i for i in range(48) if i % 8 > 3] + [
        49
    ]


def test_a_function_may_change_a_large_row_of_a_source():
    data = np.zeros((20, LARGE))

    def changed(row):
        row += 1
        return row

    assert all((batch == 1).all() for batch in Dataset.from_tensor_slices(data).map(changed).batch(3))
    assert not data.any()


@pytest.mark.parametrize("size", [2, 64])
def test_a_kept_batch_of_large_rows_holds_few_others(size):
    batches = Dataset.range(20 * 64).map(lambda i: np.full(LARGE // 4, i)).batch(size)
    assert max(batch.base.nbytes // batch.nbytes for batch in batches) <= sizing.BATCHES_IN_BUFFER


def test_a_buffer_frees_its_rows_from_their_slab():
    slab = np.zeros((10, LARGE))
    column = detached(Objects([slab[0], object_array([slab[1], None]), None]))
    assert not any(np.shares_memory(row, slab) for row in (column.array[0], column.array[1][0]))


def test_no_budget_is_too_small_to_give_every_row():
    dataset = Dataset.range(3).interleave(lambda _: Dataset.range(2).flat_map(Dataset.range), 100_000)
    assert list(dataset.with_options(infeed.Options(ram_budget=4))) == [0, 0, 0]
