"""Each rank does its share, and any one rank's state resumes any cluster with the same global batches."""

import gzip
import itertools
import json
import logging
import random
import threading

import corpus
import numpy as np
import pytest
from corpus import ids_in, joined, rows_of
from simulated_ranks import on_ranks

import infeed
from infeed import Dataset
from infeed.distributed import coordinator
from infeed.distributed.shards import unpacked
from infeed.extend.testing import block_sizes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return corpus.write(tmp_path_factory.mktemp("corpus"))


@pytest.fixture(autouse=True)
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(coordinator, "SNAPSHOT_SECONDS", 0.0)


def run(size, build, state=None, steps=None, strict=True, epochs=1, saver=0, rows=rows_of, **how):
    """The global batches, and one rank's state before each step and after the last."""

    def job(rank):
        with infeed.distribute(build(rank), **how) as loader:
            if state:
                loader.load_state_dict(json.loads(json.dumps(state)), strict=strict)
            found, states = [], [loader.state_dict()]
            for step in itertools.islice(itertools.chain.from_iterable([loader] * epochs), steps):
                found.append((rows(step), step.count))
                states.append(loader.state_dict())
            barrier.wait()
            return found, states

    barrier = threading.Barrier(size, timeout=100)
    results = on_ranks(size, job)
    batches = joined([[rows for rows, _ in found] for found, _ in results])
    assert all([count for _, count in found] == list(map(len, batches)) for found, _ in results)
    return batches, results[saver % size][1]


@pytest.mark.parametrize("ending", ["pack", "bucket", "map"])
def test_each_document_comes_once_and_each_rank_tokenises_its_share(folder, ending):
    calls = [[] for _ in range(4)]
    batches, _ = run(4, lambda rank: corpus.build(folder, calls[rank], ending=ending))
    assert ids_in(batches) == corpus.wanted()
    assert max(map(len, calls)) <= 1.25 / 4 * len(corpus.wanted())


@pytest.mark.parametrize(
    ("ending", "size", "tail"),
    [
        ("pack", 12, "pad"),
        ("pack", 12, "drop"),
        ("pack", 14, "ragged"),
        *((e, 12, "pad") for e in ("bucket", "map", "pad", "collate")),
    ],
)
def test_one_state_resumes_any_cluster(folder, ending, size, tail):
    def build(_):
        return corpus.build(folder, ending=ending, size=size)

    with block_sizes(100):
        batches, states = run(4, build, epochs=2, saver=2, tail=tail)
    assert list(states[20]) == ["infeed"]
    for ranks, done in [(1, 20), (3, 1), (4, 33), (6, len(batches) // 2 - 4)]:
        assert run(ranks, build, states[done], 12, epochs=2, tail=tail)[0] == batches[done : done + 12]


def test_a_state_has_a_recent_position_of_every_shard(folder):
    with block_sizes(10):
        _, states = run(3, lambda _: corpus.build(folder), steps=40)
    position = unpacked(json.loads(states[-1]["infeed"])["position"])
    assert sorted(position) == ["0", "1", "2"] and all(20 < step <= 40 for step, _, _ in position.values())


def test_twenty_restarts_on_other_clusters_give_the_unbroken_run(folder):
    def build(_):
        return corpus.build(folder)

    draw, found = random.Random(0), []
    batches, (state, *_) = run(4, build, epochs=2)
    for _ in range(20):
        some, states = run(
            draw.randint(1, 6), build, state, draw.randint(1, 9), epochs=2, saver=draw.randrange(6)
        )
        found, state = found + some, states[-1]
    assert found == batches[: len(found)] and len(found) > len(batches) // 2


def test_ranks_that_share_a_worker_index(folder):
    def job(rank, workers, state=None):
        with infeed.distribute(
            corpus.build(folder), num_workers=workers, worker_index=rank % workers
        ) as loader:
            if state:
                loader.load_state_dict(state)
            return [(rows_of(step), loader.state_dict()) for step in loader]

    first = on_ranks(4, lambda rank: job(rank, 2))
    batches = joined([[rows for rows, _ in steps] for steps in first[:2]])
    assert batches == joined([[rows for rows, _ in steps] for steps in first[2:]])
    assert ids_in(batches) == corpus.wanted()
    second = on_ranks(6, lambda rank: job(rank, 3, first[3][9][1]))
    assert joined([[rows for rows, _ in steps] for steps in second[3:]]) == batches[10:]


def test_num_shards_fixes_the_batches_without_a_process_group(folder):
    def batches(workers):
        each = [{"num_workers": workers, "worker_index": index, "num_shards": 4} for index in range(workers)]
        loaders = [infeed.distribute(corpus.build(folder), **how) for how in each]
        for loader in loaders:
            loader.load_state_dict(state)
        return joined([list(map(rows_of, itertools.islice(loader, 30))) for loader in loaders])

    state = infeed.distribute(corpus.build(folder), num_shards=4).state_dict()
    assert batches(1) == batches(2) == batches(4)
    text = infeed.distribute(corpus.build(folder), num_shards=4).explain()
    assert (
        "Each of 4 logical shards reads its own pieces of each source. This worker runs shards 0 to 3." in text
    )


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ({"num_shards": 2, "policy": "DATA"}, "needs the AUTO or the FILE policy"),
        ({"policy": "SOME"}, "policy must be"),
        ({"num_shards": 2}, "num_shards=2 cannot be used, because take"),
        ({"num_shards": 9}, "batch size, 4, is below"),
    ],
)
def test_wrong_arguments(how, message):
    with pytest.raises(ValueError, match=message):
        infeed.distribute(Dataset.range(9).batch(4).take(1), **how)


def numbers(step):
    return [[int(n)] for n in step.batch[step.mask].tolist()]


@pytest.mark.parametrize("suffix", ["txt", "txt.gz", "tfrecord"])
def test_drop_loses_little_of_files_with_equal_bytes_and_unequal_rows(tmp_path, suffix):
    counter = itertools.count()
    for number, rows in enumerate([2000, 100, 100, 50, 1000, 200, 50, 500]):
        lines = [f"{next(counter):<{40_000 // rows - 1}}" for _ in range(rows)]
        if suffix == "tfrecord":
            with infeed.TFRecordWriter(tmp_path / f"{number}.{suffix}") as writer:
                for line in lines:
                    writer.write(line.encode())
        else:
            with (gzip.open if "gz" in suffix else open)(tmp_path / f"{number}.{suffix}", "wt") as file:
                file.write("\n".join(lines))

    def build(_):
        reader = infeed.TFRecordDataset if suffix == "tfrecord" else infeed.TextLineDataset
        files = Dataset.list_files(tmp_path / "*")
        return files.interleave(lambda path: reader(path).map(int), 3).shuffle(20).batch(16)

    found = ids_in(run(4, build, rows=numbers, tail="drop")[0])
    assert len(set(found)) == len(found) > 0.98 * 4000


@pytest.mark.parametrize(
    "rows",
    [
        lambda: Dataset.range(2).filter(lambda _: True),
        lambda: Dataset.range(30).filter(lambda n: n % 4 == 1),
        lambda: Dataset.range(30).filter(lambda _: False),
        lambda: Dataset.from_generator(lambda: range(30)).filter(bool),
        lambda: Dataset.range(30).shuffle(9).take(30).filter(bool),
        lambda: Dataset.range(5).interleave(lambda n: Dataset.range(9 * n, 9 * n + 9).shuffle(4)),
        lambda: Dataset.range(9).map(abs).concatenate(Dataset.range(9, 30).map(abs)).shuffle(),
        lambda: Dataset.range(30).map(abs).cache().repeat(2),
    ],
)
def test_small_and_odd_sources_come_whole(rows):
    batches, _ = run(4, lambda _: rows().batch(8), rows=numbers)
    assert ids_in(batches) == sorted(rows())


def test_the_length_of_a_sized_dataset_stays_known():
    def job(_):
        batches = Dataset.range(43).batch(9).map(lambda batch: batch)
        loaders = [infeed.distribute(batches, tail=tail) for tail in ("pad", "drop")]
        return [(len(loader), sum(1 for _ in loader), "PIECES" in loader.explain()) for loader in loaders]

    assert on_ranks(2, job) == [[(5, 5, True), (4, 4, True)]] * 2


def test_a_tiny_source_of_an_endless_mixture_keeps_its_weight():
    def build(_):
        parts = [Dataset.range(1).repeat(), Dataset.range(1, 1000).repeat()]
        return Dataset.sample_from_datasets(parts, [1, 3]).filter(lambda _: True).batch(40)

    found = ids_in(run(4, build, steps=50, rows=numbers)[0])
    assert 400 < found.count(0) < 600


def test_a_split_of_one_text_file_has_the_rows_that_one_process_gives_it(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(300))))

    def build(_):
        return infeed.TextLineDataset(tmp_path / "a.txt").split([0.7, 0.3])[1].map(int).filter(bool)

    assert ids_in(run(3, lambda rank: build(rank).batch(6), rows=numbers)[0]) == sorted(build(0))


OLD = {"web": 3, "books": 1, "code": 1}


@pytest.mark.parametrize("ranks", [1, 4])
@pytest.mark.parametrize(
    ("change", "most_skipped"),
    [
        ({"size": 24}, 0),
        ({"weights": {"code": 5, "web": 1, "books": 1}}, 8 + 1),
        ({"weights": OLD | {"news": 2}, "size": 24}, 8 + 1),
        ({"weights": OLD | {"books": 0}}, 8 + 1),
        ({"weights": {"web": 1, "code": 1}}, 60),
    ],
    ids=["size", "weights", "added", "weight 0", "removed"],
)
def test_a_changed_job_repeats_nothing_and_skips_only_buffered_rows(
    folder, ranks, change, most_skipped, caplog
):
    with block_sizes(10):
        before, states = run(ranks, lambda _: corpus.build(folder), steps=25)
    with pytest.raises(ValueError, match="pass strict=False"):
        infeed.distribute(corpus.build(folder, **change)).load_state_dict(states[-1])
    with caplog.at_level(logging.WARNING, "infeed"):
        after, later = run(3, lambda _: corpus.build(folder, **change), states[-1], strict=False)
    seen, names = (
        ids_in(before + after),
        [name for name, weight in change.get("weights", OLD).items() if weight],
    )
    # The rows of the packed row that each shard was filling count as buffered.
    packed = max(len(ids_in([[row]])) for batch in before + after for row in batch)
    assert len(set(seen)) == len(seen) and ("waiting in buffers" in caplog.text) == bool(most_skipped)
    assert len(set(corpus.wanted(*names)) - set(seen)) <= (most_skipped + packed) * ranks * bool(most_skipped)
    assert later[0] == states[-1]
    assert run(2, lambda _: corpus.build(folder, **change), later[2])[0] == after[2:]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("buffer", "most_skipped"), [(0, 0), (5, 6)])
def test_a_new_mixture_skips_nothing_beyond_the_buffers(ranks, buffer, most_skipped):
    def build(weights):
        parts = {"a": Dataset.range(300), "b": Dataset.range(300, 600)}
        mixed = Dataset.sample_from_datasets(parts, dict(zip("ab", weights, strict=True))).filter(bool)
        return (mixed.shuffle(buffer, 0) if buffer else mixed).batch(40).map(abs)

    before, states = run(ranks, lambda _: build([1, 1]), steps=4, rows=numbers)
    after, _ = run(ranks, lambda _: build([9, 1]), states[-1], strict=False, rows=numbers)
    seen = ids_in(before + after)
    assert len(seen) == len(set(seen)) >= 599 - most_skipped * ranks


def test_a_job_that_changes_twice_in_a_later_pass():
    def build(size, weights):
        parts = {"a": Dataset.range(300).shuffle(7), "b": Dataset.range(300, 400)}
        mixed = Dataset.sample_from_datasets(parts, dict(zip("ab", weights, strict=True)))
        return lambda _: mixed.repeat(2).filter(lambda _: True).shuffle(3, 0).batch(size)

    def build_anew(size, weights):
        return lambda rank: build(size, weights)(rank)

    first, states = run(2, build_anew(10, [1, 1]), steps=45, rows=numbers)
    second, states = run(2, build_anew(10, [9, 1]), states[-1], 1, strict=False, rows=numbers)
    third, _ = run(1, build_anew(20, [9, 1]), states[-1], strict=False, rows=numbers)
    counts = np.bincount(ids_in(first + second + third))
    assert counts.max() == 2 and counts.sum() >= 800 - 2 * (3 + 5)


def test_other_changes_are_refused(folder):
    state = infeed.distribute(corpus.build(folder)).state_dict()
    with pytest.raises(ValueError, match="only the batch size"):
        infeed.distribute(corpus.build(folder, size=24, ending="pad")).load_state_dict(state, strict=False)
