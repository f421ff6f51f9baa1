"""One way to read, save and load each kind of iterator, and the checks on a recording."""

import gzip
import json
import os
import shutil
from collections import Counter
from functools import cache

import numpy as np

import infeed
from released.pipelines import CASES, DATA, HERE

RECORDINGS = HERE / "recordings.json.gz"


@cache
def recordings():
    """By pipeline and reader, a list of runs. A run has two epochs of rows, and states by rows delivered."""
    return json.loads(gzip.decompress(RECORDINGS.read_bytes()))


def copy_lines(folder):
    for path in DATA.glob("*.txt"):
        os.utime(shutil.copy(path, folder), (10**9, 10**9))


def values(element, dtypes):
    """An element as JSON data. Lists, tuples and arrays with equal values are alike, except for `dtypes`."""
    if isinstance(element, infeed.Step):
        return values([element.batch, element.mask, element.count], dtypes)
    if isinstance(element, dict):
        return {key: values(item, dtypes) for key, item in element.items()}
    if isinstance(element, np.ndarray | np.generic):
        items = values(element.tolist(), False)
        return {"dtype": str(element.dtype), "values": items} if dtypes and element.ndim else items
    if isinstance(element, tuple | list):
        return [values(item, dtypes) for item in element]
    return {"bytes": element.hex()} if isinstance(element, bytes) else element


class Reading:
    """`reader` is "iterator", "devices", or a loader's policy, "worker/workers" or "ranks", and tail."""

    def __init__(self, case, reader, state=None):
        self._case, self._dataset = case, case.build()
        self.is_loader = reader != "iterator" and not reader.endswith("devices")
        if self.is_loader:
            self._owner = _loader(self._dataset if case.batched else self._dataset.batch(4), *reader.split())
        elif reader == "iterator":
            self._owner = iter(self._dataset)
        else:
            self._owner = infeed.MultiDeviceIterator(self._dataset, ["numpy"] * 2)
        if state is not None:
            self._owner.load_state_dict(json.loads(json.dumps(state)))
        elif reader == "uneven devices":
            for _ in range(3):
                self._owner.get_next(1)
        self._iterator = None

    def state(self):
        return self._owner.state_dict()

    def read(self, limit=None):
        """The next elements, with the name of each error in its row's place."""
        found = []
        if self._iterator is None:
            self._iterator = iter(self._owner)
        while len(found) != limit:
            try:
                found.append(values(next(self._iterator), self._case.batched or self.is_loader))
            except StopIteration:
                break
            except KeyError as error:
                found.append(f"KeyError {error.args[0]}")
        return found

    def next_epoch(self):
        if isinstance(self._owner, infeed.MultiDeviceIterator):
            self._owner.initialize()
        elif not self.is_loader:
            self._owner = iter(self._dataset)
        self._iterator = None
        return self.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._owner.close()


def _loader(dataset, policy, place, tail="pad"):
    worker, workers = (None, None) if place == "ranks" else map(int, place.split("/"))
    settings = {"num_workers": workers, "worker_index": worker, "tail": tail}
    if policy == "function":
        return infeed.distribute_from_function(lambda index, count: dataset.shard(count, index), **settings)
    options = infeed.Options()
    options.distribute.auto_shard_policy = infeed.AutoShardPolicy[policy]
    return infeed.distribute(dataset.with_options(options), **settings)


def _rows(elements, reader):
    """The single rows in batches, rounds or steps of integers, with their counts."""
    if reader.startswith("OFF"):
        elements = [np.compress(mask["values"], batch["values"]).tolist() for batch, mask, _ in elements]
    rows = [row for each in elements for row in (each if isinstance(each, list) else [each])]
    return Counter(row for row in rows if row is not None)


def _assert_same(case, reader, before, found, expected, when):
    if case.pool:
        assert len(found) == len(expected), when
        assert not Counter(before + found) - Counter(case.pool), when
    elif case.unordered:
        assert _rows(found, reader) == _rows(expected, reader), when
    else:
        assert found == expected, f"{when}: {found} is not {expected}"


def assert_states_go_on(case, reader, runs):
    """Each state gives the rest and the next epoch: as it is, saved again at once, and saved a row later."""
    for run in runs:
        first, second = run["epochs"]
        for done, state in run["states"]:
            with Reading(case, reader, state) as reading:
                again = reading.state()
                one = reading.read(min(1, len(first) - done))
                later = reading.state()
                results = {"as it is": (one + reading.read(), reading.next_epoch())}
            with Reading(case, reader, again) as reading:
                results["saved again"] = reading.read(), reading.next_epoch()
            if one:
                with Reading(case, reader, later) as reading:
                    results["saved a row later"] = one + reading.read(), reading.next_epoch()
            for how, (rest, following) in results.items():
                when = f"{reader}, the state after {done} elements, {how}"
                _assert_same(case, reader, first[:done], rest, first[done:], when)
                _assert_same(case, reader, [], following, second, f"{when}, next epoch")
        if "ended" in run:
            with Reading(case, reader, run["ended"]) as reading:
                assert reading.is_loader or reading.read() == []
                _assert_same(case, reader, [], reading.next_epoch(), second, f"{reader}, after the end")


def assert_starts_alike(case, reader, runs):
    with Reading(case, reader) as reading:
        found = [reading.read(), reading.next_epoch()]
    assert found == runs[0]["epochs"], f"{reader}: {found} is not {runs[0]['epochs']}"


def on_ranks():
    return [(name, reader) for name, case in CASES.items() for reader in case.readers if "ranks" in reader]


def check_rank(_folder):
    """Check one rank's recordings, in a process group of two. Returns how many there were."""
    from torch.distributed import get_rank

    for name, reader in on_ranks():
        runs = recordings()["ranks"][get_rank()][f"{name}: {reader}"]
        assert_states_go_on(CASES[name], reader, runs)
        if CASES[name].repeatable:
            assert_starts_alike(CASES[name], reader, runs)
    return len(on_ranks())
