"""The process executor, its faults, and the ways in which an iterator ends."""

import contextlib
import gc
import itertools
import os
import random
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import user_module
from helpers import EVENT_SECONDS, eventually, lists, message, outcomes, restored, run_script, start_script

import infeed
from infeed import AUTOTUNE, Dataset, WorkerError
from infeed.plan.retained import retained
from infeed.runtime.executors import pool
from infeed.runtime.tuning import TunedParallelism


def in_processes(dataset, function, workers=2, **options):
    return dataset.map(function, workers, executor="processes", **options)


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def open_files(pid):
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            yield os.readlink(link)


def test_a_script_with_no_guard_keeps_its_own_classes(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import collections, os
import jax.numpy, infeed

jax.numpy.ones(2).sum()
Point = collections.namedtuple("Point", "x y")
class Refusal(Exception):
    def __init__(self, number, *, why):
        super().__init__(f"{number}: {why}")
        self.number = number
    def scale(self):
        return scale
def function(number):
    if number == 2:
        raise Refusal(number, why="two")
    return Point(number * scale, os.environ["OMP_NUM_THREADS"])
scale = 10
print("started")
points = infeed.Dataset.range(3).map(function, 2, executor="processes")
iterator = iter(points.map(lambda point: point, 1, executor="processes"))
print(type(next(iterator)) is Point, *next(iterator))
try:
    next(iterator)
except Refusal as error:
    scale = 11
    print(error, error.number, error.scale())
""")
    assert run_script(f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')").splitlines() == [
        "started",
        "True 10 1",
        "2: two 2 11",
    ]


def test_an_exception_keeps_its_type_traceback_stage_and_origin():
    def load(number):
        return number if number != 3 else open("/no/such/file").read()

    iterator = iter(in_processes(Dataset.range(5), load, name="loader"))
    with pytest.raises(FileNotFoundError) as caught:
        list(iterator)
    assert caught.value.filename == "/no/such/file"
    assert "in load" in str(caught.value.__cause__)
    assert "map 'loader', at record 3 of range" in message(caught.value)
    assert lists(iterator) == [4]


def test_workers_outlive_an_epoch_and_end_with_their_dataset(tmp_path, monkeypatch):
    def once_both_are_up(_):
        (tmp_path / str(os.getpid())).touch()
        assert eventually(lambda: len(os.listdir(tmp_path)) > 1)
        return os.getpid()

    monkeypatch.setattr(pool, "_DRAIN_SECONDS", EVENT_SECONDS)
    dataset = in_processes(Dataset.range(40), once_both_are_up)
    pids = set(lists(dataset)) | set(lists(dataset.take(30))) | set(lists(dataset))
    assert len(pids) == 2 and not any(map(is_gone, pids))
    del dataset
    gc.collect()
    assert eventually(lambda: all(map(is_gone, pids)))


def with_one_worker_loading(folder):
    """A dataset whose first worker loads at once, and whose second waits for a file called "go"."""

    def loaded():
        (folder / f"{os.getpid()}.pid").touch()
        try:
            (folder / str(os.getpid())).exists() or (folder / "first").mkdir()
            (folder / str(os.getpid())).touch()
        except FileExistsError:
            while not (folder / "go").exists():
                time.sleep(0.01)
        return lambda _: os.getpid()

    class SlowToLoad:
        def __call__(self, _):
            raise AssertionError

        def __reduce__(self):
            return loaded, ()

    return in_processes(Dataset.range(400), SlowToLoad())


def test_a_worker_that_is_still_loading_is_kept_for_the_next_epoch(tmp_path):
    dataset = with_one_worker_loading(tmp_path)
    (first,) = set(lists(dataset))
    assert set(lists(dataset)) == {first} and eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    (tmp_path / "go").touch()
    assert eventually(lambda: set(lists(dataset)) - {first})
    assert len(list(tmp_path.glob("*.pid"))) == 2


def test_a_worker_that_is_still_loading_holds_up_no_other_stage_and_ends_with_its_dataset(tmp_path):
    later = Dataset.range(4).interleave(lambda _: Dataset.range(2), 2, 1, 2, executor="processes")
    dataset = with_one_worker_loading(tmp_path).concatenate(later)
    assert len(lists(dataset)) == 408 and eventually(lambda: len(list(tmp_path.glob("*.pid"))) == 2)
    del dataset, later
    gc.collect()
    assert eventually(lambda: all(is_gone(int(path.stem)) for path in tmp_path.glob("*.pid")))


def test_a_large_capture_is_not_copied_into_each_worker(tmp_path):
    table = np.ones(200 << 20, np.uint8)
    np.save(tmp_path / "a.npy", np.arange(100))
    mapped = np.load(tmp_path / "a.npy", mmap_mode="r")[10::2]

    def function(index):
        memory = psutil.Process().memory_info()
        return int(table.sum()) + mapped[index], memory.rss - memory.shared

    for index, (total, own_bytes) in enumerate(in_processes(Dataset.range(4), function)):
        assert total == len(table) + 10 + 2 * index and own_bytes < 150 << 20


def test_a_function_that_cannot_be_pickled_is_refused_or_stays_on_threads():
    lock = threading.Lock()

    def function(number):
        with lock:
            return sum(range(3000)) and number

    with pytest.raises(TypeError, match="cannot be pickled"):
        list(in_processes(Dataset.range(2), function))
    assert lists(Dataset.range(20_000).map(function, AUTOTUNE)) == list(range(20_000))


def test_random_map_is_the_same_under_any_executor_sharding_or_resume():
    def build(**how):
        return (
            Dataset.range(6)
            .repeat(2)
            .random_map(lambda _, rng: rng.random(), seed=3, **how)
            .shuffle(4, 0)
            .batch(4)
        )

    expected = lists(build())
    assert len(set(itertools.chain(*expected, *build().iterator(epoch=1)))) == 24
    iterator = iter(build(executor="processes", num_parallel_calls=2))
    assert lists([next(iterator), *restored(build(num_parallel_calls=3), iterator.state_dict())]) == expected
    halves = [
        [step.batch.tolist() for step in infeed.distribute(build(), num_workers=2, worker_index=i)]
        for i in (0, 1)
    ]
    assert [left + right for left, right in zip(*halves, strict=True)] == expected


def test_no_generator_repeats_its_stream_across_workers_or_epochs():
    captured = (
        random.Random(0),
        np.random.default_rng(0),
        np.random.RandomState(0),
        torch.Generator().manual_seed(0),
    )

    def draw(_):
        time.sleep(0.005)
        own = [generator.random() for generator in (*captured[:3], random, np.random)]
        return [
            *own,
            *(torch.rand(1, dtype=float, generator=generator).item() for generator in (captured[3], None)),
        ]

    dataset = in_processes(Dataset.range(20), draw)
    assert len(set(np.ravel([*dataset, *dataset]))) == 40 * 7


def dies_while_sending(_):
    from infeed.runtime.executors.channel import Channel

    Channel.send_pickled = lambda channel, *_: (channel.connection.send(b"\xff\xff"), os._exit(9))


@pytest.mark.parametrize(
    ("die", "status"),
    [
        (lambda _: os._exit(3), "exit status 3"),
        (lambda _: exit(4), "exit status 4"),
        (lambda _: os.kill(os.getpid(), signal.SIGKILL), r"SIGKILL \(exit status -9"),
        (dies_while_sending, "exit status 9"),
    ],
)
def test_a_dead_worker_is_an_error_with_its_status(die, status):
    with pytest.raises(WorkerError, match=f"map 'decode'.*{status}"):
        list(in_processes(Dataset.range(3), die, 1, name="decode"))


def test_a_dead_workers_child_ends_too_though_it_keeps_the_connection_open(tmp_path):
    def die(_):
        if child := os.fork():
            (tmp_path / "child").write_text(str(child))
            os._exit(5)
        time.sleep(2 * EVENT_SECONDS)
        os._exit(0)

    with pytest.raises(WorkerError, match="exit status 5"):
        list(in_processes(Dataset.range(1), die, 1))
    assert eventually(lambda: is_gone((tmp_path / "child").read_text()))


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_close_returns_even_if_a_function_never_does(executor, tmp_path):
    def function(number):
        if number:
            (tmp_path / "stuck").write_text(str(os.getpid()))
            while (tmp_path / "stuck").exists():
                time.sleep(0.05)
        return number

    def numbers():
        yield 0
        yield delivered.wait(EVENT_SECONDS)

    delivered = threading.Event()
    iterator = iter(Dataset.from_generator(numbers).map(function, 1, executor=executor))
    assert next(iterator) == 0
    delivered.set()
    assert eventually(lambda: (tmp_path / "stuck").exists() and (tmp_path / "stuck").read_text())
    iterator.close()
    assert is_gone((tmp_path / "stuck").read_text()) == (executor == "processes")
    (tmp_path / "stuck").unlink()


def test_close_from_another_thread_ends_a_waiting_loop():
    called, release = threading.Event(), threading.Event()
    iterator = iter(Dataset.range(2).map(lambda _: called.set() or release.wait(EVENT_SECONDS), 1))
    threading.Thread(target=lambda: called.wait(EVENT_SECONDS) and iterator.close()).start()
    assert outcomes(iterator) == []
    release.set()


TRAINER = """
    import itertools, os, select, signal, sys, time
    import numpy, infeed

    # A shell leaves it ignored for a job in the background.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    flag = sys.argv[1]

    def function(number):
        # Once the flag is there, calls never end, and never let go of the GIL.
        time.sleep(0.005)
        return sum(itertools.repeat(0)) if os.path.exists(flag) else numpy.ones(1 << 16)

    dataset = infeed.Dataset.range(10**9).map(function, 2, executor="processes").prefetch(2)

    def train():
        for number, _ in enumerate(dataset):
            if number == 60:
                open(flag, "w").close()
                print("running", flush=True)
                # Python misses a signal that comes just before a blocking call.
                while not select.select([sys.stdin], [], [], 0.05)[0]:
                    pass
                break

    train()
    print("left", flush=True)
    time.sleep(3600)
"""


@pytest.mark.parametrize("ending", ["break", "Ctrl-C", "SIGKILL"])
def test_nothing_is_left(ending, tmp_path):
    with start_script(TRAINER, tmp_path / "flag", stdin=-1, start_new_session=True) as trainer:
        try:
            assert trainer.stdout.readline() == "running\n"
            workers = psutil.Process(trainer.pid).children()
            assert len(workers) == 2
            if ending == "break":
                print(file=trainer.stdin, flush=True)
                assert trainer.stdout.readline() == "left\n"
                assert eventually(lambda: not any("memfd" in name for name in open_files(trainer.pid)))
            else:
                os.killpg(trainer.pid, signal.SIGINT if ending == "Ctrl-C" else signal.SIGKILL)
                assert trainer.stderr.read().count("Traceback") == (ending == "Ctrl-C")
            assert eventually(lambda: all(is_gone(worker.pid) for worker in workers))
        finally:
            trainer.kill()


def test_abandoned_iterators_leave_nothing_behind(tmp_path):
    script = """
        import gc, sys, threading
        import numpy, psutil, infeed
        from helpers import eventually
        from infeed.block.block import Block

        lines = infeed.Dataset.list_files(sys.argv[1]).interleave(infeed.TextLineDataset, 4, 1, 4)
        rows = lines.map(lambda _: numpy.ones(5000), 3).shuffle(20).batch(4).prefetch(2)
        kinds = [iter, lambda d: iter(infeed.distribute(d)), lambda d: infeed.MultiDeviceIterator(d, ["numpy"])]
        own = psutil.Process()
        for count in (30, 90):
            for number in range(count):
                next(kinds[number % 3](rows if number % 30 else rows.map(abs, 1, executor="processes")))
            eventually(lambda: threading.active_count() == 1)
            gc.collect()
            blocks = sum(type(each) is Block for each in gc.get_objects())
            print(threading.active_count(), own.num_fds(), len(own.children()), blocks)
    """
    for index in range(6):
        (tmp_path / f"{index}.txt").write_text("line\n" * 50_000)
    early, late = (
        [int(word) for word in line.split()] for line in run_script(script, tmp_path / "*").splitlines()
    )
    assert late == [1, early[1], 0, early[3]]


def test_large_batches_with_little_shared_memory():
    """Each of the four channels' shared files is refused more than 16 MB."""
    script = """
        import resource
        import numpy, infeed

        resource.setrlimit(resource.RLIMIT_FSIZE, (16 << 20, 16 << 20))
        rows = infeed.Dataset.range(6).map(lambda n: numpy.full(4 << 20, n))
        kept = list(rows.map(lambda batch: batch + 1, 2, executor="processes"))
        print([(batch.nbytes >> 20, int(batch.min()), int(batch.max())) for batch in kept])
    """
    assert run_script(script).strip() == str([(32, n, n) for n in range(1, 7)])


def test_a_modules_globals_travel_with_the_function(monkeypatch):
    monkeypatch.setitem(user_module.VOCABULARY, "a", 7)
    assert lists(in_processes(Dataset.from_tensor_slices(["a", "b"]), user_module.encode, 1)) == [7, -1]


@pytest.mark.parametrize("trouble", ["other values", "fails there", "result cannot be pickled"])
def test_autotune_comes_back_from_processes_that_would_change_the_output(trouble):
    trainer = os.getpid()

    def function(number):
        time.sleep(0.002)
        if trouble == "result cannot be pickled":
            return number, threading.Lock()
        if os.getpid() != trainer and (trouble == "other values" or number % 40 == 39):
            return -1 // (trouble == "other values"), None
        return number, None

    dataset = Dataset.range(10**6).map(function, AUTOTUNE).with_options(infeed.Options(cpu_budget=2))
    choice = retained(dataset.plan.key, TunedParallelism)
    choice.processes = True
    with iter(dataset) as iterator:
        for expected, (number, _) in enumerate(iterator):
            assert number == expected
            if not choice.processes:
                break
        assert [row[0] for row in itertools.islice(iterator, 200)] == list(range(number + 1, number + 201))
