"""A cache file is used only while it has the rows that its input would give, and is never needed."""

import errno
import json
import os
import sys
from pathlib import Path
from urllib.error import URLError

import pytest

import infeed
from infeed import Dataset
from infeed.ops.cache import file


def caches(folder):
    return {path: path.stat().st_ino for path in folder.glob("cache*")}


@pytest.mark.parametrize(
    "then",
    [lambda d: d, lambda d: d.filter(lambda row: row["label"] != "cat"), lambda d: d.cache()],
    ids=["plain", "no row of the old files", "behind another cache"],
)
def test_a_file_edited_under_an_interleave_is_noticed(tmp_path, then, executor=None):
    def build():
        parts = Dataset.range(2).interleave(
            lambda n: infeed.JsonlDataset(f"{tmp_path}/{n}.jsonl"), 2, 1, 1, executor=executor
        )
        return then(parts)

    for label in ("cat", "leopard"):
        for number in range(2):
            (tmp_path / f"{number}.jsonl").write_text(json.dumps({"label": label}))
        expected = list(rows := build())
        assert list(rows.cache(tmp_path / "cache")) == expected
        written = caches(tmp_path)
        assert list(build().cache(tmp_path / "cache")) == expected
        assert len(written) == 1 and caches(tmp_path) == written
    assert expected == [{"label": "leopard"}] * 2


def test_a_file_edited_under_an_interleave_in_processes_is_noticed(tmp_path):
    test_a_file_edited_under_an_interleave_is_noticed(tmp_path, lambda d: d, "processes")


def test_a_file_that_comes_late_fills_its_hole(tmp_path):
    texts = Dataset.from_tensor_slices(list("abcd")).map(lambda name: (tmp_path / name).read_text())
    cached = texts.ignore_errors(False).cache(tmp_path / "cache")
    for name in "abd":
        (tmp_path / name).write_text(name)
    assert list(cached) == list("abd") and len(caches(tmp_path)) == 1
    (tmp_path / "c").write_text("c")
    assert list(cached) == list("abcd")
    (tmp_path / "c").unlink()
    assert list(cached) == list("abcd")


@pytest.mark.parametrize(
    ("cause", "kept"),
    [
        (PermissionError(), False),
        (TimeoutError(), False),
        (URLError("busy"), False),
        (OSError("no image"), True),
    ],
)
def test_only_bad_data_leaves_a_hole_in_a_file(tmp_path, cause, kept, caplog):
    failing = [1]

    def load(number):
        if number in failing:
            raise RuntimeError("cannot load") from cause
        return number

    cached = Dataset.range(3).map(load).ignore_errors(False).cache(tmp_path / "cache", version="1")
    assert list(cached) == [0, 2]
    failing.clear()
    assert list(cached) == ([0, 2] if kept else [0, 1, 2])
    assert ("a failure that may pass" in caplog.text) != kept


@pytest.mark.parametrize("room", [0, 1000, 20_000])
@pytest.mark.parametrize("indexed", [False, True])
def test_a_full_disk_costs_only_the_cache(tmp_path, room, indexed, caplog):
    resource = pytest.importorskip("resource")
    dataset = Dataset.range(3000).map(abs).cache(tmp_path / "cache")
    dataset, limits = dataset.shuffle() if indexed else dataset, resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        # Nothing else may write to a file meanwhile.
        patch.setattr(sys, "dont_write_bytecode", True)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            epochs = [sorted(dataset) for _ in range(2)]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert epochs == [list(range(3000))] * 2
    assert not caches(tmp_path) and caplog.text.count("there is no room") == 1


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_a_write_that_fails_at_the_end_leaves_no_file(tmp_path, monkeypatch, number):
    def fail(_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(file.os, "fsync", fail)
    dataset = Dataset.range(3).cache(tmp_path / "cache")
    if number == errno.ENOSPC:
        assert list(dataset) == [0, 1, 2]
    else:
        with pytest.raises(OSError, match=os.strerror(number)):
            list(dataset)
    assert not caches(tmp_path)


def test_what_a_generator_will_yield_is_noticed(tmp_path):
    for rows, factor in [([1, 2], 2), ([1, 3], 2), ([1, 3], 5), ([1, 3], 5)]:
        cached = Dataset.from_iterable(row * factor for row in rows).cache(tmp_path / "cache")
        assert list(cached) == [row * factor for row in rows]
    assert len(caches(tmp_path)) == 3


def test_a_module_that_a_function_imports_is_noticed(tmp_path, monkeypatch):
    def scaled(number):
        from own_settings import scale

        return number * scale.FACTOR

    (package := Path(tmp_path, "own_settings")).mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (2, 30, 30):
        (package / "scale.py").write_text(f"FACTOR = {factor}")
        assert list(Dataset.range(2).map(scaled).cache(tmp_path / "cache")) == [0, factor]
        for name in ("own_settings", "own_settings.scale"):
            sys.modules.pop(name, None)
    assert len(caches(tmp_path)) == 2
