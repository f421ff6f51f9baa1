import json
import os
import tracemalloc
from collections import defaultdict

import pytest
from helpers import block_sizes, traced

import infeed
from infeed import Dataset


def spans_by_track(path):
    events = json.loads(path.read_text())["traceEvents"]
    names = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["ph"] == "M"}
    tracks = defaultdict(list)
    for each in events:
        if each["ph"] == "X":
            name = names.get((each["pid"], each["tid"])) or names[each["pid"], 0]
            tracks[name, each["tid"]].append(each)
    return tracks


def test_has_every_row_of_every_stage_on_its_track(tmp_path):
    dataset = (
        Dataset.range(2)
        .interleave(lambda _: Dataset.range(50), 2, 1, 1, executor="processes")
        .map(abs, 2, name="near")
        .map(abs, 1, executor="processes", name='a "far" one')
        .batch(10)
    )
    with infeed.trace(tmp_path / "trace.json"):
        assert len(list(dataset)) == 10
    rows = defaultdict(int)
    for (track, _), spans in spans_by_track(tmp_path / "trace.json").items():
        ends = []
        for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
            rows[track.split()[0], span["cat"], span["name"]] += span["args"].get("rows", 0)
            ends = [end for end in ends if end > span["ts"]]
            # Perfetto drops a span that overlaps another without nesting in it.
            assert span["dur"] >= 0 and all(span["ts"] + span["dur"] <= end for end in ends)
            ends.append(span["ts"] + span["dur"])
    assert rows["worker", "task", "interleave"] == rows["worker", "task", "map 'a \"far\" one'"] == 100
    assert rows["infeed", "task", "map 'near'"] == rows["infeed", "block", "map 'near'"] == 100
    assert rows["infeed", "block", "batch"] == rows["MainThread", "block", "prefetch"] == 10
    assert ("MainThread", "loop", "training loop waits") in rows


def test_covers_only_its_block_and_survives_an_error(tmp_path):
    with block_sizes(1):
        iterator = iter(Dataset.range(10))
        next(iterator)
        with pytest.raises(KeyError), infeed.trace(tmp_path / "trace.json"):
            next(iterator), next(iterator)
            raise KeyError
        list(iterator)
    (spans,) = spans_by_track(tmp_path / "trace.json").values()
    assert [span["name"] for span in spans] == ["range", "training loop waits"] * 2


def test_memory_does_not_grow_with_the_trace(tmp_path):
    def growth():
        assert sum(1 for _ in Dataset.range(3000)) == 3000
        return tracemalloc.get_traced_memory()[0]

    with block_sizes(1), infeed.trace(tmp_path / "trace.json"):
        kept = traced(growth)
    assert kept < 200_000 < (tmp_path / "trace.json").stat().st_size


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_costs_no_rows():
    with block_sizes(1), pytest.raises(OSError, match="No space"), infeed.trace("/dev/full"):
        rows = list(Dataset.range(300))
    assert rows == list(range(300))
