import json
import os
import shutil
import threading
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from helpers import TESTS, block_sizes, lists, message, outcomes, plain, restored, run_script, traced

import infeed
from infeed import Dataset
from infeed.extend.testing import Case, Contract
from infeed.ops.cache.file import CacheFile


@pytest.fixture(params=["memory", "disk"])
def name(request, tmp_path):
    return "" if request.param == "memory" else tmp_path / "new" / "rows"


def counted(calls, length=10):
    return Dataset.range(length).map(lambda n: calls.append(int(n)) or np.full(2, n))


def firsts(rows):
    return [int(row[0]) for row in rows]


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


class TestCache(Contract):
    @pytest.fixture(params=["cold", "warm", "indexed"])
    def case(self, request, name):
        def apply(numbers):
            cached = numbers.map(lambda n: {"x": np.arange(n), "y": np.full(40, n), "z": str(n)}).cache(name)
            if request.param == "warm":
                outcomes(iter(cached))
            return cached.shuffle(seed=0) if request.param == "indexed" else cached

        return Case(
            apply,
            lambda numbers: [{"x": np.arange(n), "y": np.full(40, n), "z": str(n)} for n in numbers],
            any_order=request.param == "indexed",
        )


@pytest.mark.parametrize(
    "then",
    [lambda rows: rows, lambda rows: rows.shuffle(), lambda rows: rows.take(10), lambda rows: rows.skip(1)],
)
def test_the_input_is_read_once(name, then):
    calls = []
    dataset = then(counted(calls).cache(name)).repeat(2)
    assert sorted(firsts(dataset)) == sorted(firsts(dataset))
    assert calls == list(range(10))


def test_a_partial_epoch_or_a_probe_leaves_no_cache(name, tmp_path):
    calls = []
    dataset = counted(calls).cache(name)
    with block_sizes(2):
        assert firsts(dataset.take(3)) == [0, 1, 2]
    assert dataset.shuffle().map(len).element_spec == infeed.TensorSpec((), np.int64)
    assert files_in(tmp_path) == []
    calls.clear()
    assert firsts(dataset) == calls == list(range(10))


def test_an_epoch_with_an_error_leaves_no_cache(name, tmp_path):
    broken = {3}
    dataset = Dataset.range(6).map(lambda n: {}[n] if n in broken else n).cache(name)
    assert lists(dataset.ignore_errors(False)) == [0, 1, 2, 4, 5]
    assert sorted(lists(dataset.shuffle().ignore_errors(False))) == [0, 1, 2, 4, 5]
    assert files_in(tmp_path) == []
    broken.clear()
    assert lists(dataset) == list(range(6))


def test_a_state_from_after_lost_rows_does_not_repeat_any(name):
    broken = {0}
    dataset = Dataset.range(2).flat_map(lambda n: {}[n] if n in broken else Dataset.range(3 * n, 3 * n + 3))
    dataset = dataset.cache(name)
    iterator = iter(dataset)
    assert outcomes(iterator, 2) == [KeyError, plain(np.int64(3))]
    broken.clear()
    assert lists(dataset) == list(range(6))
    assert lists(restored(dataset, iterator.state_dict())) == [4, 5]


def test_two_iterators_fill_at_once(name, tmp_path):
    calls = []
    dataset = counted(calls).cache(name)
    with block_sizes(1):
        assert [firsts(pair) for pair in zip(dataset, dataset, strict=True)] == [[n, n] for n in range(10)]
    calls.clear()
    assert firsts(dataset) == list(range(10)) and calls == []
    assert len(files_in(tmp_path)) == bool(name)


def test_changing_a_row_does_not_change_the_cache(name):
    dataset = Dataset.range(3).map(lambda n: {"words": ["a", {"n": int(n)}], "big": np.zeros(5000)}).cache(name)
    for rows in (dataset, dataset, dataset.shuffle(), dataset):
        for row in rows:
            assert row["words"][1].pop("n") < 3 and not row["big"].any()
            row["big"] += 1


def test_randomness_before_is_frozen_and_after_is_not(name):
    dataset = Dataset.range(20).shuffle(5).random_map(lambda n, rng: n + rng.random()).cache(name)
    noisy = dataset.random_map(lambda x, rng: (x, rng.random()), seed=0).repeat(2)
    cold = list(noisy.iterator(epoch=3))
    assert [x for x, _ in cold] == list(dataset) * 2
    assert len({draw for _, draw in cold}) == 40
    assert list(noisy.iterator(epoch=3)) == cold


@pytest.mark.parametrize("saved_warm", [False, True])
@pytest.mark.parametrize("loaded_warm", [False, True])
def test_a_state_fits_with_and_without_the_cache(name, tmp_path, saved_warm, loaded_warm):
    def build(warm):
        shutil.rmtree(tmp_path / "new", ignore_errors=True)
        dataset = Dataset.range(16).filter(lambda n: n % 5).shuffle(4).cache(name)
        if warm:
            list(dataset)
        return dataset

    with block_sizes(3):
        iterator, states, rows = build(saved_warm).iterator(epoch=2), [], []
        while len(states) == len(rows):
            states.append(iterator.state_dict())
            rows += outcomes(iterator, 1)
        for done, state in enumerate(states):
            dataset = build(loaded_warm)
            assert outcomes(restored(dataset, state)) == rows[done:]
            assert outcomes(iter(dataset)) == rows


def test_a_restore_without_the_cache_seeks():
    calls = []
    with block_sizes(10):
        dataset = counted(calls, 500).cache()
        iterator = list(dataset) and iter(dataset)
        outcomes(iterator, 480)
        calls.clear()
        assert firsts(restored(counted(calls, 500).cache(), iterator.state_dict())) == list(range(480, 500))
    assert len(calls) < 40


def test_an_iterator_serves_many_epochs(name):
    assert list(Dataset.from_iterable(letter for letter in "abc").cache(name).repeat(2)) == list("abcabc")


def test_errors_after_the_cache_name_the_source(name):
    dataset = Dataset.range(3).cache(name)
    with pytest.raises(KeyError) as caught:
        list(list(dataset) and dataset.map(lambda n: {0: 0}[n]))
    assert "record 1 of range" in message(caught.value)


@pytest.fixture
def texts(tmp_path):
    (tmp_path / "texts").mkdir()
    for number in range(4):
        (tmp_path / "texts" / f"{number}.txt").write_text("".join(f"{number}{line}\n" for line in range(5)))
    return str(tmp_path / "texts" / "*.txt")


@pytest.mark.parametrize("policy", ["FILE", "DATA", "by hand"])
def test_ranks_keep_their_own_rows(name, texts, policy):
    calls = []
    lines = Dataset.list_files(texts, seed=0).interleave(infeed.TextLineDataset)
    lines = lines.map(lambda line: calls.append(line) or int(line))
    if policy == "by hand":
        shards = [lines.shard(2, index).cache(name).batch(2) for index in range(2)]
        loaders = [
            infeed.distribute_from_function(lambda i, _: shards[i], num_workers=2, worker_index=i)
            for i in range(2)
        ]
    else:
        options = infeed.Options()
        options.distribute.auto_shard_policy = infeed.AutoShardPolicy[policy]
        dataset = lines.cache(name).batch(4).with_options(options)
        loaders = [infeed.distribute(dataset, num_workers=2, worker_index=index) for index in range(2)]
    for _ in range(2):
        calls.clear()
        rows = [row for loader in loaders for step in loader for row in step.batch[step.mask].tolist()]
        assert sorted(rows) == [10 * number + line for number in range(4) for line in range(5)]
    assert calls == []


class Point(NamedTuple):
    x: object
    y: object


def every_kind(number):
    return {
        "scalar": np.float16(number),
        "dense": np.full((2, 40), number, np.int32),
        "ragged": np.arange(number * 2, dtype=np.uint8).reshape(number, 2),
        "text": "é\ud800" * int(number),
        "bytes": b"\0" * number,
        "words": ["a", "b"][: number + 1],
        "time": np.datetime64(int(number), "D"),
        "half": np.full(2, number, ml_dtypes.bfloat16),
        7: Point(None, (2**70, np.array(["a", "bc"]))),
        "any": [None, "a", np.arange(2), [{"k": (1.5, b"x", {1})}, None], 1j][number],
    }


def test_a_file_holds_every_kind_of_value(tmp_path):
    for rows in (Dataset.range(5).map(every_kind), Dataset.from_sequence([1, (2, "a"), {"k": None}, {}])):
        expected, cached = plain(list(rows)), rows.cache(tmp_path / "rows")
        assert plain(list(cached)) == plain(list(cached)) == expected
        assert plain(list(cached.shuffle(seed=0))) == plain(list(rows.shuffle(seed=0)))
    assert type(next(iter(Dataset.range(5).map(every_kind).cache(tmp_path / "rows")))[7]) is Point


def test_a_file_of_format_1_stays_readable():
    contents = CacheFile(str(TESTS / "fixtures" / "cache_v1.infeed"))
    expected = plain(list(Dataset.range(5).map(every_kind)))
    assert plain([row for block, _ in contents.chunks(0) for row in block.rows()]) == expected
    assert plain(contents.fetch(np.array([4, 0])).rows()) == [expected[4], expected[0]]
    assert list(contents.labels.values()) == ["range"]


def test_a_value_that_needs_pickle_is_refused(tmp_path):
    dataset = Dataset.range(10**9).map(lambda n: {"lock": threading.Lock()}).cache(tmp_path / "rows")
    with pytest.raises(TypeError, match=r"\['lock'\] holds a lock, which a cache file cannot store"):
        next(iter(dataset))
    assert files_in(tmp_path) == []


def test_damage_anywhere_is_found(tmp_path):
    dataset = Dataset.range(3).cache(tmp_path / "rows")
    list(dataset)
    (path,) = files_in(tmp_path)
    data = path.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in range(0, len(data), 9)]
    for damaged in [*flipped, data[:-1], data[:70], b"", data + b"\0"]:
        path.write_bytes(damaged)
        for rows in (again := Dataset.range(3).cache(tmp_path / "rows"), again.shuffle()):
            with pytest.raises(infeed.DataLossError, match="delete it"):
                list(rows)
    path.unlink()
    assert lists(dataset) == [0, 1, 2] and path.read_bytes() == data


def test_a_file_is_written_and_read_in_bounded_memory(tmp_path):
    def peak():
        dataset = Dataset.range(1000).map(lambda n: np.full(100_000, n, np.uint8)).cache(tmp_path / "rows")
        for _ in range(2):
            assert [row[-1] for row in dataset] == [n % 256 for n in range(1000)]
        shutil.rmtree(tmp_path)
        return tracemalloc.get_traced_memory()[1]

    with block_sizes(20):
        assert traced(peak) < 30e6


FUNCTIONS = """
import functools
import numpy as np
SCALE, TABLE, WORDS = 2, np.array([1, 2]), {"a", "b"}
@functools.cache
def helper(n): return n + 10
class Model:
    def __init__(self): self.bias = 100
    def __call__(self, n): return self.shift(n) + self.bias
    def shift(self, n): return n + 1000
def make(offset): return lambda n, extra=5: model(helper(n)) * SCALE + offset + extra + TABLE[1] + len(WORDS)
model, function = Model(), make(7)
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [("= 2,", "= 3,"), ("[1, 2]", "[1, 3]"), (', "b"', ""), ("+ 10\n", "- 10\n"), ("= 100", "= 101"),
     ("+ 1000", "+ 1001"), ("=5", "=6"), ("(7)", "(8)"), ("* SCALE", "+ SCALE"), ("import f", "\n\nimport f")],
)  # fmt: skip
def test_an_edited_function_gets_a_new_cache(tmp_path, old, new):
    for source in (FUNCTIONS, FUNCTIONS.replace(old, new)):
        exec(source, scope := {"__name__": "__main__"})
        rows = Dataset.range(3).map(scope["function"])
        assert lists(rows.cache(tmp_path / "rows")) == lists(rows)
    assert len(files_in(tmp_path)) == (1 if "import" in old else 2)


def test_changed_data_gets_a_new_cache(tmp_path, texts, caplog):
    path, array = Path(texts.replace("*", "0")), tmp_path / "array.npy"
    for value in (1, 2):
        path.write_text(f"{value}\n")
        np.save(array, [value])
        for each in (path, array):
            os.utime(each, (value, value))
        for rows in (
            infeed.TextLineDataset(path),
            infeed.TextLineDataset(texts),
            Dataset.from_tensor_slices([str(path)]).flat_map(infeed.TextLineDataset),
            Dataset.from_tensor_slices([value]),
            Dataset.from_tensor_slices([[value], [0, 0]]).unbatch(),
            Dataset.from_tensor_slices(np.load(array, mmap_mode="r")),
            Dataset.from_sequence([value]),
            Dataset.range(value, 3),
        ):
            assert [int(row) for row in rows.cache(tmp_path / "rows")][:1] == [value]
    assert "delete those that you no longer need" in caplog.text


def test_speed_settings_and_a_version_keep_the_cache(tmp_path):
    assert lists(Dataset.range(2).map(abs).cache(tmp_path / "a")) == [0, 1]
    assert lists(Dataset.range(2).map(abs, 2, name="other").prefetch().cache(tmp_path / "a")) == [0, 1]
    assert len(files_in(tmp_path)) == 1
    for add, version, expected in [(1, "v1", [1]), (2, "v1", [1]), (2, "v2", [2])]:
        rows = Dataset.range(1).map(lambda n, add=add: n + add)
        assert lists(rows.cache(tmp_path / "b", version=version)) == expected


def test_hints_do_not_change_the_file_of_a_version(tmp_path):
    one = Dataset.range(2)
    for first in (one.concatenate(one), one.concatenate(one, name="two"), one.concatenate(one).prefetch(1)):
        assert lists(first.concatenate(one).cache(tmp_path / "a", version="1")) == [0, 1] * 3
    assert len(files_in(tmp_path)) == 1


def test_an_earlier_epoch_does_not_change_the_files_name(tmp_path, texts):
    lines = infeed.TextLineDataset(texts)
    assert list(lines.cache(tmp_path / "cache" / "rows")) == list(lines.cache(tmp_path / "cache" / "rows"))
    assert len(files_in(tmp_path / "cache")) == 1


SCRIPT = """
    import json, os, sys
    import infeed
    calls, STOP = [], {"a", "b", "c", "d"}
    def parse(line):
        calls.append(line)
        return [] if line in STOP else int(line)
    rows = infeed.Dataset.list_files(sys.argv[1]).flat_map(infeed.TextLineDataset).map(parse).cache(sys.argv[2])
    if sys.argv[3] == "die":
        iterator = iter(rows)
        next(iterator)
        os._exit(0)
    print(json.dumps([[int(row) for row in rows], len(calls)]))
"""


def test_another_process_uses_the_file_and_clears_up_after_a_killed_one(tmp_path, texts):
    name = tmp_path / "cache" / "rows"
    run_script(SCRIPT, texts, name, "die")
    assert [path.suffix for path in files_in(name.parent)] == [".partial"]
    (first, calls), (second, later_calls) = (json.loads(run_script(SCRIPT, texts, name, "")) for _ in range(2))
    assert (first, calls, later_calls) == (second, 20, 0)
    assert [path.suffix for path in files_in(name.parent)] == [".infeed"]


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="not a URL"):
        Dataset.range(1).cache("memory://rows")
    with pytest.raises(ValueError, match="no filename"):
        Dataset.range(1).cache(version="v1")
