"""The tuner on modelled machines, with a clock that the model drives."""

import pytest

from infeed.runtime import tuning
from infeed.runtime.tuning import TunedParallelism, Tuner


@pytest.fixture
def tuned(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tuning, "perf_counter", lambda: now[0])

    def run(rate_of, cpu, cores, serial=True, choice=None, tasks=3000):
        """The settings tried, given the tasks a second under each, and a task's CPU seconds."""
        tuner = Tuner(choice or TunedParallelism(), cores, 1 << 30, serial)
        tuner.most_processes = 20
        tried = [(tuner.choice.workers, tuner.choice.processes)]
        for _ in range(tasks):
            rate = rate_of(*tried[-1])
            now[0] += 1 / rate
            if tuner.record(1, 8, tuner.choice.workers / rate, cpu):
                tried.append((tuner.choice.workers, tuner.choice.processes))
        return tried

    return run


def computing(cores, share_with_gil):
    return lambda workers, processes: 100 * min(workers, cores, cores if processes else 1 / share_with_gil)


@pytest.mark.parametrize(("cores", "share_with_gil"), [(2, 1), (16, 1), (16, 0.5), (16, 0.2)])
def test_a_function_that_holds_the_gil_gets_a_process_for_each_core(tuned, cores, share_with_gil):
    assert tuned(computing(cores, share_with_gil), 0.01, cores)[-1] == (cores, True)


@pytest.mark.parametrize("cores", [1, 2, 16])
def test_one_that_is_given_threads_gets_one_for_each_core(tuned, cores):
    assert tuned(computing(cores, 0.01), 0.01, cores, serial=False) == [(cores, False)]


def test_one_that_cannot_move_stays_on_threads(tuned):
    assert not any(processes for _, processes in tuned(computing(4, 1), 0.01, 4, serial=False))


def test_processes_that_prove_slower_are_given_up(tuned):
    tried = tuned(lambda workers, processes: 50 if processes else 100, 0.01, 4)
    assert tried == [(1, False), (4, True), (1, False)]


def test_one_that_waits_gets_threads_while_they_help_and_the_next_epoch_keeps_them(tuned):
    def served(workers, _):
        return 50 * min(workers, 32)

    choice = TunedParallelism()
    assert tuned(served, 1e-5, 2, False, choice=choice, tasks=1500) == [(n, False) for n in (2, 8, 32, 128, 32)]
    assert tuned(served, 1e-5, 2, False, choice=choice, tasks=500) == [(32, False)]


def test_one_that_waits_gets_as_many_processes_as_memory_allows(tuned):
    assert tuned(lambda workers, _: 50 * workers, 1e-5, 2) == [(1, False), (2, True), (8, True), (20, True)]


@pytest.mark.parametrize(("cold_tasks", "switches"), [(25, []), (60, [True, False])])
def test_large_results_that_are_slow_only_at_first_end_up_here(monkeypatch, cold_tasks, switches):
    now, seen = [0.0], []
    monkeypatch.setattr(tuning, "perf_counter", lambda: now[0])
    tuner = Tuner(TunedParallelism(), 2, 1 << 30, True)
    for task in range(5000):
        seconds = 0.005 if task < cold_tasks else 1e-4
        now[0] += seconds
        if tuner.record(1, 1 << 20, seconds, seconds):
            seen.append(tuner.choice.processes)
    assert seen == switches


def test_a_moment_of_idle_cores_starts_no_more_processes(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(tuning, "perf_counter", lambda: now[0])
    tuner = Tuner(TunedParallelism(2, True), 2, 1 << 30, True)
    tuner.most_processes = 20
    for task in range(5000):
        now[0] += 0.01
        assert not tuner.record(1, 8, 0.02, 0.008 if task % 100 < 15 else 0.016)


def test_more_processes_that_did_not_help_are_given_up_in_the_next_epoch_and_not_tried_again_soon(tuned):
    def epoch(tasks):
        return tuned(lambda *_: 100, 0.001, 2, choice=choice, tasks=tasks)

    choice = TunedParallelism(2, True)
    grown = epoch(12)[-1]
    assert grown[0] > 2 and epoch(3000) == [grown, (2, True)]
