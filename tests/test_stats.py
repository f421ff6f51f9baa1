"""Statistics under a simulated clock, by which only the pauses take time."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from helpers import run_script
from rich.console import Console
from simulated_time import simulated_time

import infeed
from infeed import AUTOTUNE, Dataset
from infeed.devices.base import Device
from infeed.plan.metrics import Metrics, apart
from infeed.runtime.executors.handles import OneAtATime
from infeed.runtime.metrics.stats import Stats
from infeed.runtime.resources import IteratorResources

ROWS = 48
WAYS = {
    "iter": iter,
    "multi_device": lambda dataset: infeed.MultiDeviceIterator(dataset, ["numpy"] * 2),
    "distribute": lambda dataset: iter(infeed.distribute(dataset, devices=["numpy"] * 2)),
}


class Here:
    """An executor whose calls stay in this process, where the clock is."""

    depth = cores = 1

    def __init__(self, _kind, function, _stage):
        self.function = function

    def call(self, argument, affinity=None):
        with apart("a worker"):
            return self.function(argument)

    def ready(self):
        return True

    def resize(self, workers):
        pass

    def close(self):
        pass


@pytest.fixture
def clock():
    with simulated_time() as simulated:
        yield simulated


def finished(iterator, step=lambda _: None):
    for item in iterator:
        step(item)
    return iterator.stats()


def pausing(clock, seconds):
    return lambda x: clock.sleep(seconds) or x


def by_name(stats):
    return {stage.name: stage for stage in stats.stages}


def pipeline(clock, slow, executor="threads"):
    def stage(name, rows=1):
        return pausing(clock, 0.004 * rows) if name == slow else lambda x: x

    opening, inner = stage("files", ROWS // 4), stage("inner")
    test, collate = stage("test"), stage("batch", 4)
    return (
        Dataset.range(4)
        .map(stage("names", ROWS // 4), name="names")
        .interleave(
            lambda i: Dataset.range(ROWS // 4 + 0 * opening(i)).map(inner, name="inner"),
            cycle_length=2,
            num_parallel_calls=2,
            executor=executor,
            name="files",
        )
        .filter(lambda x: test(x) >= 0, name="test")
        .map(stage("first"), 2, name="first", executor=executor)
        .map(stage("second"), 2, name="second", executor=executor)
        .batch(4, collate_fn=lambda rows: np.array(collate(rows)))
    )


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("slow", ["names", "files", "inner", "test", "first", "second", "batch"])
def test_names_the_slow_stage(clock, slow, way):
    stats = finished(WAYS[way](pipeline(clock, slow)))
    assert (stats.bottleneck, stats.input_bound) == (slow, True), stats


@pytest.mark.parametrize("slow", ["files", "inner", "first"])
def test_names_it_on_an_executor(clock, monkeypatch, slow):
    monkeypatch.setattr(IteratorResources, "executor", Here)
    # Each real worker has a copy of the function, which no lock guards.
    monkeypatch.setattr(OneAtATime, "__call__", lambda self, block: self.step(block))
    stats = finished(iter(pipeline(clock, slow, "processes")))
    assert (stats.bottleneck, by_name(stats)[slow].executor) == (slow, "processes"), stats


@pytest.mark.parametrize("slow", ["files", "inner", "first"])
def test_work_in_worker_processes_is_counted_for_its_stage(slow):
    stage = by_name(finished(iter(pipeline(time, slow, "processes"))))[slow]
    assert (stage.rows, stage.parallelism, stage.executor) == (ROWS, 2, "processes")
    # No sleep ends early.
    assert stage.busy_seconds >= ROWS * 0.004


def test_names_a_map_that_a_shuffle_reads_by_index(clock):
    slow = Dataset.range(20).map(pausing(clock, 0.005), name="slow")
    assert finished(iter(Dataset.zip((Dataset.range(20), slow)).shuffle(seed=0))).bottleneck == "slow"


def test_an_iterator_inside_a_generator_is_the_generators_work(clock):
    inside = Dataset.range(20).map(pausing(clock, 0.005))
    outside = Dataset.from_generator(lambda: iter(inside)).map(pausing(clock, 0.001))
    assert finished(iter(outside)).bottleneck == "from_generator"


def test_a_busier_stage_with_workers_to_spare_is_not_blamed(clock):
    wide = Dataset.range(ROWS).map(pausing(clock, 0.02), 16, name="wide")
    stats = finished(iter(wide.map(pausing(clock, 0.005), name="narrow")))
    assert by_name(stats)["wide"].busy_seconds == pytest.approx(ROWS * 0.02)
    assert (stats.bottleneck, stats.advice) == ("narrow", "pass it num_parallel_calls=AUTOTUNE")


def test_stages_that_wait_for_the_gil_are_not_blamed(clock):
    def stack(rows):
        clock.compute(0.0001)
        clock.compute(0.0001)
        return np.array(rows)

    spun = Dataset.range(200).map(lambda x: clock.compute(0.002) or x, 4, name="spin")
    stats = finished(iter(spun.batch(4, collate_fn=stack)))
    assert by_name(stats)["batch"].busy_seconds > 0.5 * stats.elapsed_seconds
    assert stats.bottleneck == "spin", stats


@pytest.mark.parametrize(
    ("way", "is_host", "name"),
    [
        ("distribute", False, "to devices"),
        ("multi_device", False, "to devices"),
        ("distribute", True, "delivery"),
    ],
)
def test_names_a_slow_copy_to_the_device(clock, monkeypatch, way, is_host, name):
    send = Device.send
    monkeypatch.setattr(Device, "is_host", is_host)
    monkeypatch.setattr(Device, "send", lambda self, element: send(self, pausing(clock, 0.01)(element)))
    stats = finished(WAYS[way](Dataset.range(80).batch(4)))
    assert stats.bottleneck == name, stats


@pytest.mark.parametrize("way", ["multi_device", "distribute"])
def test_looks_past_a_quick_copy_to_the_device(clock, monkeypatch, way):
    monkeypatch.setattr(Device, "is_host", False)
    stats = finished(WAYS[way](pipeline(clock, "first")))
    assert (stats.bottleneck, stats.stages[-1].name) == ("first", "to devices"), stats


def test_names_a_slower_rank(tmp_path):
    pytest.importorskip("torch")
    source = """
        import sys, infeed, torch.distributed as dist
        from infeed.distributed.group import Group
        from simulated_time import simulated_time

        def exchange(group, tag, number, *others, real=Group.exchange):
            # Each rank has its own clock, so the wait for the other's naps is added to the real round.
            clock.sleep(0.02 if number and not rank else 0)
            return real(group, tag, number, *others)

        rank = int(sys.argv[1])
        dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
        Group.exchange = exchange
        with simulated_time() as clock:
            rows = infeed.Dataset.range(80).map(lambda x: clock.sleep(0.01 * rank) or x, name="nap")
            steps = iter(infeed.distribute(rows.batch(4)))
            list(steps)
            print(steps.stats().bottleneck)
        dist.barrier()
    """
    with ThreadPoolExecutor(2) as threads:
        run = partial(run_script, source, env={"GLOO_SOCKET_IFNAME": "lo"})
        assert list(threads.map(run, range(2), [tmp_path / "store"] * 2)) == ["other ranks\n", "nap\n"]


@pytest.mark.parametrize("way", WAYS)
def test_says_when_the_input_is_not_the_limit(clock, way):
    dataset = Dataset.range(32).map(pausing(clock, 0.001), name="nap").batch(4).prefetch(AUTOTUNE)
    stats = finished(WAYS[way](dataset), pausing(clock, 0.08))
    assert not stats.input_bound and stats.advice == "the input is not what limits training", stats
    assert stats.advice in str(stats) and "<- bottleneck" not in str(stats)


def test_warns_of_a_function_that_may_take_the_gil_from_the_loop():
    root = Metrics("consumer", inputs={0: Metrics("map 'spin'", elapsed=7, work=7, load=7, cpu=7)})
    assert "unless map 'spin' holds the GIL" in Stats(root, 10).advice


def test_start_up_does_not_decide(clock):
    dataset = Dataset.range(30).map(lambda x: clock.sleep(0.3 * (x == 0)), name="compiles")
    stats = finished(iter(dataset.map(pausing(clock, 0.005), name="steady")))
    assert stats.bottleneck == "steady" and stats.startup_seconds == pytest.approx(0.305)


def test_counts_in_pipeline_order():
    parsed = Dataset.from_tensor_slices(["1", "?", "3", "4", "5"]).map(int, 2).map(np.float32, 2)
    stats = finished(iter(parsed.ignore_errors(False).batch(2)))
    kinds = ["range", "from_tensor_slices", "map", "map", "ignore_errors", "batch", "prefetch"]
    assert [stage.kind for stage in stats.stages] == kinds
    assert [stage.rows for stage in stats.stages] == [5, 5, 5, 5, 4, 2, 2]
    assert [stage.skipped_errors for stage in stats.stages] == [0, 0, 0, 0, 1, 0, 0]
    stages = json.loads(json.dumps(stats.to_dict()))["stages"]
    assert list(stages)[2:4] == ["map", "map_2"] and stages["batch"]["bytes"] == 16
    assert (stages["map"]["parallelism"], stages["map"]["executor"]) == (2, "threads")
    assert stages["batch"]["buffer_fill"] is None and 0 <= stages["prefetch"]["buffer_fill"] <= 1


@pytest.mark.parametrize("way", WAYS)
def test_before_any_row(way):
    with WAYS[way](Dataset.range(4).batch(2)) as iterator:
        stats = iterator.stats()
    assert (stats.bottleneck, stats.waited_share, str(stats)) == (None, 0, "Nothing has been read yet.")


def test_a_name_stays_text(clock):
    name = "<b>[red]it's\x1b[2J\n"
    stats = finished(iter(Dataset.range(5).map(pausing(clock, 0.01), name=name)))
    assert stats.bottleneck == name and repr(stats) == str(stats)
    assert "<b>" not in stats._repr_html_() and stats._repr_html_().count("&lt;b&gt;") == 2
    console = Console(width=200, color_system=None)
    with console.capture() as captured:
        console.print(stats)
    assert captured.get() == f"{stats}\n" and "\x1b" not in str(stats)
    (marked,) = [line for line in str(stats).splitlines() if line.endswith("<- bottleneck")]
    assert marked.startswith(f"map {name!r}")


def test_a_stage_that_never_rests_is_the_bottleneck_though_a_later_one_overlaps_it(clock):
    rows = Dataset.range(200).map(pausing(clock, 0.012), name="fetch").prefetch(4)
    assert finished(iter(rows.map(pausing(clock, 0.009), name="post"))).bottleneck == "fetch"
