"""States and cache files that the release saved give the same rows, and so do its seeded pipelines."""

import shutil
import sys
from functools import partial

import pytest
import ranks
from helpers import lists
from released.pipelines import CACHED, CALLS, CASES, HERE, HINTED_CONCATENATES, Case, cached
from released.reading import assert_starts_alike, assert_states_go_on, copy_lines, on_ranks, recordings

from infeed.extend.testing import block_sizes

ALONE = [name for name, case in CASES.items() if any("ranks" not in reader for reader in case.readers)]


def recorded(kind, name):
    found = recordings()[kind][name]
    assert found
    return found.items()


@pytest.mark.parametrize("name", ALONE)
def test_states_go_on(name):
    for reader, runs in recorded("states", name):
        assert_states_go_on(CASES[name], reader, runs)


def test_an_iterable_reaches_its_end_when_a_block_ends_with_its_last_row():
    with block_sizes(1):
        test_states_go_on("from_iterable with state, shuffled")


@pytest.mark.parametrize("name", [name for name in ALONE if CASES[name].repeatable])
def test_seeded_orders_and_draws_stay(name):
    for reader, runs in recorded("states", name):
        assert_starts_alike(CASES[name], reader, runs)


@pytest.mark.parametrize("reader", ["DATA 2/3 drop", "FILE 0/3 ragged", "OFF 0/2 drop"])
def test_the_fixed_seeds_of_workers_without_a_group_stay(reader):
    name = "training unseeded"
    assert_starts_alike(CASES[name], reader, recordings()["states"][name][reader])


def test_states_of_two_ranks_go_on(tmp_path):
    pytest.importorskip("torch")
    scenario = "released.reading:check_rank"
    assert ranks.launch("torch", 2, tmp_path, [scenario]) == [{scenario: len(on_ranks())}] * 2


@pytest.fixture(params=CACHED)
def name_of_cache(request, tmp_path, monkeypatch):
    if request.param == "files" and sys.platform != "linux":
        pytest.skip("the recorded paths are Linux's")
    copy_lines(tmp_path)
    monkeypatch.chdir(tmp_path)
    return request.param


def test_cache_files_are_found_by_version(name_of_cache, tmp_path):
    folder = shutil.copytree(HERE / "caches", tmp_path / "caches")
    case, files = Case(partial(cached, name_of_cache, folder)), set(folder.iterdir())
    CALLS.clear()
    for reader, runs in recorded("caches", name_of_cache):
        assert_states_go_on(case, reader, runs)
        assert_starts_alike(case, reader, runs)
    assert CALLS == []
    assert set(folder.iterdir()) == files


def test_states_go_on_without_their_cache_file(name_of_cache, tmp_path):
    folders = (tmp_path / str(number) for number in range(1000))
    case = Case(lambda: cached(name_of_cache, next(folders)))
    for reader, runs in recorded("caches", name_of_cache):
        assert_states_go_on(case, reader, runs)


@pytest.mark.parametrize("name", ["equal seeds", *(f"concatenate {name}" for name in HINTED_CONCATENATES)])
def test_states_do_not_read_a_file_that_has_other_draws(name, tmp_path):
    rows = lists(cached(name, tmp_path))
    for reader, runs in recorded("caches", name):
        assert_states_go_on(Case(partial(cached, name, tmp_path)), reader, runs)
    assert lists(cached(name, tmp_path)) == rows
