"""A function gets what the one before it returned, until a built-in operator batches it."""

import io
from collections import OrderedDict, UserDict, deque
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

import infeed
from infeed import Dataset
from infeed.extend.testing import block_sizes


def test_a_returned_list_can_be_appended_to():
    pairs = Dataset.range(1, 3).map(lambda n: ([10 * int(n)] * 3, n)).map(lambda ids, _: ids + [99])  # noqa: RUF005
    assert [list(row) for row in pairs] == [[10, 10, 10, 99], [20, 20, 20, 99]]


def test_a_collate_fn_gets_tensors():
    rows = Dataset.range(1, 4).map(lambda n: torch.ones(int(n), dtype=torch.int32))
    (batch,) = rows.batch(
        3, collate_fn=lambda tensors: torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    )
    assert batch.tolist() == [[1, 0, 0], [1, 1, 0], [1, 1, 1]]


class Mask(torch.Tensor):
    """As torchvision's tv_tensors, by whose types its v2 transforms choose what to do."""


def test_a_transform_that_goes_by_tensor_type():
    sample = {"image": torch.arange(3.0), "mask": torch.tensor([1, 0, 0]).as_subclass(Mask)}
    rows = Dataset.from_sequence([sample])
    (row,) = rows.map(lambda row: {key: x.flip(-1) if isinstance(x, Mask) else x for key, x in row.items()})
    assert row["mask"].tolist() == [0, 0, 1]


class Encoding(UserDict):
    """As a tokenizer's BatchEncoding: a mapping with methods of its own."""

    def word_ids(self):
        return "0 0 1"


def test_a_mapping_keeps_its_type():
    encoded = Dataset.range(2).map(lambda n: Encoding(input_ids=[n, 7, 8]))
    assert list(encoded.map(lambda row: row.word_ids())) == ["0 0 1"] * 2


def test_a_list_of_tensors_batches_as_default_collate_does():
    rows = [{"crops": [torch.full((4,), 10 * n + crop) for crop in range(3)]} for n in range(3)]
    (step,) = infeed.distribute(Dataset.from_sequence(rows).batch(3), "cpu")
    expected = torch.utils.data.default_collate(rows)
    assert [crop.tolist() for crop in step.batch["crops"]] == [crop.tolist() for crop in expected["crops"]]


@pytest.mark.parametrize("source", ["generator", "map"])
def test_one_mutable_object_given_again_and_again(source):
    window = deque(maxlen=2)

    def slide(n):
        window.append(int(n))
        return window

    generated = Dataset.from_generator(lambda: map(slide, range(50)))
    rows = list(generated if source == "generator" else Dataset.range(50).map(slide, stateful=True))
    assert sum(row[-1] != n for n, row in enumerate(rows)) == 0


def test_slices_of_a_sequence():
    table = pytest.importorskip("datasets").Dataset.from_dict({"label": [3, 4]})
    assert [row["y"] for row in Dataset.from_tensor_slices({"y": table["label"]})] == [3, 4]


def test_padding_an_empty_list():
    (batch,) = Dataset.from_tensor_slices({"boxes": [[[1, 2, 3, 4]], []]}).padded_batch(2)
    assert batch["boxes"].tolist() == [[[1, 2, 3, 4]], [[0, 0, 0, 0]]]


def boxes(n):
    made = torch.full((n, 4), n).as_subclass(Mask)
    made.format = "xyxy"
    return made


def described(value):
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value).__name__, str(value.dtype), value.tolist(), getattr(value, "format", None)
    if isinstance(value, dict | UserDict):
        return type(value).__name__, {key: described(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item) for item in value]
    return type(value).__name__, repr(value)


MAKERS = {
    "ints": lambda n: list(range(n)),
    "floats": lambda n: [0.5] * n,
    "mixed numbers": lambda n: [n, 0.5, True, 2**70],
    "nested": lambda n: [[n], [n, n]],
    "arrays": lambda n: [np.arange(2), np.arange(2)],
    "number": lambda n: [n, 0.5, True, None, 2**64][n % 5],
    "int": lambda n: n,
    "scalar": np.int16,
    "tensor": lambda n: torch.arange(n, dtype=torch.bfloat16),
    "scalar tensor": torch.tensor,
    "subclass": lambda n: torch.ones(2).as_subclass(Mask),
    "subclass with attributes": boxes,
    "mapping": lambda n: Encoding(ids=[n], more=OrderedDict(x=torch.ones(1))),
    "other fields": lambda n: {"ab"[n % 2]: [n]},
}
BETWEEN = {
    "map": lambda d: d.map(lambda row: row, 2),
    "filter, shuffle": lambda d: d.filter(lambda _: True).shuffle(3, 0).prefetch(1),
    "cache": lambda d: d.cache().repeat(2).skip(7),
    "flat_map": lambda d: Dataset.range(1).flat_map(lambda _: d),
    "batched": lambda d: d.map(lambda columns: columns, batched=True),
    "mixture": lambda d: Dataset.sample_from_datasets([d.take(3), d.skip(3)], seed=0),
}


def made_and_seen(make, between, **how):
    rows = between(Dataset.range(7).map(lambda n: {"value": make(int(n))}, **how))
    seen = rows.map(lambda row: repr(described(row["value"])))
    return sorted(repr(described(make(n))) for n in range(7)), sorted(seen)


@pytest.mark.parametrize("between", [name for name in BETWEEN if name != "batched"])
@pytest.mark.parametrize("size", [1, 100])
def test_values_arrive_as_they_were_made(between, size):
    for make in MAKERS.values():
        with block_sizes(size):
            made, seen = made_and_seen(make, BETWEEN[between])
        assert seen == made


def test_values_come_back_from_a_worker_process_as_they_were_made():
    def make(n):
        return {name: each(n) for name, each in MAKERS.items()}

    made, seen = made_and_seen(make, BETWEEN["filter, shuffle"], executor="processes", num_parallel_calls=1)
    assert seen == made


@pytest.mark.parametrize("name", ["ints", "mixed numbers", "nested", "int", "tensor", "subclass"])
def test_a_disk_cache_and_a_batched_map_keep_types(name, tmp_path):
    made, seen = made_and_seen(
        MAKERS[name], lambda d: d.cache(tmp_path / "rows", version="1").repeat(2).skip(7)
    )
    assert seen == made
    if name != "int":
        assert made_and_seen(MAKERS[name], BETWEEN["batched"]) == (made, made)


@pytest.mark.parametrize("between", [lambda d: d, BETWEEN["flat_map"]], ids=["next to it", "further on"])
def test_built_ins_batch_them_as_arrays(between):
    rows = between(
        Dataset.range(2).map(lambda n: Encoding(ids=[1] * (n + 1), mask=torch.ones(1), label=int(n)))
    )
    (batch,) = rows.padded_batch(2)
    assert described(batch) == described(
        {"ids": np.array([[1, 0], [1, 1]]), "mask": np.ones((2, 1), np.float32), "label": np.arange(2)}
    )
    assert described(next(rows.as_numpy_iterator())["ids"]) == described(np.array([1]))


def test_what_a_collate_fn_returns_is_not_converted():
    batches = Dataset.range(4).batch(2, collate_fn=lambda rows: Encoding(x=torch.tensor(rows), n=[1, 2]))
    expected = described(Encoding(x=torch.tensor([0, 1]), n=[1, 2]))
    assert described(next(iter(batches))) == expected
    assert described(next(iter(infeed.distribute(batches, "cpu"))).batch) == expected


def test_another_frameworks_tensor_becomes_an_array():
    class Foreign:
        __dlpack__ = None

        def __array__(self, dtype=None, copy=None):
            return np.ones(2, np.float32)

    for rows in (Dataset.from_tensor_slices([Foreign(), Foreign()]), Dataset.range(2).map(lambda _: Foreign())):
        assert described(next(iter(rows.batch(2)))) == described(np.ones((2, 2), np.float32))


def test_a_reused_object_inside_a_row_is_copied_and_a_fresh_one_is_not():
    reused, made = SimpleNamespace(n=0), []

    def make(n):
        reused.n, fresh = n, SimpleNamespace()
        made.append(id(fresh))
        return {"reused": [reused], "fresh": fresh}

    rows = list(Dataset.range(20).map(make).map(dict))
    assert [row["reused"][0].n for row in rows] == list(range(20))
    assert [id(row["fresh"]) for row in rows] == made


def test_from_sequence_reads_pandas_by_position():
    frame = (
        pytest.importorskip("pandas").DataFrame({"text": list("cab"), "label": [3, 1, 2]}).sort_values("text")
    )
    assert list(Dataset.from_sequence(frame["label"])) == [1, 2, 3]
    assert next(iter(Dataset.from_sequence(frame))) == {"text": "a", "label": 1}


def test_a_sequence_whose_length_has_changed_is_refused():
    dataset = Dataset.from_sequence(pool := ["a", "b"]).ignore_errors()
    pool.append("c")
    with pytest.raises(ValueError, match=r"length was 2 .* is now 3"):
        list(dataset)


@pytest.mark.parametrize("mapping", [UserDict, MappingProxyType])
def test_rows_that_are_mappings_can_be_decoded_and_encoded(mapping):
    file = io.BytesIO()
    pytest.importorskip("PIL.Image").new("RGB", (9, 9), "red").save(file, "PNG")
    rows = Dataset.range(3).map(lambda n: mapping({"image": file.getvalue(), "label": n}))
    (batch,) = rows.decode_image("image").batch(3)
    assert (batch["image"] == [255, 0, 0]).all() and batch["label"].tolist() == [0, 1, 2]
    parsed = rows.map(infeed.encode_example).parse_example({"label": infeed.FixedLenFeature((), "int64")})
    assert [row["label"] for row in parsed] == [0, 1, 2]
