"""Records what is missing from this folder, with the infeed that is on the path. What is there stays.

git worktree add ../release dc341e8
PYTHONPATH=../release/src:tests python -m released.record
"""

import contextlib
import gzip
import io
import json
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ranks
from PIL import Image

import infeed
from released.pipelines import CACHED, CASES, DATA, HERE, RELEASED, Case, cached, example
from released.reading import RECORDINGS, Reading, copy_lines, on_ranks, recordings


def write_data():
    DATA.mkdir()
    for index in range(4):
        numbers = range(6 * index, 6 * index + 6)
        rows = [{"n": n, "x": n / 4, "word": f"é{n}"} for n in numbers]
        text = "".join(f"{n:02}\n" for n in numbers)
        (DATA / f"{index}.txt").write_text(text)
        with infeed.TFRecordWriter(DATA / f"{index}.tfrecord{'.gz' * (index == 1)}") as writer:
            for number in numbers:
                writer.write(example(number))
        if index >= 2:
            continue
        (DATA / f"{index}.txt.gz").write_bytes(gzip.compress(text.encode(), mtime=0))
        table = "n,x,word\n" + "".join("{n},{x},{word}\n".format(**row) for row in rows)
        (DATA / f"{index}.csv").write_text(table, "utf-8")
        (DATA / f"{index}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        pq.write_table(pa.Table.from_pylist(rows), DATA / f"{index}.parquet", row_group_size=4)
        with tarfile.open(DATA / f"{index}.tar", "w") as archive:
            for number in numbers:
                member = tarfile.TarInfo(f"{number}.bin")
                member.size = 1
                archive.addfile(member, io.BytesIO(bytes([number])))
        pixels = np.random.default_rng(index).integers(0, 256, (3, 4, 3), np.uint8)
        Image.fromarray(pixels).save(DATA / f"{index}.png")


def ordered_run(case, reader, ends):
    """States in the middle, and with `ends` at the start and the end too."""
    with Reading(case, reader) as reading:
        rows, states = [], [reading.state()]
        while row := reading.read(1):
            rows += row
            states.append(reading.state())
        ended = {"ended": reading.state()} if ends else {}
        stops = {0, len(rows) // 3, len(rows) * 3 // 4, len(rows)} if ends else {len(rows) // 2}
        saved = [[stop, states[stop]] for stop in sorted(stops)]
        return {"epochs": [rows, reading.next_epoch()], "states": saved, **ended}


def unordered_run(case, reader, stop):
    RELEASED.clear()
    with Reading(case, reader) as reading:
        rows, state = reading.read(stop), reading.state()
        RELEASED.set()
        return {"epochs": [rows + reading.read(), reading.next_epoch()], "states": [[stop, state]]}


def runs_of(name, reader):
    case = CASES[name]
    if case.unordered:
        return [unordered_run(case, reader, stop) for stop in (case.unordered if reader == "iterator" else [2])]
    is_variant = name.endswith((" on files", " on errors")) or name.startswith("concatenate ")
    return [ordered_run(case, reader, name.startswith("training") or (reader == "iterator" and not is_variant))]


def record_rank(_folder):
    return {f"{name}: {reader}": runs_of(name, reader) for name, reader in on_ranks()}


def record_cache(name):
    """States from the pass that fills the file, and from passes that read it."""
    case = Case(partial(cached, name, HERE / "caches"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        copy_lines(Path(folder))
        found = {"iterator": [ordered_run(case, "iterator", False) for _ in range(2)]}
        for reader in ["DATA 1/2", "FILE 1/2"] if name == "files" else ["DATA 1/2"]:
            found[reader] = [ordered_run(case, reader, False)]
    return found


def main():
    if not DATA.exists():
        write_data()
    saved = recordings() if RECORDINGS.exists() else {"states": {}, "caches": {}}
    for name, case in CASES.items():
        for reader in case.readers:
            if "ranks" not in reader and reader not in saved["states"].setdefault(name, {}):
                try:
                    saved["states"][name][reader] = runs_of(name, reader)
                except ValueError as error:
                    # FILE does not allow every operator.
                    if "FILE" not in str(error):
                        raise
                    print(f"{name}: {error}")
    for name in CACHED.keys() - saved["caches"].keys():
        saved["caches"][name] = record_cache(name)
    if "ranks" not in saved:
        scenario = "released.record:record_rank"
        saved["ranks"] = [each[scenario] for each in ranks.launch("torch", 2, HERE, [scenario])]
    RECORDINGS.write_bytes(gzip.compress(json.dumps(saved, separators=(",", ":")).encode(), mtime=0))


if __name__ == "__main__":
    main()
