"""`scan`, `unique`, `rejection_resample` and the other small operators that come from tf.data."""

import collections
import gzip
import itertools

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, lists, outcomes, restored

import infeed
from infeed import AutoShardPolicy, Dataset, DistributeOptions, Options, TensorSpec, experimental
from infeed.block.arrays import object_array
from infeed.extend.testing import LENGTH, Case, Contract

Totals = collections.namedtuple("Totals", "sum seen")


def running(totals, x):
    """It changes its accumulator in place, and depends on its types."""
    totals.seen[x % 2] += 1
    return totals._replace(sum=totals.sum + np.float32(0.1)), (totals.sum, totals.seen)


def scanned(rows):
    totals = Totals(np.float32(0), np.zeros(2, np.uint8))
    for x in rows:
        totals, (total, seen) = running(totals, x)
        yield total, seen.copy()


def last_two(queue, x):
    queue.append(x)
    return queue, sum(queue)


def ragged(rows):
    for start in range(0, len(rows), 4):
        yield (
            np.array(rows[start : start + 4]),
            object_array([np.arange(x % 3) for x in rows[start : start + 4]]),
        )


def odd(x):
    return x % 2


CASES = {
    "counter": Case(
        lambda _: Dataset.counter(5, -2, np.int32).skip(1).take(4),
        lambda _: np.arange(3, -5, -2, np.int32),
        is_source=True,
    ),
    "random": Case(lambda _: Dataset.random(1).take(5), lambda _: Dataset.random(1).take(5), is_source=True),
    "from_generator with types": Case(
        lambda _: Dataset.from_generator(lambda: [(1, "a"), (2, "b")], ("uint8", bytes)),
        lambda _: [(np.uint8(1), b"a"), (np.uint8(2), b"b")],
        is_source=True,
        has_length=False,
    ),
    "scan": Case(lambda d: d.scan(Totals(np.float32(0), np.zeros(2, np.uint8)), running), scanned),
    "scan of an object": Case(
        lambda d: d.scan(collections.deque(maxlen=2), last_two), lambda rows: [max(2 * x - 1, x) for x in rows]
    ),
    "unique": Case(
        lambda d: d.map(lambda x: x * x % 7).unique(),
        lambda rows: dict.fromkeys(x * x % 7 for x in rows),
        has_length=False,
    ),
    "choose_from_datasets": Case(
        lambda d: Dataset.choose_from_datasets([d, Dataset.range(20, 22)], Dataset.range(2).repeat(), False),
        lambda rows: [
            x for pair in itertools.zip_longest(rows, np.arange(20, 22)) for x in pair if x is not None
        ],
        has_length=False,
    ),
    "ragged_batch": Case(lambda d: d.map(lambda x: (x, np.arange(x % 3))).ragged_batch(4), ragged),
    "rejection_resample": Case(
        lambda d: d.rejection_resample(odd, [0, 1], [0.5, 0.5]),
        lambda rows: [(x % 2, x) for x in rows[1::2]],
        has_length=False,
    ),
    "assert_cardinality": Case(lambda d: d.filter(np.isfinite).assert_cardinality(len(d)), list),
}


class TestContract(Contract):
    @pytest.fixture(params=[*CASES, "FixedLengthRecordDataset"])
    def case(self, request, tmp_path):
        if request.param in CASES:
            return CASES[request.param]
        (tmp_path / "a").write_bytes(b"headabcdefghi.")
        (tmp_path / "b.gz").write_bytes(gzip.compress(b"headjklmno."))
        return Case(
            lambda _: infeed.FixedLengthRecordDataset(tmp_path / "*", 3, 4, 1),
            lambda _: [b"abc", b"def", b"ghi", b"jkl", b"mno"],
            is_source=True,
            has_length=False,
        )


@pytest.mark.parametrize(("content", "records"), [(b"hhabcd", [b"abc"]), (b"h", [])])
def test_a_cut_file_of_fixed_length_records(content, records, tmp_path):
    (tmp_path / "a").write_bytes(content)
    found = outcomes(iter(infeed.FixedLengthRecordDataset(tmp_path / "a", 3, 2)))
    assert found == [*records, infeed.DataLossError]


def test_a_scan_resumes_without_the_earlier_rows(monkeypatch):
    monkeypatch.setattr("infeed.ops.scan._SAVING_SHARE", np.inf)
    calls = []
    dataset = Dataset.range(1000).scan(0, lambda total, x: calls.append(x) or (total + x, total))
    with block_sizes(10):
        outcomes(iterator := iter(dataset), 900)
        calls.clear()
        assert next(restored(dataset, iterator.state_dict())) == sum(range(900))
    assert min(calls) >= 890


def test_scan_and_reduce_get_a_tuple_whole_and_leave_the_initial_state_alone():
    pairs, seen = Dataset.zip(Dataset.range(2), Dataset.range(5, 7)), []

    def add(total, pair):
        total += [sum(pair)]
        return total

    assert list(pairs.scan(seen, lambda total, pair: (add(total, pair), len(total))).repeat(2)) == [1, 2, 1, 2]
    assert (pairs.reduce(seen, add), seen) == ([5, 7], [])


@pytest.mark.parametrize("initial", [[0.8, 0.1, 0.1], None])
def test_resampling_gives_the_target_shares_repeats_no_row_and_resumes(initial):
    def build(count):
        return Dataset.range(count).rejection_resample(lambda x: max(x % 10 - 7, 0), [1, 1, 2], initial, seed=0)

    classes, rows = build(20_000).batch(20_000).get_single_element()
    assert np.allclose(np.bincount(classes) / len(classes), [0.25, 0.25, 0.5], atol=0.025)
    assert (np.diff(rows) > 0).all()
    assert_resumes_everywhere(lambda: build(3 * LENGTH))


def test_random_changes_with_the_epoch_only_if_asked():
    for rerandomize, distinct in [(None, 1), (True, 4)]:
        dataset = Dataset.random(None, rerandomize).take(3).batch(3).repeat(2)
        assert len({tuple(batch) for _ in range(2) for batch in lists(dataset)}) == distinct


@pytest.mark.parametrize(
    "build",
    [
        lambda d: d.scan(0, lambda total, x: (total + x, total)),
        lambda d: d.map(lambda x: x // 2 % 9).unique(),
        lambda d: d.assert_cardinality(24),
        lambda d: d.rejection_resample(odd, [1, 3], seed=0).map(lambda _, x: x),
        lambda d: d.window(2, 1).flat_map(lambda w: w),
        lambda d: d.batch(2, shift=1).unbatch(),
        lambda d: d.group_by_window(odd, lambda _, w: w.take(2), 5),
        lambda d: Dataset.choose_from_datasets([d, d.map(np.negative)], Dataset.random(0).map(odd)),
    ],
)
def test_workers_together_give_the_rows_and_refuse_to_divide_the_files(build, tmp_path):
    for index in range(2):
        (tmp_path / f"{index}.txt").write_text("".join(f"{12 * index + x:02}\n" for x in range(12)))

    def batches(policy):
        options = Options(distribute=DistributeOptions(auto_shard_policy=policy))
        return build(infeed.TextLineDataset(tmp_path / "*.txt").map(int)).batch(4).with_options(options)

    loaders = [
        infeed.distribute(batches(AutoShardPolicy.AUTO), num_workers=2, worker_index=i) for i in range(2)
    ]
    found = [
        [x for step in steps for x in step.batch[step.mask].tolist()] for steps in zip(*loaders, strict=True)
    ]
    assert found == lists(batches(AutoShardPolicy.AUTO))
    with pytest.raises(ValueError, match="FILE cannot be used"):
        infeed.distribute(batches(AutoShardPolicy.FILE), num_workers=2, worker_index=0)


def test_ragged_batches_stack_the_fields_of_a_known_shape_and_unbatch():
    rows = Dataset.from_tensor_slices({"pair": np.ones((3, 2)), "ids": [[1], [2], [3, 4]]})
    batches = rows.ragged_batch(2)
    assert batches.element_spec == {"pair": TensorSpec((None, 2), float), "ids": TensorSpec((None,), object)}
    assert [(each["pair"].shape, each["ids"].shape) for each in batches] == [((2, 2), (2,)), ((1, 2), (1,))]
    assert outcomes(iter(batches.unbatch())) == outcomes(iter(rows))


def test_experimental_spellings():
    rows = experimental.from_list([3, 1, 3, 2])
    assert lists(rows.apply(experimental.map_and_batch(np.negative, 3, drop_remainder=True))) == [[-3, -1, -3]]
    assert sorted(rows.apply(experimental.shuffle_and_repeat(4, 2, 0))) == [1, 1, 2, 2, 3, 3, 3, 3]
    assert list(experimental.choose_from_datasets([rows.take(0), rows], Dataset.range(2))) == [3]
    sloppy = Dataset.range(3).apply(experimental.parallel_interleave(Dataset.range, 2, sloppy=True))
    assert sorted(sloppy) == [0, 0, 1] and "deterministic=False" in sloppy.explain()
    assert experimental.at(Dataset.range(9).filter(odd).cache(), 2) == 5
    with pytest.raises(IndexError):
        experimental.at(Dataset.range(9).filter(odd).cache(), 4)


@pytest.mark.parametrize(
    ("build", "error", "text"),
    [
        (lambda d: d.scan(0, max).ignore_errors(), TypeError, r"must return \(new_state, output\)"),
        (lambda d: d.batch(2).unique(), TypeError, "one integer or one text"),
        (lambda d: d.map(float).unique().ignore_errors(), TypeError, "one integer or one text"),
        (lambda d: d.filter(odd).assert_cardinality(1).ignore_errors(), ValueError, "expects 1 rows.*has more"),
        (lambda d: d.assert_cardinality(-1), ValueError, "expects endless rows, but the dataset has 5"),
        (lambda d: d.rejection_resample(int, [1, 1]), ValueError, "gave 2, but target_dist has 2 classes"),
        (lambda d: d.rejection_resample(odd, [1, 1], [1, 0]), ValueError, "wants rows of class 1"),
        (lambda d: d.rejection_resample(odd, [1, -1]), ValueError, "target_dist needs finite shares"),
        (lambda d: Dataset.choose_from_datasets([d], d), ValueError, "1 datasets to choose from.*gave 1"),
        (lambda d: Dataset.choose_from_datasets([d], d.map(float)), TypeError, "one integer for each row"),
        (lambda d: d.map(abs, 2, synchronous=True), ValueError, "synchronous=True cannot go"),
        (lambda d: Dataset.counter(0.5), TypeError, "start must be a number that int64 holds"),
        (lambda d: Dataset.from_generator(list, output_shapes=[2]), TypeError, "needs output_types"),
        (lambda d: Dataset.from_generator(list, TensorSpec(()), "rows"), TypeError, "pass a name as name="),
        (lambda d: Dataset.from_generator(list, (int, int), [[]]), TypeError, "must nest as output_types"),
    ],
)
def test_mistakes(build, error, text):
    with pytest.raises(error, match=text):
        list(build(Dataset.range(5)))


def test_a_field_may_be_none():
    rows = [(0, None), (1, None), (2, None)]
    sliced = Dataset.from_tensor_slices(([0, 1, 2], None))
    assert sliced.element_spec == (TensorSpec((), int), TensorSpec((), object))
    assert list(sliced) == list(sliced.batch(2).unbatch()) == rows
    assert list(Dataset.range(3).map(lambda x: (x, None), batched=True)) == rows
    batches = Dataset.range(3).batch(2).map(lambda x: (x, None))
    for each in (batches, batches.rebatch(1), batches.rebatch(num_replicas=2)):
        assert list(each.unbatch()) == rows
    sometimes = Dataset.from_iterable([(None, [1]), ([2], [3])])
    assert list(sometimes.unbatch()) == [(None, 1), (2, 3)]
    with pytest.raises(ValueError, match="None throughout"):
        list(Dataset.from_tensors((None, None)).unbatch())
    with pytest.raises(ValueError, match="at least one array or list"):
        Dataset.from_tensor_slices({"a": None})


@pytest.mark.parametrize("signature", [None, TensorSpec([None], bytes)])
def test_a_str_pads_bytes(signature):
    rows = Dataset.from_generator(lambda: [[b"a"], [b"b", b"c"]], output_signature=signature)
    assert lists(rows.padded_batch(2, padding_values="é")) == [[[b"a", "é".encode()], [b"b", b"c"]]]
