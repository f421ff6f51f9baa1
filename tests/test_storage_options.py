"""`storage_options` reaches every request for its files, and nothing else."""

import inspect
import json
from pathlib import Path

import fsspec
import pytest
from faulty_server import Server
from helpers import message, plain, restored

import infeed
from infeed import Dataset

DATA, TFDS = Path(__file__).parent / "released" / "data", Path(__file__).parent / "tfds" / "made_up"
TOKEN = "Bearer hushhushhush"
OPTIONS = {"headers": {"Authorization": TOKEN}}
READERS = {
    "txt": infeed.TextLineDataset,
    "tfrecord": infeed.TFRecordDataset,
    "csv": infeed.CsvDataset,
    "jsonl": infeed.JsonlDataset,
    "parquet": infeed.ParquetDataset,
    "tar": infeed.TarDataset,
}


@pytest.fixture
def server():
    with Server() as running:
        running.authorization = TOKEN
        yield running


@pytest.fixture
def urls(server):
    return [server.put(f"{name}.txt", f"{name}1\n{name}2".encode()) for name in "ab"]


def listed(urls, options=OPTIONS):
    return Dataset.list_files(urls, shuffle=False, storage_options=options)


def test_every_source_of_files_takes_it():
    for name in infeed.__all__:
        if inspect.isclass(kind := getattr(infeed, name)) and issubclass(kind, Dataset):
            parameters = inspect.signature(kind).parameters
            assert "storage_options" in parameters or "num_parallel_reads" not in parameters, name


@pytest.mark.parametrize("extension", READERS)
def test_each_way_to_name_the_files(server, extension):
    reader, data = READERS[extension], (DATA / f"0.{extension}").read_bytes()
    urls = [server.put(f"{name}.{extension}", data) for name in "ab"]
    rows = plain(list(reader(DATA / f"0.{extension}")))
    with pytest.raises(PermissionError):
        reader(urls)
    assert plain(list(reader(urls[0], storage_options=OPTIONS))) == rows
    for dataset in [
        reader(urls, storage_options=OPTIONS),
        reader(listed(urls)),
        reader(Dataset.from_tensor_slices(urls), storage_options=OPTIONS),
        listed(urls).interleave(reader, 1, num_parallel_calls=2),
        listed(urls).flat_map(lambda url: Dataset.from_tensors(url).flat_map(reader)),
    ]:
        assert plain(list(dataset)) == rows * 2


def test_a_prepared_folder(server):
    for path in TFDS.iterdir():
        server.put(f"made_up/{path.name}", path.read_bytes())
    remote = infeed.TfdsDataset(server.url("made_up"), "test[:3]", storage_options=OPTIONS)
    assert repr(list(remote)) == repr(list(infeed.TfdsDataset(TFDS, "test[:3]")))


def test_a_worker_process_gets_it(urls):
    dataset = listed(urls).interleave(infeed.TextLineDataset, num_parallel_calls=1, executor="processes")
    assert list(dataset) == ["a1", "b1", "a2", "b2"]


def test_files_are_dealt_to_ranks_by_their_sizes(server, urls):
    urls += [server.put("c.txt", b"c" * 100)]
    dataset = infeed.TextLineDataset(Dataset.from_tensor_slices(urls), storage_options=OPTIONS).batch(2)
    by_file = infeed.Options(distribute=infeed.DistributeOptions(auto_shard_policy=infeed.AutoShardPolicy.FILE))
    for worker in (0, 1):
        steps = infeed.distribute(dataset.with_options(by_file), num_workers=2, worker_index=worker)
        rows = [row for step in steps for row in step.batch[step.mask]]
        assert rows in (["a1", "a2", "b1", "b2"], ["c" * 100])


def test_it_goes_to_the_listed_host_alone(server, urls):
    server.put("a.labels", b"beside")
    beside = listed(urls[0]).flat_map(lambda url: infeed.TextLineDataset(url.replace(".txt", ".labels")))
    assert list(beside) == ["beside"]
    with Server() as other:
        elsewhere = other.put("c.txt", b"c")
        assert list(listed(urls[0]).flat_map(lambda _: infeed.TextLineDataset(elsewhere))) == ["c"]
        assert {request.authorization for request in other.requests} == {None}
        other.authorization = "Bearer other"
        both = listed(urls[0]).concatenate(listed(elsewhere, {"headers": {"Authorization": "Bearer other"}}))
        assert list(both.flat_map(infeed.TextLineDataset)) == ["a1", "a2", "c"]


def test_a_reader_s_own_options_come_first(urls):
    with pytest.raises(PermissionError):
        list(listed(urls).flat_map(lambda url: infeed.TextLineDataset(url, storage_options={})))


@pytest.mark.parametrize("through_list", [False, True])
def test_a_state_and_a_cache_outlive_a_token_and_never_show_it(server, urls, tmp_path, through_list):
    def lines(token):
        server.authorization, options = token, {"headers": {"Authorization": token}}
        if through_list:
            return listed(urls, options).flat_map(infeed.TextLineDataset)
        return infeed.TextLineDataset(urls, storage_options=options)

    with iter(dataset := lines(TOKEN)) as iterator:
        next(iterator)
        state = iterator.state_dict()
        assert "hush" not in f"{json.dumps(state)}{dataset.explain()}{dataset!r}{iterator.stats()}"
    assert "hush" not in repr([vars(node) for node in dataset.plan.walk()])
    rows = list(dataset.cache(tmp_path / "cache"))
    assert list(restored(lines("Bearer new"), state)) == rows[1:]
    cached = lines("Bearer new").cache(tmp_path / "cache")
    server.requests.clear()
    assert list(cached) == rows
    assert not server.requests


class Telling(fsspec.AbstractFileSystem):
    def info(self, path):
        raise ValueError(f"{self.storage_options['login'].split(';')[1]} is wrong in {self.storage_options}")


def test_a_library_s_message_loses_it():
    fsspec.register_implementation("telling", Telling, clobber=True)
    with pytest.raises(ValueError, match="is wrong") as caught:
        listed("telling://a", {"login": "Name=me;Key=hushhushhush==", "nested": {"secret": "hush"}})
    assert "hush" not in message(caught.value)
    with pytest.raises(TypeError, match=r"must be a dict, not a str$"):
        listed("telling://a", "hush")
