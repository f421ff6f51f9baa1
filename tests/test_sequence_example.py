import json
import pickle

import numpy as np
import pytest
from helpers import TESTS, lists, outcomes, plain
from wire_format import entry, feature, field, steps

from infeed import Dataset, FixedLenFeature, TFRecordDataset, VarLenFeature, encode_example
from infeed.block.arrays import object_array
from infeed.extend.testing import Case, Contract
from infeed.formats.example.features import FixedLenSequenceFeature
from infeed.formats.example.sequence_parser import SequenceParser

RECORDED = TESTS / "conformance" / "tfrecord"


def record(context=None, **sequences):
    entries = [entry(key, steps(*values)) for key, values in sequences.items()]
    return encode_example(context or {}) + field(2, *entries)


def ints(*values):
    return feature("int64", values)


def parsed(records, sequence_features, context_features=None):
    return Dataset.from_tensor_slices(records).parse_sequence_example(context_features, sequence_features)


class TestContract(Contract):
    @pytest.fixture
    def case(self):
        def encoded(i):
            return record(
                {"id": i}, xy=[ints(int(i), 1)] * (i % 3), runs=[ints(*range(k)) for k in range(i % 4)]
            )

        def expected(i):
            xy, runs = np.tile([i, 1], (i % 3, 1)), object_array([np.arange(k) for k in range(i % 4)])
            return {"id": i}, {"xy": xy, "runs": runs}

        context = {"id": FixedLenFeature((), "int64")}
        sequences = {"xy": FixedLenFeature((2,), "int64"), "runs": VarLenFeature("int64")}
        return Case(
            lambda source: source.map(encoded).parse_sequence_example(context, sequences),
            lambda rows: [expected(i) for i in rows],
        )


def test_the_cases_recorded_from_tensorflow():
    def array(value):
        if value["dtype"] == "bytes":
            return np.array([item.encode("latin-1") for item in value["data"]], object)
        return np.array(value["data"], value["dtype"]).reshape(value["shape"])

    cases = json.loads((RECORDED / "expected.json").read_text())["sequences"]
    context = {"id": VarLenFeature("int64"), "name": VarLenFeature("bytes")}
    ragged = {"tokens": VarLenFeature("int64"), "words": VarLenFeature("bytes")}
    for xy in (FixedLenFeature((2,), "float32"), FixedLenSequenceFeature((2,), "float32", allow_missing=True)):
        rows = TFRecordDataset(RECORDED / "sequence.tfrecord").parse_sequence_example(
            context, ragged | {"xy": xy}
        )
        for (found, sequences), case in zip(rows, cases, strict=True):
            present = {key: plain(value) for key, value in found.items() if len(value)}
            assert present == {key: plain(array(value)) for key, value in case["context"].items()}
            assert plain(sequences["xy"]) == plain(array(case["xy_dense"]))
            for key in ragged:
                assert plain(list(sequences[key])) == [
                    plain(array(s)) for s in case["feature_lists"].get(key, [])
                ]


def test_steps_pad_into_batches():
    records = [record(x=[ints(k)] * k, w=[feature("bytes", [b"a"])] * k) for k in (2, 0, 1)]
    features = {"x": FixedLenFeature((), "int64"), "w": FixedLenFeature((), "bytes")}
    ((context, batch),) = parsed(records, features).padded_batch(3)
    assert context == {}
    assert batch["x"].tolist() == [[2, 2], [0, 0], [1, 0]]
    assert batch["w"].tolist() == [[b"a", b"a"], [b"", b""], [b"a", b""]]


def test_a_step_without_a_kind_takes_the_default():
    ((_, found),) = parsed([record(x=[b"", ints(1, 2), b""])], {"x": FixedLenFeature((2,), "int64", [8, 9])})
    assert found["x"].tolist() == [[8, 9], [1, 2], [8, 9]]


@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (
            record({"id": 1}, x=[ints(1), ints(1, 2)]),
            r"step 1 of feature list 'x' has 2 values.* shape is \(\)",
        ),
        (record({"id": 1}, x=[b""]), "step 0 of feature list 'x' has 0 values"),
        (record({"id": 1}, x=[feature("float32", [1])]), "step 0 .* holds float32 values, not int64"),
        (record({"id": 1}), "'x' is missing: pass allow_missing=True"),
        (record(x=[]), "'id' is missing"),
        (record({"id": 1}, x=[b"\x1a\x05"]), "well-formed SequenceExample: feature list 'x'"),
        (record({"id": 1}, x=[ints(1)])[:-1], "not a well-formed SequenceExample"),
    ],
)
def test_a_bad_record_fails_alone(bad, problem):
    good = record({"id": 0}, x=[ints(5), ints(6)])
    rows = parsed(
        [good, bad, good], {"x": FixedLenSequenceFeature((), "int64")}, {"id": FixedLenFeature((), "int64")}
    )
    expected = plain(({"id": np.int64(0)}, {"x": np.array([5, 6])}))
    assert outcomes(iter(rows)) == [expected, ValueError, expected]
    with pytest.raises(ValueError, match=f"{problem}.*record 1"):
        list(rows)


def test_parse_example_reads_steps_too():
    features = {key: FixedLenSequenceFeature((2,), key, allow_missing=True) for key in ("int64", "bytes")}
    records = [
        encode_example(each) for each in ({"int64": [1, 2, 3, 4], "bytes": ["a", "b"]}, {}, {"int64": 1})
    ]
    iterator = iter(Dataset.from_tensor_slices(records).parse_example(features))
    assert lists(next(iterator).values()) == [[[1, 2], [3, 4]], [[b"a", b"b"]]]
    assert [value.shape for value in next(iterator).values()] == [(0, 2), (0, 2)]
    with pytest.raises(ValueError, match=r"has 1 values, but its shape is \(None, 2\)"):
        next(iterator)


def test_the_parser_survives_a_trip_to_a_worker():
    from infeed.block.columns import Ragged

    parser = pickle.loads(pickle.dumps(SequenceParser({}, {"x": FixedLenFeature((), "int64")}, "stage")))
    assert lists(parser.columns(Ragged.of_bytes([record(x=[ints(4)])]))[0].rows()) == [[4]]


def test_bad_arguments():
    source = Dataset.from_tensors(b"")
    with pytest.raises(ValueError, match="at least one feature"):
        source.parse_sequence_example({}, {})
    with pytest.raises(TypeError, match="sequence_features must map"):
        source.parse_sequence_example({}, {"x": "int64"})
    with pytest.raises(ValueError, match="needs allow_missing=True"):
        source.parse_example({"x": FixedLenSequenceFeature((), "int64")})
    with pytest.raises(ValueError, match="padding_values"):
        FixedLenSequenceFeature((), "int64", True, default_value=-1)
