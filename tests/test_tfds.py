"""The folder in tfds/, and the rows expected of it, come from TensorFlow Datasets itself."""

import json
import shutil
import zlib

import numpy as np
import pytest
from helpers import TESTS, block_sizes, outcomes

import infeed
from infeed import DataLossError, TfdsDataset
from infeed.block.structure import flatten
from infeed.extend.testing import Case, Contract

FOLDER = TESTS / "tfds" / "made_up"
EXPECTED = json.loads((TESTS / "tfds" / "expected.json").read_text())
# For a slice that ends one row before it starts, that library reads to the end of the file.
IDS = EXPECTED["ids"] | {"train[2:1]": []}


def ids(dataset):
    return [int(row["id"]) for row in dataset]


def nested_lists(value, dtypes):
    if isinstance(value, bytes):
        dtypes.add("string")
        return value.decode("latin-1")
    if value.dtype == object:
        return [nested_lists(item, dtypes) for item in value]
    dtypes.add(value.dtype.name)
    return value.tolist()


def assert_same(found, expected, key=""):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key], key)
    else:
        dtypes = set()
        assert nested_lists(found, dtypes) == expected[1], key
        assert dtypes <= {expected[0]}, key


def tensor(dtype="int64", shape=(), **settings):
    return {"tensor": {"dtype": dtype, "shape": {"dimensions": list(shape)}, **settings}}


def sequence(feature, length=-1):
    return {"sequence": {"feature": feature, "length": length}}


def written(folder, features, shards, lengths=None, **info):
    """A folder with one split, "train". A shard is a list of flat dicts."""
    split = {"name": "train", "shardLengths": lengths or [len(shard) for shard in shards]}
    (folder / "dataset_info.json").write_text(json.dumps({"name": "d", "splits": [split], **info}))
    described = features if "type" in features else {"featuresDict": {"features": features}}
    (folder / "features.json").write_text(json.dumps(described))
    for index, shard in enumerate(shards):
        with infeed.TFRecordWriter(folder / f"d-train.tfrecord-{index:05}-of-{len(shards):05}") as writer:
            for row in shard:
                writer.write(infeed.encode_example(row))
    return folder


def numbered(folder, sizes, **options):
    numbers = iter(range(sum(sizes)))
    return written(
        folder, {"id": tensor()}, [[{"id": next(numbers)} for _ in range(n)] for n in sizes], **options
    )


class TestContract(Contract):
    @pytest.fixture(params=[False, True], ids=["in order", "shuffled"])
    def case(self, request, tmp_path):
        folder, shuffled = numbered(tmp_path, [4, 0, 2, 4]), request.param
        return Case(
            lambda _: TfdsDataset(folder, "train[2:8]+train[1:3]", shuffled, seed=1),
            lambda _: [{"id": np.int64(i)} for i in (2, 3, 4, 5, 6, 7, 1, 2)],
            any_order=shuffled,
            is_source=True,
        )


@pytest.mark.parametrize("rows", [1, 100])
def test_every_kind_of_feature(rows):
    dataset = TfdsDataset(FOLDER, "train")
    structure, specs = flatten(dataset.element_spec)
    with block_sizes(rows):
        for found, expected in zip(dataset, EXPECTED["train"], strict=True):
            assert_same(found, expected)
            for leaf, spec in zip(structure.leaves(found), specs, strict=True):
                shape = getattr(leaf, "shape", ())
                assert all(want in (None, size) for want, size in zip(spec.shape, shape, strict=True))


def test_all_features_pad_into_a_batch():
    (batch,) = TfdsDataset(FOLDER, "train").padded_batch(11)
    assert batch["objects"]["box"].shape == (11, 2, 4)
    assert batch["meta"]["source"]["year"].tolist() == [2000 + i for i in IDS["train"]]


@pytest.mark.parametrize("split", IDS)
def test_splits_select_the_same_rows(split):
    if IDS[split] is None:
        with pytest.raises(ValueError, match="split"):
            TfdsDataset(FOLDER, split)
    else:
        dataset = TfdsDataset(FOLDER, split)
        assert (ids(dataset), len(dataset)) == (IDS[split], len(IDS[split]))


def test_files_are_shuffled_anew_for_each_epoch(tmp_path):
    folder = numbered(tmp_path, [2] * 12)
    dataset = TfdsDataset(folder, "train", shuffle_files=True, seed=3)
    first, second = ids(dataset), ids(dataset)
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))
    assert ids(TfdsDataset(folder, "train", True, 3)) == first
    assert ids(TfdsDataset(folder, "train[:6]", num_parallel_reads=2)) == [0, 2, 1, 3, 4, 5]


@pytest.mark.parametrize("policy", [infeed.AutoShardPolicy.FILE, infeed.AutoShardPolicy.DATA])
def test_workers_share_the_rows(tmp_path, policy):
    folder, options, shares = numbered(tmp_path, [5] * 4), infeed.Options(), []
    options.distribute.auto_shard_policy = policy
    for worker in range(2):
        dataset = TfdsDataset(folder, "train[1:-2]", True, seed=0).batch(4).with_options(options)
        loader = infeed.distribute(dataset, num_workers=2, worker_index=worker)
        shares.append([i for step in loader for i in step.batch["id"][step.mask].tolist()])
    assert sorted(shares[0] + shares[1]) == list(range(1, 18))
    files = [{i // 5 for i in share} for share in shares]
    assert files[0].isdisjoint(files[1]) == (policy is infeed.AutoShardPolicy.FILE)


def test_a_state_is_refused_by_another_split():
    with pytest.raises(ValueError, match="split"):
        iter(TfdsDataset(FOLDER, "train[1:]")).load_state_dict(iter(TfdsDataset(FOLDER, "train")).state_dict())


def test_the_older_form_of_features_json(tmp_path):
    def old(name, **content):
        return {"type": f"tensorflow_datasets.core.features.{name}", "content": content}

    features = old(
        "features_dict.FeaturesDict",
        image=old("image_feature.Image", shape=[None, None, 3], dtype="uint8"),
        labels=old("sequence_feature.Sequence", feature=old("class_label_feature.ClassLabel"), length=None),
        xy=old("feature.Tensor", shape=[None, 2], dtype="int32"),
    )
    (row,) = TfdsDataset(written(tmp_path, features, [[{"image": b"i", "labels": [1], "xy": [2, 3]}]]), "train")
    assert_same(row, {"image": ["string", "i"], "labels": ["int64", [1]], "xy": ["int32", [[2, 3]]]})


def test_encoded_steps_may_differ_in_shape(tmp_path):
    features = {"x": sequence(tensor("uint8", [-1, -1], encoding="bytes"))}
    (row,) = TfdsDataset(
        written(tmp_path, features, [[{"x/value": [b"ab", b"c"], "x/shape": [2, 1, 1, 1]}]]), "train"
    )
    assert_same(row, {"x": ["uint8", [[[97], [98]], [[99]]]]})


RAGGED = {"x/ragged_flat_values": [1, 2], "x/ragged_row_lengths_0": [2, 0]}
DYNAMIC = {"x/value": b"abcd", "x/shape": [2, 2]}
ZIPPED = {"x": zlib.compress(b"ab")}


@pytest.mark.parametrize(
    ("feature", "good", "change", "problem"),
    [
        (tensor(shape=[-1, 2]), {"x": [1, 2]}, {"x": [1]}, "has 1 values"),
        (sequence(sequence(tensor())), RAGGED, {"x/ragged_row_lengths_0": [1]}, "does not add up"),
        (sequence(sequence(tensor())), RAGGED, {"x/ragged_row_lengths_0": [3, -1]}, "does not add up"),
        (tensor("int16", encoding="zlib"), ZIPPED, {"x": ZIPPED["x"][:-1]}, "no whole zlib stream"),
        (tensor("int16", encoding="zlib"), ZIPPED, {"x": zlib.compress(b"abc")}, "3 bytes"),
        (tensor("int16", encoding="zlib"), ZIPPED, {"x": []}, "0 items, not 1"),
        (tensor("uint8", [-1, -1], encoding="bytes"), DYNAMIC, {"x/shape": [4]}, "rank 2"),
        (tensor("uint8", [-1, -1], encoding="bytes"), DYNAMIC, {"x/shape": [2**62 + 1, 4]}, "do not fit"),
    ],
)
def test_a_bad_row_fails_alone(tmp_path, feature, good, change, problem):
    dataset = TfdsDataset(written(tmp_path, {"x": feature}, [[good, good | change, good]]), "train")
    first, error, last = outcomes(iter(dataset))
    assert (type(first), error, last) == (dict, ValueError, first)
    with pytest.raises(ValueError, match=f"{problem}.*record 1 of .*d-train"):
        list(dataset)


@pytest.mark.parametrize(("listed", "rows", "problem"), [(4, 3, "there are 3"), (2, 2, "there are more")])
def test_a_file_must_have_the_length_that_is_listed(tmp_path, listed, rows, problem):
    iterator = iter(TfdsDataset(numbered(tmp_path, [3, 1], lengths=[listed, 1]), "train"))
    assert ids(next(iterator) for _ in range(rows)) == list(range(rows))
    with pytest.raises(DataLossError, match=problem):
        next(iterator)
    assert ids(iterator) == [3]


def test_folders_that_cannot_be_read_say_why(tmp_path):
    with pytest.raises(FileNotFoundError, match="folder of one version"):
        TfdsDataset(tmp_path, "train")
    with pytest.raises(ValueError, match="holds riegeli files"):
        TfdsDataset(numbered(tmp_path, [1], fileFormat="riegeli"), "train")
    with pytest.raises(ValueError, match="'x' is a 'Mesh'"):
        TfdsDataset(written(tmp_path, {"x": {"type": "mine.Mesh", "content": {}}}, [[]]), "train")
    with pytest.raises(DataLossError, match="not as TensorFlow Datasets writes it"):
        TfdsDataset(written(tmp_path, {"x": {"tensor": {}}}, [[]]), "train")
    (tmp_path / "features.json").write_text("{")
    with pytest.raises(DataLossError, match="is not JSON"):
        TfdsDataset(tmp_path, "train")


def test_only_the_selected_files_are_needed(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "my data [1]")
    (folder / "made_up-train.tfrecord-00002-of-00003").unlink()
    assert ids(TfdsDataset(folder, "train[:4]")) == IDS["train[:4]"]
    with pytest.raises(FileNotFoundError, match="00002-of-00003"):
        TfdsDataset(folder, "train")
