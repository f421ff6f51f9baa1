"""Random pipelines, each as an infeed dataset and as its meaning. Rows are {"id": scalar, "v": vector}."""

import atexit
import functools
import inspect
import itertools
import random
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import reference
from hypothesis import strategies as st

import infeed
from infeed import AUTOTUNE, Dataset


class Hint(NamedTuple):
    """What may be said of one stage without changing a row. `prefetch` follows the stage."""

    name: str | None = None
    prefetch: int = 0
    num_parallel_calls: int | None = None
    executor: str | None = None


generator_seeds = st.binary(min_size=8, max_size=8)
NO_HINTS = (Hint(),)
_PARALLELISM = [(None, None), (None, None), (1, None), (AUTOTUNE, None), (2, "threads"), (4, "threads")]


def random_hints(rng):
    def hint():
        calls, executor = rng.choice(_PARALLELISM)
        return Hint(rng.choice([None, None, "a", "b"]), rng.choice([0] * 6 + [1, 4, AUTOTUNE]), calls, executor)

    return tuple(hint() for _ in range(rng.randint(1, 5)))


_parameters = functools.cache(lambda function: inspect.signature(function).parameters)


class Stages:
    """Calls dataset methods, each with the next of some hints, as far as the method takes it."""

    def __init__(self, hints):
        self.hints, self._turns = hints, itertools.cycle(hints)

    def __call__(self, method, *arguments, **options):
        hint, accepted = next(self._turns), _parameters(getattr(method, "__func__", method))
        given = {key: value for key, value in hint._asdict().items() if key in accepted}
        dataset = method(*arguments, **given | options)
        return dataset.prefetch(hint.prefetch) if hint.prefetch else dataset


@dataclass(frozen=True)
class Pipeline:
    text: str
    make: Callable[[Stages], Dataset]
    # From the pass key.
    rows: Callable[[int], list]
    repeats: int = 0
    random_stages: int = 0
    indexable: bool = False
    # Whether the dataset must know its length.
    has_length: bool = False
    may_fail: bool = False
    # A failed row that stands for missing ones is never passed over, which the reference does not model.
    may_lose_rows: bool = False
    # Whether rows have been grouped in an order that may vary, which then shows in their draws.
    draws_vary: bool = False
    # The inputs, if this is a concatenate: one more is added to them.
    parts: tuple[Callable[[int], list], ...] = ()

    def __repr__(self):
        return self.text

    def build(self, hints=NO_HINTS):
        return self.make(Stages(hints))

    def then(self, text, make, rows, **changes):
        """`make` gets the stages and the dataset so far; `rows` gets the rows so far and the pass key."""
        return replace(
            self,
            text=f"{self}.{text}",
            make=lambda stage: make(stage, self.make(stage)),
            rows=lambda pass_key: rows(self.rows(pass_key), pass_key),
            **{"parts": ()} | changes,
        )

    def joined(self, other, **changes):
        """The properties of a pipeline that reads both."""
        both = {
            "repeats": self.repeats + other.repeats,
            "random_stages": max(self.random_stages, other.random_stages),
            "indexable": self.indexable and other.indexable,
            "has_length": self.has_length and other.has_length,
        }
        return both | changes


STREAMED = {"indexable": False}
UNCOUNTED = {"indexable": False, "has_length": False}


def row(number):
    return {"id": np.int64(number), "v": np.arange(1 + number % 3) + number}


def _shifted(each):
    return {"id": each["id"] + 1, "v": each["v"][::-1].copy()}


def _noisy(each, rng):
    return {"id": each["id"] + rng.integers(100), "v": each["v"]}


def _picky(each):
    if each["id"] % 5 == 3:
        raise KeyError(each["id"])
    return each


def _rare(each):
    return each["id"] % 6 == 0


def _common(each):
    return each["id"] % 3 != 1


def _length(each):
    return len(each["v"])


def _summed(total, each):
    return (total + each["id"]) % 7, {"id": each["id"] + total, "v": each["v"]}


def _merged(left, right):
    return {"id": left["id"] + right["id"], "v": right["v"]}


def _widened(each):
    return {"id": each["id"], "v": np.pad(each["v"], (0, 3 - len(each["v"])))}


def _tokens(each):
    return {"v": each["v"]}


def _unpacked(each):
    return {"id": np.int64(each["v"] @ each["v_segment_ids"] + 7 * each["v_positions"].sum()), "v": each["v"]}


def _parsed(record):
    return row(int(record["n"] if isinstance(record, dict) else record))


def _inner_rows(each):
    return [row(10 * int(each["id"] % 50) + j) for j in range(each["id"] % 5)]


def _inner(hints, each):
    rows, stage = _inner_rows(each), Stages([hint._replace(executor=None) for hint in hints])
    if each["id"] % 2:
        return stage(Dataset.from_generator, lambda: iter(rows))
    return stage(stage(Dataset.range, len(rows)).map, rows.__getitem__)


@functools.cache
def _folder():
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp())
    return Path(folder)


@functools.cache
def _file(kind, numbers):
    path = _folder() / f"{numbers.start}-{numbers.stop}.{kind}"
    if kind == "tfrecord":
        with infeed.TFRecordWriter(path) as writer:
            for number in numbers:
                writer.write(b"%d" % number)
    else:
        line = '{{"n": {}}}\n' if kind == "jsonl" else "{}\n"
        path.write_text("".join(map(line.format, numbers)))
    return path


_READERS = {"txt": infeed.TextLineDataset, "tfrecord": infeed.TFRecordDataset, "jsonl": infeed.JsonlDataset}
_cache_numbers = itertools.count()


def _files(rng):
    kind, reads = rng.choice(sorted(_READERS)), rng.choice([None, 2])
    sizes = [rng.randint(kind == "jsonl", 6) for _ in range(rng.randint(2, 4))]
    files = [range(10 * index, 10 * index + size) for index, size in enumerate(sizes)]

    def make(stage):
        paths = [_file(kind, numbers) for numbers in files]
        return stage(stage(_READERS[kind], paths, num_parallel_reads=reads).map, _parsed)

    def read(file):
        return reference.source(map(row, file["numbers"]), reference.inner_key(file))

    def rows(pass_key):
        names = reference.source([{"numbers": numbers} for numbers in files], pass_key)
        return reference.interleave(names, read, reads or 1, 1)

    return Pipeline(f"{kind}({sizes}, {reads})", make, rows)


def _source(rng):
    kind = rng.choice(["range", "range", "slices", "sequence", "generator", "files", "files"])
    if kind == "files":
        return _files(rng)
    count = rng.randint(0, 18)
    kind, rows = kind if count else "range", [row(number) for number in range(count)]
    makers = {
        "range": lambda stage: stage(stage(Dataset.range, count).map, row),
        "slices": lambda stage: stage(
            Dataset.from_tensor_slices, {"id": np.arange(count), "v": [each["v"] for each in rows]}
        ),
        "sequence": lambda stage: stage(Dataset.from_sequence, rows),
        "generator": lambda stage: stage(Dataset.from_generator, lambda: iter(rows)),
    }
    known = kind != "generator"
    meaning = functools.partial(reference.source, rows)
    return Pipeline(f"{kind}({count})", makers[kind], meaning, indexable=known, has_length=known)


class _Operators:
    """Each public method gives the pipeline `p` with one more operator, whose sizes are `a` and `b`."""

    def __init__(self, rng, p, unordered, seeds):
        self._rng, self.p, self.unordered = rng, p, unordered
        self.a, self.b = rng.randint(1, 5), rng.randint(1, 3)
        self.deterministic = False if unordered else None
        self.seed = {"distinct": 10 * p.random_stages + self.b, "equal": 1, "none": None}[seeds]
        self.random = {"random_stages": p.random_stages + 1}

    def _timed(self, function):
        """Some rows are late, so that unordered states have gaps. No test depends on that."""

        def uneven(each, *rng):
            if each["id"] % 8 == 1:
                time.sleep(0.001)
            return function(each, *rng)

        return uneven if self.unordered else function

    def _mapped(self, function, text, **changes):
        return self.p.then(
            text,
            lambda stage, d: stage(d.map, self._timed(function), deterministic=self.deterministic),
            lambda rows, _: reference.map_(rows, function),
            **changes,
        )

    def _other(self):
        return self._rng.choice([self.p, _source(self._rng)])

    def _shuffled(self, rows, size, pass_key):
        return reference.shuffle(rows, size, self.seed or 0, pass_key)

    def map(self):
        return self._mapped(_shifted, "map()")

    def picky(self):
        return self._mapped(_picky, "picky()", may_fail=True)

    def stateful(self):
        return self.p.then(
            "stateful()",
            lambda stage, d: stage(d.map, _shifted, stateful=True, num_parallel_calls=None, executor=None),
            lambda rows, _: reference.map_(rows, _shifted),
            **STREAMED,
        )

    def random_map(self):
        return self.p.then(
            f"random_map({self.seed})",
            lambda stage, d: stage(
                d.random_map, self._timed(_noisy), self.seed, deterministic=self.deterministic
            ),
            lambda rows, _: reference.random_map(rows, _noisy, self.seed or 0),
            **self.random,
        )

    def ignore_errors(self):
        return self.p.then(
            "ignore_errors()",
            lambda stage, d: stage(d.ignore_errors, False),
            lambda rows, _: [each for each in rows if not reference.failed(each)],
            may_fail=False,
            may_lose_rows=False,
            **UNCOUNTED,
        )

    def filter(self):
        # After a rare one, some passes of a repeat are empty.
        predicate = _rare if self.b == 1 else _common
        return self.p.then(
            f"filter({predicate.__name__})",
            lambda stage, d: stage(d.filter, predicate),
            lambda rows, _: reference.filter_(rows, predicate),
            **UNCOUNTED,
        )

    def shuffle(self):
        size = self.a * self.b
        return self.p.then(
            f"shuffle({size}, {self.seed})",
            lambda stage, d: stage(d.shuffle, size, self.seed),
            lambda rows, pass_key: self._shuffled(rows, size, pass_key),
            **self.random,
        )

    def full_shuffle(self):
        return self.p.then(
            f"shuffle(None, {self.seed})",
            lambda stage, d: stage(d.shuffle, None, self.seed),
            lambda rows, pass_key: self._shuffled(rows, len(rows), pass_key),
            **self.random,
        )

    def repeat(self):
        p, count = self.p, self.b
        return p.then(
            f"repeat({count})",
            lambda stage, d: stage(d.repeat, count),
            lambda _, pass_key: reference.repeat(p.rows, count, p.repeats, pass_key),
            repeats=p.repeats + 1,
        )

    def cache(self):
        on_disk = self._rng.random() < 0.5
        options = {"filename": _folder() / f"cache{next(_cache_numbers)}", "version": "1"} if on_disk else {}
        return self.p.then(
            "cache(file)" if on_disk else "cache()",
            lambda stage, d: stage(d.cache, **options),
            lambda _, pass_key: reference.cache(self.p.rows, pass_key),
        )

    def interleave(self):
        def read(each):
            return reference.source(_inner_rows(each), reference.inner_key(each))

        def make(stage, d):
            hints = stage.hints
            return stage(d.interleave, lambda each: _inner(hints, each), a, b, deterministic=self.deterministic)

        a, b = self.a, self.b
        return self.p.then(
            f"interleave({a}, {b})",
            make,
            lambda rows, _: reference.interleave(rows, read, a, b),
            may_lose_rows=self.p.may_lose_rows or self.p.may_fail,
            **UNCOUNTED,
        )

    def concatenate(self):
        other = self._other()
        parts = (*(self.p.parts or [self.p.rows]), other.rows)
        return self.p.then(
            f"concatenate({other})",
            lambda stage, d: stage(d.concatenate, other.make(stage)),
            lambda _, pass_key: reference.concatenate([part(pass_key) for part in parts]),
            **self.p.joined(other, parts=parts),
        )

    def prepend(self):
        other = _source(self._rng)
        parts = (other.rows, self.p.rows)
        return self.p.then(
            f"prepend({other})",
            lambda stage, d: stage(other.make(stage).concatenate, d),
            lambda _, pass_key: reference.concatenate([part(pass_key) for part in parts]),
            **self.p.joined(other, parts=parts),
        )

    def sample(self):
        other, weights = self._other(), [self.a, self.b]
        stop = not self.unordered and self._rng.random() < 0.5
        return self.p.then(
            f"sample({other}, {weights}, {self.seed}, {stop})",
            lambda stage, d: stage(
                Dataset.sample_from_datasets, [d, other.make(stage)], weights, self.seed, stop
            ),
            lambda rows, key: reference.sample([rows, other.rows(key)], weights, stop, self.seed or 0, key),
            **self.p.joined(other, **self.random, **(UNCOUNTED if stop else STREAMED)),
        )

    def bucket(self):
        # Unordered rows meet others in a batch, so there each length has its own bucket and nothing is padded.
        boundaries, sizes = ([2, 3], [self.a, self.b, 2]) if self.unordered else ([3], [self.a, self.b])
        return self.p.then(
            f"bucket({boundaries}, {sizes}).unbatch()",
            lambda stage, d: stage(stage(d.bucket_by_sequence_length, _length, boundaries, sizes).unbatch),
            lambda rows, _: reference.unbatch(
                reference.bucket(rows, _length, boundaries, sizes, reference.pad)
            ),
            draws_vary=self.unordered,
            **UNCOUNTED,
        )

    def rebatch(self):
        a, b, drop = self.a, self.b, not self.unordered

        def rebatched(rows, _):
            flat = reference.unbatch(reference.group(reference.map_(rows, _widened), [a], False, reference.pad))
            return reference.unbatch(reference.group(flat, [b, a], drop, reference.pad))

        return self.p.then(
            f"padded_batch({a}, 3).rebatch([{b}, {a}], {drop}).unbatch()",
            lambda stage, d: stage(stage(stage(d.padded_batch, a, {"v": [3]}).rebatch, [b, a], drop).unbatch),
            rebatched,
            draws_vary=self.unordered,
            **UNCOUNTED,
        )

    def batches(self):
        a, b = self.a, self.b
        return self.p.then(
            f"padded_batch({a}).shuffle({b}, {self.seed}).unbatch()",
            lambda stage, d: stage(stage(stage(d.padded_batch, a).shuffle, b, self.seed).unbatch),
            lambda rows, pass_key: reference.unbatch(
                self._shuffled(reference.group(rows, [a], False, reference.pad), b, pass_key)
            ),
            **self.random,
            **UNCOUNTED,
        )

    def pack(self):
        length, split = (self.b, True) if self.a % 2 else (3, False)
        return self.p.then(
            f"pack({length}, {split})",
            lambda stage, d: stage(stage(stage(d.map, _tokens).pack, length, split=split).map, _unpacked),
            lambda rows, _: reference.map_(reference.pack(rows, length, split), _unpacked),
            **UNCOUNTED,
        )

    def _in_window(self):
        """A function that runs on many windows at once, or else one by one; and its meaning."""
        if self._rng.random() < 0.5:
            return "skip", lambda d: d.skip(1).map(_shifted), lambda rows: reference.map_(rows[1:], _shifted)
        return "filter", lambda d: d.filter(_common), lambda rows: reference.filter_(rows, _common)

    def window(self):
        sizes, (text, function, meaning) = (self.b, self.a, self._rng.randint(1, 2)), self._in_window()
        return self.p.then(
            f"window{sizes}.flat_map({text})",
            lambda stage, d: stage(stage(d.window, *sizes).flat_map, lambda each: function(Dataset.zip(each))),
            lambda rows, _: reference.flat_map_windows(reference.windows(rows, *sizes), meaning),
            **UNCOUNTED,
        )

    def group_by_window(self):
        size, (text, function, meaning) = self.a, self._in_window()
        return self.p.then(
            f"group_by_window({text}, {size})",
            lambda stage, d: stage(d.group_by_window, _length, lambda _, each: function(each), size),
            lambda rows, _: reference.flat_map_windows(reference.windows_by_key(rows, _length, size), meaning),
            **UNCOUNTED,
        )

    def scan(self):
        return self.p.then(
            "scan()",
            lambda stage, d: stage(d.scan, 0, _summed),
            lambda rows, _: reference.scan(rows, 0, _summed),
            **STREAMED,
        )

    def take(self):
        count = self.a * self.b
        return self.p.then(
            f"take({count})", lambda stage, d: stage(d.take, count), lambda rows, _: rows[:count]
        )

    def take_while(self):
        stop = 2 * self.a

        def goes_on(each):
            return each["id"] != stop

        return self.p.then(
            f"take_while(id != {stop})",
            lambda stage, d: stage(d.take_while, goes_on),
            lambda rows, _: reference.take_while(rows, goes_on),
            **UNCOUNTED,
        )

    def skip(self):
        a = self.a
        return self.p.then(f"skip({a})", lambda stage, d: stage(d.skip, a), lambda rows, _: rows[a:])

    def shard(self):
        shards, index = self.b, self.a % self.b
        return self.p.then(
            f"shard({shards}, {index})",
            lambda stage, d: stage(d.shard, shards, index),
            lambda rows, _: rows[index::shards],
        )

    def zip(self):
        other = _source(self._rng)
        return self.p.then(
            f"zip({other})",
            lambda stage, d: stage(stage(Dataset.zip, d, other.make(stage)).map, _merged),
            lambda rows, pass_key: reference.zip_(rows, other.rows(pass_key), _merged),
            **self.p.joined(other),
        )

    def enumerate(self):
        start = self.a

        def numbered(number, each):
            return _merged(row(number), each)

        return self.p.then(
            f"enumerate({start})",
            lambda stage, d: stage(stage(d.enumerate, start).map, numbered),
            lambda rows, _: reference.zip_(rows, itertools.count(start), lambda each, n: numbered(n, each)),
        )


# The set of rows that these give does not depend on the order of their input.
_IN_ANY_ORDER = ["map", "picky", "ignore_errors", "filter", "shuffle", "repeat", "cache", "interleave"]
_IN_ANY_ORDER += ["map", "repeat", "concatenate", "concatenate", "prepend", "sample", "bucket", "rebatch"]
_IN_ORDER = [
    "window",
    "group_by_window",
    "scan",
    "stateful",
    "batches",
    "pack",
    "take",
    "take_while",
    "zip",
    "enumerate",
]


def _choices(p, unordered, seeds):
    # Draws show the origins, which every other operator must get right, so they come more often.
    choices = _IN_ANY_ORDER + ["random_map"] * 3 * (not p.draws_vary) + ["full_shuffle"] * 3 * p.indexable
    if not unordered:
        choices += _IN_ORDER
    if not unordered and not p.may_lose_rows:
        choices += ["skip"] if seeds == "none" else ["skip", "shard"]
    return choices


@st.composite
def pipelines(draw, unordered=False, seeds="distinct"):
    """With `unordered`, stages have `deterministic=False`, and only the set of rows is defined.

    `seeds` is "distinct", "equal" or "none". `rows` is only right for the first.
    """
    # Drawn choice by choice, most examples would be nearly empty or copies. This still shrinks to a prefix.
    rng = random.Random(draw(generator_seeds))
    pipeline = _source(rng)
    for _ in range(draw(st.sampled_from([1, 2, 3, 4, 5, 5, 6, 6, 7, 8]))):
        name = rng.choice(_choices(pipeline, unordered, seeds))
        candidate = getattr(_Operators(rng, pipeline, unordered, seeds), name)()
        length = len(candidate.rows(0))
        if length <= 100 and (length or rng.random() < 0.3):
            pipeline = candidate
    return pipeline
