import json
from collections import UserDict

import numpy as np
import pytest
from helpers import assert_resumes_everywhere, block_sizes, lists, message, outcomes, plain, restored
from test_pack import pair, reference

import infeed
from infeed import Dataset
from infeed.extend.testing import Case, Contract


def chat_rows(count, median=500, longest=2048):
    lengths = np.random.default_rng(0).lognormal(np.log(median), 0.9, count).clip(1, longest).astype(int)
    return [np.full(length, number + 1, np.int32) for number, length in enumerate(lengths)]


def tokens(row):
    return len(row["x"])


def sequence(number):
    return np.full(number * 5 % 7, number + 1)


def best_fit(inputs, limits, bins, drop=False):
    def size(group):
        return sum(len(row[key]) for _, row in group for key in limits)

    def fits(group):
        return all(sum(len(row[key]) for _, row in group) <= limit for key, limit in limits.items())

    opened, closed = [], []
    for item in enumerate(row for row in inputs if any(map(len, row.values()))):
        own = max((group for group in opened if fits([*group, item])), key=size, default=None)
        if own is None:
            opened.append(own := [])
        own.append(item)
        if size(own) < sum(limits.values()):
            overdue = item[0] - opened[0][0][0] > 16 * max(sum(map(len, opened)), bins)
            own = opened[0] if overdue else max(opened, key=size) if len(opened) > bins else None
        if own:
            closed.append(own)
            opened = [group for group in opened if group is not own]
    return [reference([row for _, row in group], limits)[0] for group in closed + ([] if drop else opened)]


def prepared(inputs, limits, eos=None, truncate=False, split=False):
    for row in inputs:
        ends = {key: [] if (eos or {}).get(key) is None else [eos[key]] for key in row}
        row = {key: x[: limits[key] - len(ends[key])] if truncate else x for key, x in row.items()}
        row = {key: np.append(x, np.array(ends[key], x.dtype)) for key, x in row.items()}
        if not split:
            yield row
        for piece in range(max(map(len, row.values())) if split else 0):
            yield {key: x[piece * limits[key] : (piece + 1) * limits[key]] for key, x in row.items()}


class TestPackOptions(Contract):
    @pytest.fixture(
        params=[
            (8, {"bins": 2}),
            (7, {"bins": 3, "drop_remainder": True, "eos": {"x": 99, "a": None}}),
            (4, {"bins": 2, "split": True, "eos": {"x": 99, "a": 0.25}}),
            (4, {"bins": 2, "truncate": True}),
            (4, {"truncate": True, "eos": {"x": 99, "a": None}}),
            (4, {"split": True, "eos": {"x": 0, "a": 1}}),
        ],
        ids=str,
    )
    def case(self, request):
        length, options = request.param
        limits, get = {"x": length, "a": 3}, options.get

        def expected(numbers):
            early = get("split") and get("bins")
            inputs = prepared(map(pair, numbers), limits, get("eos"), get("truncate"), early)
            if get("bins"):
                return best_fit(inputs, limits, get("bins"), get("drop_remainder"))
            return reference(inputs, limits, get("split"))

        return Case(lambda numbers: numbers.map(pair).pack(limits, **options), expected, has_length=False)


@pytest.mark.parametrize(("keys", "bins"), [("x", 2), ("x", 16), ("ba", 5)])
@pytest.mark.parametrize("size", [7, 8192])
def test_best_fit_matches_the_reference(keys, bins, size):
    rng = np.random.default_rng(0)
    fields = {key: [rng.integers(1, 99, n, np.int16) for n in rng.integers(0, 50, 400)] for key in keys}
    inputs = [dict(zip(keys, values, strict=True)) for values in zip(*fields.values(), strict=True)]
    dataset = Dataset.from_tensor_slices(fields).pack(64, bins=bins)
    with block_sizes(size):
        rows = list(dataset)
        assert_resumes_everywhere(lambda: dataset, every=200)
    assert plain(rows) == plain(best_fit(inputs, dict.fromkeys(keys, 64), bins))
    assert list(rows[0])[::3] == list(keys)


def test_best_fit_wastes_little():
    rows = chat_rows(10_000)
    packed = np.stack([row["x"] for row in Dataset.from_tensor_slices({"x": rows}).pack(2048, bins=64)])
    assert np.bincount(packed.ravel())[1:].tolist() == list(map(len, rows))
    assert (packed == 0).mean() < 0.02


@pytest.mark.parametrize(("median", "length"), [(500, 2048), (30, 4096)])
def test_the_state_of_best_fit_is_small(median, length):
    dataset = Dataset.from_tensor_slices({"x": chat_rows(3000, median)}).repeat().pack(length, bins=64)
    iterator = iter(dataset)
    for _ in range(600):
        next(iterator)
    assert len(json.dumps(state := iterator.state_dict())) < 16_000
    assert outcomes(restored(dataset, state), 70) == outcomes(iterator, 70)


def test_an_open_row_does_not_wait_for_ever():
    first, rest = (Dataset.from_tensor_slices({"x": [x]}) for x in ([1] * 4, [2] * 7))
    dataset = first.concatenate(rest.repeat()).pack(8, bins=2).take(60)
    assert [row["x"][0] for row in dataset].count(1) == 1
    assert_resumes_everywhere(lambda: dataset, every=7)


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize("bad", [{"x": [9] * 5}, {"x": "text"}, {"x": [9], "y": [9]}, [9]])
def test_a_bad_input_takes_no_place_in_a_bin(bad, size):
    def build():
        rows = [{"x": [1, 2, 3]}, bad, {"x": [4, 5]}, bad, {"x": [6]}, {"x": [7]}]
        return Dataset.from_sequence(rows).pack(4, bins=2)

    with block_sizes(size):
        found = [row if isinstance(row, type) else row["x"][2] for row in outcomes(iter(build()))]
        assert found == [ValueError, ValueError, [1, 2, 3, 6], [4, 5, 7, 0]]
        assert_resumes_everywhere(build)


@pytest.mark.parametrize("size", [1, 100])
def test_best_fit_takes_any_key_order_dtype_and_row_size(size):
    rows = [
        {"a": np.int8([1] * 5), "b": [1]},
        {"b": [2], "a": np.full(9000, 300)},
        {"a": [3], "b": np.int8([3])},
    ]
    with block_sizes(size):
        (row,) = Dataset.from_sequence(rows).pack({"a": 9010, "b": 7}, bins=2, eos={"a": 7, "b": 8})
    assert row["a"].tolist() == [1] * 5 + [7] + [300] * 9000 + [7, 3, 7, 0]
    assert row["b"].tolist() == [1, 8, 2, 8, 3, 8, 0]


@pytest.mark.parametrize("bins", [1, 2])
def test_padding_values(bins):
    dataset = Dataset.from_tensor_slices({"x": [[1, 2], [3]], "labels": [[4, 5], [6]]})
    (row,) = dataset.pack(6, bins=bins, padding_values={"labels": -100})
    assert lists([row["x"], row["labels"]]) == [[1, 2, 3, 0, 0, 0], [4, 5, 6, -100, -100, -100]]
    (row,) = dataset.pack(4, bins=bins, padding_values=np.int32(9))
    assert lists(row.values())[:4] == [[1, 2, 3, 9], [1, 1, 2, 0], [0, 1, 0, 0], [4, 5, 6, 9]]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"bins": 0}, ValueError, "bins must be at least 1"),
        ({"truncate": True, "split": True}, ValueError, "not both"),
        ({"padding_values": {"label": -100}}, ValueError, r"padding_values for \['label'\]"),
        ({"padding_values": 0.5}, TypeError, "padding value for"),
        ({"eos": 2}, ValueError, "eos must be a dict"),
        ({"eos": {"x": 2}}, ValueError, "eos must be a dict"),
        ({"eos": {"x": 2, "mask": 0.5}}, TypeError, "eos for"),
        ({"eos": "</s>"}, TypeError, "eos must be a number"),
    ],
)
def test_bad_pack_arguments_are_not_skipped(options, error, text):
    dataset = Dataset.from_tensor_slices({"x": [[1]], "mask": [[1]]})
    with pytest.raises(error, match=text):
        dataset.pack(4, **options)
    with pytest.raises(error, match=text):
        list(dataset.map(dict).pack(4, **options).ignore_errors())


def by_size(rows, max_size, buffer_size, multiple=1):
    for start in range(0, len(rows), buffer_size):
        rest = sorted(rows[start : start + buffer_size], key=lambda row: len(row) or 1, reverse=True)
        while rest:
            size = min(max_size // max(len(rest[0]), 1), len(rest))
            size = size // multiple * multiple or size
            yield np.stack([np.pad(row, (0, len(rest[0]) - len(row))) for row in rest[:size]])
            rest = rest[size:]


class TestBatchBySize(Contract):
    @pytest.fixture(params=[(8, 4, 1), (12, 100, 2)], ids=str)
    def case(self, request):
        size, buffer, multiple = request.param
        return Case(
            lambda numbers: numbers.map(sequence).batch_by_size(
                size, len, buffer_size=buffer, batch_size_multiple=multiple, seed=0
            ),
            lambda numbers: by_size(list(map(sequence, numbers)), size, buffer, multiple),
            any_order=True,
            has_length=False,
        )


LENGTHS = {
    "chat": lambda rng, rows: rng.lognormal(np.log(500), 0.9, rows).clip(1, 2048),
    "sentences": lambda rng, rows: rng.lognormal(np.log(20), 0.6, rows) + 1,
    "documents": lambda rng, rows: rng.lognormal(np.log(200), 1.4, rows).clip(1, 8192),
    "uniform": lambda rng, rows: rng.integers(1, 512, rows),
    "exponential": lambda rng, rows: rng.exponential(100, rows) + 1,
    "power law": lambda rng, rows: (20 * (1 + rng.pareto(1.2, rows))).clip(1, 8192),
    "two kinds": lambda rng, rows: rng.normal(np.where(rng.random(rows) < 0.9, 40, 2000), 10).clip(1),
}


@pytest.mark.parametrize("kind", LENGTHS)
def test_batch_by_size_pads_under_7_percent_at_any_max_size(kind):
    lengths = LENGTHS[kind](np.random.default_rng(0), 8000).astype(int)
    rows = Dataset.from_tensor_slices([np.ones(length, np.int8) for length in lengths])
    for max_size, multiple in [(8192, 1), (65_536, 1), (65_536, 6), (1 << 20, 1), (2**63 - 1, 1)]:
        batches = list(rows.batch_by_size(max_size, len, batch_size_multiple=multiple, seed=0))
        assert sorted(np.concatenate([batch.sum(axis=1) for batch in batches])) == sorted(lengths)
        assert lengths.sum() > 0.93 * sum(batch.size for batch in batches)
        assert all(batch.size <= max_size for batch in batches)
        assert all(len(batch) % multiple == 0 or len(batch) < multiple for batch in batches)
        assert len(batches) < 1.3 * lengths.sum() / max_size + 48


def test_batch_by_size_resumes_in_buffers_that_grow():
    def row(number):
        return np.full(1 + number * 7 % 20, number)

    def make():
        return Dataset.range(6500).map(row).batch_by_size(400, len, seed=0)

    iterator = iter(make())
    batches, states = zip(*[(batch.tolist(), iterator.state_dict()) for batch in iterator], strict=True)
    buffers = [{line[0] // 3000 for line in batch} for batch in batches]
    assert buffers == sorted(buffers, key=max)
    assert set(map(len, buffers)) == {1}
    assert any(len({line[0] // 1000 for line in batch}) > 1 for batch in batches)
    for done in (0, buffers.index({1}) - 1, buffers.index({1}), len(batches) - 3):
        assert tuple(batch.tolist() for batch in restored(make(), states[done])) == batches[done + 1 :]


def test_batch_by_size_pads_little_and_shuffles_each_epoch():
    rows = chat_rows(5000)
    dataset = Dataset.from_tensor_slices(rows).batch_by_size(16_384, len, pad_to_multiple_of=8)
    batches, sizes = list(dataset), [batch.size for batch in dataset]
    values = np.concatenate([batch.ravel() for batch in batches])
    assert np.bincount(values)[1:].tolist() == list(map(len, rows))
    assert (values == 0).mean() < 0.07
    assert all(batch.size <= 16_384 and batch.shape[1] % 8 == 0 for batch in batches)
    assert sizes != [batch.size for batch in batches]
    assert sorted(sizes) == sorted(batch.size for batch in batches)
    next(iterator := iter(dataset))
    assert len(json.dumps(state := iterator.state_dict())) < 2000
    assert outcomes(restored(dataset, state), 2) == outcomes(iterator, 2)


@pytest.mark.parametrize("size", [1, 100])
def test_batch_by_size_loses_no_good_row_with_a_bad_one(size):
    def build():
        rows = [[1, 2], [9] * 7, [[9], [9]], [3, 4], 9, [5], [6, 7, 8], [[9]], [9] * 7]
        return Dataset.from_sequence(rows).batch_by_size(6, len, buffer_size=4, seed=0, padding_values=-1)

    with block_sizes(size):
        found = outcomes(iter(build()))
        assert [row for row in found if isinstance(row, type)] == [
            ValueError,
            ValueError,
            TypeError,
            ValueError,
        ]
        good = sorted(row[2] for row in found if not isinstance(row, type))
        assert good == [[1, 2, 3, 4], [6, 7, 8, 5, -1, -1], [9]]
        assert_resumes_everywhere(build)
    with pytest.raises(ValueError, match="padded length of 7, above max_size, 6") as caught:
        next(iter(build()))
    assert "record 1" in message(caught.value)


def test_batch_by_size_resumes_after_an_error_that_does_not_recur():
    def build(failing):
        def length(row):
            return 1 / 0 if row[0] == failing else len(row)

        return Dataset.range(1, 7).map(sequence).batch_by_size(6, length, seed=0)

    iterator = iter(build(3))
    assert outcomes(iterator, 2)[0] is ZeroDivisionError
    state = iterator.state_dict()
    assert outcomes(restored(build(None), state)) == outcomes(iterator)
    assert outcomes(restored(build(4), state), 1) == [ZeroDivisionError]


def mixture(*datasets, weights=None, **options):
    return Dataset.sample_from_datasets(datasets, weights, seed=0, size_fn=len, **options)


class TestSampleBySize(Contract):
    @pytest.fixture
    def case(self):
        return Case(
            lambda numbers: mixture(numbers.map(sequence), Dataset.range(20, 24).map(sequence), weights=[2, 1]),
            lambda numbers: map(sequence, [*numbers, *np.arange(20, 24)]),
            any_order=True,
        )


def test_weights_are_shares_of_tokens_at_every_point():
    sources = [
        Dataset.from_tensor_slices([np.full(len(row), number) for row in chat_rows(50, median, 100)]).repeat()
        for number, median in enumerate([3, 60, 10])
    ]
    dataset = mixture(*sources, weights=[1, 2, 5]).take(3000)
    rows = list(dataset.iterator(epoch=0))
    counts = np.cumsum([np.bincount(row, minlength=3) for row in rows], axis=0)
    assert np.abs(counts - counts.sum(axis=1, keepdims=True) * np.array([1, 2, 5]) / 8).max() < 200
    assert lists(dataset.iterator(epoch=1)) != lists(rows)
    with block_sizes(7):
        assert lists(dataset.iterator(epoch=0)) == lists(rows)


@pytest.mark.parametrize("size", [1, 100])
def test_a_mixture_by_size_stops_with_its_first_input_to_end(size):
    def build():
        short, empty = Dataset.from_tensor_slices([[1, 1]] * 3), Dataset.from_sequence([np.arange(0)]).repeat()
        return mixture(short, empty, stop_on_empty_dataset=True)

    with block_sizes(size):
        rows = lists(build())
        assert rows.count([1, 1]) == 3 and rows[-1] == [1, 1] and rows.count([]) in (4, 5, 6)
        assert_resumes_everywhere(build)


def test_a_bad_size_fails_its_row_alone():
    def build():
        numbers = Dataset.from_tensor_slices([1.5, -1, np.nan, 2])
        return Dataset.sample_from_datasets([numbers, numbers], seed=0, size_fn=float)

    rows = outcomes(iter(build()))
    assert (len(rows), rows.count(ValueError)) == (8, 4)
    assert_resumes_everywhere(build)
    with pytest.raises(ValueError, match="fixed weights"):
        mixture(Dataset.range(2), weights=Dataset.from_tensor_slices([[1.0]]))


PIPELINES = {
    "best fit": lambda rows: rows.pack(16, bins=3, eos=99).batch(5),
    "by size": lambda rows: rows.batch_by_size(14, tokens, buffer_size=9, seed=0),
    "mixture": lambda rows: Dataset.sample_from_datasets([rows, rows], [1, 3], 0, size_fn=tokens).padded_batch(
        5
    ),
}


@pytest.mark.parametrize("name", PIPELINES)
def test_workers_share_each_batch_and_resume_on_another_cluster(name):
    def loaders(count):
        return [infeed.distribute(build(), num_workers=count, worker_index=index) for index in range(count)]

    def build():
        return PIPELINES[name](Dataset.range(40).map(lambda n: {"x": np.full(n * 5 % 9 + 1, n + 1)}))

    def real_rows(steps):
        assert {step.count for step in steps} == {sum(step.mask.sum() for step in steps)}
        return [row[row > 0].tolist() for step in steps for row in step.batch["x"][step.mask]]

    expected = [[row[row > 0].tolist() for row in batch["x"]] for batch in build()]
    assert list(map(real_rows, zip(*loaders(3), strict=True))) == expected
    before = loaders(3)
    steps = zip(*before, strict=True)
    assert [real_rows(next(steps)) for _ in range(2)] == expected[:2]
    for loader in (after := loaders(2)):
        loader.load_state_dict(before[0].state_dict())
    assert list(map(real_rows, zip(*after, strict=True))) == expected[2:]


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("form", ["list", "tensor", "mapping"])
def test_a_tokenizers_types_give_the_same_values(name, form):
    def values(make):
        rows = Dataset.range(20).map(lambda n: make([int(n) + 1] * int(n * 5 % 9 + 1)))
        return [batch["x"].tolist() for batch in PIPELINES[name](rows)]

    leaf = pytest.importorskip("torch").tensor if form == "tensor" else list
    kind = UserDict if form == "mapping" else dict
    assert values(lambda ids: kind(x=leaf(ids))) == values(lambda ids: {"x": np.array(ids)})


def test_cu_seqlens():
    ids = np.array([[1, 1, 2, 0, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0], [1, 3, 3, 4, 4]], np.int32)
    assert plain(infeed.cu_seqlens(ids)) == plain((np.int32([0, 2, 3, 5, 10, 14, 15, 16, 18, 20]), 5))
    assert plain(infeed.cu_seqlens(ids, padding=False)) == plain((np.int32([0, 2, 3, 7, 8, 10, 12]), 4))
    assert plain(infeed.cu_seqlens(ids[0])) == plain((np.int32([0, 2, 3, 5]), 2))
    assert plain(infeed.cu_seqlens(ids[:0])) == plain((np.int32([0]), 0))
    with pytest.raises(ValueError, match="array of integers"):
        infeed.cu_seqlens({"x": ids})


def test_cu_seqlens_of_a_tensor():
    torch = pytest.importorskip("torch")
    offsets, longest = infeed.cu_seqlens(torch.tensor([[1, 1], [1, 2]]))
    assert (offsets.dtype, offsets.tolist(), longest) == (torch.int32, [0, 2, 3, 4], 2)
