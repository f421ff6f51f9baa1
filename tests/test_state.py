import io
import itertools
import json
import random
import shutil
import signal
import time
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from helpers import assert_resumes_everywhere, eventually, lists, restored, run_script, start_script

import infeed
from infeed import AUTOTUNE, Dataset
from infeed.ops.sources import foreign_state

SAVED = Path(__file__).parent / "saved_states" / "version_1.json"


def write_shards(folder, rows=600):
    folder.mkdir(exist_ok=True)
    for index, part in enumerate(np.array_split(np.arange(rows), [rows // 20, rows // 3, rows // 2])):
        with infeed.TFRecordWriter(folder / f"{index}.tfrecord") as writer:
            for number in part:
                writer.write(infeed.encode_example({"id": number, "tokens": np.arange(number % 7)}))
    return folder


def tokens(folder, calls=AUTOTUNE, shuffle=50, seed=None, deterministic=None):
    features = {"id": infeed.FixedLenFeature((), "int64"), "tokens": infeed.VarLenFeature("int64")}
    files = Dataset.list_files(Path(folder, "*.tfrecord"), seed=seed)
    rows = files.interleave(infeed.TFRecordDataset, 3, 4, calls, deterministic).parse_example(features)
    return rows.shuffle(shuffle, seed).padded_batch(8)


def ids(batches):
    return [batch["id"].tolist() for batch in batches]


@pytest.fixture
def folder(tmp_path):
    return write_shards(tmp_path / "data")


def test_an_unseeded_pipeline_resumes_with_its_later_epochs_in_another_folder(folder):
    dataset = tokens(folder)
    list(dataset)
    iterator = iter(dataset)
    next(iterator)
    state, expected = iterator.state_dict(), [ids(iterator), ids(dataset), ids(dataset)]
    again = tokens(shutil.move(folder, folder.with_name("moved")), calls=None).prefetch(7)
    assert [ids(restored(again, state)), ids(again), ids(again)] == expected


def test_the_state_does_not_grow_with_the_buffer(tmp_path):
    folder, sizes = write_shards(tmp_path, 6000), []
    for buffer in (10, 500, 5000):
        with iter(tokens(folder, shuffle=buffer)) as iterator:
            list(itertools.islice(iterator, 600))
            sizes.append(len(iterator.state_dict()["infeed"]))
    assert max(sizes) < 1200


def test_a_restore_seeks_and_maps_no_row_again(folder):
    mapped = []

    def build():
        return (
            infeed.TFRecordDataset(folder / "*")
            .map(lambda record: mapped.append(record) or record)
            .shuffle(5, 0)
        )

    with iter(build()) as iterator:
        delivered = set(itertools.islice(iterator, 500))
        state = iterator.state_dict()
    # What was read long ago is not read again.
    (path := folder / "3.tfrecord").write_bytes(bytes(1000) + path.read_bytes()[1000:])
    mapped.clear()
    assert len(list(restored(build(), state))) == len(mapped) == 100
    assert not delivered & set(mapped)


def test_a_state_that_does_not_fit_says_why(folder):
    state = iter(tokens(folder)).state_dict()
    text = state["infeed"]
    cases = [
        (tokens(folder, shuffle=51), state, r"buffer_size=50.*buffer_size=51"),
        (tokens(folder).take(3), state, r"nothing where this one has take\(count=3\)"),
        (tokens(folder), {"infeed": text[:-9]}, "damaged"),
        (tokens(folder), {"infeed": text.replace('"epoch":0', '"epoch":1')}, "checksum"),
        (tokens(folder), {"infeed": text.replace('"version":2', '"version":3')}, "version 3.*upgrade"),
        (tokens(folder), {"model": 1}, "not an infeed state"),
        (tokens(folder), infeed.distribute(tokens(folder)).state_dict(), "saved by a distributed loader"),
    ]
    (folder / "2.tfrecord").write_bytes(b"")
    for dataset, given, reason in [*cases, (tokens(folder), state, "files have changed.*'2.tfrecord'")]:
        with pytest.raises(ValueError, match=reason):
            iter(dataset).load_state_dict(given)


def test_a_changed_file_that_only_a_function_names_is_noticed(folder):
    def build():
        return Dataset.range(4).flat_map(lambda index: infeed.TFRecordDataset(folder / f"{index}.tfrecord"))

    iterator = iter(build())
    next(iterator)
    shutil.copy(folder / "1.tfrecord", folder / "0.tfrecord")
    with pytest.raises(ValueError, match=r"0\.tfrecord"):
        next(restored(build(), iterator.state_dict()))


def test_it_round_trips_through_torch(folder, tmp_path):
    loader = infeed.distribute(tokens(folder))
    iterator = iter(loader)
    next(iterator)
    file, by_save, by_checkpoint = (
        io.BytesIO(),
        infeed.distribute(tokens(folder)),
        infeed.distribute(tokens(folder)),
    )
    torch.save({"input": loader.state_dict()}, file)
    by_save.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["input"])
    with warnings.catch_warnings(action="ignore"):
        checkpoint.save({"input": loader}, checkpoint_id=tmp_path / "checkpoint")
        checkpoint.load({"input": by_checkpoint}, checkpoint_id=tmp_path / "checkpoint")
    expected = ids(step.batch for step in iterator)
    assert ids(step.batch for step in by_save) == ids(step.batch for step in by_checkpoint) == expected


def test_an_iterable_resumes_through_its_own_state():
    class Counter:
        def __init__(self):
            self.at, self.made = 0, 0

        def __iter__(self):
            while self.at < 100_000:
                self.at, self.made = self.at + 1, self.made + 1
                yield self.at
            self.at = 0

        def state_dict(self):
            return {"at": np.array([self.at]), 1: (b"x", torch.ones(1))}

        def load_state_dict(self, state):
            assert state[1][0] == b"x" and isinstance(state[1][1], torch.Tensor)
            self.at = int(state["at"][0])

    dataset, second = Dataset.from_iterable(Counter()), Counter()
    assert dataset.element_spec.shape == ()
    iterator = iter(dataset)
    assert lists(itertools.islice(iterator, 99_000))[0] == 1
    assert lists(restored(Dataset.from_iterable(second), iterator.state_dict())) == list(range(99_001, 100_001))
    assert second.made < 20_000


def test_an_iterables_state_is_read_in_both_encodings():
    format_1 = {
        "dict": [
            [1, [{"tuple": [{"bytes": "eA=="}, {"set": [2]}]}]],
            ["a", {"array": ["<i2", [1], {"bytes": "AwA="}]}],
            ["t", {"tensor": ["<f4", [1], {"bytes": "AACAPw=="}]}],
        ]
    }
    state = {1: [(b"x", {2})], "a": np.array([3], "<i2"), "t": torch.ones(1)}
    stateful = SimpleNamespace(state_dict=lambda: OrderedDict(state))
    for saved in (format_1, json.loads(json.dumps(foreign_state.snapshot(stateful)))):
        assert repr(foreign_state.decode(saved)) == repr(state)


def test_a_stateful_map_is_shown_every_row_again():
    def build():
        total = itertools.count()
        return Dataset.range(12).map(lambda n: n * next(total), stateful=True).shard(2, 1).shuffle(2, seed=0)

    assert sorted(build()) == [n * n for n in range(1, 12, 2)]
    assert_resumes_everywhere(build)


def test_an_interrupt_is_not_the_end():
    interrupts = [KeyboardInterrupt]

    def function(n):
        if n == 5 and interrupts:
            raise interrupts.pop()
        return n

    iterator, found = iter(Dataset.range(9).map(function)), []
    with pytest.raises(KeyboardInterrupt):
        found.extend(iterator)
    assert [*found, *iterator] == list(range(9))


def stored_pipelines(folder):
    """Never change these: `saved_states` holds their states."""
    counting = Dataset.range(5000).shuffle(seed=1).skip(3).shard(2, 1).repeat(2).enumerate().map(np.add)
    mixed = Dataset.zip(counting, Dataset.range(4).concatenate(Dataset.from_iterable(range(9000))))
    noisy = mixed.random_map(lambda a, b, rng: a + b + rng.integers(1000), 2).ignore_errors().take(200)
    return {
        "tokens": tokens(folder).map(lambda batch: batch["id"]),
        "operators": noisy.batch(7).rebatch([2, 0, 3]).rebatch(num_replicas=2).unbatch().batch(4),
    }


@pytest.mark.parametrize("name", ["tokens", "operators"])
def test_states_of_format_1_still_open(folder, name):
    saved, dataset = json.loads(SAVED.read_text())[name], stored_pipelines(folder)[name]
    assert lists(restored(dataset, saved["iterator"])) == saved["rest"]
    loader = infeed.distribute(dataset)
    loader.load_state_dict(saved["loader"])
    assert [step.batch[step.mask].tolist() for step in loader] == saved["rest"]
    devices = infeed.MultiDeviceIterator(dataset, ["numpy"] * 2)
    devices.load_state_dict(saved["multi_device"])
    assert lists(batch for each in devices for batch in each if batch is not None) == saved["rest"]


TRAINER = """
    import json, os, sys, time
    import infeed

    folder, log = sys.argv[1:]
    lines = open(log).read().split("\\n")[:-1]
    os.truncate(log, sum(len(line) + 1 for line in lines))
    files = infeed.Dataset.list_files(folder + "/*.tfrecord")
    rows = files.interleave(infeed.TFRecordDataset, 3, 4, 1 + len(lines) % 3).map(bytes.hex, 2)
    iterator = iter(rows.filter(lambda text: len(text) % 3).shuffle(50).batch(2).prefetch(4))
    with open(log, "a", buffering=1) as file:
        if lines:
            iterator.load_state_dict(json.loads(lines[-1])[1])
        else:
            print(json.dumps([None, iterator.state_dict()]), file=file)
        for step, batch in enumerate(iterator):
            print(json.dumps([batch.tolist(), iterator.state_dict()]), file=file)
            # However late its end comes, a doomed run leaves rows for the others.
            if "DOOMED" in os.environ:
                time.sleep(0.004 if step < 20 else 3600)
"""


def test_twenty_kills_give_the_uninterrupted_sequence(tmp_path):
    folder, rng = write_shards(tmp_path / "data", 3000), random.Random(0)
    killed, whole = tmp_path / "killed", tmp_path / "whole"
    killed.touch()
    for _ in range(20):
        size = killed.stat().st_size + 1000
        with start_script(TRAINER, folder, killed, env={"DOOMED": "1"}) as child:
            grew = eventually(lambda: killed.stat().st_size > size)  # noqa: B023
            time.sleep(rng.uniform(0, 0.03))
            child.kill()
            assert grew and child.wait() == -signal.SIGKILL, child.stderr.read()
    whole.write_text(killed.read_text().splitlines(keepends=True)[0])
    for log in (killed, whole):
        run_script(TRAINER, folder, log)
    found, expected = (
        [json.loads(line)[0] for line in log.read_text().splitlines()] for log in (killed, whole)
    )
    assert found == expected and len(found) > 500
