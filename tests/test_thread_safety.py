"""Code that was written for DataLoader gets one call at a time in each process, and no stale values."""

import importlib
import threading
import time

import pytest
import torch
from helpers import eventually

from infeed import AUTOTUNE, Dataset


class Lines:
    """Opens its file on first use, as datasets written for DataLoader do."""

    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return 200

    def __getitem__(self, index):
        self.file = self.file or open(self.path, "rb")  # noqa: SIM115
        self.file.seek(6 * index)
        time.sleep(0.001)  # A slow disk.
        return self.file.readline().decode()


@pytest.mark.parametrize("source", ["from_sequence", "map"])
def test_a_lazily_opened_file(source, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n:05}\n" for n in range(200)))
    lines = Lines(tmp_path / "a.txt")
    rows = (
        Dataset.range(200).map(lines.__getitem__, AUTOTUNE)
        if source == "map"
        else Dataset.from_sequence(lines, 4)
    )
    assert sum(row != f"{n:05}\n" for n, row in enumerate(rows)) == 0


STOP_WORDS = """
import threading
from types import SimpleNamespace

STOP = SimpleNamespace(words=set(), lock=threading.Lock())

def clean(text):
    with STOP.lock:
        return " ".join(word for word in text.split() if word not in STOP.words)
"""


def test_workers_see_a_tensor_in_shared_memory():
    size = torch.tensor([160]).share_memory_()
    with iter(
        Dataset.range(4).repeat().map(lambda _: time.sleep(0.001) or int(size[0]), 1, executor="processes")
    ) as sizes:
        assert next(sizes) == 160
        size[0] = 224
        assert any(next(sizes) == 224 for _ in range(3000))


class Handle:
    def __init__(self):
        self.handle = None

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        self.handle = self.handle or threading.Lock()
        return index


def test_a_dataset_that_has_opened_its_handle_here_still_goes_to_workers():
    dataset = Dataset.from_sequence(torch.utils.data.Subset(Handle(), range(10**6)), 2).repeat().batch(10**4)
    assert dataset.element_spec

    def in_workers():
        for _ in range(5):
            next(batches)
        return any(stage.executor == "processes" for stage in batches.stats().stages)

    with iter(dataset) as batches:
        assert eventually(in_workers)


def test_two_stages_never_call_one_function_at_once():
    lock = threading.Lock()

    def alone(row):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)
        lock.release()
        return row

    halves = [Dataset.range(150).map(alone, AUTOTUNE) for _ in range(2)]
    with iter(Dataset.zip(*halves)) as rows:
        assert len(list(rows)) == 150


def test_stats_say_why_a_function_gets_one_call_at_a_time():
    lock = threading.Lock()
    slow = Dataset.range(10**6).map(lambda n: time.sleep(0.002) or lock.locked(), AUTOTUNE)
    with iter(slow) as rows:
        assert eventually(lambda: [next(rows) for _ in range(30)] and "cannot pickle" in rows.stats().advice)
        assert "executor='threads'" in rows.stats().advice


def test_a_global_that_cannot_be_sent_is_never_silently_stale(tmp_path, monkeypatch):
    (tmp_path / "stop_words.py").write_text(STOP_WORDS)
    monkeypatch.syspath_prepend(tmp_path)
    (module := importlib.import_module("stop_words")).STOP.words.add("the")
    texts = Dataset.from_tensor_slices(["the cat"] * 200)
    assert set(texts.map(lambda text: time.sleep(0.002) or module.clean(text), AUTOTUNE)) == {"cat"}
    with pytest.warns(RuntimeWarning, match=r"stop_words\.STOP"):
        list(texts.map(module.clean, 1, executor="processes"))


@pytest.mark.parametrize("calls", [None, AUTOTUNE])
def test_two_subsets_of_one_dataset_take_turns(calls, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{n:05}\n" for n in range(200)))
    lines = Lines(tmp_path / "a.txt")
    halves = [torch.utils.data.Subset(lines, range(start, start + 30)) for start in (0, 100)]
    pairs = Dataset.zip(*(Dataset.from_sequence(half, calls).prefetch(30) for half in halves))
    assert [(int(a), int(b)) for a, b in pairs] == [(n, n + 100) for n in range(30)]
