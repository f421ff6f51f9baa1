"""Cases and files recorded from TensorFlow."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import lists, plain

import infeed
from infeed import Dataset, TensorSpec
from infeed.block.structure import map_leaves

FOLDER = Path(__file__).parent / "conformance"
CASES = json.loads((FOLDER / "cases.json").read_text())
RECORDS = FOLDER / "tfrecord"
EXPECTED = json.loads((RECORDS / "expected.json").read_text())


def array(value):
    if value["dtype"] != "bytes":
        data = np.array(value["data"], object)
        items = [float(item) if isinstance(item, str) else item for item in data.flat]
        return np.array(items, value["dtype"]).reshape(value["shape"])[()]
    items = [item.encode("latin-1") for item in np.array(value["data"], object).flat]
    return np.array(items, object).reshape(value["shape"])[()]


def decode(value, leaf=lambda value: array(value) if isinstance(value, dict) else np.int64(value)):
    if isinstance(value, dict) and "tuple" in value:
        return tuple(decode(item, leaf) for item in value["tuple"])
    if isinstance(value, dict) and "dict" in value:
        return {key: decode(item, leaf) for key, item in value["dict"].items()}
    return None if value is None else leaf(value)


def interleave(case):
    def inner(index):
        return Dataset.range(1000 * index, 1000 * index + case["lengths"][index])

    arguments = case["cycle_length"], case["block_length"], case["num_parallel_calls"]
    return Dataset.range(len(case["lengths"])).interleave(inner, *arguments)


def padded_batch(case):
    elements = [decode(element) for element in case["elements"]]
    first = case["elements"][0] if elements else {"dtype": "int64", "shape": [0]}
    signature = decode(first, lambda leaf: TensorSpec([None] * len(leaf["shape"]), leaf["dtype"]))
    dataset = Dataset.from_generator(lambda: iter(elements), signature).padded_batch(
        case["batch_size"],
        decode(case["padded_shapes"], lambda shape: shape),
        decode(case["padding_values"]),
        case["drop_remainder"],
    )
    assert map_leaves(lambda spec: list(spec.shape), dataset.element_spec) == decode(case["spec_shapes"], list)
    return dataset


def rebatch_replicas(case):
    return Dataset.range(case["n"]).batch(case["batch_size"]).rebatch(num_replicas=case["num_replicas"])


def rebatch(case):
    return Dataset.range(case["n"]).batch(case["batch_size"]).rebatch(case["sizes"], case["drop_remainder"])


BUILDERS = {builder.__name__: builder for builder in (interleave, padded_batch, rebatch_replicas, rebatch)}


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["op"] in BUILDERS], ids=lambda case: case["id"]
)
def test_operator(case):
    found = []
    if "error" in case:
        with pytest.raises((ValueError, TypeError)):
            found.extend(map(plain, BUILDERS[case["op"]](case)))
        assert found == [plain(decode(value)) for value in case["before_error"]]
    else:
        dataset = BUILDERS[case["op"]](case)
        assert [plain(row) for row in dataset] == [plain(decode(value)) for value in case["expected"]]
        assert dataset.cardinality() in (infeed.UNKNOWN_CARDINALITY, len(case["expected"]))


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["op"] == "multi_device"], ids=lambda c: c["id"]
)
def test_multi_device(case):
    devices = ["numpy"] * case["num_devices"]
    iterator = infeed.MultiDeviceIterator(
        Dataset.range(case["n"]), devices, case["max_buffer_size"], case["prefetch_buffer_size"]
    )
    rounds = [iterator.get_next() for _ in range(case["full_rounds"])]
    with pytest.raises(infeed.OutOfRangeError):
        iterator.get_next()
    rounds.append(iterator.get_next_as_optional())
    found = [
        [int(element) for element in column if element is not None] for column in zip(*rounds, strict=True)
    ]
    assert found == lists(map(decode, case["expected"]))


@pytest.mark.parametrize("name", EXPECTED["files"])
@pytest.mark.parametrize("explicit", [False, True])
def test_file(name, explicit):
    recorded, found = EXPECTED["files"][name], []
    dataset = infeed.TFRecordDataset(RECORDS / name, recorded["compression"] if explicit else None)
    # TensorFlow takes a cut inside a header for the end of the file.
    if recorded["error"] or name == "cut_in_header.tfrecord":
        with pytest.raises(infeed.DataLossError, match=f"{name}.*record 2, byte offset 35"):
            found.extend(dataset)
    else:
        found.extend(dataset)
    assert [record.hex() for record in found] == recorded["records_hex"]


def parsed(records, key, feature):
    iterator = iter(records.parse_example({key: feature}))
    while True:
        try:
            yield plain(next(iterator)[key])
        except StopIteration:
            return
        except ValueError:
            yield "error"


@pytest.mark.parametrize("case", EXPECTED["parsed"], ids=lambda case: f"{case['key']}-{case['shape']}")
def test_parsed_feature(case):
    if case["shape"] is None:
        feature = infeed.VarLenFeature(case["dtype"])
    else:
        feature = infeed.FixedLenFeature(case["shape"], case["dtype"], case["default"])
    found = list(parsed(infeed.TFRecordDataset(RECORDS / "examples.tfrecord"), case["key"], feature))
    assert found == [result if result == "error" else plain(array(result)) for result in case["results"]]


@pytest.mark.parametrize("index", range(len(EXPECTED["examples"])))
def test_example_is_read_and_written(index):
    values = {key: array(value) for key, value in EXPECTED["examples"][index].items() if value}
    features = {key: infeed.VarLenFeature(EXPECTED["examples"][index][key]["dtype"]) for key in values}
    features["absent"], values["absent"] = infeed.VarLenFeature("int64"), np.empty(0, np.int64)
    stored = infeed.TFRecordDataset(RECORDS / "examples.tfrecord").skip(index).take(1)
    records = stored.concatenate(Dataset.from_tensors(infeed.encode_example(values)))
    assert [plain(row) for row in records.parse_example(features)] == [plain(values)] * 2


@pytest.mark.parametrize("index", range(len(EXPECTED["wire_variants"])))
def test_wire_variant_is_read_as_protobuf_reads_it(index):
    reading = EXPECTED["wire_variants"][index]["protobuf"]
    value = None if reading == "error" else reading["a"]
    record = infeed.TFRecordDataset(RECORDS / "wire_variants.tfrecord").skip(index).take(1)
    (found,) = parsed(record, "a", infeed.VarLenFeature(value["dtype"] if value else "int64"))
    assert found == ("error" if reading == "error" else plain(array(value) if value else np.empty(0, np.int64)))


@pytest.mark.parametrize("name", ["examples.tfrecord", "raw.tfrecord", "empty.tfrecord"])
def test_writer_gives_tensorflows_bytes(name, tmp_path):
    with infeed.TFRecordWriter(tmp_path / name) as writer:
        for record in EXPECTED["files"][name]["records_hex"]:
            writer.write(bytes.fromhex(record))
    assert (tmp_path / name).read_bytes() == (RECORDS / name).read_bytes()
