"""`split`, and the error for `take` and `skip` that would overlap."""

import gzip
import itertools
import shutil

import pytest
from helpers import assert_resumes_everywhere

import infeed
from infeed import AutoShardPolicy, Dataset

ROWS = list(range(120))


def ints(rows):
    return [int(row) for row in rows]


def lines(folder):
    return Dataset.list_files(folder / "*.txt").interleave(infeed.TextLineDataset, 3, 1, 2).map(int)


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "data").mkdir()
    for file in range(6):
        (path / f"{file}.txt").write_text("".join(f"{n:03}\n" for n in ROWS[file::6]))
        (path / f"{file}.gz").write_bytes(gzip.compress((path / f"{file}.txt").read_bytes()))
    return path


INDEXABLE = {
    "range": lambda _: Dataset.range(120),
    "shuffled": lambda _: Dataset.from_tensor_slices(ROWS).shuffle().map(abs).shuffle(9).prefetch(1),
    "shuffled text": lambda folder: infeed.TextLineDataset(folder / "*.txt").map(int).shuffle(),
    "cached": lambda _: Dataset.range(120).map(abs).cache(),
}
STREAMS = {
    "files": lines,
    "indexed interleave": lambda folder: lines(folder).indexed(),
    "mixed pieces": lambda folder: infeed.TextLineDataset(folder / "*.gz").map(int).shuffle(),
    "shuffled files": lambda folder: lines(folder).shuffle(9).filter(lambda _: True),
    "one row a dataset": lambda _: Dataset.range(120).shuffle().flat_map(Dataset.from_tensors),
    "generator": lambda _: Dataset.from_generator(lambda: iter(ROWS)),
    "mixture": lambda _: Dataset.sample_from_datasets([Dataset.range(60), Dataset.range(60, 120)]),
    "shuffled parts": lambda _: Dataset.range(60).shuffle().concatenate(Dataset.range(60, 120)),
    "unbatched": lambda _: Dataset.range(120).batch(7).unbatch(),
}


@pytest.mark.parametrize("source", INDEXABLE | STREAMS)
def test_the_parts_hold_each_row_once_in_every_epoch_pass_and_run(source, folder):
    build, shares = (INDEXABLE | STREAMS)[source], [0.6, 0.25, 0.15]
    parts = [sorted(ints(part)) for part in build(folder).split(shares)]
    assert sorted(itertools.chain(*parts)) == ROWS
    assert list(map(len, parts)) == pytest.approx([72, 30, 18], abs=15 * (source in STREAMS))
    moved = shutil.copytree(folder, folder.with_name("moved"))
    for part, rows in zip(build(moved).split(shares), parts, strict=True):
        assert sorted(ints(part.iterator(epoch=3))) == rows
        assert sorted(ints(part.repeat(3))) == sorted(rows * 3)
    assert sorted(ints(build(folder).split(shares, seed=1)[0])) != parts[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_part_is_shuffled_and_drawn_anew_in_each_epoch_and_pass(stream):
    def build():
        rows = Dataset.range(40).shuffle(seed=0).random_map(lambda n, rng: (n, rng.random()), seed=0)
        return (rows.filter(lambda *_: True) if stream else rows).split([0.5, 0.5])

    train, test = build()
    first, _, second = list(train), list(test), list(train)
    assert second == list(build()[0].iterator(epoch=1))
    for later in (second, list(train.repeat(2).iterator(epoch=0))[len(first) :]):
        assert list(dict(later)) != list(dict(first)) and not set(later) & set(first)
    assert_resumes_everywhere(lambda: build()[0].shuffle(4, seed=1).repeat(2).batch(7))


@pytest.mark.parametrize("policy", ["DATA", "FILE"])
@pytest.mark.parametrize("read", [lines, STREAMS["mixed pieces"]])
def test_a_part_has_the_same_rows_on_several_workers(read, policy, folder):
    options = infeed.Options()
    options.distribute.auto_shard_policy = AutoShardPolicy[policy]
    batches = [read(folder).split([0.7, 0.3])[0].repeat(2).batch(6).with_options(options) for _ in range(3)]
    loaders = [infeed.distribute(each, num_workers=3, worker_index=at) for at, each in enumerate(batches)]
    found = [row for loader in loaders for step in loader for row in ints(step.batch[step.mask])]
    assert sorted(found) == sorted(ints(read(folder).split([0.7, 0.3])[0]) * 2)


def test_counts_names_and_splits_of_splits():
    parts = Dataset.range(10).repeat(2).split({"train": 7, "none": 0, "test": 3})
    assert {name: len(part) for name, part in parts.items()} == {"train": 14, "none": 0, "test": 6}
    assert not set(parts["train"]) & set(parts["test"])
    half, _ = Dataset.from_generator(lambda: iter(range(400))).split([0.5, 0.5])
    assert all(70 < len(list(quarter)) < 130 for quarter in half.split([0.5, 0.5]))


@pytest.mark.parametrize(
    ("change", "fractions", "text"),
    [
        (lambda d: d, [0.8, 0.1], "add up to 1, or to the 10 rows"),
        (lambda d: d.filter(bool), [8, 2], "add up to 1, but"),
        (lambda d: d, [1.5, -0.5], "at least 0"),
        (lambda d: d, 0.8, "a list or a dict"),
        (lambda d: d.shuffle(seed=0).batch(2), [0.5, 0.5], "split before batch"),
        (lambda d: d.repeat(2).filter(bool), [0.5, 0.5], "split before repeat"),
    ],
)
def test_a_split_that_cannot_be_kept_is_refused(change, fractions, text):
    with pytest.raises((ValueError, TypeError), match=text):
        change(Dataset.range(10)).split(fractions)


CHANGING = {
    "seeded": lambda _: Dataset.range(120).shuffle(seed=42),
    "sliding": lambda _: Dataset.range(120).shuffle(30).prefetch(2).map(abs),
    "files": lines,
    "mixture": STREAMS["mixture"],
}


@pytest.mark.parametrize("source", CHANGING)
@pytest.mark.parametrize("run", [iter, lambda part: infeed.distribute(part.batch(2))], ids=["iter", "loader"])
def test_take_and_skip_of_a_changing_order_are_refused(source, run, folder):
    for first, second in itertools.permutations([lambda d: d.take(90), lambda d: d.skip(90).take(20)]):
        rows = CHANGING[source](folder)
        run(first(rows)), run(first(rows))
        with pytest.raises(ValueError, match="use split"):
            run(second(rows))


def test_slices_of_a_changing_order_and_a_late_full_shuffle_are_refused(folder):
    rows = Dataset.range(120).shuffle()
    iter(rows[:90])
    with pytest.raises(ValueError, match="use split"):
        iter(rows[90:])
    with pytest.raises(ValueError, match="shuffle before split"):
        lines(folder).concatenate(lines(folder)).split([0.5, 0.5])[0].shuffle()


def test_take_and_skip_are_fine_where_they_see_one_order():
    rows = Dataset.range(120)
    for fixed in (rows, rows.shuffle(reshuffle_each_iteration=False), rows.shuffle().cache()):
        assert sorted(ints(fixed.take(90)) + ints(fixed.skip(90))) == ROWS
    shuffled = rows.shuffle()
    assert sorted(ints(shuffled.take(90).iterator(2)) + ints(shuffled.skip(90).iterator(2))) == ROWS
    shuffled = rows.shuffle()
    joined = shuffled.skip(90).concatenate(shuffled.take(90))
    assert sorted(ints(joined)) == sorted(ints(joined)) == ROWS
    iter(joined).load_state_dict(iter(joined).state_dict())
    endless = rows.shuffle().repeat()
    assert len(list(endless.take(3))) == len(list(endless.skip(200).take(3))) == 3
