import collections
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import block_sizes, lists, message, outcomes, plain, traced
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import infeed
from infeed import Dataset, TensorSpec


def of(*rows):
    return Dataset.from_generator(lambda: iter(rows))


@given(st.data(), st.integers(1, 7), st.sampled_from(["left", "right"]), st.integers(1, 3), st.booleans())
def test_padding_matches_numpy_at_any_rank(data, rank, side, multiple, parallel):
    shapes = st.tuples(*[st.integers(0, 2)] * rank)
    rows = data.draw(st.lists(arrays(np.int16, shapes), min_size=1, max_size=4))
    options = {"padding_side": side, "pad_to_multiple_of": multiple, "parallel_copy": parallel}
    (batch,) = of(*rows).padded_batch(4, padding_values=-2, **options)
    full = -(-np.max([row.shape for row in rows], axis=0) // multiple) * multiple
    gaps = [[(gap, 0) if side == "left" else (0, gap) for gap in full - row.shape] for row in rows]
    assert plain(batch) == plain(
        np.stack([np.pad(*pair, constant_values=-2) for pair in zip(rows, gaps, strict=True)])
    )


def test_a_dict_may_name_only_some_fields():
    rows = of({"a": [1], "b": [1.5], "words": ["x"]}, {"a": [2, 3], "b": [], "words": ["y", "z"]})
    (batch,) = rows.padded_batch(2, {"a": [3]}, {"b": -1, "words": "<pad>"})
    assert {key: value.tolist() for key, value in batch.items()} == {
        "a": [[1, 0, 0], [2, 3, 0]],
        "b": [[1.5], [-1.0]],
        "words": [["x", "<pad>"], ["y", "z"]],
    }


def test_known_sizes_are_not_rounded_up():
    dataset = Dataset.from_tensor_slices((np.ones((2, 3)), [[1], [2, 3]])).padded_batch(2, pad_to_multiple_of=8)
    assert [field.shape for field in next(iter(dataset))] == [(2, 3), (2, 8)]


def test_a_row_that_is_too_long_is_named_and_takes_no_other_with_it():
    dataset = of(*[{"tokens": [n] * n} for n in (1, 5, 2, 3)]).padded_batch(2, {"tokens": [3]})
    with pytest.raises(
        ValueError, match=r"\['tokens'\] has size 5 on axis 0, above its padded size 3.*record 1"
    ):
        next(iter(dataset))
    assert [batch["tokens"][:, 0].tolist() for batch in dataset.ignore_errors(False)] == [[1, 2], [3]]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("uint8", -1), ("int64", 0.5), ("float32", 2**24 + 1), ("int32", "x"), ("int8", [1, 2])],
)
def test_a_padding_value_must_fit_exactly(dtype, value):
    with pytest.raises(TypeError, match="padding value"):
        Dataset.from_tensor_slices([np.ones(1, dtype), np.ones(2, dtype)]).padded_batch(2, padding_values=value)


def test_bad_padded_shapes_are_refused_when_built():
    dataset = Dataset.from_tensor_slices({"a": np.ones((2, 3))})
    for shapes, text in [({"b": [1]}, "must nest"), ({"a": [2]}, "size 3 on axis 0"), ({"a": []}, "rank 1")]:
        with pytest.raises(ValueError, match=text):
            dataset.padded_batch(2, shapes)


def test_batch_refuses_rows_that_differ():
    assert outcomes(iter(of([1, 2], [3], [4, 5]).batch(2))) == [ValueError, ("int64", (2, 2), [1, 2, 4, 5])]
    with pytest.raises(ValueError, match=r"fields \['b'\].*fields \['a'\]"):
        list(of({"a": 1}, {"b": 1}).batch(2))


def test_types_are_promoted_without_loss_whatever_the_blocks():
    for size in (1, 100):
        with block_sizes(size):
            assert outcomes(iter(of(1, 2.5, 3, 4).batch(2))) == [
                ("float64", (2,), [1, 2.5]),
                ("int64", (2,), [3, 4]),
            ]
            assert outcomes(iter(of(2**60 + 1, 0.5).batch(2))) == [TypeError, ("float64", (1,), [0.5])]
            assert outcomes(iter(of(2**63, 1).batch(2))) == [("uint64", (2,), [2**63, 1])]
            assert next(iter(of([], np.ones(1, "float16")).padded_batch(2))).dtype == np.float16


def test_elements_keep_their_kinds():
    point = collections.namedtuple("point", "x y")
    row = {"point": point(torch.ones(2, dtype=torch.bfloat16), b"\0"), "none": None, "text": np.str_("é")}
    (batch,) = of(row, row).batch(2)
    assert type(batch["point"]) is point
    assert batch["point"].x.dtype == ml_dtypes.bfloat16
    assert lists([batch["point"].y, batch["none"], batch["text"]]) == [[b"\0"] * 2, [None] * 2, ["é"] * 2]


def test_a_reused_buffer_is_taken_before_the_next_call():
    buffer, words = np.zeros(1), []

    def fill(value):
        buffer[0], words[:] = value, [str(value)]
        return buffer, words

    assert [(array[0], *text) for array, text in Dataset.range(20).map(fill)] == [
        (n, str(n)) for n in range(20)
    ]


def test_kept_batches_are_never_overwritten():
    source = np.arange(200)[:, None] * np.ones(1 << 14, int)
    dataset = Dataset.from_tensor_slices(source).batch(4).prefetch(2)
    kept = [torch.from_numpy(batch[:, -1]) for _ in range(3) for batch in dataset]
    assert torch.cat(kept).tolist() == list(range(200)) * 3


def test_rebatch_gives_views():
    for dataset in (
        Dataset.range(64).batch(8),
        Dataset.range(64).map(lambda n: [n] * (1 + n // 8)).padded_batch(8),
    ):
        for pieces in (dataset.rebatch(4), dataset.rebatch(num_replicas=2)):
            first, second = pieces.take(2)
            assert second.ctypes.data == first.ctypes.data + first.nbytes


def test_rebatch_never_reinterprets_a_row():
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but \(2, 3\)"):
        list(of(np.ones((1, 2, 3)), np.ones((1, 3, 2))).rebatch(2))
    with pytest.raises(ValueError, match="has 2 rows, but field"):
        list(of((np.ones(2), np.ones(3))).rebatch(2))


def test_rebatch_arguments():
    batches = of(np.arange(4))
    assert lists(batches.rebatch(num_replicas=3)) == [[0, 1], [2, 3], []]
    for bad in (lambda: batches.rebatch(num_replicas=2, use_fallback=False), lambda: batches.rebatch(0)):
        with pytest.raises(ValueError, match=r"batch.size"):
            bad()
    with pytest.raises(ValueError, match="scalar"):
        Dataset.range(4).rebatch(2)
    known = Dataset.range(8).batch(4, drop_remainder=True)
    assert known.rebatch(num_replicas=2, use_fallback=False).element_spec == TensorSpec((2,), "int64")


def test_collate_fn_gets_rows_and_its_error_is_named():
    dataset = (
        Dataset.range(4)
        .map(lambda n: (np.ones(2) * n, n))
        .batch(2, collate_fn=torch.utils.data.default_collate)
    )
    assert [lists(batch) for batch in dataset][1] == [[[2, 2], [3, 3]], [2, 3]]
    with pytest.raises(IndexError) as caught:
        list(Dataset.range(4).batch(3, collate_fn=lambda rows: rows[2]))
    assert "the batch that starts with record 3" in message(caught.value)


def test_a_shuffle_does_not_keep_the_blocks_that_its_rows_came_in():
    dataset = (
        Dataset.range(40_000).map(lambda n: np.full(256, n)).filter(lambda row: row[0] % 200 == 0).shuffle(150)
    )

    def held():
        with iter(dataset) as iterator:
            next(iterator)
            return tracemalloc.get_traced_memory()[0]

    assert traced(held) < 30 << 20


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("longest", [301, 9001])
def test_large_batches_are_padded_like_small_ones(parallel, longest):
    lengths = np.random.default_rng(0).integers(0, longest, 3_000_000 // longest)
    rows = Dataset.from_tensor_slices([np.arange(length, dtype=np.int16) for length in lengths])
    (batch,) = rows.padded_batch(len(lengths), [longest], -7, parallel_copy=parallel)
    assert np.array_equal(batch, np.where(np.arange(longest) < lengths[:, None], np.arange(longest), -7))


@pytest.mark.parametrize("distributed", [False, True])
def test_rows_left_over_for_the_next_batch_do_not_keep_earlier_blocks(distributed, tmp_path):
    with infeed.TFRecordWriter(tmp_path / "records") as writer:
        for _ in range(40_000):
            writer.write(bytes(100))
    batches = infeed.TFRecordDataset(tmp_path / "records").batch(1009)
    steps = infeed.distribute(batches) if distributed else batches
    with block_sizes(1 << 14, read_bytes=20_000):
        held = traced(lambda: [tracemalloc.get_traced_memory()[0] for _ in steps])
    assert max(held[10:]) < held[5] + 2_000_000


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("value", [0, 7])
@pytest.mark.parametrize("longest", [3, 1000, 4096, 5000])
def test_full_and_short_rows_are_padded_in_any_mixture(side, value, longest):
    """Padding is filled for several rows at once, but not around rows that need none."""
    rng = np.random.default_rng(longest)
    sizes = np.where(rng.random(90) < 0.5, longest, rng.integers(0, longest, 90))
    rows = [rng.integers(10, 99, size) for size in sizes]
    batches = Dataset.from_tensor_slices(rows).padded_batch(41, [longest], value, padding_side=side)
    gaps = [(longest - len(row), 0)[:: 1 if side == "left" else -1] for row in rows]
    expected = [np.pad(row, gap, constant_values=value) for row, gap in zip(rows, gaps, strict=True)]
    assert np.array_equal(np.concatenate(list(batches)), expected)
