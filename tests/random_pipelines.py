"""Random pipelines, each as an infeed dataset and as its meaning. Rows are {"id": scalar, "v": vector}."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import reference
from hypothesis import strategies as st

from infeed import AUTOTUNE, Dataset


@dataclass(frozen=True)
class Pipeline:
    text: str
    build: Callable[[], Dataset]
    rows: Callable[[int], list]
    repeats: int = 0
    # A failed row that stands for missing ones is never passed over, which the reference does not model.
    may_fail: bool = False
    has_sticky: bool = False

    def __repr__(self):
        return self.text

    def then(self, text, build, rows, **changes):
        def meaning(pass_key):
            return rows(self.rows(pass_key), pass_key)

        return replace(self, text=f"{self}.{text}", build=lambda: build(self.build()), rows=meaning, **changes)


def row(number):
    return {"id": np.int64(number), "v": np.arange(1 + number % 3) + number}


def _shifted(each):
    return {"id": each["id"] + 1, "v": each["v"][::-1].copy()}


def _picky(each):
    if each["id"] % 5 == 3:
        raise KeyError(each["id"])
    return each


def _odd(each):
    return each["id"] % 3 != 1


def _inner_rows(each):
    return [row(10 * int(each["id"] % 50) + j) for j in range(each["id"] % 5)]


def _inner(each):
    rows = _inner_rows(each)
    if each["id"] % 2:
        return Dataset.from_generator(lambda: iter(rows))
    return Dataset.range(len(rows)).map(rows.__getitem__)


def _merged(left, right):
    return {"id": left["id"] + right["id"], "v": right["v"]}


@st.composite
def sources(draw):
    count, kind = draw(st.integers(0, 14)), draw(st.sampled_from(["slices", "generator", "range"]))
    rows = [row(number) for number in range(count)]
    builders = {
        "slices": lambda: Dataset.from_tensor_slices(
            {"id": np.arange(count), "v": [each["v"] for each in rows]}
        ),
        "generator": lambda: Dataset.from_generator(lambda: iter(rows)),
        "range": lambda: Dataset.range(count).map(row),
    }
    return Pipeline(f"{kind}({count})", builders[kind if count else "range"], lambda _: rows)


@st.composite
def longer(draw, p, unordered):
    """One more operator. With `unordered`, only those whose set of rows does not depend on the order."""
    a, b = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    calls = draw(st.sampled_from([None, 1, 3, AUTOTUNE]))
    deterministic = False if unordered else None
    step = {"marks_lost_rows": p.has_sticky or p.may_fail}
    choices = {
        "map": lambda: p.then(
            f"map({calls})",
            lambda d: d.map(_shifted, calls, deterministic),
            lambda rows, _: reference.map_(rows, _shifted),
        ),
        "picky": lambda: p.then(
            f"picky({calls})",
            lambda d: d.map(_picky, calls, deterministic),
            lambda rows, _: reference.map_(rows, _picky),
            may_fail=True,
        ),
        "ignore_errors": lambda: p.then(
            "ignore_errors()",
            lambda d: d.ignore_errors(False),
            lambda rows, _: [each for each in rows if not reference.failed(each)],
            may_fail=False,
            has_sticky=False,
        ),
        "filter": lambda: p.then(
            "filter()", lambda d: d.filter(_odd), lambda rows, _: reference.filter_(rows, _odd)
        ),
        "shuffle": lambda: p.then(
            f"shuffle({a * b})",
            lambda d: d.shuffle(a * b, seed=b),
            lambda rows, pass_key: reference.shuffle(rows, a * b, b, pass_key),
        ),
        "repeat": lambda: replace(
            p,
            text=f"{p}.repeat({b})",
            build=lambda: p.build().repeat(b),
            rows=lambda pass_key: reference.repeat(p.rows, b, p.repeats, pass_key),
            repeats=p.repeats + 1,
        ),
        "prefetch": lambda: p.then(f"prefetch({a})", lambda d: d.prefetch(a), lambda rows, _: rows),
        "interleave": lambda: p.then(
            f"interleave({a}, {b}, {calls})",
            lambda d: d.interleave(_inner, a, b, calls, deterministic),
            lambda rows, _: reference.interleave(rows, _inner_rows, a, b),
            has_sticky=step["marks_lost_rows"],
        ),
        "concatenate": lambda: replace(
            p,
            text=f"({p}).twice()",
            build=lambda: p.build().concatenate(p.build()),
            rows=lambda pass_key: p.rows(pass_key) * 2,
            repeats=2 * p.repeats,
        ),
    }
    if not unordered:
        choices |= {
            "stateful": lambda: p.then(
                "stateful()",
                lambda d: d.map(_shifted, stateful=True),
                lambda rows, _: reference.map_(rows, _shifted),
            ),
            "take": lambda: p.then(f"take({a * b})", lambda d: d.take(a * b), lambda rows, _: rows[: a * b]),
            "take_while": lambda: p.then(
                f"take_while({a})",
                lambda d: d.take_while(lambda each: each["id"] != 2 * a),
                lambda rows, _: reference.take_while(rows, lambda each: each["id"] != 2 * a),
            ),
            "batches": lambda: p.then(
                f"padded_batch({a}).shuffle({b}).unbatch()",
                lambda d: d.padded_batch(a).shuffle(b, seed=1).unbatch(),
                lambda rows, pass_key: reference.unbatch(
                    reference.shuffle(reference.group(rows, [a], False, reference.pad), b, 1, pass_key)
                ),
            ),
            "rebatch": lambda: p.then(
                f"padded_batch({a}, 3).rebatch([{b}, {a}], True).unbatch()",
                lambda d: d.padded_batch(a, {"v": [3]}).rebatch([b, a], True).unbatch(),
                lambda rows, _: _rebatched(rows, a, b),
            ),
            "zip": lambda: replace(
                p,
                text=f"zip({p}, range({3 * a}))",
                build=lambda: Dataset.zip(p.build(), Dataset.range(3 * a).map(row)).map(_merged),
                rows=lambda pass_key: reference.zip_(p.rows(pass_key), map(row, range(3 * a)), _merged),
            ),
            "enumerate": lambda: p.then(
                "enumerate()",
                lambda d: d.enumerate(a).map(lambda number, each: _merged(row(number), each)),
                lambda rows, _: reference.zip_(map(row, range(a, a + len(rows))), rows, _merged),
            ),
        }
    if not unordered and not p.has_sticky:
        choices |= {
            "skip": lambda: p.then(f"skip({a})", lambda d: d.skip(a), lambda rows, _: rows[a:]),
            "shard": lambda: p.then(
                f"shard({b}, {a % b})", lambda d: d.shard(b, a % b), lambda rows, _: rows[a % b :: b]
            ),
        }
    return choices[draw(st.sampled_from(sorted(choices)))]()


def _rebatched(rows, a, b):
    def widened(each):
        return {"id": each["id"], "v": np.pad(each["v"], (0, 3 - len(each["v"])))}

    flat = reference.unbatch(reference.group(reference.map_(rows, widened), [a], False, reference.pad))
    return reference.unbatch(reference.group(flat, [b, a], True, reference.pad))


@st.composite
def pipelines(draw, unordered=False):
    pipeline = draw(sources())
    for _ in range(draw(st.integers(1, 6))):
        candidate = draw(longer(pipeline, unordered))
        pipeline = candidate if len(candidate.rows(0)) <= 150 else pipeline
    return pipeline
