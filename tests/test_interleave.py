import itertools
import threading
import time

import pytest
from helpers import EVENT_SECONDS, eventually, lists, message, outcomes, restored

from infeed import AUTOTUNE, Dataset, Options, TensorSpec, TextLineDataset


def test_other_arguments_follow_the_row():
    dataset = Dataset.zip(Dataset.range(2), Dataset.range(5, 7))
    merged = dataset.interleave(lambda a, b, c: Dataset.from_tensors(a + b + c), other_arguments=[100])
    assert lists(merged) == [105, 107]


def test_the_default_cycle_is_16_whatever_the_parallelism():
    for calls in (None, 2, 64):
        merged = Dataset.range(17).interleave(
            lambda i: Dataset.from_tensors(i).repeat(2), num_parallel_calls=calls
        )
        assert lists(merged) == [*range(16), *range(16), 16, 16]


@pytest.mark.parametrize("as_option", [False, True])
def test_unordered_a_stalled_input_holds_up_no_other(as_option):
    release = threading.Event()

    def rows(index):
        if index == 0:
            release.wait(EVENT_SECONDS)
        yield from range(10 * index, 10 * index + 3)

    dataset = Dataset.range(9).interleave(
        lambda i: Dataset.from_generator(rows, args=[i]), 2, 1, AUTOTUNE, None if as_option else False
    )
    with iter(dataset.with_options(Options(deterministic=False)) if as_option else dataset) as iterator:
        early = lists(itertools.islice(iterator, 24))
        release.set()
        assert sorted(early) == [10 * i + j for i in range(1, 9) for j in range(3)]
        assert lists(iterator) == [0, 1, 2]


def test_an_explicit_argument_beats_the_option():
    def rows(index):
        time.sleep(0.05 * (index == 0))
        yield index

    dataset = Dataset.range(4).interleave(lambda i: Dataset.from_generator(rows, args=[i]), 4, 1, 4, True)
    assert lists(dataset.with_options(Options(deterministic=False))) == [0, 1, 2, 3]


@pytest.mark.parametrize("calls", [3, 8])
def test_reads_run_together_up_to_num_parallel_calls(calls):
    barrier, active, most = threading.Barrier(calls), set(), []

    def rows(index):
        active.add(index)
        most.append(len(active))
        barrier.wait(EVENT_SECONDS)
        active.remove(index)
        yield index

    dataset = Dataset.range(24).interleave(lambda i: Dataset.from_generator(rows, args=[i]), 8, 1, calls)
    assert lists(dataset) == list(range(24))
    assert max(most) == calls


def test_reading_ahead_stays_within_the_memory_budget():
    made = []

    def rows():
        while True:
            made.append(1)
            yield bytes(1 << 20)

    dataset = Dataset.range(1000).interleave(lambda _: Dataset.from_generator(rows), 4, 1, AUTOTUNE)
    with iter(dataset.with_options(Options(ram_budget=16 << 20))) as iterator:
        next(iterator)
        assert not eventually(lambda: len(made) > 16, seconds=0.3)


def test_errors_keep_their_places_at_any_parallelism():
    def inner(index):
        if index == 1:
            raise KeyError(index)
        return (
            Dataset.range(2).map(lambda j: f"{index}/{1 // int(j + 3 - index)}") if index != 2 else "no dataset"
        )

    expected = ["0/0", KeyError, "0/0", TypeError, ZeroDivisionError, "3/1"]
    for calls in (None, 2):
        assert outcomes(iter(Dataset.range(4).interleave(inner, 2, 1, calls))) == expected


def test_a_failed_input_is_not_lost_by_skip():
    dataset = Dataset.range(2).flat_map(lambda i: Dataset.range(5 // int(i)), name="open").skip(3)
    with pytest.raises(ZeroDivisionError) as caught:
        list(dataset)
    assert "flat_map 'open'" in message(caught.value) and "record 0" in message(caught.value)


def test_output_signature_is_checked():
    signature = TensorSpec((), "int8")
    dataset = Dataset.range(2).flat_map(lambda i: Dataset.from_tensors(200 * i), output_signature=signature)
    assert dataset.element_spec == signature
    assert outcomes(iter(dataset)) == [("int8", (), [0]), TypeError]


def test_inner_shuffles_differ_by_row_and_resume_without_a_seed():
    def build():
        return Dataset.range(2).flat_map(lambda _: Dataset.range(30).shuffle(10))

    iterator = iter(build())
    first, state, rest = lists(itertools.islice(iterator, 30)), iterator.state_dict(), lists(iterator)
    assert first != rest
    assert lists(restored(build(), state)) == rest


def test_an_unordered_state_goes_on_under_a_large_shuffle():
    def build():
        inner = Dataset.range(12).interleave(
            lambda i: Dataset.range(20_000 * i, 20_000 * (i + 1)), 4, 8, 4, False
        )
        return inner.shuffle(3000).batch(1000)

    iterator, seen = iter(build()), []
    for _ in range(6):
        seen += lists(itertools.islice(iterator, 40))
        iterator = restored(build(), iterator.state_dict())
    assert sorted(itertools.chain(*seen, *iterator)) == list(range(240_000))


def test_names_may_be_bytes(tmp_path):
    (tmp_path / "a.txt").write_text("line")
    names = Dataset.from_tensor_slices([bytes(tmp_path / "a.txt")] * 2)
    assert list(names.interleave(TextLineDataset, num_parallel_calls=AUTOTUNE)) == ["line"] * 2
