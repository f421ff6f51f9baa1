"""Sources, epochs, specs and options."""

import gc
import itertools
import weakref

import numpy as np
import pytest
from helpers import eventually, lists, message, outcomes, run_script

import infeed
from infeed import AutoShardPolicy, Dataset, DistributeOptions, Options, TensorSpec


def test_importing_loads_no_framework():
    loaded = run_script("import sys, infeed; print(*sys.modules)").split()
    assert not {"torch", "jax", "numba", "pyarrow", "PIL", "tensorflow", "ray", "fsspec"} & set(loaded)


def test_each_iteration_is_the_next_epoch_also_through_a_new_take():
    shuffled = Dataset.range(50).shuffle(20, seed=1)
    seen = [lists(shuffled.take(9)) for _ in range(3)]
    assert seen == [lists(shuffled.iterator(epoch=epoch))[:9] for epoch in range(3)]
    assert len({tuple(order) for order in seen}) == 3


def test_neighbouring_seeds_share_no_order():
    orders = [lists(Dataset.range(30).shuffle(seed=s).iterator(epoch=e)) for s in range(3) for e in range(3)]
    assert len({tuple(order) for order in orders}) == 9


def test_equal_shuffles_stay_aligned_and_unseeded_ones_do_not():
    source = Dataset.range(40)
    assert lists(source.shuffle(9, seed=3)) == lists(source.shuffle(9, seed=3))
    assert all(
        a == -b for a, b in Dataset.zip(source.shuffle(9, 3), source.map(np.negative).shuffle(9, 3)).repeat(2)
    )
    assert any(a != b for a, b in Dataset.zip(source.shuffle(9), source.shuffle(9)))


def test_a_split_after_a_fixed_shuffle_is_disjoint():
    shuffled = Dataset.range(100).shuffle(reshuffle_each_iteration=False)
    train, test = shuffled.take(80).shuffle(10), shuffled.skip(80)
    assert all(sorted(lists(train) + lists(test)) == list(range(100)) for _ in range(2))


@pytest.mark.parametrize("length", [4096, 5000, 70_001])
def test_a_large_full_shuffle_is_a_well_mixed_permutation(length):
    (order,) = Dataset.range(length).shuffle(seed=0).batch(length)
    assert np.array_equal(np.sort(order), np.arange(length))
    assert abs(np.corrcoef(order, np.arange(length))[0, 1]) < 0.05
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.05


def test_a_full_shuffle_names_what_cannot_be_indexed():
    with pytest.raises(ValueError, match=r"filter.*buffer_size"):
        Dataset.range(3).filter(bool).shuffle()


def test_shards_partition_or_refuse():
    shuffled = Dataset.range(30).shuffle(8, seed=0)
    hidden = Dataset.range(6).interleave(lambda i: Dataset.range(5 * i, 5 * i + 5).shuffle(5), 3, 1, 3, False)
    for dataset in (shuffled, hidden):
        assert sorted(row for index in range(3) for row in dataset.shard(3, index)) == list(range(30))
    with pytest.raises(ValueError, match="unseeded shuffle"):
        Dataset.range(9).shuffle(3).map(int).shard(2, 0)


def test_only_wanted_rows_are_made():
    calls = []
    dataset = Dataset.range(10**12).map(lambda n: calls.append(n) or n).shuffle(seed=0).skip(10**11).shard(7, 2)
    assert lists(dataset.take(3)) == calls


def test_a_slow_generator_gives_its_first_row_at_once():
    made = []
    dataset = Dataset.from_generator(lambda: (made.append(n) or n for n in itertools.count()))
    assert (next(iter(dataset)), made) == (0, [0])


def test_memory_maps_and_ragged_lists_are_read_and_never_written(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(600).reshape(3, 200))
    mapped, things = np.load(tmp_path / "a.npy", mmap_mode="r"), [{1}, {2}, {3}]
    dataset = Dataset.from_tensor_slices((mapped, mapped.T[:3], [[1], [2.5, 3], []], things))
    for _ in range(2):
        row = list(dataset)[1]
        assert (row[0][0], row[1].tolist(), row[2].tolist(), row[3]) == (200, [1, 201, 401], [2.5, 3], {2})
        row[0][0] = row[2][0] = row[1][0] = 7
        row[3].add(7)
    assert next(iter(dataset))[2].dtype == np.float64


def test_slices_of_different_lengths_are_refused():
    with pytest.raises(ValueError, match=r"\['a'\] has 2, field \['b'\] has 1"):
        Dataset.from_tensor_slices({"a": [1, 2], "b": [1]})


def test_element_spec_probes_a_row_without_using_an_epoch():
    def build():
        return Dataset.range(9).shuffle(seed=0).map(lambda n: {"x": np.full((2, 3), n, "float32"), "s": "a"})

    dataset = build()
    assert dataset.element_spec == {"x": TensorSpec((None, None), "float32"), "s": TensorSpec((), str)}
    assert outcomes(iter(dataset)) == outcomes(iter(build()))


def test_output_signature_casts_without_loss_or_raises():
    rows = [(1, 0.1), (300, 0.0), (1.5, 0.0), (1, [0.0]), 1]
    dataset = Dataset.from_generator(lambda: iter(rows), (TensorSpec((), "uint8"), TensorSpec((), "float32")))
    first, *errors = outcomes(iter(dataset))
    assert first == (("uint8", (), [1]), ("float32", (), [np.float32(0.1).item()]))
    assert errors == [TypeError, TypeError, ValueError, TypeError]


def test_lengths():
    assert len(Dataset.range(10).map(str).batch(4).repeat(2)) == 6
    assert Dataset.range(1).repeat().cardinality() == infeed.INFINITE_CARDINALITY
    assert list(Dataset.range(0).repeat()) == []
    with pytest.raises(TypeError, match="unknown"):
        len(Dataset.range(3).filter(bool))


def test_an_error_names_its_stage_and_row_and_stop_iteration_is_no_end():
    with pytest.raises(ZeroDivisionError) as caught:
        list(Dataset.range(9).map(lambda n: 1 // int(n - 4), name="ratio").shuffle(seed=0))
    assert "map 'ratio', at record 4 of range" in message(caught.value)
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Dataset.range(2).map(lambda _: next(iter(()))))


def test_an_iterator_given_to_from_iterable_is_read_once_and_whole():
    dataset = Dataset.from_iterable(iter(range(5)))
    assert dataset.element_spec == TensorSpec((), "int64")
    assert lists(dataset) == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="read already"):
        list(dataset)


def test_from_sequence_prefers_getitems_and_finds_the_row_at_fault():
    class Squares:
        singles = 0

        def __len__(self):
            return 30

        def __getitem__(self, index):
            self.singles += 1
            return self.__getitems__([index])[0]

        def __getitems__(self, indices):
            return [index**2 // (index != 29) for index in indices]

    squares = Squares()
    assert lists(Dataset.from_sequence(squares).take(29)) == [n * n for n in range(29)]
    assert squares.singles == 0
    assert outcomes(iter(Dataset.from_sequence(squares)))[28:] == [("int64", (), [784]), ZeroDivisionError]


def test_a_batched_map_gets_columns_and_fails_only_the_bad_row():
    def change(row):
        assert isinstance(row["n"], np.ndarray) and isinstance(row["text"], list) and isinstance(row["v"], list)
        return {"n": np.array([1 // int(n - 7) for n in row["n"]]), "v": [v[:1] for v in row["v"]]}

    rows = {"n": np.arange(12), "text": ["a"] * 12, "v": [[1, 2]] * 11 + [[1]]}
    found = outcomes(iter(Dataset.from_tensor_slices(rows).map(change, batched=True)))
    assert [index for index, row in enumerate(found) if not isinstance(row, dict)] == [7]
    assert outcomes(iter(Dataset.range(2).map(lambda n: n[:0], batched=True))) == [ValueError] * 2


def test_a_predicate_cannot_change_the_rows():
    assert lists(Dataset.from_tensor_slices(np.ones((2, 1))).filter(lambda row: row.fill(0) or True)) == [
        [1],
        [1],
    ]


def test_ignore_errors_counts_logs_and_has_a_limit(caplog):
    dataset = Dataset.from_tensor_slices(["1", "x", "3", "y"]).map(int)
    iterator = iter(dataset.ignore_errors())
    assert lists(iterator) == [1, 3]
    assert sum(stage.skipped_errors for stage in iterator.stats().stages) == 2
    assert "record 3" in caplog.text
    with pytest.raises(ValueError, match="'y'"):
        list(dataset.ignore_errors(max_errors=1))


def test_explain_shows_both_plans():
    written, run = Dataset.range(9).map(abs).map(str).shuffle(3, 0).explain().split("As run:")
    assert written.index("map") < written.index("shuffle")
    assert run.index("shuffle") < run.index("map(function='abs') + map(function='str')")


def test_options_compare_by_value_and_refuse_what_they_do_not_know():
    options = Options()
    options.experimental_distribute.auto_shard = False
    options.experimental_deterministic = False
    assert options == Options(
        deterministic=False, distribute=DistributeOptions(auto_shard_policy=AutoShardPolicy.OFF)
    )
    assert options != Options() and DistributeOptions(auto_shard=None) == DistributeOptions()
    assert options.distribute.auto_shard is False and DistributeOptions().auto_shard is True
    with pytest.raises(AttributeError, match="no option 'shard'"):
        options.distribute.shard = 1
    with pytest.raises(TypeError, match="AutoShardPolicy"):
        options.distribute.auto_shard_policy = None


def test_the_later_option_that_was_set_wins():
    first = Options(cpu_budget=1, distribute=DistributeOptions(auto_shard=False, num_devices=2))
    dataset = Dataset.range(1).with_options(first).batch(1)
    first.cpu_budget = 5
    merged = dataset.with_options(Options(distribute=DistributeOptions(auto_shard=True))).options()
    assert merged == Options(cpu_budget=1, distribute=DistributeOptions(num_devices=2))
    with pytest.raises(ValueError, match="read-only"):
        merged.distribute.num_devices = 3


def test_kernels_run_where_no_cache_can_be_written():
    script = "import infeed; print(*next(iter(infeed.Dataset.range(9).shuffle(3, 0).batch(9))))"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "IPythonCacheLocator"}
    (expected,) = Dataset.range(9).shuffle(3, 0).batch(9)
    assert run_script(script, env=nowhere).split() == list(map(str, expected))


def test_a_skipped_error_is_freed():
    class Refusal(Exception):
        pass

    alive = weakref.WeakSet()

    def refuse(_):
        alive.add(error := Refusal())
        raise error

    assert list(Dataset.range(30).map(refuse, 2).ignore_errors(False)) == []
    assert eventually(lambda: (gc.collect(), len(alive))[1] == 0)
